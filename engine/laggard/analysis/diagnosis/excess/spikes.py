"""Single steps in which a rank takes far longer than usual, and the order in them."""

import numpy as np

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.excess import statistics
from laggard.analysis.diagnosis.excess.shapes import Cells
from laggard.analysis.replay.profile import median, robust_sigma, weighted_median
from laggard.timeline.columns import Floats, Integers, Mask

_MOST_CANDIDATES = 64


def find_spikes(peers: statistics.Peers, level: Floats, noise: float, least: float) -> Cells:
    """The values far above their step's `level`. A level of infinity leaves a step out."""
    # Uneven input has a long tail of its own, which a spike must clear.
    far_out = thresholds.FAR_OUT * noise * (2 if noise > least else 1)
    row, column = peers.scans.cells_above(level + max(far_out, least))
    return Cells(row, column, peers.values[row, column] - level[row])


def usual_size(spikes: Cells) -> float:
    """Half of the lost time is in spikes above this size."""
    return weighted_median(spikes.ns, spikes.ns)


def frequent_ranks(spikes: Cells, group: Integers, false_alarm: Floats) -> Integers:
    """The columns that have more spikes than chance would deal them within their `group`."""
    counts = np.bincount(spikes.column, minlength=len(group))
    found = []
    for column in np.argsort(-counts)[:_MOST_CANDIDATES].tolist():
        peers = group == group[column]
        peers = peers if peers.sum() > 1 else np.ones_like(peers)
        # Others may be at fault too, but leaving out all with a spike or two would flatter it.
        count, rest = int(counts[column]), counts[peers & (2 * counts <= counts[column])]
        if count < 2 or 2 * len(rest) < peers.sum():
            continue
        chance = statistics.chance_of_at_least(count, count + int(rest.sum()), 1 / (len(rest) + 1))
        if count > thresholds.FAR_MORE_SPIKES * rest.mean() and chance < false_alarm[column]:
            found.append(column)
    return np.sort(np.array(found, np.int64))


def exact_interval(steps: Integers, affected: Mask) -> int | None:
    """The steps from one episode to the next, if three or more come like clockwork."""
    starts = steps[affected & ~np.append(False, affected[:-1])]
    gaps = np.diff(starts)
    if len(gaps) < 2:
        return None
    interval = int(np.quantile(gaps, 0.5, method="lower"))
    beats = np.maximum(np.round(gaps / interval), 1)
    # A timer on the wall clock misses by a step now and then. So would chance, if it were short.
    slack = min(int(thresholds.OFF_THE_BEAT * interval) // 2, len(gaps) - 2)
    exact = np.mean(np.abs(gaps - beats * interval) <= slack) >= thresholds.NEARLY_ALWAYS
    # What fills half of the steps is a state and no pause.
    pauses = 2 * np.count_nonzero(affected) < len(affected) and interval > 2
    return interval if exact and pauses and 2 * np.count_nonzero(beats == 1) > len(gaps) else None


def come_in_rounds(spikes: Cells, ranks: int) -> bool:
    """Whether they visit most ranks, each at regular intervals, as garbage collections do."""
    counts = np.bincount(spikes.column, minlength=ranks)
    if len(spikes) < thresholds.FEWEST_STEPS or 2 * np.count_nonzero(counts) <= max(ranks, 2):
        return False
    order = np.lexsort((spikes.row, spikes.column))
    gaps = np.diff(spikes.row[order])[np.diff(spikes.column[order]) == 0].astype(np.float64)
    if len(gaps) < thresholds.FEWEST_STEPS:
        # Random stalls would hit some ranks twice before they had reached most.
        alike = robust_sigma(spikes.ns) < (1 - 1 / thresholds.ALIKE) * median(spikes.ns)
        return bool(counts.max() - counts.min() <= 1 and alike)
    # A collection follows allocations and not the clock, so it may come a little early or late.
    near = np.abs(gaps / median(gaps) - 1) <= 2 * thresholds.OFF_THE_BEAT
    # A pause that the device's queue hides leaves a gap of two intervals, or three.
    beats = gaps / np.quantile(gaps, 1 - thresholds.NEARLY_ALWAYS, method="lower")
    on_the_beat = np.abs(beats - np.maximum(np.round(beats), 1)) <= thresholds.OFF_THE_BEAT
    if gaps.min() >= thresholds.FEWEST_STEPS and len(gaps) >= thresholds.FEWEST_TO_RULE_OUT:
        near = max(near, on_the_beat, key=np.count_nonzero)
    return bool(median(gaps) > 1 and near.mean() >= thresholds.NEARLY_ALWAYS)


def stand_apart(excess: Floats, size: float) -> bool:
    """Whether delays of this size are too many, beside those of half of it, to be noise's tail."""
    bar = size / thresholds.ALIKE
    far, near = int(np.count_nonzero(excess > bar)), int(np.count_nonzero(excess > bar / 2))
    chance = statistics.chance_of_at_least(far, near, thresholds.TAIL_SHARE)
    return far == near or chance < thresholds.FALSE_ALARM_LENIENT
