"""Lateness as charts show it: a rank's work in a step, less the median of its peers'."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from laggard import kernels
from laggard.analysis.diagnosis.results import Diagnosis
from laggard.lake import StoredJob

Floats = NDArray[np.float64]
PeerGroups = list[NDArray[np.intp] | slice]

_TELL_WORK = ("comm_ns", "compute_ns")
_PAUSES = ("dataload_ns", "gc_ns", "checkpoint_ns")


def doubted_columns(job: StoredJob, diagnosis: Diagnosis) -> frozenset[str]:
    """The columns of a step table that the diagnosis did not believe, and so did not count."""
    shares = diagnosis.time_shares
    if job.history_kind != "step_table" or not shares:
        return frozenset()
    counted = {
        "compute_ns": "compute" in shares,
        "comm_ns": not shares.keys().isdisjoint(("waiting", "transfer")),
    }
    return frozenset(name for name in counted if name in job.info.measured and not counted[name])


def work_is_measured(job: StoredJob, doubted: frozenset[str]) -> bool:
    return any(name in job.info.measured and name not in doubted for name in _TELL_WORK)


def work_columns(job: StoredJob, doubted: frozenset[str]) -> list[str]:
    """The columns that add up to what is known of a rank's own time."""
    if job.history_kind == "op_log":
        # It leaves some waits unlogged, and they would pass for work.
        return ["compute_ns"]
    measured = [name for name in job.info.measured if name not in doubted]
    if not doubted or "comm_ns" in measured or job.history_kind != "step_table":
        return ["work_ns"]
    return [name for name in measured if name in ("compute_ns", *_PAUSES)] or ["step_ns"]


def believed(job: StoredJob, rows: pl.DataFrame, doubted: frozenset[str]) -> pl.DataFrame:
    """Rows of `steps` without what is doubted, so that it is drawn as unmeasured."""
    if not doubted or job.history_kind != "step_table":
        return rows
    blank = [*doubted, *(["wait_ns"] if "comm_ns" in doubted else [])]
    return rows.with_columns(
        *(pl.lit(None, pl.Int64).alias(name) for name in blank), work_ns=_work(job, doubted)
    )


def _work(job: StoredJob, doubted: frozenset[str]) -> pl.Expr:
    parts = pl.col(work_columns(job, doubted))
    return pl.when(pl.any_horizontal(parts.is_not_null())).then(pl.sum_horizontal(parts))


def peer_groups(ranks: pl.DataFrame, within_stage: bool) -> PeerGroups:
    """Positions in `ranks` of each stage's members, or of the whole job."""
    stages = ranks["stage"].fill_null(-1).to_numpy()
    groups = [np.flatnonzero(stages == stage) for stage in np.unique(stages)]
    if not within_stage or len(groups) == 1 or max(map(len, groups)) == 1:
        return [slice(None)]
    return list(groups)


def lateness(work: Floats, peers: PeerGroups) -> Floats:
    """Both matrices are steps by ranks."""
    late = np.empty_like(work)
    for group in peers:
        own = np.ascontiguousarray(work[:, group])
        late[:, group] = own - kernels.skew(own, device="cpu").median[:, None]
    return late


def with_lateness(
    job: StoredJob, rows: pl.DataFrame, ranks: pl.DataFrame, within_stage: bool
) -> pl.DataFrame:
    """One step's rows with `host`, `stage` and `late_ns`, the latest rank first."""
    ranks = ranks.select("rank", "host", "stage").sort("rank")
    every = ranks.join(rows, on="rank", how="left", maintain_order="left")
    work = every.select(_work(job, frozenset())).to_series()
    late = lateness(work.cast(pl.Float64).to_numpy()[None], peer_groups(ranks, within_stage))
    by_rank = ranks.with_columns(late_ns=pl.Series(late[0], nan_to_null=True))
    return rows.join(by_rank, on="rank").sort(
        "late_ns", "rank", descending=[True, False], nulls_last=True
    )
