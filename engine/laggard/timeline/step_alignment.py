"""Notices a rank whose step numbers are shifted against its peers'."""

import numpy as np

from laggard.timeline.columns import (
    Floats,
    Integers,
    Mask,
    group_max,
    group_min,
    group_mode,
    lower_medians,
    number_groups,
    split_rows,
)
from laggard.timeline.job import SYNCHRONISING, JobOperations

_SHIFTS = (-3, -2, -1, 1, 2, 3)
# Below this, step lengths agree as well as the ends of one collective can.
_AGREEING_NS = 50_000
# A shift must make them agree this much better.
_IMPROVEMENT = 0.15
_FEWEST_INTERVALS = 3
_SAME_PACE = 0.02
# Ends within this share of a step of each other, on unaligned clocks, are of one collective.
_SAME_MOMENT = 0.1


def step_shifts(ops: JobOperations, members: int) -> Integers:
    """What to add to each rank's step numbers.

    Each profiler counts from its own start, and one that starts a step late would otherwise pass
    for a clock that is a step ahead. The intervals between collectives tell the two apart.
    """
    shift, checked = _shifts_by_counter(ops, members)
    rows = np.flatnonzero(ops.is_any(SYNCHRONISING) & (ops.group >= 0))
    group, groups = number_groups(ops.group[rows])
    tables = [_last_ends(ops, rows[own]) for own in split_rows(group, groups)]
    for member, steps, last in sorted(tables, key=lambda table: -len(table[0])):
        if len(member) < 2 or checked[member].all() or len(steps) <= _FEWEST_INTERVALS + 1:
            continue
        intervals = np.diff(last, axis=1)
        intervals[:, np.diff(steps) != 1] = np.nan
        # The middle of the ranks that saw each step; of two ranks, the first.
        usual = lower_medians(intervals.T) if len(member) > 2 else intervals[0]
        # One lost event spoils two intervals, so most must disagree, and few once shifted.
        unshifted = _disagreement(intervals, usual, 0, 0.5)
        shifted = np.array([_disagreement(intervals, usual, by, 0.8) for by in _SHIFTS])
        clear = np.isfinite(unshifted) & (unshifted > _AGREEING_NS) & ~checked[member]
        clear &= shifted.min(axis=0) < _IMPROVEMENT * unshifted
        shift[member[clear]] = np.array(_SHIFTS)[shifted.argmin(axis=0)][clear]
        by_clock = _shifts_by_clock(steps, last, intervals)
        timed = (by_clock != 0) & ~checked[member] & ~clear
        shift[member[timed]] = by_clock[timed]
        checked[member] = True
    return shift


def _shifts_by_counter(ops: JobOperations, members: int) -> tuple[Integers, Mask]:
    """Aligns steps by the communicators' sequence numbers. Also says which ranks that aligned."""
    shift, placed = np.zeros(members, np.int64), np.zeros(members, np.bool_)
    rows = np.flatnonzero(ops.is_any(SYNCHRONISING) & (ops.group >= 0) & (ops.seq >= 0))
    match, matches = number_groups(ops.group[rows], ops.op[rows], ops.seq[rows])
    member, step = ops.member[rows], ops.step[rows]
    if np.array_equal(step, group_max(match, step, matches)[match]):
        return shift, placed
    # Start from the largest operation's commonest numbering, and spread to other communicators.
    first = np.flatnonzero(match == np.bincount(match).argmax())
    usual = group_mode(np.zeros(len(first), np.int64), step[first], 1)
    placed[member[first[step[first] == usual][0]]] = True
    while True:
        known = placed[member]
        number = np.zeros(matches, np.int64)
        number[match[known]] = (step + shift[member])[known]
        new = ~known & (np.bincount(match, known, matches) > 0)[match]
        by = (number[match] - step)[new]
        mode = group_mode(member[new], by, members)
        agreeing = np.bincount(member[new], by == mode[member[new]], members)
        found = 2 * agreeing > np.bincount(member[new], minlength=members)
        if not found.any():
            return shift, placed
        shift[found], placed[found] = mode[found], True


def out_of_step(member: Integers, step: Integers, length: Integers) -> bool:
    """Whether some rank's steps are regularly longer than another's, which no barrier allows."""
    if not len(step):
        return False
    index, steps = number_groups(step)
    shortest = group_min(index, length, steps)[index]
    longer = length > (1 + _SAME_PACE) * shortest
    return bool((np.bincount(member, longer) > 0.8 * np.bincount(member)).any())


def _last_ends(ops: JobOperations, rows: Integers) -> tuple[Integers, Integers, Floats]:
    """The members, the steps, and [member, step]: the communicator's last end, or NaN."""
    member, row = np.unique(ops.member[rows], return_inverse=True)
    steps, column = np.unique(ops.step[rows], return_inverse=True)
    cell, size = row * len(steps) + column, len(member) * len(steps)
    end = ops.start_ns[rows] + ops.duration_ns[rows]
    last = group_max(cell, end - end.min(), size)
    last = np.where(np.bincount(cell, minlength=size) > 0, last, np.nan)
    return member, steps, last.reshape(len(member), -1)


def _shifts_by_clock(steps: Integers, last: Floats, intervals: Floats) -> Integers:
    """For a rank that counts from elsewhere altogether, the shift that the wall clock shows.

    It must give the rank more steps in common with the others, which a clock offset never does.
    """
    seen = ~np.isnan(last)
    shared = seen[:, 2 * seen.sum(axis=0) > len(last)].sum(axis=1)
    guide = int(np.argmax(shared))
    if seen.all() or np.isnan(intervals[guide]).all():
        return np.zeros(len(last), np.int64)
    order = np.flatnonzero(seen[guide])[np.argsort(last[guide][seen[guide]])]
    ends, reach = last[guide][order], _SAME_MOMENT * np.nanmedian(intervals[guide])
    row, column = np.nonzero(seen)
    nearest = np.searchsorted(ends, last[seen] - reach).clip(max=len(ends) - 1)
    meets = np.abs(ends[nearest] - last[seen]) <= reach
    row, by = row[meets], (steps[order[nearest]] - steps[column])[meets]
    shift = group_mode(row, by, len(last))
    agreeing = np.bincount(row, by == shift[row], len(last))
    better = agreeing > np.maximum(seen[:, seen[guide]].sum(axis=1), _FEWEST_INTERVALS)
    return np.where(better, shift, 0)


def _disagreement(intervals: Floats, usual: Floats, shift: int, quantile: float) -> Floats:
    count = intervals.shape[1]
    low, high = max(0, -shift), min(count, count - shift)
    difference = np.abs(intervals[:, low:high] - usual[low + shift : high + shift])
    compared = np.count_nonzero(~np.isnan(difference), axis=1)
    if difference.shape[1] < _FEWEST_INTERVALS:
        return np.full(len(intervals), np.inf)
    position = np.round(quantile * np.maximum(compared - 1, 0)).astype(np.int64)
    picked = np.sort(difference, axis=1)[np.arange(len(difference)), position]
    return np.where(compared >= _FEWEST_INTERVALS, picked, np.inf)
