"""Every span of chosen steps and ranks on one clock, in tracks that a trace viewer can draw."""

from collections.abc import Iterator, Sequence

import polars as pl

from laggard.analysis.aligned import on_one_clock
from laggard.analysis.step.timeline import ideal_spans, spans_from_totals
from laggard.analysis.unmeasured import as_measured
from laggard.kernels.graph.viewer_layers import nested_layers
from laggard.lake import StoredJob

COMMUNICATION = "communication"
# What a communication span carries beside its name and times.
DETAILS = ("comm", "seq", "op", "bytes", "wait_ns", "transfer_ns")

_RANKS_PER_READ = 32
_IDEAL_STEPS = 20
# A shorter wait is launch noise, and arrows for it would bury the rest.
_LEAST_WAIT_NS = 100_000
_END = pl.col("start_ns") + pl.col("duration_ns")


def merged_spans(
    job: StoredJob, steps: tuple[int, int], ranks: Sequence[int]
) -> Iterator[pl.DataFrame]:
    """A few ranks at a time: rank, track, track_name, step, kind, name, times and `DETAILS`.

    Time counts from the earliest of them. Within a track, spans nest or do not touch.
    """
    windows = _windows(job, steps, ranks)
    ideal = _ideal(job, windows)
    # Perfetto drops whatever starts before zero, and a span can start before its step does.
    starts = (rows.select("start_ns") for rows in (windows, *ideal, _firsts(job, steps, ranks)))
    origin = pl.concat(starts)["start_ns"].min()
    # A table does not say where in a step the stages of a pipeline wait for each other.
    at_barriers = not job.files("events") and job.read("ranks", ["stage"]).n_unique() == 1
    for first in range(0, len(ranks), _RANKS_PER_READ):
        chosen = list(ranks[first : first + _RANKS_PER_READ])
        own = windows.filter(pl.col("rank").is_in(chosen))
        parts = [
            _recorded(job, steps, chosen) if job.files("events") else _totals(job, own),
            *([_barriers(own)] if at_barriers else []),
            own.select(
                *("rank", "step", "start_ns"),
                duration_ns="step_ns",
                kind=pl.lit("step"),
                name=pl.format("step {}", "step"),
                track_name=pl.lit("steps"),
            ),
            *(spans.filter(pl.col("rank").is_in(chosen)) for spans in ideal),
            job.read("collectives", DETAILS, ranks=[]),
        ]
        spans = pl.concat(parts, how="diagonal_relaxed")
        yield _in_tracks(spans.with_columns(pl.col("start_ns") - origin))


def waits(communication: pl.DataFrame) -> pl.DataFrame:
    """From each operation's last arrival (from_rank, from_track, from_ns) to each who waited.

    The wait ends at `to_ns`, which is after `from_ns` and inside the waiting span.
    """
    operation = ["comm", "seq"]
    members = communication.drop_nulls([*operation, "wait_ns"]).filter(pl.col("duration_ns") > 2)
    last = (
        members.filter(pl.col("wait_ns") < _LEAST_WAIT_NS)
        .sort("wait_ns")
        .unique(operation, keep="first")
        .select(*operation, from_rank="rank", from_track="track", from_ns=pl.col("start_ns") + 1)
    )
    waiting = members.filter(pl.col("wait_ns") >= _LEAST_WAIT_NS).join(last, on=operation)
    released = pl.max_horizontal(pl.col("start_ns") + pl.col("wait_ns"), pl.col("from_ns") + 1)
    arrows = waiting.with_columns(to_ns=pl.min_horizontal(released, _END - 2))
    return arrows.filter(pl.col("to_ns") > pl.col("from_ns")).sort("from_ns", "rank")


def _windows(job: StoredJob, steps: tuple[int, int], ranks: Sequence[int]) -> pl.DataFrame:
    rows = job.read("steps", steps=steps, ranks=ranks).drop_nulls("step_ns")
    if not rows["start_ns"].has_nulls():
        return on_one_clock(job, rows)
    length = pl.col("step_ns")
    longest = rows.group_by("step").agg(length.max()).sort("step")
    starts = longest.select("step", start_ns=length.cum_sum() - length)
    return rows.drop("start_ns").join(starts, on="step")


def _firsts(job: StoredJob, steps: tuple[int, int], ranks: Sequence[int]) -> pl.DataFrame:
    query = "SELECT rank, min(start_ns) AS start_ns FROM events WHERE step BETWEEN ? AND ?"
    firsts = job.sql(f"{query} GROUP BY rank", list(steps))
    return on_one_clock(job, firsts.filter(pl.col("rank").is_in(ranks)))


def _recorded(job: StoredJob, steps: tuple[int, int], ranks: list[int]) -> pl.DataFrame:
    same = ["rank", "kind", "start_ns", "duration_ns"]
    details = job.read("collectives", steps=steps, ranks=ranks)
    details = details.with_columns(kind=pl.lit(COMMUNICATION)).unique(same).select(*same, *DETAILS)
    events = job.read("events", steps=steps, ranks=ranks).join(details, on=same, how="left")
    place = pl.when("on_device").then(pl.lit("stream")).otherwise(pl.lit("thread"))
    lane = pl.format("{} {}", place, "lane").fill_null("compute")
    track = pl.when(kind=COMMUNICATION).then(pl.lit(COMMUNICATION)).otherwise(lane)
    # Both ends are aligned, or drift could push a span out of its parent.
    aligned = on_one_clock(job, on_one_clock(job, events.with_columns(end_ns=_END)), "end_ns")
    length = pl.col("end_ns") - pl.col("start_ns")
    return aligned.with_columns(track_name=track, duration_ns=length).drop("end_ns")


def _totals(job: StoredJob, windows: pl.DataFrame) -> pl.DataFrame:
    spans = spans_from_totals(as_measured(job, windows)).filter(pl.col("duration_ns") > 0)
    opens = windows.select("rank", "step", opens="start_ns")
    return _as_track(spans.join(opens, on=["rank", "step"]), "totals, in assumed order")


def _barriers(windows: pl.DataFrame) -> pl.DataFrame:
    """A step table's measured communication, as one operation that ends each step."""
    length = pl.col("step_ns") - pl.col("work_ns")
    return windows.filter(pl.col("wait_ns").is_not_null(), length > 0).select(
        *("rank", "step", "wait_ns"),
        start_ns=pl.col("start_ns") + pl.col("work_ns"),
        duration_ns=length,
        transfer_ns=length - pl.col("wait_ns"),
        seq="step",
        comm=pl.lit("all ranks"),
        **dict.fromkeys(("kind", "name", "track_name"), pl.lit(COMMUNICATION)),
    )


def _ideal(job: StoredJob, windows: pl.DataFrame) -> list[pl.DataFrame]:
    """Each ideal step begins where the recorded one does."""
    starts = windows.group_by("step").agg(pl.min("start_ns")).sort("step").head(_IDEAL_STEPS)
    replays = ideal_spans(job, starts["step"].to_list())
    return [
        _as_track(replays[step].with_columns(step=step, opens=pl.lit(opens)), "ideal replay")
        for step, opens in starts.iter_rows()
        if step in replays
    ]


def _as_track(spans: pl.DataFrame, name: str) -> pl.DataFrame:
    return spans.select(
        *("rank", "step", "duration_ns"),
        start_ns=pl.col("start_ns") + pl.col("opens"),
        kind="activity",
        name="activity",
        track_name=pl.lit(name),
    )


def _in_tracks(spans: pl.DataFrame) -> pl.DataFrame:
    keys = ["rank", "track_name", "start_ns", "duration_ns"]
    spans = spans.sort(keys, descending=[False, False, False, True])
    layer = nested_layers(
        *(
            spans.select(column).to_series().to_numpy(writable=True)
            for column in (
                pl.struct("rank", "track_name").rle_id().cast(pl.Int64),
                pl.col("start_ns"),
                _END,
                ~pl.col("track_name").is_in([COMMUNICATION, "steps"]),
            )
        )
    )
    track = pl.struct("track_name", "layer").rank("dense").over("rank")
    return spans.with_columns(layer=layer).with_columns(track=track)
