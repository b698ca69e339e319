"""Lateness as charts show it: a rank's work in a step, less the median of its peers'."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from laggard import kernels
from laggard.lake import StoredJob

Floats = NDArray[np.float64]
PeerGroups = list[NDArray[np.intp] | slice]


def work_column(job: StoredJob) -> str:
    """An op log leaves some waits unlogged, and they would pass for work."""
    return "compute_ns" if job.history_kind == "op_log" else "work_ns"


def work_is_measured(job: StoredJob) -> bool:
    """Whether the input tells a rank's own time from its waiting."""
    return not {"comm_ns", "compute_ns"}.isdisjoint(job.info.measured)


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
    work = ranks.join(rows, on="rank", how="left", maintain_order="left")[work_column(job)]
    late = lateness(work.cast(pl.Float64).to_numpy()[None], peer_groups(ranks, within_stage))
    by_rank = ranks.with_columns(late_ns=pl.Series(late[0], nan_to_null=True))
    return rows.join(by_rank, on="rank").sort(
        "late_ns", "rank", descending=[True, False], nulls_last=True
    )
