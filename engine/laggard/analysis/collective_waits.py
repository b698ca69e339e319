"""The verdict on a job of which only collectives are known: no steps and no compute.

A rank is named on two counts. It arrives late, so its collectives are shorter than its partners'.
And it spends less time in communication as a whole than like ranks do, which clears a rank that is
late only because it waited in another communicator.
"""

import math
from typing import NamedTuple

import numpy as np
import polars as pl

from laggard.analysis.collective_summary import SLICES, summarise
from laggard.analysis.diagnosis.results import (
    DEFAULT_MIN_LOSS,
    Coverage,
    Diagnosis,
    Finding,
    Pattern,
    Verdict,
)
from laggard.lake import StoredJob
from laggard.lake.sqltext import literal
from laggard.units import duration, ranks_named

# The whole recording, then ever more recent parts, so that a new fault is not averaged away.
_WINDOWS = (0, SLICES // 2, 3 * SLICES // 4, 7 * SLICES // 8, SLICES - 1)
_FEWEST_SAMPLES = 6
_FALSE_ALARM = 0.01
_STANDARD_DEVIATIONS = 4
_MAD_TO_DEVIATION = 1.4826
_LIMITS = (
    "these logs hold collectives only: a wait counts as lost time even if compute overlaps it, "
    "and the cause of lateness cannot be told"
)
_NO_PERIOD = (
    "the logs do not say how much time they cover, so lateness cannot be priced; set "
    "NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS or NCCL_INSPECTOR_DUMP_VERBOSE=1"
)


class _Late(NamedTuple):
    """A rank's worst stream (communicator and operation) from slice `first` on."""

    rank: int
    comm: str
    op: str
    first: int
    samples: int
    late_ns: float
    # The time that like ranks spend waiting for it in the window, as a share of the window.
    share: float


def diagnose_waits(job: StoredJob, min_loss: float = DEFAULT_MIN_LOSS) -> Diagnosis:
    info = job.info
    slices, timed = summarise(job)
    members = {
        comm: set(ranks) for comm, ranks in job.read("communicators", ["comm", "ranks"]).rows()
    }
    late = _late_ranks(slices, members, min_loss)
    warnings = list(info.warnings)
    if info.missing_ranks:
        warnings.append(f"no log from {ranks_named(info.missing_ranks)}; the late one may be there")
    findings = [_finding(job, slices, late, members)] if late and timed else []
    if late and not timed:
        warnings += [_arrives_late(own) for own in late[:3]] + [_NO_PERIOD]
    doubt = None if late else _doubt(job, slices, min_loss)
    warnings += [doubt] if doubt else []
    verdict: Verdict = "inconclusive" if late or doubt or info.missing_ranks else "healthy"
    lost = findings[0].lost_fraction if findings else None
    return Diagnosis(
        job=job.id,
        verdict="straggling" if findings else verdict,
        slowdown=None if lost is None else 1 / (1 - lost),
        steps=0,
        coverage=Coverage(
            ranks_seen=info.ranks_seen,
            missing_ranks=list(info.missing_ranks),
            warnings=[*warnings, _LIMITS],
            world_size=info.world_size,
        ),
        findings=findings,
    )


def _streams(slices: pl.DataFrame, first: int) -> pl.DataFrame:
    """Means for each rank, communicator and operation, from slice `first` on."""
    samples = pl.col("samples")
    mean = pl.col("late_ns") / samples
    return (
        slices.filter(pl.col("slice") >= first)
        .group_by("rank", "comm", "op", "size", "per_ns")
        .agg(pl.col("calls", "duration_ns", "samples", "late_ns", "late_squares", "wait_ns").sum())
        .with_columns(
            late_ns=mean,
            late_variance=(pl.col("late_squares") - samples * mean**2) / (samples - 1),
            busy=pl.col("duration_ns") / pl.col("calls") * pl.col("per_ns"),
            waiting=(pl.col("wait_ns") / samples * pl.col("per_ns")).fill_nan(0),
        )
    )


def _late_ranks(slices: pl.DataFrame, members: dict[str, set[int]], min_loss: float) -> list[_Late]:
    found: dict[int, _Late] = {}
    for first in _WINDOWS:
        streams = _streams(slices, first)
        suspects = _suspects(streams, min_loss)
        if suspects.is_empty():
            continue
        totals = streams.group_by("rank").agg(
            pl.col("busy").sum(), role=pl.format("{}/{}", "op", "size").sort().str.join(",")
        )
        busy = {rank: (share, role) for rank, share, role in totals.iter_rows()}
        accused = set(suspects["rank"])
        for rank, comm, op, samples, late_ns, late_share in suspects.iter_rows():
            own, role = busy[rank]
            peers = [
                busy[p][0] for p in members[comm] - accused if p in busy and busy[p][1] == role
            ]
            share = _shortfall(own, peers)
            if share >= max(min_loss, late_share / 2):
                found.setdefault(rank, _Late(rank, comm, op, first, samples, late_ns, share))
    return sorted(found.values(), key=lambda own: (-own.share, own.rank))


def _suspects(streams: pl.DataFrame, min_loss: float) -> pl.DataFrame:
    """Streams in which a rank is late beyond chance, of ranks whose lateness could matter."""
    tests = max(1, streams.height * len(_WINDOWS))
    samples, late = pl.col("samples"), pl.col("late_ns")
    t_squared = late**2 * samples / pl.col("late_variance").clip(lower_bound=1.0)
    # Student's t as a squared normal deviate.
    z_squared = (samples - 1.5) * (t_squared / (samples - 1)).log1p()
    beyond_chance = z_squared >= 2 * math.log(tests / _FALSE_ALARM)
    return (
        streams.filter((samples >= _FEWEST_SAMPLES) & (late > 0) & beyond_chance)
        .with_columns(share=late * pl.col("per_ns"))
        .filter(pl.col("share").sum().over("rank") >= min_loss / 2)
        .sort(["share", "comm", "op"], descending=True)
        .select("rank", "comm", "op", "samples", "late_ns", "share")
    )


def _shortfall(own: float, peers: list[float]) -> float:
    """How much less time a rank spends communicating than its peers, if that stands out."""
    if not peers:
        return 0.0
    usual = float(np.median(peers))
    spread = _MAD_TO_DEVIATION * float(np.median(np.abs(np.subtract(peers, usual))))
    return usual - own if usual - own > _STANDARD_DEVIATIONS * spread else 0.0


def _doubt(job: StoredJob, slices: pl.DataFrame, min_loss: float) -> str | None:
    """Why a job with no late rank cannot be called healthy, if it cannot."""
    samples = slices.group_by("rank").agg(pl.col("samples").sum())["samples"]
    if (samples >= 2 * _FEWEST_SAMPLES).sum() < job.info.ranks_seen:
        return (
            "too few collectives were recorded on several ranks at once; collect every process's "
            "log for longer, with NCCL 2.30 or later"
        )
    ranks = _streams(slices, 0).group_by("rank").agg(pl.col("waiting").sum())
    if ranks.select(pl.col("waiting").median() >= min_loss).item():
        return (
            "ranks wait for each other, but no one of them is steadily late; profiler traces or "
            "a step table would show why"
        )
    return None


def _arrives_late(own: _Late) -> str:
    return (
        f"rank {own.rank} reaches {own.op} on communicator {own.comm} {duration(own.late_ns)} "
        f"after the other members, on average over {own.samples:,} calls"
    )


def _finding(
    job: StoredJob, slices: pl.DataFrame, late: list[_Late], members: dict[str, set[int]]
) -> Finding:
    worst, accused = late[0], {own.rank for own in late}
    # Waits in unrecorded collectives make a culprit's closest partners look just as late.
    together = [ranks for ranks in members.values() if len(ranks) > 1 and ranks <= accused]
    culprits = sorted(accused.difference(*together))
    evidence = [_arrives_late(own) for own in late[:3]]
    evidence.append(
        f"rank {worst.rank}'s peers spend {worst.share:.1%} more of that time in communication, "
        "over all communicators, so it is not passing on a wait of its own"
    )
    evidence += [
        f"{ranks_named(sorted(ranks))} share a communicator and are all late, so any one of them "
        "may be holding up the rest"
        for ranks in together[:3]
    ]
    lost, pattern = _extent(slices, worst)
    info = job.info
    hours = ((info.end_ns or 0) - (info.start_ns or 0)) / 3.6e12
    hosts = job.read("ranks").filter(pl.col("rank").is_in(culprits))["host"]
    return Finding(
        cause="unknown",
        ranks=culprits,
        hosts=sorted(set(hosts.drop_nulls())),
        pattern=pattern,
        first_step=None,
        last_step=None,
        lost_fraction=lost,
        lost_gpu_hours=lost * hours * info.world_size,
        evidence=evidence,
        sql=(
            "SELECT rank, count(*) AS calls, avg(duration_ns) / 1e6 AS mean_ms, "
            f"avg(wait_ns) / 1e6 AS mean_wait_ms FROM collectives WHERE job = {literal(job.id)} "
            f"AND comm = {literal(worst.comm)} AND op = {literal(worst.op)} "
            "GROUP BY rank ORDER BY mean_ms"
        ),
        action=(
            f"Profile {ranks_named(culprits or sorted(accused))} beside a peer for a few steps, to "
            "tell a slow GPU from slow input or a busy host, before draining anything."
        ),
    )


def _extent(slices: pl.DataFrame, own: _Late) -> tuple[float, Pattern]:
    """The share of the whole recording that is lost, and whether the loss goes on."""
    stream = slices.filter(rank=own.rank, comm=own.comm, op=own.op).sort("slice")

    def lateness(rows: pl.DataFrame) -> float:
        return float(rows["late_ns"].sum()) / max(1, int(rows["samples"].sum()))

    lost = own.share * min(1.0, max(0.0, lateness(stream)) / own.late_ns)
    lost = max(lost, own.share * (1 - own.first / SLICES))
    recent = stream.filter(pl.col("samples") > 0).tail(SLICES // 4)
    return min(lost, 0.99), "persistent" if lateness(recent) > own.late_ns / 4 else "transient"
