"""The time that a job held its GPUs, and what it did with the part outside its steps."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from laggard.analysis.aligned import on_one_clock
from laggard.analysis.correlate.periods import SECOND_NS, Intervals
from laggard.lake import StoredJob

# A recording that begins later than this step has missed training, not just start-up.
_EARLY_STEP = 20
# A job that resumes from a checkpoint logs from its first step, whatever that is numbered.
_LONGEST_RESUME_NS = 1800 * SECOND_NS


@dataclass(frozen=True)
class Gaps:
    """In GPU-nanoseconds."""

    startup: float = 0.0
    restarts: float = 0.0
    # Wall-clock nanoseconds in which steps ran outside every allocation.
    uncovered_ns: float = 0.0
    rollbacks: int = 0


def runs_of(job: StoredJob, rank: int) -> pl.DataFrame:
    """Every run of a step on one rank, kept or not: step, step_ns, start_ns and end_ns."""
    columns = ["rank", "step", "start_ns", "step_ns"]
    rows = pl.concat(job.read(table, columns, ranks=[rank]) for table in ("steps", "redone_steps"))
    rows = on_one_clock(job, rows).sort("start_ns")
    return rows.with_columns(end_ns=pl.col("start_ns") + pl.col("step_ns"))


def reached_after_rollback(runs: pl.DataFrame) -> int | None:
    """The step that the job is at, if it was rolled back and has not caught up since."""
    steps = runs["step"]
    behind = not runs["start_ns"].has_nulls() and (steps > steps[-1]).any()
    return int(steps[-1]) if behind and steps.is_duplicated().any() else None


def merged(rows: pl.DataFrame) -> Intervals:
    """The union of rows with start_ns and end_ns."""
    rows = rows.select("start_ns", "end_ns").drop_nulls().sort("start_ns")
    fresh = (pl.col("start_ns") > pl.col("end_ns").cum_max().shift()).fill_null(True).cum_sum()
    union = rows.group_by(fresh.alias("run"), maintain_order=True).agg(
        pl.col("start_ns").min(), pl.col("end_ns").max()
    )
    return Intervals(union["start_ns"].to_numpy(), union["end_ns"].to_numpy())


def gaps(job: StoredJob, runs: pl.DataFrame, held: pl.DataFrame) -> Gaps:
    """`held` has start_ns, end_ns and gpus, one row for each allocation."""
    runs = runs.drop_nulls("start_ns")
    if runs.is_empty():
        return Gaps()
    between = runs.select(
        start_ns=pl.col("end_ns").shift(), end_ns="start_ns", advance=pl.col("step").diff()
    ).drop_nulls()
    # The step numbers continue, but the scheduler started a new attempt in between.
    starts = np.sort(held["start_ns"].to_numpy())
    relaunched = np.searchsorted(starts, between["end_ns"].to_numpy(), "right") > np.searchsorted(
        starts, between["start_ns"].to_numpy(), "right"
    )
    rolled_back = pl.col("advance") <= 0
    stops = between.filter(rolled_back | ((pl.col("advance") == 1) & pl.Series(relaunched)))
    stepping = merged(runs)
    covered = merged(held).overlap(stepping.starts, stepping.ends).sum()
    startup, false_starts = _before_first_step(job, runs, held)
    return Gaps(
        startup=startup,
        restarts=false_starts + _held_during(merged(stops.filter(_lasts())), held),
        uncovered_ns=float((stepping.ends - stepping.starts).sum() - covered),
        rollbacks=between.filter(rolled_back).height,
    )


def _before_first_step(
    job: StoredJob, runs: pl.DataFrame, held: pl.DataFrame
) -> tuple[float, float]:
    """Start-up, and attempts that ended before they reached a step."""
    first_step, began = runs.select("step", "start_ns").row(0)
    lead = (began - pl.col("start_ns")).clip(0).cast(pl.Float64)
    running, over = held.filter(pl.col("end_ns") > began), held.filter(pl.col("end_ns") <= began)
    if first_step > _EARLY_STEP:
        # A table or a log records the whole of an attempt, and a profile only a few steps.
        resumed = job.history_kind in ("step_table", "training_log")
        running = running.filter(lead <= _LONGEST_RESUME_NS) if resumed else running.clear()
        return float(running.select((lead * pl.col("gpus")).sum()).item()), 0.0
    unrecorded = max(first_step - 1, 0) * float(np.median(runs["step_ns"].to_numpy()))
    startup = running.select(((lead - unrecorded).clip(0) * pl.col("gpus")).sum()).item()
    return float(startup), gpu_time(over)


def gpu_time(held: pl.DataFrame) -> float:
    length = (pl.col("end_ns") - pl.col("start_ns")).cast(pl.Float64)
    return float(held.select((length * pl.col("gpus")).sum()).item())


def _held_during(intervals: Intervals, held: pl.DataFrame) -> float:
    overlap = intervals.overlap(held["start_ns"].to_numpy(), held["end_ns"].to_numpy())
    return float(overlap.astype(np.float64) @ held["gpus"].to_numpy())


def _lasts() -> pl.Expr:
    return pl.col("end_ns") > pl.col("start_ns")
