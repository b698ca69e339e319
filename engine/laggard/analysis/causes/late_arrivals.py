"""A rank that reaches nearly every collective last because its host falls behind.

In a job that is bound by launching kernels, every device idles between them, and the late rank's
extra idle time is lost in that noise. The order of arrival still shows it.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from laggard.analysis.causes import statistics
from laggard.analysis.causes.actions import action_for
from laggard.analysis.causes.case import Case, Peers, Suspicion
from laggard.analysis.replay.profile import Part, column_medians, median, row_medians
from laggard.analysis.step_matrix import read_steps
from laggard.lake.sqltext import literal
from laggard.timeline.columns import Floats
from laggard.units import duration, ranks_named

_FEWEST_STEPS = 3
_FEWEST_COLLECTIVES = 9
_NEARLY_ALL = 0.9
# In usual steps.
_STUCK = 20


def detect(case: Case) -> Iterator[Suspicion]:
    info, steps = case.job.info, case.profile.steps
    if info.source == "trace" and (doubt := _never_arrives(case)):
        case.doubts.append(doubt)
    usable = info.source == "trace" and "comm_ns" in info.measured and not info.missing_ranks
    if not usable or len(steps) < _FEWEST_STEPS:
        return
    work = next(read_steps(case.job, ["work_ns"], steps_per_chunk=len(steps))).values["work_ns"]
    # Time that an earlier detector has explained is no lead.
    work = work - sum(spent - case.parts[part] for part, spent in case.profile.parts.items())
    part = Part.HOST if Part.HOST in case.parts else Part.UNEXPLAINED
    for peers in case.peers(part):
        if len(peers.columns) > 1 and (
            found := _late_host(case, part, peers, work[:, peers.columns])
        ):
            yield found


def _never_arrives(case: Case) -> str:
    """A recording that ends in a wait of many steps' length has caught a hang, or its timeout."""
    profile = case.profile
    longest = float(np.fmax.reduce(profile.step_ns[-1] - profile.own[-1]))
    if len(profile.steps) < 2 or not longest > _STUCK * median(profile.step_ns[:-1]):
        return ""
    step = int(profile.steps[-1])
    rows = case.job.read("collectives", ["rank", "duration_ns"], steps=(step, step))
    waiting = rows.filter(pl.col("duration_ns") > longest / 2)["rank"].to_numpy()
    absent = np.setdiff1d(profile.workers.rank, waiting).tolist()
    without = f", and {ranks_named(absent)} did not" if absent else ""
    return (
        f"The job may have hung: in its last step, {step}, ranks waited {duration(longest)} in "
        f"communication{without}. Flight recorder dumps would tell."
    )


def _late_host(case: Case, part: Part, peers: Peers, work: Floats) -> Suspicion | None:
    late = int(np.argmax(np.nan_to_num(column_medians(work))))
    column, others = peers.columns[late], np.delete(peers.columns, late)
    lead = work[:, late] - np.fmax.reduce(np.delete(work, late, axis=1), axis=1)
    beyond_noise = 2 * statistics.ordinary_excess(len(peers.columns)) * case.step_ns
    if np.mean(lead > beyond_noise) < _NEARLY_ALL:
        return None
    compute = case.parts.get(Part.COMPUTE, case.nothing())
    busy, peers_busy = median(compute[:, column]), median(compute[:, others])
    (rank,) = ranks = case.ranks(np.array([column]))
    waits = (
        case.job.read("collectives", ["op", "wait_ns"], ranks=[rank])
        .filter(pl.col("op").is_in(["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]))[
            "wait_ns"
        ]
        .drop_nulls()
    )
    last = int((waits == 0).sum())
    if busy - peers_busy > median(lead) / 4 or last < max(
        _FEWEST_COLLECTIVES, _NEARLY_ALL * len(waits)
    ):
        return None
    amounts, own = case.nothing(), case.profile.own
    amounts[:, column] = np.maximum(own[:, column] - row_medians(own[:, others]), 0)
    evidence = [
        f"Rank {rank} is the last to reach {last:,} of its {len(waits):,} synchronising "
        "collectives, "
        f"and its peers wait at least {duration(median(lead))} a step longer than it does."
    ]
    if part is Part.HOST:
        evidence.append(
            f"Its device is busy for {duration(busy)} a step, against "
            f"{duration(peers_busy)} "
            "on its peers, so the delay is on the host, between kernels."
        )
    cause = "host_stall" if part is Part.HOST else "unknown"
    return Suspicion(
        cause=cause,
        saving=case.claim(part, amounts),
        affected=np.ones(len(lead), np.bool_),
        ranks=ranks,
        stage=case.stage_of(peers),
        evidence=evidence,
        sql="SELECT rank, count(*) FILTER (wait_ns = 0) AS arrived_last, count(*) AS collectives, "
        f"sum(wait_ns) / 1e6 AS wait_ms FROM collectives WHERE job = {literal(case.job.id)} "
        "AND op IN ('all_reduce', 'all_gather', 'reduce_scatter', 'all_to_all') "
        "GROUP BY rank ORDER BY arrived_last DESC",
        action=action_for(case, cause, ranks),
    )
