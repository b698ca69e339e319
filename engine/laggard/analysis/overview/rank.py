"""One rank's operators and Python lines, beside those of its peers."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from laggard.analysis.diagnosis.results import Diagnosis, Frame, Operator
from laggard.analysis.operators import extra_frames, extra_host_operators
from laggard.analysis.overview.job import culprits
from laggard.lake import StoredJob

_MOST_PEERS = 32
_MOST_STEPS = 32
_OPERATORS_SHOWN = 25


@dataclass(frozen=True)
class RankProfile:
    steps: list[int]
    peers: list[int]
    # Kernels and copies by name, most extra time first: own_ns a step, the peers' median peers_ns,
    # ratio and extra_ns. Without peers those three are null, and the longest comes first.
    operators: pl.DataFrame
    host_operators: list[Operator]
    frames: list[Frame]


def rank_profile(job: StoredJob, diagnosis: Diagnosis, rank: int) -> RankProfile | None:
    """None if no profile holds a measured step of the rank."""
    trace = job.recording("trace")
    if trace is None:
        return None
    measured = trace.read("steps", ["step", "work_ns"], ranks=[rank]).drop_nulls()["step"]
    steps = _slow_steps(measured, diagnosis, rank).tail(_MOST_STEPS).to_list()
    if not steps:
        return None
    peers, chosen = _peers(trace, rank, culprits(diagnosis)), np.array(steps, np.int64)
    return RankProfile(
        steps,
        peers,
        _operators(trace, rank, peers, steps),
        extra_host_operators(trace, [rank], peers, chosen, chosen),
        extra_frames(trace, [rank], peers, chosen, chosen),
    )


def _slow_steps(steps: pl.Series, diagnosis: Diagnosis, rank: int) -> pl.Series:
    """Those of a finding about the rank, which healthy steps would dilute; else all."""
    for finding in diagnosis.findings:
        if rank in finding.ranks and None not in (finding.first_step, finding.last_step):
            during = steps.filter(steps.is_between(finding.first_step, finding.last_step))
            if len(during):
                return during
    return steps


def _peers(trace: StoredJob, rank: int, blamed: list[int]) -> list[int]:
    """Ranks of its stage, leaving out culprits unless there are no others."""
    ranks = trace.read("ranks", ["rank", "stage"]).sort("rank")
    stage = ranks.filter(rank=rank)["stage"][0]
    peers = ranks.filter(pl.col("stage").eq_missing(stage), pl.col("rank") != rank)["rank"]
    sound = peers.filter(~peers.is_in(blamed))
    chosen = sound if len(sound) else peers
    # An odd stride does not keep to one position within the hosts.
    return chosen.gather_every(len(chosen) // _MOST_PEERS | 1).to_list()


def _operators(trace: StoredJob, rank: int, peers: list[int], steps: list[int]) -> pl.DataFrame:
    def read(table: str, column: str, *more: str) -> pl.DataFrame:
        rows = trace.read(
            table,
            ["rank", "step", column, *more],
            steps=(steps[0], steps[-1]),
            ranks=[rank, *peers],
        )
        return rows.filter(pl.col("step").is_in(steps))

    cells = read("steps", "work_ns").drop_nulls().select("rank", "step")
    counts = cells.group_by("rank").len()
    calls = pl.concat(read(table, "total_ns", "name") for table in ("kernels", "copies"))
    totals = calls.join(cells, on=["rank", "step"]).group_by("rank", "name").agg(pl.sum("total_ns"))
    # An operator that a rank never runs takes it no time.
    every = counts.join(totals.select("name").unique(), how="cross")
    each = pl.col("total_ns").fill_null(0) / pl.col("len")
    own, others = pl.col("own_ns"), pl.col("peers_ns")
    return (
        every.join(totals, on=["rank", "name"], how="left")
        .group_by("name")
        .agg(
            own_ns=each.filter(pl.col("rank") == rank).sum(),
            peers_ns=each.filter(pl.col("rank") != rank).median(),
        )
        .filter(own > 0)
        .with_columns(ratio=pl.when(others > 0).then(own / others), extra_ns=own - others)
        .sort("extra_ns", "own_ns", "name", descending=[True, True, False])
        .head(_OPERATORS_SHOWN)
    )
