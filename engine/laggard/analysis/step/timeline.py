"""What each of a few ranks did during chosen steps, one activity at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from laggard.analysis.aligned import on_one_clock
from laggard.analysis.step.critical_path import ideal_timeline
from laggard.analysis.step.lateness import believed, with_lateness
from laggard.analysis.unmeasured import as_measured
from laggard.analysis.views import at_step
from laggard.lake import StoredJob
from laggard.timeline.columns import Integers

# Where several overlap, the first one here is shown.
ACTIVITIES = (
    "forward",
    "backward",
    "compute",
    "own_work",
    "wait",
    "transfer",
    "checkpoint",
    "gc",
    "data_loading",
    "optimizer",
    "other_work",
    "unmeasured",
    "idle",
)
RANKS_SHOWN = 16
SEGMENTS_PER_RANK = 400

_FEATURED = 4
_SPANS_FOR_REPLAYS = 100_000
_REPLAYED = {name: name for name in ACTIVITIES} | {
    "dataload": "data_loading",
    "host": "other_work",
    "work": "other_work",
}

_SPANS = """
WITH windows AS (
    SELECT unnest($ranks) AS rank, unnest($steps) AS step,
        unnest($starts) AS opens_ns, unnest($ends) AS closes_ns
), spans AS (
    SELECT rank, start_ns, duration_ns, CASE
        WHEN $named_passes AND name LIKE 'forward%' THEN 'forward'
        WHEN $named_passes AND name LIKE 'backward%' THEN 'backward'
        WHEN kind = 'memory' THEN 'compute' WHEN kind = 'dataload' THEN 'data_loading'
        ELSE kind END AS activity
    FROM events WHERE kind IN ('compute', 'memory', 'dataload', 'gc', 'checkpoint', 'optimizer')
    UNION ALL SELECT rank, start_ns, wait_ns, 'wait' FROM collectives
    UNION ALL SELECT rank, start_ns, duration_ns, 'transfer' FROM collectives
)
SELECT rank, step, activity, start_ns - opens_ns AS start_ns, duration_ns
FROM spans JOIN windows USING (rank)
WHERE duration_ns > 0 AND start_ns < closes_ns AND start_ns + duration_ns > opens_ns
"""


@dataclass(frozen=True)
class StepTimeline:
    step: int
    # The step's rows, as `with_lateness` gives them. The first, latest rank is always drawn.
    ranks: pl.DataFrame
    # Columns rank, activity, start_ns (from the earliest start) and duration_ns. A rank's
    # segments tile its step.
    segments: pl.DataFrame
    # False if clocks are not aligned, so that every rank is drawn from its own start.
    one_clock: bool
    # True if only totals were recorded, so that their order is a guess.
    schematic: bool
    # The same step replayed without stragglers, in the same columns; None if it cannot be.
    ideal: pl.DataFrame | None


def step_timelines(
    job: StoredJob,
    steps: Sequence[int],
    featured: Sequence[int] = (),
    *,
    within_stage: bool = True,
    doubted: frozenset[str] = frozenset(),
    replay: bool = False,
) -> list[StepTimeline]:
    """Timelines of the featured ranks, each step's latest and busiest, and some of their peers."""
    # Steps of one attempt and recording are drawn together.
    groups: dict[tuple[int | None, tuple[str, ...]], tuple[StoredJob, list[int]]] = {}
    for step in steps:
        view = at_step(job, step)
        groups.setdefault((view.attempt, view.recordings), (view, []))[1].append(step)
    found = [
        timeline
        for view, own in groups.values()
        for timeline in _timelines(
            view, own, featured, within_stage=within_stage, doubted=doubted, replay=replay
        )
    ]
    return sorted(found, key=lambda timeline: steps.index(timeline.step))


def _timelines(
    job: StoredJob,
    steps: Sequence[int],
    featured: Sequence[int],
    *,
    within_stage: bool,
    doubted: frozenset[str],
    replay: bool,
) -> list[StepTimeline]:
    ranks = job.read("ranks")
    read = {step: believed(job, job.read("steps", steps=(step, step)), doubted) for step in steps}
    whole = {s: with_lateness(job, r, ranks, within_stage) for s, r in read.items() if len(r)}
    chosen = [
        ranks_to_show(rows.sort("rank"), ranks, [*featured[:_FEATURED], *rows["rank"].head(1)])
        for rows in whole.values()
    ]
    windows = [rows for rows in chosen if not rows.is_empty()]
    if not windows:
        return []
    traced = bool(job.files("events"))
    spans = (
        _recorded_spans(job, pl.concat(windows))
        if traced
        else spans_from_totals(as_measured(job, pl.concat(windows)))
    )
    fitted = ranks.filter(pl.col("clock_uncertainty_ns").is_not_null())["rank"].implode()
    replays = ideal_spans(job, [rows["step"][0] for rows in windows]) if replay else {}
    timelines = []
    for rows in windows:
        step = rows["step"][0]
        one_clock = traced and (bool(job.files("logged_ops")) or rows["rank"].is_in(fitted).all())
        starts = on_one_clock(job, rows)["start_ns"] if one_clock else pl.Series([0] * len(rows))
        extents = rows.with_columns(start_ns=starts - starts.min()).select(
            "rank", "start_ns", duration_ns="step_ns"
        )
        own = spans.filter(step=step).join(extents.select("rank", shift="start_ns"), on="rank")
        placed = own.with_columns(pl.col("start_ns") + pl.col("shift"))
        ideal = _flatten_ideal(replays[step], rows["rank"]) if step in replays else None
        segments = _with_unmeasured(_flatten(placed, extents), rows)
        timelines.append(StepTimeline(step, whole[step], segments, one_clock, not traced, ideal))
    return timelines


def ideal_spans(job: StoredJob, steps: Sequence[int]) -> dict[int, pl.DataFrame]:
    """The ideal replay of as many of the steps as is quick, the first at least."""
    spans = sum(file.rows for file in job.files("events")) / max(job.info.steps, 1)
    affordable = max(int(_SPANS_FOR_REPLAYS / max(spans, job.info.ranks_seen, 1)), 1)
    # Whatever else the replay names is an operation that moves data.
    activity = pl.col("activity").replace_strict(_REPLAYED, default="transfer")
    if job.files("trace_segments"):
        # There the replay does not part kernels from the host's gaps between them.
        activity = activity.replace("compute", "own_work")
    replays = {step: ideal_timeline(job, step) for step in steps[:affordable]}
    return {step: rows.with_columns(activity) for step, rows in replays.items() if len(rows)}


def _with_unmeasured(segments: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Where a rank's records are lost, a stretch without any is no proof of idleness."""
    blind = pl.col("rank").is_in(rows.filter(pl.col("work_ns").is_null())["rank"].implode())
    activity = pl.col("activity")
    renamed = pl.when(blind & (activity == "idle")).then(pl.lit("unmeasured")).otherwise(activity)
    return segments.with_columns(activity=renamed)


def _flatten_ideal(spans: pl.DataFrame, ranks: pl.Series) -> pl.DataFrame:
    end = (pl.col("start_ns") + pl.col("duration_ns")).max()
    extents = pl.DataFrame({"rank": ranks, "start_ns": 0, "duration_ns": spans.select(end).item()})
    return _flatten(spans, extents)


def _flatten(spans: pl.DataFrame, extents: pl.DataFrame) -> pl.DataFrame:
    """Tiles each rank's extent (rank, start_ns, duration_ns) with its foremost activity."""
    order = {name: index for index, name in enumerate(ACTIVITIES)}
    code = spans["activity"].replace_strict(order, return_dtype=pl.Int8).to_numpy()
    owner, start, length = (spans[name].to_numpy() for name in ("rank", "start_ns", "duration_ns"))
    tiled = []
    for rank, first, step_ns in extents.sort("rank").iter_rows():
        own = owner == rank
        edges, codes = _tile(
            start[own], start[own] + length[own], code[own], first, first + step_ns
        )
        tiled.append(np.stack([np.full(len(codes), rank), codes, edges[:-1], np.diff(edges)]))
    names = ["rank", "activity", "start_ns", "duration_ns"]
    segments = pl.DataFrame(np.hstack(tiled), names, orient="col")
    return segments.with_columns(pl.col("activity").replace_strict(dict(enumerate(ACTIVITIES))))


def ranks_to_show(rows: pl.DataFrame, ranks: pl.DataFrame, featured: Sequence[int]) -> pl.DataFrame:
    """Of one step's `rows`, those of the featured ranks, the busiest, and some of their peers."""
    rows = rows.filter(pl.col("step_ns") > 0)
    if len(rows) <= RANKS_SHOWN:
        return rows
    busiest = rows.sort("work_ns", descending=True, nulls_last=True)["rank"][0]
    wanted = [*featured[: _FEATURED + 1], busiest]
    if ranks["stage"].n_unique() > 1:
        # Lateness travels along the culprit's own pipeline first.
        replica = ranks.filter(rank=wanted[0])["replica"].implode()
        pipeline = ranks.filter(pl.col("replica").is_in(replica)).sort("rank")
        wanted += pipeline.unique("stage", maintain_order=True)["rank"].head(8).to_list()
    others = rows.filter(~pl.col("rank").is_in(wanted))["rank"]
    spread = np.linspace(0, len(others) - 1, RANKS_SHOWN - len(set(wanted))).astype(int)
    return rows.filter(pl.col("rank").is_in([*wanted, *others.gather(spread)]))


def _recorded_spans(job: StoredJob, windows: pl.DataFrame) -> pl.DataFrame:
    params = {
        "ranks": windows["rank"].to_list(),
        "steps": windows["step"].to_list(),
        "starts": windows["start_ns"].to_list(),
        "ends": (windows["start_ns"] + windows["step_ns"]).to_list(),
        "named_passes": bool(job.files("logged_ops")),
    }
    return job.sql(_SPANS, params)


def spans_from_totals(windows: pl.DataFrame) -> pl.DataFrame:
    """Lays a step table's parts end to end, in the order of a usual training step."""
    dataload, compute, gc, checkpoint, work, step = (
        pl.col(f"{name}_ns").fill_null(0)
        for name in ("dataload", "compute", "gc", "checkpoint", "work", "step")
    )
    # Where waiting was not measured, the rank that was held up least shows the transfer.
    wait = pl.col("wait_ns").fill_null(step - work - (step - work).min().over("step"))
    named = dataload + compute + gc + checkpoint
    # Either column tells a rank's own time from its waiting. Without both, nothing does.
    told = pl.any_horizontal(pl.col("comm_ns", "compute_ns").is_not_null()) & (
        pl.col("work_ns").is_not_null()
    )
    parts = {
        "data_loading": dataload,
        "compute": compute,
        "gc": gc,
        "checkpoint": checkpoint,
        "other_work": told * (work - named),
        "wait": told * wait,
        "transfer": told * (step - work - wait),
        "unmeasured": ~told * (step - named),
    }
    length = pl.col("duration_ns")
    return (
        windows.select("rank", "step", **{name: part.clip(0) for name, part in parts.items()})
        .unpivot(index=["rank", "step"], variable_name="activity", value_name="duration_ns")
        .with_columns(start_ns=length.cum_sum().over("rank", "step") - length)
    )


def _tile(
    start: Integers, end: Integers, activity: Integers, first: int, last: int
) -> tuple[Integers, Integers]:
    """Edges from `first` to `last`, and the activity between each and the next."""
    start, end = start.clip(first, last), end.clip(first, last)
    edges = np.unique(np.concatenate([[first, last], start, end]))
    running = np.zeros((len(ACTIVITIES), len(edges)), np.int32)
    np.add.at(running, (activity, edges.searchsorted(start)), 1)
    np.add.at(running, (activity, edges.searchsorted(end)), -1)
    running[ACTIVITIES.index("idle"), 0] += 1
    edges, codes = _merged(edges, (running.cumsum(axis=1)[:, :-1] > 0).argmax(axis=0))
    return (edges, codes) if len(codes) <= SEGMENTS_PER_RANK else _coarsened(edges, codes)


def _merged(edges: Integers, codes: Integers) -> tuple[Integers, Integers]:
    changes = np.flatnonzero(np.diff(codes, prepend=-1))
    return np.append(edges[changes], edges[-1]), codes[changes]


def _coarsened(edges: Integers, codes: Integers) -> tuple[Integers, Integers]:
    """Equal cells, each showing one moment of it. Thousands of small kernels keep their share."""
    cells = np.linspace(edges[0], edges[-1], SEGMENTS_PER_RANK + 1).round().astype(np.int64)
    # Multiples of the golden ratio fall in step with no rhythm that the kernels may have.
    within = np.arange(SEGMENTS_PER_RANK) * (1 + 5**0.5) / 2 % 1
    moments = cells[:-1] + (within * np.diff(cells)).astype(np.int64)
    return _merged(cells, codes[edges.searchsorted(moments, "right") - 1])
