"""Finds the gaps in each rank's compute, and what covers them, a batch of steps at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from laggard import kernels
from laggard.lake import StoredJob

Times = NDArray[np.int64]

# Where several cover the same moment, the first one here gets it.
LABELS = ("collective", "pipeline", "checkpoint", "gc", "data_loading", "optimizer", "nothing")
PHASES = ("warm_up", "steady", "drain")
EVENTS_PER_BATCH = 2**20

_BUSY = -1
_WINDOWS = """
SELECT rank, step, start_ns, step_ns, stage, coalesce(events, 0) + 1 AS events,
    if(work_ns IS NULL, step_ns, 0) AS unmeasured_ns
FROM (
    SELECT rank, step, start_ns, step_ns, work_ns FROM steps
    WHERE start_ns IS NOT NULL AND step_ns > 0
)
LEFT JOIN (SELECT rank, step, count(*) AS events FROM events GROUP BY ALL) USING (rank, step)
LEFT JOIN (SELECT rank, stage FROM ranks) USING (rank)
WHERE step BETWEEN $first AND $last
ORDER BY rank, start_ns
"""
# Work counts where it ran, not in the step that launched it, so spans are chosen by time.
_SPANS = f"""
SELECT * FROM (
    SELECT rank, start_ns, start_ns + duration_ns AS end_ns, CASE kind
        WHEN 'compute' THEN {_BUSY} WHEN 'memory' THEN {_BUSY}
        WHEN 'checkpoint' THEN {LABELS.index("checkpoint")}
        WHEN 'gc' THEN {LABELS.index("gc")}
        WHEN 'dataload' THEN {LABELS.index("data_loading")}
        WHEN 'optimizer' THEN {LABELS.index("optimizer")} END AS label
    FROM events
    UNION ALL
    SELECT rank, start_ns, start_ns + duration_ns, if(op IN ('send', 'recv', 'send_recv'),
        {LABELS.index("pipeline")}, {LABELS.index("collective")})
    FROM collectives
)
WHERE label IS NOT NULL AND end_ns > start_ns AND rank BETWEEN $low AND $high
    AND (rank > $low OR end_ns > $since) AND (rank < $high OR start_ns < $until)
"""
# Warm-up lasts until a rank's first backward pass, and drain begins after its last forward pass.
_PHASES_BY_NAME = """
SELECT rank, step,
    min(start_ns) FILTER (name LIKE 'backward%') AS steady_ns,
    max(start_ns + duration_ns) FILTER (name LIKE 'forward%') AS drain_ns
FROM events WHERE kind = 'compute' GROUP BY ALL
"""
# Kernels do not say which pass they serve, but activations go to a later stage, gradients back.
_PHASES_BY_TRANSFER = """
SELECT rank, step, min(moment) FILTER (NOT forward) AS steady_ns,
    max(moment) FILTER (forward) AS drain_ns
FROM (
    SELECT c.rank, c.step, c.start_ns + if(c.op = 'recv', c.duration_ns, 0) AS moment,
        (other.stage > own.stage) = (c.op = 'send') AS forward
    FROM collectives c JOIN ranks own ON own.rank = c.rank JOIN ranks other ON other.rank = c.peer
    WHERE c.op IN ('send', 'recv') AND other.stage <> own.stage
) GROUP BY ALL
"""


@dataclass(frozen=True)
class Batch:
    # A row per rank and step: rank, step, stage, step_ns, unmeasured_ns.
    windows: pl.DataFrame
    # A row per gap: rank, step, stage, phase, start_ns, idle_ns, and its time under each label.
    gaps: pl.DataFrame


def gap_batches(
    job: StoredJob,
    steps: tuple[int, int],
    *,
    device: str = "auto",
    events_per_batch: int = EVENTS_PER_BATCH,
) -> Iterator[Batch]:
    phases = job.sql(_PHASES_BY_NAME if job.files("logged_ops") else _PHASES_BY_TRANSFER)
    windows = (
        job.sql(_WINDOWS, {"first": steps[0], "last": steps[1]})
        .join(phases, on=["rank", "step"], how="left", maintain_order="left")
        .with_columns(
            end_ns=pl.col("start_ns") + pl.col("step_ns"),
            batch=pl.col("events").cum_sum() // events_per_batch,
        )
    )
    for batch in windows.partition_by("batch", maintain_order=True):
        # A step whose records are lost has gaps that were never idle.
        lost = batch.filter(pl.col("unmeasured_ns") > 0)
        gaps = _gaps(batch, _spans(job, batch), device)
        yield Batch(batch, gaps.join(lost, on=["rank", "step"], how="anti", maintain_order="left"))


def _spans(job: StoredJob, windows: pl.DataFrame) -> pl.DataFrame:
    low, high = windows["rank"][0], windows["rank"][-1]
    until = windows.filter(rank=high)["end_ns"].max()
    bounds = {"low": low, "high": high, "since": windows["start_ns"][0], "until": until}
    return job.sql(_SPANS, bounds)


def _gaps(windows: pl.DataFrame, spans: pl.DataFrame, device: str) -> pl.DataFrame:
    # With the windows laid end to end on one axis, every search covers all of them at once.
    length = windows["step_ns"].to_numpy()
    first = np.cumsum(length) - length
    bounds = (first, first + length)
    shift = first - windows["start_ns"].to_numpy()
    span, window = _overlaps(windows, spans)
    start, end = (spans[name].to_numpy()[span] + shift[window] for name in ("start_ns", "end_ns"))
    label = spans["label"].to_numpy()[span]

    def left_free_by(chosen: NDArray[np.bool_]) -> kernels.Bubbles:
        return kernels.bubbles(
            start[chosen], end[chosen], window[chosen], bounds=bounds, device=device
        )

    gaps = left_free_by(label == _BUSY)
    idle = unexplained = gaps.end - gaps.start
    covered = {}
    for index, name in enumerate(LABELS[:-1]):
        before = unexplained
        if (label == index).any():
            free = left_free_by((label != _BUSY) & (label <= index))
            unexplained = _time_before(free, gaps.end) - _time_before(free, gaps.start)
        covered[name] = before - unexplained
    placed = windows.select("rank", "step", "stage", "steady_ns", "drain_ns")[gaps.group]
    measured = {"start_ns": gaps.start - shift[gaps.group], "idle_ns": idle, **covered}
    table: pl.DataFrame = placed.hstack(pl.DataFrame({**measured, "nothing": unexplained}))
    return table.with_columns(phase=_phase()).drop("steady_ns", "drain_ns")


def _overlaps(windows: pl.DataFrame, spans: pl.DataFrame) -> tuple[Times, Times]:
    """Pairs of a span and a window of the same rank that it may reach into."""
    order = np.argsort(spans["rank"].to_numpy(), kind="stable")
    rank, start, end = (spans[name].to_numpy()[order] for name in ("rank", "start_ns", "end_ns"))
    owner, opens = windows["rank"].to_numpy(), windows["start_ns"].to_numpy()
    closes = windows.select(pl.col("end_ns").cum_max().over("rank")).to_series().to_numpy()
    first, stop = np.zeros((2, len(rank)), np.int64)
    for one in np.unique(owner):
        mine, held = (slice(*ranks.searchsorted([one, one + 1])) for ranks in (rank, owner))
        first[mine] = held.start + closes[held].searchsorted(start[mine], "right")
        stop[mine] = held.start + opens[held].searchsorted(end[mine])
    count = np.maximum(stop - first, 0)
    window = np.arange(count.sum()) + np.repeat(first - (np.cumsum(count) - count), count)
    return np.repeat(order, count), window


def _time_before(stretches: kernels.Bubbles, moments: Times) -> Times:
    """How much of the sorted, disjoint stretches lies before each moment."""
    begun = stretches.start.searchsorted(moments)
    total = np.concatenate([[0], np.cumsum(stretches.end - stretches.start)])
    last_end = np.concatenate([[0], stretches.end])
    before: Times = total[begun] - np.maximum(last_end[begun] - moments, 0)
    return before


def _phase() -> pl.Expr:
    middle = pl.col("start_ns") + pl.col("idle_ns") // 2
    known = pl.all_horizontal(pl.col("stage", "steady_ns", "drain_ns").is_not_null())
    warm_up, steady, drain = map(pl.lit, PHASES)
    later = pl.when(middle >= pl.col("drain_ns")).then(drain).otherwise(steady)
    phase = pl.when(middle < pl.col("steady_ns")).then(warm_up).otherwise(later)
    return pl.when(known).then(phase).cast(pl.Enum(PHASES))
