"""Keeps time that the input does not account for from passing as work, waiting or idling."""

from dataclasses import dataclass

import polars as pl

from laggard.analysis.diagnosis.checks import check_steps, columns_to_read
from laggard.analysis.replay.profile import TABLE_PARTS, Part, Workers
from laggard.analysis.step_matrix import read_steps
from laggard.lake import StoredJob

_CELLS_CHECKED, _FEWEST_CHECKED = 2**17, 32


@dataclass(frozen=True)
class Credible:
    """What the diagnosis's checks leave of a recording's steps."""

    # False without a compute column, or with one that holds the waiting.
    compute: bool
    # Whether a rank's own time can be told from its waiting.
    waiting: bool


def credible(job: StoredJob, steps: tuple[int, int] | None = None) -> Credible:
    """Goes by the first steps of the range, since one program writes all of a table."""
    if job.history_kind in ("trace", "op_log"):
        # These are checked as they are ingested.
        return Credible("compute_ns" in job.info.measured, "comm_ns" in job.info.measured)
    workers = Workers.of(job)
    size = max(_CELLS_CHECKED // max(len(workers.rank), 1), _FEWEST_CHECKED)
    matrix = next(read_steps(job, columns_to_read(job), steps_per_chunk=size, steps=steps), None)
    if matrix is None:
        return Credible(False, False)
    checked = check_steps(job, matrix, workers)
    return Credible(Part.COMPUTE in checked.profile.parts, checked.tells_waiting)


def as_measured(job: StoredJob, rows: pl.DataFrame) -> pl.DataFrame:
    """Rows of `steps`, with `unmeasured_ns` added and the times that cannot be believed null."""
    first, last = rows.select(pl.min("step"), last=pl.max("step")).row(0)
    around = None if first is None else (first - _FEWEST_CHECKED, last + _FEWEST_CHECKED)
    believed = credible(job, around)
    rows = rows.with_columns(
        pl.when(believed.compute).then("compute_ns"),
        *(pl.when(believed.waiting).then(name) for name in ("comm_ns", "wait_ns")),
    )
    given = pl.any_horizontal(pl.col("comm_ns", "compute_ns").is_not_null())
    told = given & pl.col("work_ns").is_not_null() & believed.waiting
    rest = pl.col("step_ns") - pl.sum_horizontal(*map(str, TABLE_PARTS))
    return rows.with_columns(
        work_ns=pl.when(told).then("work_ns"),
        unmeasured_ns=pl.when(told).then(0).otherwise(rest.clip(0)),
    )
