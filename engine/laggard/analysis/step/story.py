"""Reconstructs one step, and sets it against a normal one."""

from dataclasses import dataclass

import polars as pl

from laggard.analysis.aligned import on_one_clock
from laggard.analysis.correlate.hosts import rank_places
from laggard.analysis.expired import expiry_note
from laggard.analysis.step.critical_path import critical_path
from laggard.analysis.step.story_layers import Span, events_around, telemetry_around
from laggard.analysis.unmeasured import as_measured
from laggard.analysis.views import at_step
from laggard.errors import InputError
from laggard.lake import StoredJob
from laggard.result import Result
from laggard.units import percent

# A normal step is sought among this many on either side.
_NEIGHBOURS = 5000
_WALL_CLOCK_NS = 10**17
_PARTS = ("compute_ns", "dataload_ns", "gc_ns", "checkpoint_ns")
_WAITS = pl.Schema(
    {"late_rank": pl.Int32, "comm": pl.String, "op": pl.String, "operations": pl.Int64}
    | {"waiting_ranks": pl.List(pl.Int32), "wait_ns": pl.Int64, "normal_wait_ns": pl.Int64}
)


@dataclass(frozen=True, kw_only=True)
class StepStory(Result):
    """Everything known about one step."""

    job: str
    step: int
    # Unix time; None without a wall clock.
    start_ns: int | None
    step_ns: int
    # The step a quarter of the way from the quickest to the slowest; None in a job of one step.
    normal_step: int | None
    normal_step_ns: int | None
    # The rank whose work is furthest above its stage's median; None if none is above it.
    slowest_rank: int | None
    # rank, activity, start_ns (from the step's start), duration_ns
    critical_path: pl.DataFrame
    # late_rank, comm, op, operations, waiting_ranks, wait_ns (mean over them), normal_wait_ns
    waits: pl.DataFrame
    # rank, host, gpu, stage, work_ns, excess_ns, normal_work_ns, wait_ns, the parts measured
    # and, if there is any, unmeasured_ns
    ranks: pl.DataFrame
    # host, gpu, device, metric, value, normal, peer_median
    telemetry: pl.DataFrame
    # offset_ns (from the step's start), host, gpu, source, kind, code, message
    events: pl.DataFrame
    warnings: list[str]


def step_story(job: StoredJob, step: int) -> StepStory:
    job = at_step(job, step)
    rows = job.read("steps", steps=(step, step))
    if rows.is_empty():
        first, last = job.info.first_step, job.info.last_step
        known = "no steps" if first is None else f"{job.info.steps:,} from {first} to {last}"
        raise InputError(job.id, f"has no step {step}; it recorded {known}")
    normal_step = _normal_step(job, step)
    normal = rows.clear() if normal_step is None else job.read("steps", steps=(normal_step,) * 2)
    rows, normal = as_measured(job, rows), as_measured(job, normal)
    places = rank_places(job)
    ranks = _ranks(rows, normal, places)
    slowest = ranks["rank"][0] if (ranks["excess_ns"][0] or 0) > 0 else None
    span, hosted = _span(job, rows), places.drop_nulls("host")
    telemetry = telemetry_around(job, hosted, span, _span(job, normal), slowest)
    return StepStory(
        job=job.id,
        step=step,
        start_ns=span[0] if span else None,
        step_ns=rows.select(pl.max("step_ns")).item(),
        normal_step=normal_step,
        normal_step_ns=normal.select(pl.max("step_ns")).item(),
        slowest_rank=slowest,
        critical_path=critical_path(job, step),
        waits=_against(_waits(job, rows, places), _waits(job, normal, places)),
        ranks=ranks,
        telemetry=telemetry,
        events=events_around(job, hosted, span),
        warnings=_warnings(job, rows, span, hosted, telemetry),
    )


def _normal_step(job: StoredJob, step: int) -> int | None:
    """The lower quartile stays normal even if most of the job is slow."""
    lengths = job.sql(
        """
        SELECT step FROM steps WHERE step BETWEEN $low AND $high AND step != $step
        GROUP BY step ORDER BY max(step_ns), step
        """,
        {"low": step - _NEIGHBOURS, "high": step + _NEIGHBOURS, "step": step},
    )
    return lengths["step"][(lengths.height - 1) // 4] if lengths.height else None


def _span(job: StoredJob, rows: pl.DataFrame) -> Span | None:
    timed = on_one_clock(job, rows.drop_nulls("start_ns"))
    end = pl.col("start_ns") + pl.col("step_ns")
    first, last = timed.select(pl.min("start_ns"), end_ns=end.max()).row(0)
    return (first, last) if first is not None and first > _WALL_CLOCK_NS else None


def _ranks(rows: pl.DataFrame, normal: pl.DataFrame, places: pl.DataFrame) -> pl.DataFrame:
    work = pl.col("work_ns")
    measured = [name for name in _PARTS if rows[name].null_count() < rows.height]
    compared = work
    if not rows["work_ns"].count():
        # Ranks can still differ in what was measured of them.
        compared = pl.sum_horizontal(measured) if measured else pl.col("step_ns")
    measured += ["unmeasured_ns"] if rows["unmeasured_ns"].sum() else []
    return (
        rows.join(places, on="rank", how="left")
        .join(normal.select("rank", normal_work_ns=work), on="rank", how="left")
        .with_columns(
            excess_ns=compared - compared.quantile(0.5, "lower").over("stage").cast(pl.Int64)
        )
        .select(
            *("rank", "host", "gpu", "stage", "work_ns", "excess_ns", "normal_work_ns"),
            *("wait_ns", *measured),
        )
        .sort("excess_ns", "rank", descending=[True, False], nulls_last=True)
    )


def _waits(job: StoredJob, rows: pl.DataFrame, places: pl.DataFrame) -> pl.DataFrame:
    """For each late rank and communicator: who waited, and how long on average."""
    if job.files("collectives") and rows.height:
        members = job.read("collectives", steps=(rows["step"][0],) * 2).drop_nulls(
            ["seq", "wait_ns"]
        )
        # Waiting that compute overlaps costs nothing.
        members = members.select(
            *("rank", "comm", "seq", "op"),
            earliness="wait_ns",
            wait_ns=pl.min_horizontal("wait_ns", "exposed_ns"),
        )
    else:
        # Without collectives, the ranks of a stage meet once, at the end of the step.
        work = pl.col("work_ns")
        early = (work.max() - work).over("stage")
        members = rows.drop_nulls("work_ns").join(places, on="rank", how="left")
        members = members.select(
            "rank",
            comm=pl.lit(None, pl.String),
            seq="stage",
            op=pl.lit(None, pl.String),
            earliness=early,
            wait_ns=pl.col("wait_ns").fill_null(early),
        )
    late = pl.col("rank").sort_by("earliness", "rank").first().over("comm", "seq")
    waiting = members.with_columns(late_rank=late).filter(
        pl.col("wait_ns") > 0, pl.col("rank") != pl.col("late_rank")
    )
    return waiting.group_by("late_rank", "comm", "op").agg(
        operations=pl.col("seq").n_unique().cast(pl.Int64),
        waiting_ranks=pl.col("rank").unique().sort(),
        wait_ns=(pl.col("wait_ns").sum() // pl.col("rank").n_unique()).cast(pl.Int64),
    )


def _against(waits: pl.DataFrame, normal: pl.DataFrame) -> pl.DataFrame:
    keys = ["late_rank", "comm", "op"]
    both = waits.join(
        normal.select(*keys, normal_wait_ns="wait_ns"), on=keys, how="left", nulls_equal=True
    )
    both = both.sort("wait_ns", *keys, descending=[True, False, False, False])
    return both.select(_WAITS.names()).cast(_WAITS)


def _warnings(
    job: StoredJob,
    rows: pl.DataFrame,
    span: Span | None,
    hosted: pl.DataFrame,
    telemetry: pl.DataFrame,
) -> list[str]:
    warnings = [note] if (note := expiry_note(job)) else []
    absent = job.info.ranks_seen + len(job.info.missing_ranks) - rows.height
    if absent > 0:
        warnings.append(
            f"Ranks with no record of this step: {absent:,}. The late rank may be one of them"
        )
    if unmeasured := rows["unmeasured_ns"].sum():
        share = percent(float(unmeasured) / float(rows["step_ns"].sum()))
        warnings.append(f"{share} of this step is unmeasured: it may be work or waiting")
    if span is None:
        warnings.append(
            "The input has no wall clock times, so telemetry cannot be matched to this step"
        )
    elif hosted.is_empty():
        warnings.append(
            "The input names no hosts, so telemetry cannot be matched to its ranks; name "
            "them with --hosts"
        )
    elif telemetry.is_empty():
        warnings.append(
            "No telemetry covers this step. That is no evidence of health: a hardware "
            "fault would not have been seen"
        )
    return warnings
