"""Finds the ranks that stand out from their peers, step after step."""

import math
from dataclasses import dataclass

import numpy as np

from laggard.analysis.causes import statistics
from laggard.analysis.causes.case import Case, Peers
from laggard.analysis.causes.statistics import FALSE_ALARM
from laggard.analysis.replay.profile import column_medians, median, row_medians
from laggard.kernels.spread.runs import best_runs
from laggard.timeline.columns import Floats, Integers

# Until a job shows otherwise, healthy machines are taken to differ by this share of their work,
# with the weight of this many ranks.
_EXPECTED_SPREAD = 0.01
_EXPECTED_WEIGHT = 4
# Each test reads a whole stretch of the matrix, and one finds every rank that is slow in it.
_MOST_TESTS = 24
_MOST_PEERS = 64
_FEWEST_INFERRED = 8
# No longer stretch is a coincidence of stalls, which spares a pass over the whole window.
_LONGEST_LUCK = 64


@dataclass(frozen=True)
class Outliers:
    """Ranks that are slow by about as much, over the same rows."""

    # Into the peers' columns.
    slow: Integers
    healthy: Integers
    first: int
    last: int
    excess: float
    # How far chance alone might put one of this many ranks.
    explicable: float


def find_outliers(case: Case, peers: Peers, work: float) -> tuple[list[Outliers], list[Outliers]]:
    """The groups that noise cannot explain, and those that are large but too brief to be sure."""
    ranks = len(peers.columns)
    fewest = case.fewest_steps
    if ranks < 2 or np.count_nonzero(peers.highest - peers.typical >= case.least_ns) < 2:
        return [], []
    noise = statistics.step_noise(peers.values)
    allowance = np.full(ranks, 0.75 * case.least_ns + noise)
    score, _, _ = best_runs(peers.values, peers.typical - noise, allowance, 2 * allowance + noise)
    certain: list[Outliers] = []
    doubtful: list[Outliers] = []
    settled = score <= 0
    for _ in range(_MOST_TESTS):
        if settled.all():
            break
        column = int(np.argmax(np.where(settled, -1, score)))
        settled[column] = True
        excess = peers.values[:, column] - peers.typical
        recorded = int(np.count_nonzero(excess == excess))
        run = statistics.raised_run(excess, case.least_ns, noise, max(min(fewest, recorded), 2))
        run = None if run is None or _may_be_a_few_layers(case, *run) else run
        found = None if run is None else _test(case, peers, column, run, noise, work, settled)
        if found is not None:
            (certain if found[1] else doubtful).append(found[0])
            settled[found[0].slow] = True
    return certain, doubtful


def _may_be_a_few_layers(case: Case, first: int, last: int) -> bool:
    """Inferred steps may be the layers of one step, so a few that pass prove little."""
    passes = last < len(case.profile.steps) - 1
    return passes and last + 1 - first < _FEWEST_INFERRED and case.steps_are_inferred


def _test(
    case: Case,
    peers: Peers,
    column: int,
    run: tuple[int, int],
    noise: float,
    work: float,
    settled: np.ndarray,
) -> tuple[Outliers, bool] | None:
    first, last = run
    excess = peers.values[first : last + 1] - peers.typical[first : last + 1, None]
    sample = excess[statistics.sampled_rows(excess) if len(excess) > 256 else slice(None)]
    level = column_medians(sample)
    # The search tried every rank and every stretch of this length, so chance had that many tries.
    tries = len(case.profile.workers.rank) * max(1.0, case.job.info.steps / len(excess)) ** 2
    centre, explicable = _healthy_range(level, work, tries)
    size = level[column] - centre
    if len(excess) == len(peers.values):
        settled |= level - centre <= min(size, explicable)
    if not size > max(explicable, case.least_ns):
        return None
    healthy = np.flatnonzero(level - centre <= explicable)
    # A rank that is often the baseline itself would never seem to fall below it.
    own = excess[:, column] - row_medians(excess[:, healthy[:: -(-len(healthy) // _MOST_PEERS)]])
    tail = _chance(own, sample[:, healthy] - centre, noise, size / 4)
    if tail * tries < FALSE_ALARM and len(excess) <= _LONGEST_LUCK:
        tail = max(tail, _chance_of_stalls(peers, own, run, size / 2))
    alike = np.flatnonzero(
        (level - centre > max(explicable, size / 1.5)) & (level - centre < 1.5 * size)
    )
    slow = _with_same_run(
        peers, alike[~settled[alike] | (alike == column)], column, run, size, noise
    )
    restless = max(noise, min(statistics.robust_sigma(peers.typical), 2 * noise))
    explicable = max(
        explicable, statistics.wander(restless, int(np.count_nonzero(own == own)) or 1)
    )
    certain = tail * tries < FALSE_ALARM and size > explicable
    return Outliers(slow, healthy, first, last, size, explicable), certain


def _healthy_range(level: Floats, work: float, tries: float) -> tuple[float, float]:
    """The level of a healthy rank, and how far above it the slowest healthy one might be.

    Starts from the faster half, which is healthy if any half is, and admits whoever fits.
    """
    known = np.sort(level[level == level])
    prior = _EXPECTED_WEIGHT * (_EXPECTED_SPREAD * work) ** 2
    deviations = statistics.highest_of(tries, FALSE_ALARM)
    count = (len(known) + 1) // 2
    for _ in range(len(known)):
        centre = float(known[(count - 1) // 2] + known[count // 2]) / 2
        spread = (
            statistics.robust_sigma(known[:count]) if count > 16 else float(np.std(known[:count]))
        )
        variance = (prior + count * spread**2) / (_EXPECTED_WEIGHT + count - 1)
        explicable = deviations * math.sqrt(variance * (1 + 1 / count))
        admitted = int(np.searchsorted(known, centre + 0.8 * explicable, side="right"))
        if admitted <= count:
            break
        count = admitted
    return centre, explicable


def _chance(own: Floats, others: Floats, noise: float, least: float) -> float:
    """The chance that a healthy rank is this far out this often, by what the others did."""
    own, others = np.sort(own[own == own]), others[others == others]
    # Among few ranks, the baseline is about as noisy as the rank that is held against it.
    best, scale = 1.0, noise * math.sqrt(2)
    for share in (0.0, 0.2, 0.5) if len(own) else ():
        bar = float(own[int(share * len(own))])
        if bar >= least:
            seen = np.count_nonzero(others >= bar) / max(len(others), 1)
            chance = min(max(seen, statistics.heavy_tail(bar / max(scale, 1e-9))), 0.999)
            hits = int(np.count_nonzero(own >= bar))
            best = min(best, 2 * statistics.chance_of_at_least(hits, len(own), chance))
    return best


def _chance_of_stalls(peers: Peers, own: Floats, run: tuple[int, int], bar: float) -> float:
    """The chance that stalls, which hit any rank at other times, fell this often on one."""
    hit = peers.values - peers.typical[:, None] >= bar
    # A rank that stays slow is no stall, so only the steps in which one turns slow count.
    starts = hit[1:] & ~hit[:-1]
    elsewhere = np.delete(starts, np.s_[max(run[0] - 1, 0) : run[1]], axis=0)
    by_rank = elsewhere.sum(axis=0)
    # Nor is one rank that keeps relapsing.
    stalls = int(by_rank.sum() - by_rank.max())
    if not stalls:
        return 0.0
    chance = stalls / (len(elsewhere) * (len(by_rank) - 1))
    hits, trials = int(np.count_nonzero(own >= bar)), int(np.count_nonzero(own == own))
    return statistics.chance_of_at_least(hits, trials, chance)


def _with_same_run(
    peers: Peers, alike: Integers, column: int, run: tuple[int, int], size: float, noise: float
) -> Integers:
    allowance = np.full(len(alike), size / 2 + 2 * noise)
    values = np.ascontiguousarray(peers.values[:, alike])
    _, first, last = best_runs(
        values, peers.typical - 2 * noise, allowance, allowance + size / 2 + 2 * noise
    )
    slack = max(1, (run[1] - run[0]) // 10)
    same = (np.abs(first - run[0]) <= slack) & (np.abs(last - run[1]) <= slack)
    return np.union1d(alike[same], [column])


def typical_work(case: Case, peers: Peers) -> float:
    own = case.profile.own
    return median(own[statistics.sampled_rows(own)][:, peers.columns])
