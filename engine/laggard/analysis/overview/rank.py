"""One rank's operators and Python lines, beside those of its peers."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from laggard.analysis.diagnosis.operators import compare_by_name
from laggard.analysis.diagnosis.results import Diagnosis, Frame, Operator
from laggard.analysis.operators import extra_frames, extra_host_operators
from laggard.analysis.overview.job import culprits
from laggard.analysis.views import profiles
from laggard.lake import StoredJob

_MOST_PEERS = 32
_MOST_STEPS = 32
_OPERATORS_SHOWN = 25


@dataclass(frozen=True)
class RankProfile:
    steps: list[int]
    peers: list[int]
    # Kernels and copies as `compare_by_name` gives them, most extra time first.
    operators: pl.DataFrame
    host_operators: list[Operator]
    frames: list[Frame]


def rank_profile(job: StoredJob, diagnosis: Diagnosis, rank: int) -> RankProfile | None:
    """From the latest attempt that shows it slow, or else the latest. None if none was profiled."""
    seen = [(trace, _measured_steps(trace, rank)) for trace in profiles(job)]
    slow = [(trace, _slow_steps(steps, diagnosis, rank)) for trace, steps in seen]
    found = [(trace, steps) for trace, steps in [*seen, *slow] if len(steps)]
    if not found:
        return None
    trace, steps = found[-1][0], found[-1][1].tail(_MOST_STEPS).to_list()
    peers, chosen = _peers(trace, rank, culprits(diagnosis)), np.array(steps, np.int64)
    return RankProfile(
        steps,
        peers,
        _operators(trace, rank, peers, steps),
        extra_host_operators(trace, [rank], peers, chosen, chosen),
        extra_frames(trace, [rank], peers, chosen, chosen),
    )


def _measured_steps(trace: StoredJob, rank: int) -> pl.Series:
    return trace.read("steps", ["step", "work_ns"], ranks=[rank]).drop_nulls()["step"]


def _slow_steps(steps: pl.Series, diagnosis: Diagnosis, rank: int) -> pl.Series:
    """Those of a finding about the rank, which healthy steps would dilute."""
    for finding in diagnosis.findings:
        if rank in finding.ranks and None not in (finding.first_step, finding.last_step):
            during = steps.filter(steps.is_between(finding.first_step, finding.last_step))
            if len(during):
                return during
    return steps.clear()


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
    def calls(ranks: list[int]) -> pl.DataFrame:
        span = steps[0], steps[-1]
        rows = pl.concat(trace.read(t, steps=span, ranks=ranks) for t in ("kernels", "copies"))
        # A step whose records are lost would make its operators look quick.
        measured = trace.read("steps", ["rank", "step", "work_ns"], steps=span, ranks=ranks)
        kept = measured.drop_nulls().filter(pl.col("step").is_in(steps))
        return rows.join(kept, on=["rank", "step"], how="semi")

    compared = compare_by_name(calls([rank]), calls(peers))
    return compared.sort("extra_ns", "name", descending=[True, False]).head(_OPERATORS_SHOWN)
