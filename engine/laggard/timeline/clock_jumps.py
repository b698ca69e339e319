"""Finds the steps in which a host's clock was set forwards or back."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from laggard.timeline.columns import (
    Floats,
    Integers,
    Mask,
    group_max,
    group_median,
    group_min,
    lower_medians,
    number_groups,
)
from laggard.timeline.flaws import Flaw
from laggard.timeline.job import JobOperations, JobSteps

# A smaller jump, as a share of a step, changes no verdict. No clock drifts this far in a step.
_SMALLEST = 0.02
# A jump is this many times the usual change from one operation to the next.
_BEYOND_NOISE = 10
# The offset on each side of a jump is the median of up to this many operations.
_SIDE = 5
# If the offset changes in more than this share of the steps, the cause is not a clock jump.
_RARE = 1 / 3


@dataclass(frozen=True)
class ClockJumps:
    """Arrays have a row for each rank's step."""

    # The step's events lie on both sides of a jump.
    spoiled: Mask
    # Counts the stretches of a rank's steps that need a clock fit of their own.
    epoch: Integers


@dataclass(frozen=True)
class _Shift:
    """`member` gained `size_ns` on `partner` at some time from step `first` to step `last`."""

    member: int
    partner: int
    first: int
    last: int
    size_ns: int


def find_clock_jumps(ops: JobOperations, steps: JobSteps, anchor: Integers) -> ClockJumps:
    """Rows of `ops` with the same `anchor` >= 0 ended together."""
    spoiled = (steps.flaws & Flaw.CLOCK_JUMP) != 0
    between_windows = np.zeros(len(steps), np.bool_)
    usual = float(np.median(steps.step_ns)) if len(steps) else 0.0
    for shift in _shifts(ops, anchor, usual):
        rows = np.flatnonzero((steps.step >= shift.first) & (steps.step <= shift.last))
        gained = _gains(steps.take(rows), shift, usual)
        jumped = rows[gained != 0]
        spoiled[jumped] = True
        # A clock that is set back mixes the step's events with those of its neighbours.
        back = rows[gained < 0]
        for near in (np.maximum(back - 1, 0), np.minimum(back + 1, len(steps) - 1)):
            spoiled[near[steps.member[near] == steps.member[back]]] = True
        if not len(jumped) and len(np.unique(steps.step[rows])) <= shift.last - shift.first:
            between_windows |= steps.step == shift.last
    return ClockJumps(spoiled, _epochs(steps, spoiled, between_windows))


def _shifts(ops: JobOperations, anchor: Integers, step_ns: float) -> list[_Shift]:
    """Lasting changes in how far apart two ranks see the ends of their shared operations."""
    rows = np.flatnonzero(anchor >= 0)
    other = group_min(anchor[rows], rows, int(anchor.max(initial=0)) + 1)[anchor[rows]]
    rows, other = rows[other != rows], other[other != rows]
    if len(rows) < 4:
        return []
    series, count = number_groups(ops.member[rows], ops.member[other])
    order = np.lexsort((ops.step[rows], series))
    rows, other, series = rows[order], other[order], series[order]
    end = ops.end_ns
    apart = end[rows] - end[other]
    # Offsets can be years when clocks count from boot; take that out before floating point.
    offset = (apart - group_min(series, apart, count)[series]).astype(np.float64)
    change, same = np.diff(offset), np.diff(series) == 0
    at = np.flatnonzero(same & (np.abs(change) > _SMALLEST * step_ns))
    if not len(at):
        return []
    noise = group_median(series[1:][same], np.abs(change[same]), count)
    # Hosts see a collective end up to a transfer apart, where devices see it end together.
    transfer = np.minimum(ops.duration_ns[rows], ops.duration_ns[other]) * ~ops.on_device[rows]
    least = np.maximum(_BEYOND_NOISE * noise, 2 * group_median(series, transfer, count))
    at = at[np.abs(change[at]) > least[series[at]]]
    before, after = _sides(offset, series, at)
    size = lower_medians(after) - lower_medians(before)
    reach = np.abs(change[at]) / 4
    lasting = np.abs(size - change[at]) < reach
    for side, nearest in ((before, offset[at]), (after, offset[at + 1])):
        lasting &= (np.abs(side - nearest[:, None]) < reach[:, None]).sum(axis=1) >= 2
    at, size, step = at[lasting], size[lasting], ops.step[rows]
    cell, cells = number_groups(series, step)
    recorded = np.bincount(group_max(cell, series, cells), minlength=count)
    rare = (np.bincount(series[at], minlength=count) <= np.ceil(_RARE * recorded))[series[at]]
    at, size = at[rare], size[rare]
    # Many ranks see one jump, and one of them is enough to tell its size.
    magnitude = np.round(np.log2(np.abs(size)) * 4).astype(np.int64)
    event, _ = number_groups(step[at], step[at + 1], magnitude, size > 0)
    chosen = np.unique(event, return_index=True)[1]
    at, size = at[chosen], size[chosen].astype(np.int64)
    columns = (ops.member[rows[at]], ops.member[other[at]], step[at], step[at + 1], size)
    return [_Shift(*values) for values in zip(*(c.tolist() for c in columns), strict=True)]


def _sides(offset: Floats, series: Integers, at: Integers) -> tuple[Floats, Floats]:
    """The offsets of the same series up to each place, and after it; NaN beyond its ends."""
    values = sliding_window_view(np.pad(offset, _SIDE), _SIDE)
    owners = sliding_window_view(np.pad(series, _SIDE, constant_values=-1), _SIDE)
    before, after = (
        np.where(owners[first] == series[at, None], values[first], np.nan)
        for first in (at + 1, at + 1 + _SIDE)
    )
    return before, after


def _gains(steps: JobSteps, shift: _Shift, usual_ns: float) -> Integers:
    """How much the jump lengthened each of these steps, which are the ones that it may lie in.

    Of the two clocks, the one that jumped is the one whose steps have an unusual length.
    """
    member, partner = (steps.member == index for index in (shift.member, shift.partner))
    odd = [abs(float((steps.step_ns[own] - usual_ns).sum())) for own in (member, partner)]
    sound, size = (partner, shift.size_ns) if odd[0] >= odd[1] else (member, -shift.size_ns)
    expected = np.full(shift.last - shift.first + 1, np.nan)
    expected[steps.step[sound] - shift.first] = steps.step_ns[sound]
    longer = steps.step_ns - expected[steps.step - shift.first]
    return np.where(longer / size > 0.5, np.nan_to_num(longer), 0).astype(np.int64)


def _epochs(steps: JobSteps, spoiled: Mask, between_windows: Mask) -> Integers:
    """Numbers each rank's clock periods. A new one starts after the steps that a jump spoiled."""
    opens = np.diff(steps.member, prepend=-1) != 0
    first = np.flatnonzero(opens)[np.cumsum(opens) - 1]
    sound_before: Integers = np.cumsum(~spoiled) - ~spoiled
    begins = ~spoiled & (np.append(False, spoiled[:-1]) | between_windows)
    begun = np.cumsum(begins & (sound_before > sound_before[first]))
    return np.asarray(begun - begun[first])
