"""Divides the GPU-hours that a job was given into productive work and each kind of loss."""

import math
from dataclasses import dataclass

import polars as pl

from laggard import limits
from laggard.analysis.aligned import on_one_clock
from laggard.analysis.correlate.periods import SECOND_NS
from laggard.analysis.diagnosis.results import Diagnosis
from laggard.analysis.goodput.allocations import attempts, job_allocations
from laggard.analysis.goodput.energy import reported
from laggard.analysis.goodput.gaps import gaps, gpu_time, merged, reached_after_rollback, runs_of
from laggard.analysis.goodput.steps import divide_steps, divided_as_profiled, rank_totals
from laggard.errors import InputError, UsageError
from laggard.lake import StoredJob
from laggard.result import Result
from laggard.units import percent

_HOUR_NS = 3600 * SECOND_NS
# Times before 1973 count from the start of the recording, not from the epoch.
_WALL_CLOCK_NS = 10**17
NOTABLE_SHARE = 0.01
_ALWAYS_LISTED = (
    *("productive", "communication", "bubbles", "data_loading", "checkpoint"),
    *("startup", "restarts", "redone_steps", "unmeasured", "unobserved"),
)
_REDONE = """
SELECT rank, min(start_ns) AS start_ns, max(start_ns + step_ns) AS end_ns,
    sum(step_ns)::DOUBLE AS stepping
FROM (FROM redone_steps UNION ALL FROM steps WHERE step > $reached) GROUP BY rank
"""


@dataclass(frozen=True, kw_only=True)
class Goodput(Result):
    """Where a job's GPU-hours went. `gpu_hours` sums to `allocated_gpu_hours`."""

    job: str
    allocated_gpu_hours: float
    # "slurm" or "kubernetes"; "recording" if the job is taken to last as long as its steps.
    allocation: str
    # The productive share of the allocation, and of the part of it that was observed; None if no
    # work was measured.
    goodput: float | None
    observed_goodput: float | None
    # The mean of what the GPUs report, which counts waiting inside a collective as busy.
    reported_utilization: float | None
    gpu_hours: dict[str, float]
    useful_steps_per_hour: float | None
    tokens_per_hour: float | None
    restarts: int
    # None without the scheduler's record.
    node_replacements: int | None
    energy_kwh: float | None
    # The share of the allocation for which power was recorded.
    energy_coverage: float | None
    # At `price` a GPU-hour; null without one.
    price: float | None
    allocated_cost: float | None
    cost: dict[str, float] | None
    warnings: list[str]
    # The diagnosis's figure: the share of the recorded time that its findings cost.
    lost_fraction: float | None = None


def goodput(job: StoredJob, diagnosis: Diagnosis, price: float | None = None) -> Goodput:
    if price is not None and not 0 <= price < 1e12:
        raise UsageError("the price of a GPU-hour must be a number, 0 or more")
    totals = rank_totals(job)
    if not totals["stepping"].sum():
        raise InputError(job.id, "has no steps, so its GPU-hours cannot be broken down")
    runs, useful_steps = runs_of(job, totals["rank"][0]), job.info.steps
    if (reached := reached_after_rollback(runs)) is not None:
        totals = rank_totals(job, reached)
        useful_steps = totals["steps"][0]
    redone = job.sql(_REDONE, {"reached": limits.MAX_STEP if reached is None else reached})
    span = _span(job, totals, redone)
    dated = span is not None and span[0] > _WALL_CLOCK_NS
    allocations, warnings = job_allocations(job, span if dated else None)
    stepping_ns = int(runs["step_ns"].sum())
    held = _held(job, allocations, span, dated, stepping_ns)
    # A recording without wall-clock times cannot be lined up with the scheduler's times.
    outside = gaps(job, runs if span and (dated or allocations.is_empty()) else runs.clear(), held)
    if outside.uncovered_ns > max(0.01 * stepping_ns, 2 * SECOND_NS):
        warnings.append(
            "Some steps ran outside every known allocation, and their time was added to the "
            "allocated time. To include earlier attempts, ingest the output of sacct -D"
        )
    spent = divide_steps(job, totals, diagnosis)
    spent["redone_steps"] = float(redone["stepping"].sum())
    spent = {name: time * job.info.gpus_per_rank for name, time in spent.items()}
    spent |= {"startup": outside.startup if allocations.height else 0, "restarts": outside.restarts}
    allocated = max(
        gpu_time(held) + outside.uncovered_ns * job.info.world_size, sum(spent.values())
    )
    hours = _in_hours(spent, allocated)
    total, observed = sum(hours.values()), sum(hours.values()) - hours["unobserved"]
    known = hours["productive"] > 0 or not hours["unmeasured"]
    holding = merged(held)
    wall_hours = (float((holding.ends - holding.starts).sum()) + outside.uncovered_ns) / _HOUR_NS
    gpus = reported(job, held if dated else held.clear())
    relaunches, replacements = attempts(allocations)
    has_tokens = totals["tokens"].null_count() < totals.height
    return Goodput(
        job=job.id,
        allocated_gpu_hours=total,
        allocation=allocations["scheduler"][0] if allocations.height else "recording",
        goodput=hours["productive"] / total if known else None,
        observed_goodput=hours["productive"] / observed if known and observed > 0 else None,
        reported_utilization=gpus.utilization,
        gpu_hours=hours,
        useful_steps_per_hour=useful_steps / wall_hours if wall_hours else None,
        tokens_per_hour=_tokens(job, totals) / wall_hours if has_tokens and wall_hours else None,
        restarts=max(
            relaunches, outside.rollbacks, int(redone.height > 0), len(job.attempts()) - 1
        ),
        node_replacements=replacements if allocations.height else None,
        energy_kwh=None if gpus.joules is None else gpus.joules / 3.6e6,
        energy_coverage=None if gpus.joules is None else min(gpus.metered_ns / allocated, 1.0),
        price=price,
        allocated_cost=None if price is None else total * price,
        cost=None if price is None else {name: time * price for name, time in hours.items()},
        warnings=warnings + _caveats(job, diagnosis, allocations, hours["unmeasured"] / total),
        lost_fraction=diagnosis.lost_fraction,
    )


def _span(job: StoredJob, totals: pl.DataFrame, redone: pl.DataFrame) -> tuple[int, int] | None:
    """From the first step's start to the last one's end, on the reference clock."""
    ends = pl.concat(rows.select("rank", "start_ns", "end_ns") for rows in (totals, redone))
    ends = on_one_clock(job, on_one_clock(job, ends.drop_nulls()), "end_ns")
    if ends.is_empty():
        return None
    first, last = ends.select(pl.col("start_ns").min(), pl.col("end_ns").max()).row(0)
    return first, last


def _held(
    job: StoredJob,
    allocations: pl.DataFrame,
    span: tuple[int, int] | None,
    dated: bool,
    stepping_ns: int,
) -> pl.DataFrame:
    """Columns start_ns, end_ns, gpus and, where a scheduler tells them, hosts.

    An attempt that still runs ends with the recording.
    """
    world = job.info.world_size
    if allocations.is_empty():
        first, last = span or (0, stepping_ns)
        return pl.DataFrame({"start_ns": [first], "end_ns": [last], "gpus": [float(world)]})
    so_far = pl.lit(span[1]) if span and dated else pl.col("start_ns") + stepping_ns
    # Where the scheduler counts no GPUs, the job's ranks are shared among what ran at once.
    at_once = allocations.filter(
        pl.col("start_ns") < pl.col("end_ns").fill_null(2**63 - 1).min()
    ).height
    counted = pl.col("gpus").is_not_null() & (pl.col("gpus").sum() > 0)
    return allocations.select(
        "start_ns",
        "hosts",
        end_ns=pl.max_horizontal("start_ns", pl.col("end_ns").fill_null(so_far)),
        gpus=pl.when(counted).then("gpus").otherwise(world / max(at_once, 1)).cast(pl.Float64),
    )


def _in_hours(spent: dict[str, float], allocated: float) -> dict[str, float]:
    spent = spent | {"unobserved": max(allocated - math.fsum(spent.values()), 0.0)}
    causes = [name for name, time in spent.items() if time and name not in _ALWAYS_LISTED]
    return {name: spent[name] / _HOUR_NS for name in ("productive", *causes, *_ALWAYS_LISTED)}


def _tokens(job: StoredJob, totals: pl.DataFrame) -> float:
    """Every stage of a pipeline sees the same tokens, so only the largest stage total counts."""
    stages = totals.join(job.read("ranks", ["rank", "stage"]), on="rank", how="left")
    return float(stages.group_by("stage").agg(pl.sum("tokens")).select(pl.max("tokens")).item())


def _caveats(
    job: StoredJob, diagnosis: Diagnosis, allocations: pl.DataFrame, unmeasured: float
) -> list[str]:
    caveats = []
    if allocations.is_empty():
        caveats.append(
            "No scheduler record matches this job, so only its recorded time is counted; ingest "
            "sacct or kubectl output with --job to see start-up, restarts and the rest of its "
            "allocation"
        )
    elif (gpus := allocations.select(pl.max("gpus")).item() or 0) > job.info.world_size:
        caveats.append(
            f"The job held {gpus:,} GPUs, but the input covers only {job.info.world_size:,}; the "
            "time of the others counts as unobserved"
        )
    if divided_as_profiled(job):
        caveats.append(
            "The step table has no waits, so its steps are broken down in the proportions "
            "that the profile shows"
        )
    if unmeasured > NOTABLE_SHARE:
        caveats.append(
            f"{percent(unmeasured)} of the time is unmeasured and may be work or waiting; to "
            "tell which, record the job with `laggard run`, or add a wait_time column"
        )
    if diagnosis.verdict == "inconclusive":
        caveats.append("The diagnosis is inconclusive, so no time is put down to stragglers")
    if job.info.missing_ranks:
        caveats.append(
            f"Some ranks are missing from the input ({len(job.info.missing_ranks):,}), so "
            "their time counts as unobserved"
        )
    return caveats
