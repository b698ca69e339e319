"""The fleet report."""

from dataclasses import dataclass

import polars as pl

from laggard.result import Result


@dataclass(frozen=True)
class BrokenJob(Result):
    """A job that could not be analysed, and so counts in no total."""

    job: str
    error: str


@dataclass(frozen=True, kw_only=True)
class Period(Result):
    """Totals over a stretch of time. A job that reaches outside it counts with its part inside."""

    start_ns: int
    end_ns: int
    jobs: int
    # Jobs by verdict. Only healthy and straggling ones enter the figures below.
    verdicts: dict[str, int]
    gpu_hours: float
    lost_gpu_hours: float
    waste_fraction: float | None
    # Jobs that are at least 10% slow.
    slow_jobs: int
    slow_job_share: float | None
    lost_gpu_hours_by_cause: dict[str, float]
    # Time that may be work or waiting, in jobs of any verdict. It is neither lost nor productive.
    unmeasured_gpu_hours: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Fleet(Result):
    """What stragglers cost across jobs, and which machines are behind it."""

    period: Period
    # The period of the same length just before; None when there is no start to go back from.
    previous: Period | None
    # Columns start_ns, end_ns, gpu_hours, lost_gpu_hours and waste_fraction.
    trend: pl.DataFrame
    # A row for each job of the period: hung jobs first, then by GPU-hours lost.
    jobs: pl.DataFrame
    # Hosts that were slow in two or more jobs of the period.
    repeat_offenders: pl.DataFrame
    # Hosts by state at the end of the period, those that are not healthy, and what changed in it.
    node_states: dict[str, int]
    unhealthy_nodes: pl.DataFrame
    node_changes: pl.DataFrame
    broken_jobs: list[BrokenJob]
    jobs_outside_period: int
    # Jobs of the period that have no wall clock, and count from when they were ingested.
    undated_jobs: int
    # Jobs, of any period, on which this run had work to do.
    jobs_analysed: int

    def worst_jobs(self, count: int = 10) -> pl.DataFrame:
        troubled = (pl.col("verdict") == "hung") | (pl.col("lost_gpu_hours") > 0)
        return self.jobs.filter(troubled).head(count)
