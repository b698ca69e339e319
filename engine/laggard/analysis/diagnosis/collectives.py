"""Who is late in a recording of collectives alone, such as Inspector logs.

A rank's own time is whatever it does not spend in communication, over all its communicators. That
clears a rank that is late to one collective only because it waited in another.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.accounts import Account
from laggard.analysis.diagnosis.causes.cause import PLACE
from laggard.analysis.diagnosis.collective_sums import SLICES, summarise
from laggard.analysis.diagnosis.excess.lasting import LateRanks, Search, find_late_ranks
from laggard.analysis.diagnosis.excess.shapes import Doubt
from laggard.analysis.diagnosis.excess.statistics import Peers
from laggard.analysis.diagnosis.readings import Reading
from laggard.analysis.replay.profile import median
from laggard.lake import StoredJob
from laggard.lake.sqltext import literal
from laggard.timeline.columns import Floats
from laggard.units import duration, ranks_named

_STREAM = ["rank", "comm", "op"]
_QUOTED = 3
_LIMITS = (
    "These logs hold collectives only: a wait counts as lost time even if compute overlaps it, "
    "and the cause of lateness cannot be told."
)
_NO_PERIOD = (
    "The logs do not say how much time they cover, so lateness cannot be priced; set "
    "NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS or NCCL_INSPECTOR_DUMP_VERBOSE=1."
)


def read_collectives(job: StoredJob, min_loss: float) -> Reading:
    slices, timed = summarise(job)
    streams = slices.group_by(*_STREAM, "size", "per_ns").agg(pl.exclude("slice").sum())
    total = float((job.info.end_ns or 0) - (job.info.start_ns or 0)) if timed else 0.0
    lost, late_ranks = np.zeros(SLICES), list[int]()
    spread = 0.0
    for ranks, late in _late_groups(slices, streams, min_loss):
        lost = np.maximum(lost, late.excess * late.rows(SLICES))
        late_ranks, spread = late_ranks + ranks, max(spread, late.spread / late.excess)
    arrivals = _late_arrivals(streams, late_ranks)
    accounts = [_account(job, arrivals, lost, total, spread)] if arrivals.height else []
    doubts = [_NO_PERIOD] if accounts and not timed else _doubts(job, streams, min_loss)
    return Reading(
        job=job,
        min_loss=min_loss,
        accounts=accounts,
        doubts=doubts,
        warnings=[_LIMITS],
        total_ns=total,
    )


def _late_groups(
    slices: pl.DataFrame, streams: pl.DataFrame, min_loss: float
) -> Iterator[tuple[list[int], LateRanks]]:
    """Ranks are peers if they make the same kinds of call on groups of the same sizes."""
    role = pl.format("{}/{}", "op", "size").sort().str.join(",")
    roles = streams.group_by("rank").agg(role=role).sort("rank")
    own = _own_shares(slices, streams, roles["rank"])
    for _, members in roles.with_row_index().group_by("role", maintain_order=True):
        values = np.ascontiguousarray(own[:, members["index"].to_numpy()])
        search = Search(max(min_loss, thresholds.NEGLIGIBLE), median(values), roles.height, SLICES)
        for late in find_late_ranks(Peers(values), search):
            if late.beyond_chance:
                yield members["rank"].gather(late.slow).to_list(), late


def _own_shares(slices: pl.DataFrame, streams: pl.DataFrame, ranks: pl.Series) -> Floats:
    """[slice, rank]: the share of the time that a rank does not spend communicating."""
    busy = pl.col("duration_ns") / pl.col("calls") * pl.col("per_ns")
    usual = streams.select(*_STREAM, usual=busy)
    own = np.ones((SLICES, len(ranks)))
    np.subtract.at(
        own.T, ranks.search_sorted(usual["rank"]).to_numpy(), usual["usual"].to_numpy()[:, None]
    )
    # Where a slice has no record of a stream, the stream's mean stands in.
    changes = slices.join(usual, on=_STREAM).select("slice", "rank", change=busy - pl.col("usual"))
    places = changes["slice"].to_numpy(), ranks.search_sorted(changes["rank"]).to_numpy()
    np.subtract.at(own, places, changes["change"].to_numpy())
    return own


def _late_arrivals(streams: pl.DataFrame, ranks: list[int]) -> pl.DataFrame:
    """The stream that each of these ranks is latest to, if it is late to any."""
    late = streams.filter(pl.col("rank").is_in(ranks) & (pl.col("late_ns") > 0))
    late = late.filter(pl.col("samples").sum().over("rank") >= thresholds.FEWEST_TO_RULE_OUT)
    late = late.with_columns(late_ns=pl.col("late_ns") / pl.col("samples"))
    late = late.sort(pl.col("late_ns") * pl.col("per_ns"), *_STREAM, descending=True)
    return late.unique("rank", keep="first", maintain_order=True)


def _account(
    job: StoredJob, arrivals: pl.DataFrame, lost: Floats, total: float, error: float
) -> Account:
    late = set(arrivals["rank"])
    # Waits in unrecorded collectives make a culprit's closest partners look just as late.
    groups = [set(ranks) for ranks in job.read("communicators", ["ranks"])["ranks"]]
    together = [ranks for ranks in groups if len(ranks) > 1 and ranks <= late]
    culprits = sorted(late.difference(*together))
    quoted = arrivals.head(_QUOTED).select(*_STREAM, "late_ns", "samples").rows()
    evidence = [
        f"Rank {rank} reaches {op} on communicator {comm} {duration(late_ns)} after the other "
        f"members, on average over {samples:,} calls."
        for rank, comm, op, late_ns, samples in quoted
    ]
    evidence.append(
        f"Over all communicators, its peers spend {lost.max():.1%} more of the time in "
        "communication, so it is not passing on a wait of its own."
    )
    evidence += [
        f"One communicator holds {ranks_named(sorted(ranks))}, which are all late, so any one of "
        "them may be holding up the rest."
        for ranks in together[:_QUOTED]
    ]
    hosts = job.read("ranks", ["rank", "host"], ranks=culprits).sort("rank")["host"].drop_nulls()
    saved = min(float(lost.mean()), 0.99) * total
    margin = (error + thresholds.ORDINARY_NOISE) * saved
    return Account(
        cause="unknown",
        confidence="likely",
        doubt=None if total else Doubt.FEW_STEPS,
        ranks=tuple(culprits),
        involved=tuple(sorted(late)),
        hosts=tuple(dict.fromkeys(hosts)),
        pattern="persistent" if lost[-thresholds.FEWEST_STEPS :].any() else "transient",
        cost=(saved, max(saved - 2 * margin, 0), saved + margin),
        evidence=tuple(evidence),
        sql=(
            "SELECT rank, count(*) AS calls, avg(duration_ns) / 1e6 AS mean_ms, "
            f"avg(wait_ns) / 1e6 AS mean_wait_ms FROM collectives WHERE job = {literal(job.id)} "
            f"AND comm = {literal(quoted[0][1])} AND op = {literal(quoted[0][2])} "
            "GROUP BY rank ORDER BY mean_ms"
        ),
        advice=f"Profile {PLACE} beside a peer for a few steps, to tell a slow GPU from slow input "
        "or a busy host.",
    )


def _doubts(job: StoredJob, streams: pl.DataFrame, min_loss: float) -> list[str]:
    if job.info.missing_ranks:
        return [f"{ranks_named(job.info.missing_ranks).capitalize()} left no log, and may be late."]
    waiting = (pl.col("wait_ns") / pl.col("samples") * pl.col("per_ns")).fill_nan(0)
    ranks = streams.group_by("rank").agg(pl.sum("samples"), waiting=waiting.sum())
    if (ranks["samples"] >= thresholds.FEWEST_TO_RULE_OUT).sum() < job.info.ranks_seen:
        return [
            "Too few collectives were recorded on several ranks at once; collect every process's "
            "log for longer, with NCCL 2.30 or later."
        ]
    if ranks.select(pl.median("waiting") >= min_loss).item():
        return [
            "Ranks wait for each other, but no one of them is steadily late; profiler traces or a "
            "step table would show why."
        ]
    return []
