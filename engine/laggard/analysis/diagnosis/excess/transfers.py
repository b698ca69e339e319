"""Transfers that take too long for their size although every member has arrived."""

import numpy as np

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.diagnosis.excess import periods, spikes, statistics
from laggard.analysis.diagnosis.excess.job_wide import raised_level
from laggard.analysis.diagnosis.excess.shapes import Cells, Doubt, Excess, Sample, Shape, SlowLinks
from laggard.analysis.diagnosis.excess.unclaimed import Unclaimed
from laggard.analysis.replay.model import Link, Transfers
from laggard.analysis.replay.profile import median, of_ranks
from laggard.timeline.columns import Floats, Integers, Mask
from laggard.timeline.communicators import INFERRED

_MOST_LINKS = 256

# The slow steps of a link, and its usual time in every step.
_Slow = tuple[Mask, Floats] | None


def slow_transfers(left: Unclaimed) -> list[Excess]:
    evidence, transfers = left.evidence, left.evidence.transfers
    often = np.count_nonzero(transfers.actual - transfers.usual >= evidence.least_ns, axis=0)
    candidates = np.flatnonzero((often >= min(2, len(transfers.actual))) | (len(often) == 1))
    slow, usual = np.zeros(transfers.actual.shape, np.bool_), transfers.usual.copy()
    for link in candidates[np.argsort(-often[candidates])][:_MOST_LINKS]:
        if found := _slow_steps(left, int(link)):
            slow[:, link], usual[:, link] = found
    links = np.flatnonzero(slow.any(axis=0))
    if not len(links):
        return []
    links = links[np.argsort(-np.nansum((transfers.actual - usual) * slow, axis=0)[links])]
    named, worst = [transfers.links[link] for link in links], slow[:, links[0]]
    rows, members = np.asarray(slow.any(axis=1)), _members(evidence, named)
    excess = Excess(
        shape=Shape.TRANSFER,
        part=None,
        cells=Cells.of(np.zeros((0, 0))),
        slow=Sample(members, rows),
        sound=Sample(members, ~rows),
        level_ns=median(transfers.actual[worst, links[0]]),
        usual_ns=median(usual[worst, links[0]]),
        doubt=None if len(rows) > 1 else Doubt.FEW_STEPS,
        interval=spikes.exact_interval(evidence.profile.steps, rows) or _every_other(rows),
        links=SlowLinks(named, slow, Transfers(transfers.links, transfers.actual, usual)),
    )
    return [excess]


def _every_other(rows: Mask) -> int | None:
    gaps = np.diff(np.flatnonzero(rows))
    return 2 if len(gaps) > 1 and (gaps == 2).all() else None


def _members(evidence: Evidence, links: list[Link]) -> Integers:
    """The columns of the ranks on these links; none for the network as a whole."""
    groups = dict(evidence.job.read("communicators", ["comm", "ranks"]).drop_nulls().rows())
    ranks = [rank for link in links for rank in link.pair or groups.get(link.comm, ())]
    return np.flatnonzero(np.isin(evidence.profile.workers.rank, ranks))


def _slow_steps(left: Unclaimed, index: int) -> _Slow:
    """Slow against like links, or else against its own past."""
    evidence, transfers = left.evidence, left.evidence.transfers
    link, actual, usual = (
        transfers.links[index],
        transfers.actual[:, index],
        transfers.usual[:, index],
    )
    least = max(evidence.least_ns, (thresholds.SLOW_LINK - 1) * median(usual))
    # An inferred communicator may lack a member, and then its waiting passes for transfer.
    if len(transfers.links) > 1 and not (link.comm or "").startswith(INFERRED):
        rows = periods.raised_rows(actual - usual, least, evidence.fewest_steps)
        if rows.any():
            return rows, usual
    # A step that lost an event, or has an extra collective, must not set the level.
    extra = usual - median(usual)
    find = _slow_beside_other_faults if link == Link() else _slow_by_itself
    found = find(left, link, actual - extra)
    return found and (found[0], found[1] + extra)


def _slow_by_itself(left: Unclaimed, link: Link, series: Floats) -> tuple[Mask, float] | None:
    rise = raised_level(left, link, series)
    if rise and median(series[rise[0]]) >= thresholds.SLOW_LINK * rise[1]:
        return rise
    return _bursts(left.evidence, series)


def _slow_beside_other_faults(
    left: Unclaimed, link: Link, series: Floats
) -> tuple[Mask, float] | None:
    """With only a step's total, a late rank hides part of the transfer, and a pause moves it."""
    evidence = left.evidence
    calm = ~(left.disturbed | np.append(False, left.disturbed[:-1]))
    if rise := raised_level(left, link, series, calm):
        rows, level = rise
        if 2 * calm[rows].sum() >= rows.sum() or _rises_over_like_steps(evidence, series, *rise):
            return rows, level
    # No other fault moves a transfer by a whole step.
    clear = series > median(series) + evidence.step_ns
    return _bursts(evidence, np.where(calm | clear, series, median(series)))


def _rises_over_like_steps(evidence: Evidence, series: Floats, rows: Mask, level: float) -> bool:
    """Compares with steps that the other faults hit as hard."""
    raised, like = median(series[rows]), ~rows & evidence.warm
    for columns in evidence.peer_groups:
        slowest = np.fmax.reduce(of_ranks(evidence.profile.own, columns), axis=1)
        like &= np.abs(slowest - median(slowest[rows])) < (raised - level) / 2
    if like.sum() < evidence.fewest_steps:
        return False
    clear = rows.sum() >= thresholds.FEWEST_TO_RULE_OUT or raised >= 2 * level
    return bool(clear and raised - median(series[like]) > (raised - level) / 2)


def _bursts(evidence: Evidence, series: Floats) -> tuple[Mask, float] | None:
    level = median(series)
    far_out = max(
        thresholds.FAR_OUT * statistics.noise_below(series),
        thresholds.BURST * evidence.step_ns,
        (thresholds.SLOW_LINK - 1) * level,
    )
    rows = evidence.warm & (series > level + far_out)
    # One is enough if it outlasts a whole step. In the last step it may be a hang.
    long = (rows & (series > level + evidence.step_ns))[:-1].any()
    return (rows, level) if long or rows.sum() >= thresholds.FEWEST_STEPS else None
