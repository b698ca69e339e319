"""Transfers that take too long for their size although every member has arrived."""

from collections.abc import Iterator

import numpy as np

from laggard.analysis.causes import statistics
from laggard.analysis.causes.case import Case, Suspicion
from laggard.analysis.causes.evidence import steps_named
from laggard.analysis.causes.slow_periods import lasting_rise
from laggard.analysis.replay.model import Link, Transfers
from laggard.analysis.replay.profile import median, of_ranks
from laggard.lake.sqltext import literal
from laggard.timeline.columns import Floats, Mask
from laggard.timeline.communicators import INFERRED
from laggard.units import duration, listed

# Healthy links differ by less than this.
_SLOW = 1.4
# Single slow steps count if they are this share of a step longer, and there are this many.
_BURST = 0.2
_FEWEST_BURSTS = 3
_MOST_LINKS = 256


def detect(case: Case) -> Iterator[Suspicion]:
    transfers = case.model.transfers()
    excess = transfers.actual - transfers.usual
    often = np.count_nonzero(excess >= case.least_ns, axis=0)
    candidates = np.flatnonzero((often >= 2) | (len(often) == 1))
    slow = np.zeros(excess.shape, np.bool_)
    usual = transfers.usual.copy()
    for link in candidates[np.argsort(-often[candidates])][:_MOST_LINKS]:
        if found := _slow_steps(case, transfers, int(link)):
            slow[:, link], usual[:, link] = found
    links = np.flatnonzero(slow.any(axis=0))
    if not len(links):
        return
    transfers = Transfers(transfers.links, transfers.actual, usual)
    worst = int(links[np.argmax(np.nansum((transfers.actual - usual) * slow, axis=0)[links])])
    rows, affected = slow[:, worst], np.asarray(slow.any(axis=1))
    where = listed([_named(transfers.links[link]) for link in links])
    evidence = [
        f"In {steps_named(case, rows)}, transfers on {_named(transfers.links[worst])} took "
        f"{duration(median(transfers.actual[rows, worst]))} a step after the last member had "
        f"arrived, against a usual {duration(median(usual[rows, worst]))} for their size."
    ]
    if len(links) > 1:
        evidence.append(f"{len(links):,} of {len(transfers.links):,} links are slow: {where}.")
    cause, action = (
        "network",
        f"Check the NICs, cables and switches that serve {where} for errors and congestion.",
    )
    if transfers.links[worst] == Link():
        action = "Check the NICs, cables and switches of the job's hosts for errors and congestion."
    if transfers.links[worst] == Link() and _like_clockwork(affected):
        evidence.append(
            "They recur at a fixed interval, as they would with gradient accumulation or "
            "evaluation."
        )
        cause, action = "unknown", "Check whether those steps are meant to communicate more."
    if "comm_ns" not in case.job.info.measured:
        extra = duration(median((transfers.actual - usual)[rows, worst]))
        evidence = [
            f"In {steps_named(case, rows)}, steps took {extra} longer in none of the parts "
            "recorded."
        ]
        cause, action = "unknown", "Record wait_time and gc_time, to tell the network from a pause."
    yield Suspicion(
        cause=cause,
        episodic=2 * np.count_nonzero(np.diff(np.flatnonzero(affected)) > 1) > affected.sum(),
        saving=case.model.transfer_saving(slow, transfers),
        affected=affected,
        link=transfers.links[worst],
        evidence=evidence,
        sql=_sql(case, transfers.links[worst], rows),
        action=action,
    )


def _slow_steps(case: Case, transfers: Transfers, link: int) -> tuple[Mask, Floats] | None:
    """Slow against like links, or else against its own past."""
    actual, usual = transfers.actual[:, link], transfers.usual[:, link]
    least = max(case.least_ns, (_SLOW - 1) * median(usual))
    # An inferred communicator may lack a member, and then its waiting passes for transfer.
    if len(transfers.links) > 1 and not (transfers.links[link].comm or "").startswith(INFERRED):
        fewest = max(case.fewest_steps, 2)
        if run := statistics.rise_over_usual(actual - usual, 0.0, least, fewest):
            return case.rows(*run), usual
    # A step that lost an event, or has an extra collective, must not set the level.
    extra = usual - median(usual)
    if transfers.links[link] == Link():
        return _slow_in_a_table(case, actual, extra)
    series = actual - extra
    if rise := lasting_rise(case, transfers.links[link], series, case.least_ns):
        rows, level = rise
        if median(series[rows]) >= _SLOW * level:
            return rows, level + extra
    return _bursts(case, series, extra)


def _slow_in_a_table(case: Case, actual: Floats, extra: Floats) -> tuple[Mask, Floats] | None:
    """A late rank hides part of a step's transfer, and a pause after it moves the next one's."""
    calm = ~(case.disturbed | np.append(False, case.disturbed[:-1]))
    series = actual - extra
    if rise := lasting_rise(case, Link(), series, case.least_ns, calm):
        rows, level = rise
        if calm[rows].mean() >= 0.5 or _rises_over_like_steps(case, actual, rows, level):
            return rows, level + extra
    return _bursts(case, np.where(calm, series, np.nan), extra) if calm.mean() >= 0.5 else None


def _rises_over_like_steps(case: Case, series: Floats, rows: Mask, level: float) -> bool:
    """Other faults move a step table's transfers too, so compare steps that they hit as hard."""
    raised, like = median(series[rows]), ~rows & case.warm
    for columns in case.profile.workers.stages.values():
        slowest = np.fmax.reduce(of_ranks(case.profile.own, columns), axis=1)
        like &= np.abs(slowest - median(slowest[rows])) < (raised - level) / 2
    if like.sum() < case.fewest_steps:
        return False
    lasts = rows.sum() >= 3 * case.fewest_steps or raised >= 2 * level
    return bool(lasts and raised - median(series[like]) > (raised - level) / 2)


def _bursts(case: Case, series: Floats, extra: Floats) -> tuple[Mask, Floats] | None:
    level = median(series)
    far_out = max(6 * statistics.noise_below(series), _BURST * case.step_ns, (_SLOW - 1) * level)
    rows = case.warm & (series > level + far_out)
    return (rows, level + extra) if rows.sum() >= _FEWEST_BURSTS else None


def _like_clockwork(affected: Mask) -> bool:
    gaps = np.diff(np.flatnonzero(affected))
    return len(gaps) > 1 and gaps.min() == gaps.max() > 1


def _named(link: Link) -> str:
    if link.pair is not None:
        return f"the link between ranks {link.pair[0]} and {link.pair[1]}"
    return "the network" if link.comm is None else f"communicator {link.comm}"


def _sql(case: Case, link: Link, rows: Mask) -> str:
    job = f"job = {literal(case.job.id)}"
    if link == Link():
        first, last = case.span(np.ones_like(rows))
        return (
            f"SELECT step, min(step_ns - work_ns) / 1e6 AS beyond_work_ms FROM steps WHERE {job} "
            f"AND step BETWEEN {first} AND {last} GROUP BY step ORDER BY step"
        )
    first, last = case.span(rows)
    return (
        "SELECT comm, least(rank, peer) * sign(peer + 1) AS one, greatest(rank, peer) * sign(peer "
        "+ 1) AS other, "
        f"step BETWEEN {first} AND {last} AS in_slow_steps, "
        "sum(transfer_ns) / count(DISTINCT (rank, step)) / 1e6 AS transfer_ms_a_step "
        f"FROM collectives WHERE {job} GROUP BY ALL ORDER BY transfer_ms_a_step DESC NULLS LAST"
    )
