"""Who is late: the ranks that exceed their peers, step after step."""

import math
from dataclasses import dataclass

import numpy as np

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.excess import statistics
from laggard.analysis.diagnosis.excess.periods import Stretch, raised_stretch
from laggard.analysis.diagnosis.excess.statistics import Peers
from laggard.analysis.replay.profile import column_medians, median, robust_sigma, row_medians
from laggard.kernels.spread.runs import best_runs
from laggard.timeline.columns import Floats, Integers, Mask

# Each test reads a whole stretch of the matrix, and one finds every rank that is slow in it.
_MOST_TESTS = 24
_MOST_PEERS = 64
_MOST_ROWS = 256
# No longer stretch is a coincidence of stalls, which spares a pass over the whole window.
_LONGEST_LUCK = 64


@dataclass(frozen=True)
class Search:
    """What is looked for, in the units of the values searched."""

    # The smallest excess worth finding.
    least: float
    # A sound rank's work in a step. Sound machines differ by a share of it.
    work: float
    # All the ranks and steps that are searched, in this call or others: the tries that chance has.
    ranks: int
    steps: int


@dataclass(frozen=True)
class LateRanks:
    """Columns that are late by about as much, over the same rows."""

    slow: Integers
    sound: Integers
    first: int
    last: int
    excess: float
    # The standard deviation of a sound rank's level over these rows.
    spread: float
    # False if it is large, but too brief to rule out bad luck.
    beyond_chance: bool

    def rows(self, steps: int) -> Mask:
        return np.asarray((np.arange(steps) >= self.first) & (np.arange(steps) <= self.last))


def find_late_ranks(peers: Peers, search: Search) -> list[LateRanks]:
    """Each late rank's clearest stretch. Most ranks may be late at once."""
    ranks, fewest = peers.values.shape[1], statistics.fewest_steps(search.steps)
    baseline = _baseline(peers, search, fewest)
    if ranks < 2 or np.count_nonzero(peers.highest - baseline >= search.least) < min(fewest, 2):
        return []
    allowance = np.full(ranks, thresholds.WORTH_PRICING * search.least + peers.noise)
    score, _, _ = peers.scans.best_runs(
        baseline - peers.noise, allowance, 2 * allowance + peers.noise
    )
    found: list[LateRanks] = []
    settled = score <= 0
    for _ in range(_MOST_TESTS):
        if settled.all():
            break
        column = int(np.argmax(np.where(settled, -1, score)))
        settled[column] = True
        excess = peers.values[:, column] - baseline
        shortest = max(min(fewest, statistics.known(excess)), min(search.steps, 2))
        if stretch := raised_stretch(excess, search.least, peers.noise, shortest):
            late, cleared = _test(peers, baseline, search, column, stretch, settled)
            found += [late] if late else []
            settled[cleared] = True
    if any(late.beyond_chance for late in found):
        return found
    return _always_last(peers, search) or found


def _always_last(peers: Peers, search: Search) -> list[LateRanks]:
    """However noisy the times are, their order shows a rank that is far behind all job long."""
    steps, ranks = peers.values.shape
    if steps < max(thresholds.FEWEST_TO_RULE_OUT, thresholds.NEARLY_ALWAYS * search.steps):
        return []
    values = peers.values[statistics.sampled_rows(peers.values)]
    times_last = np.bincount(np.nan_to_num(values, nan=-np.inf).argmax(axis=1))
    column = int(times_last.argmax())
    if times_last[column] < thresholds.NEARLY_ALWAYS * len(values):
        return []
    sound = np.delete(np.arange(ranks), column)
    lead = values[:, column] - row_medians(values[:, sound])
    size = median(lead)
    chance = statistics.chance_of_at_least(int(times_last[column]), len(values), 1 / ranks)
    far = size > max(thresholds.BURST * search.work, search.least)
    if not far or chance * search.ranks > thresholds.FALSE_ALARM_LENIENT:
        return []
    spread = robust_sigma(lead) / math.sqrt(len(lead))
    return [LateRanks(np.array([column]), sound, 0, steps - 1, size, spread, beyond_chance=True)]


def _baseline(peers: Peers, search: Search, fewest: int) -> Floats:
    """A sound rank's time in each step: the median, unless that is among the slow ranks."""
    split = peers.typical - peers.among_the_fastest > max(_clear_gap(search), 2 * peers.noise)
    if np.count_nonzero(split) < fewest:
        return peers.typical
    return np.where(split, peers.among_the_fastest, peers.typical)


def _clear_gap(search: Search) -> float:
    """Blaming most ranks takes a wider gap than blaming a few does."""
    return max(thresholds.CLEAR_GAP * search.work, search.least)


def _test(
    peers: Peers, baseline: Floats, search: Search, column: int, stretch: Stretch, settled: Mask
) -> tuple[LateRanks | None, Integers]:
    """The late group that `column` is in, and the columns that need no test of their own."""
    first, last = stretch
    excess = peers.values[first : last + 1] - baseline[first : last + 1, None]
    sample = excess[statistics.sampled_rows(excess)] if len(excess) > _MOST_ROWS else excess
    level = column_medians(sample)
    # The search tried every rank and every stretch of this length.
    tries = search.ranks * max(1.0, search.steps / len(excess)) ** 2
    centre, spread = _sound_level(level, search, tries)
    explicable = spread * statistics.highest_of(tries, thresholds.FALSE_ALARM)
    above = level - centre
    size = float(above[column])
    cleared = np.flatnonzero((above <= min(size, explicable)) & (len(excess) == len(peers.values)))
    if not size > max(explicable, search.least):
        return None, cleared
    # Over few noisy steps, luck also sets sound ranks apart.
    luck = min(statistics.wander(peers.noise, len(excess)), thresholds.EXPLAINS * size)
    sound = np.flatnonzero(above <= max(explicable, luck))
    # A rank that is often the baseline itself would never seem to fall below it.
    own = excess[:, column] - row_medians(excess[:, sound[:: -(-len(sound) // _MOST_PEERS)]])
    chance = _chance_of_noise(
        own, sample[:, sound] - centre, peers.noise, thresholds.EXPLAINS * size
    )
    if chance * tries < thresholds.FALSE_ALARM and len(excess) <= _LONGEST_LUCK:
        chance = max(chance, _chance_of_stalls(peers, own, stretch, size / 2))
    unrest = max(peers.noise, min(robust_sigma(peers.typical), 2 * peers.noise))
    beyond_chance = (
        len(excess) > 1
        and chance * tries < thresholds.FALSE_ALARM
        and size > statistics.wander(unrest, statistics.known(own))
    )
    alike = (above > max(explicable, size / thresholds.ALIKE)) & (above < thresholds.ALIKE * size)
    others = _slow_in(stretch, peers, baseline + centre, np.flatnonzero(alike & ~settled), size)
    slow = np.union1d(others, [column])
    late = LateRanks(slow, sound, first, last, size, spread, beyond_chance)
    return late, np.append(cleared, slow)


def _sound_level(level: Floats, search: Search, tries: float) -> tuple[float, float]:
    """The level of a sound rank, and its standard deviation.

    It starts from the faster half, or from a smaller group that a clear gap sets apart, and admits
    every rank that fits.
    """
    known = np.sort(level[level == level])
    count, fewest = (len(known) + 1) // 2, math.ceil(thresholds.SOUND_SHARE * len(known))
    gaps = np.diff(known[fewest - 1 : count])
    if len(gaps) and 2 * gaps.max() > _clear_gap(search):
        fast = fewest + int(np.argmax(gaps))
        count = fast if median(known[fast:]) - median(known[:fast]) > _clear_gap(search) else count
    weight = thresholds.SOUND_SPREAD_WEIGHT
    assumed = weight * (thresholds.SOUND_SPREAD * search.work) ** 2
    reach = thresholds.SOUND_REACH * statistics.highest_of(tries, thresholds.FALSE_ALARM)
    while True:
        sound = known[:count]
        seen = robust_sigma(sound) if count > 16 else float(np.std(sound))
        spread = math.sqrt((assumed + count * seen**2) / (weight + count - 1) * (1 + 1 / count))
        admitted = int(np.searchsorted(known, median(sound) + reach * spread, side="right"))
        if admitted <= count:
            return median(sound), spread
        count = admitted


def _chance_of_noise(own: Floats, others: Floats, noise: float, least: float) -> float:
    """The chance that a sound rank is this far out this often, going by what the others did."""
    own, others = np.sort(own[own == own]), others[others == others]
    # Among few ranks, the baseline is about as noisy as the rank that is held against it.
    best, scale = 1.0, max(noise * math.sqrt(2), 1e-9)
    for bar in np.quantile(own, (0.0, 0.2, 0.5), method="lower") if len(own) else ():
        if bar >= least:
            seen = np.count_nonzero(others >= bar) / max(len(others), 1)
            each = min(max(seen, statistics.heavy_tail(bar / scale)), 0.999)
            hits = int(np.count_nonzero(own >= bar))
            best = min(best, 2 * statistics.chance_of_at_least(hits, len(own), each))
    return best


def _chance_of_stalls(peers: Peers, own: Floats, stretch: Stretch, bar: float) -> float:
    """The chance that stalls, which hit any rank at other times, fell this often on one."""
    hit = peers.values - peers.typical[:, None] >= bar
    # A rank that stays slow is no stall, so only the steps in which one turns slow count.
    starts = np.delete(hit[1:] & ~hit[:-1], np.s_[max(stretch[0] - 1, 0) : stretch[1]], axis=0)
    by_rank = starts.sum(axis=0)
    # Nor is one rank that keeps relapsing.
    stalls = int(by_rank.sum() - by_rank.max())
    if not stalls:
        return 0.0
    each = stalls / (len(starts) * (len(by_rank) - 1))
    hits = int(np.count_nonzero(own >= bar))
    return statistics.chance_of_at_least(hits, statistics.known(own), each)


def _slow_in(
    stretch: Stretch, peers: Peers, baseline: Floats, columns: Integers, size: float
) -> Integers:
    """Those of `columns` whose own slow stretch is this one."""
    lift = 2 * peers.noise
    allowance = np.full(len(columns), size / 2 + lift)
    values = np.ascontiguousarray(peers.values[:, columns])
    _, first, last = best_runs(values, baseline - lift, allowance, 2 * allowance)
    slack = max(1, thresholds.LOOSE_END * (stretch[1] - stretch[0]))
    return columns[(np.abs(first - stretch[0]) <= slack) & (np.abs(last - stretch[1]) <= slack)]
