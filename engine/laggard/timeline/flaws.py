"""Tests one rank's recording, and says which of its steps cannot be trusted."""

from enum import IntFlag

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.graph.coverage import paint, time_between
from laggard.readers.spans import NO_TIME, Kind, RankTrace, Spans, is_work
from laggard.timeline.columns import Integers, Mask
from laggard.timeline.step_windows import StepWindows

Flaws = NDArray[np.int8]

# Lost kernels that can hide less than this share of a step change no verdict.
_HARMLESS = 0.01
# Steps of one job differ by less than this in how many kernels their operators start.
_USUAL_VARIETY = 0.1
_HIDDEN, _BUSY = 1, 2


class Flaw(IntFlag):
    """Why a rank's step is unmeasured. The values are stored in `trace_steps`."""

    # The time of the missing kernels would pass for idle time.
    LOST_KERNELS = 1
    # The missing wait would pass for the rank's own time.
    LOST_COMMUNICATION = 2
    CLOCK_JUMP = 4


# With these, not even the order of a step's events can be relied on.
GARBLED = Flaw.LOST_KERNELS | Flaw.CLOCK_JUMP


def find_flaws(trace: RankTrace, windows: StepWindows) -> Flaws:
    lost = _lacks_launched_kernels(trace, windows) | _device_records_stop(trace.spans, windows)
    jumped = _markers_overlap(trace.spans, windows)
    return np.asarray(lost * int(Flaw.LOST_KERNELS) + jumped * int(Flaw.CLOCK_JUMP), np.int8)


def _lacks_launched_kernels(trace: RankTrace, windows: StepWindows) -> Mask:
    """A lost kernel ran between those launched before and after it, while the device seems idle."""
    spans, steps = trace.spans, len(windows.number)
    if not len(windows.dropped_launches) or not steps:
        return np.zeros(steps, np.bool_)
    start, end = spans.start_ns, spans.start_ns + spans.duration_ns
    busy = np.flatnonzero(spans.on_device & is_work(spans))
    launched = busy[(spans.launch_ns[busy] != NO_TIME) & (spans.kind[busy] == Kind.COMPUTE)]
    launched = launched[np.argsort(spans.launch_ns[launched], kind="stable")]
    asked = start[windows.dropped_launches]
    place = np.searchsorted(spans.launch_ns[launched], asked)
    since = np.maximum(asked, np.maximum.accumulate(np.append(NO_TIME, end[launched]))[place])
    until = np.maximum(since, np.append(start[launched], windows.end_ns.max())[place])
    label = np.repeat(np.array([_HIDDEN, _BUSY], np.int8), [len(asked), len(busy)])
    edges, owner = paint(np.append(since, start[busy]), np.append(until, end[busy]), label, 3)
    hidden = time_between(edges, owner, 3, windows.start_ns, windows.end_ns)[:, _HIDDEN]
    lacks = hidden > _HARMLESS * (windows.end_ns - windows.start_ns)
    # A collective runs beside other kernels, so its loss leaves no gap among them.
    collectives = _counts(windows, spans.kind == Kind.COMMUNICATION)
    fewer = collectives < np.quantile(collectives, 0.75, method="lower")
    return np.asarray(lacks | (fewer & (_counts(windows, windows.dropped_launches) > 0)))


def _device_records_stop(spans: Spans, windows: StepWindows) -> Mask:
    """When the device's trace buffer overflows, launches are dropped along with their kernels."""
    kernels = _counts(windows, spans.on_device & (spans.kind == Kind.COMPUTE))
    if not kernels.any():
        return np.zeros(len(kernels), np.bool_)
    empty = kernels == 0
    usual = np.quantile(kernels[~empty], 0.5, method="higher")
    beside_empty = np.append(empty[1:], False) | np.append(False, empty[:-1])
    stops = empty | (beside_empty & (kernels < usual))
    operators = _counts(windows, spans.kind == Kind.OPERATOR)
    whole = (kernels >= usual) & (operators > 0)
    if whole.any():
        went_on = operators >= operators[whole].min()
        stops |= went_on & (kernels < (1 - _USUAL_VARIETY) * usual)
    return np.asarray(stops)


def _markers_overlap(spans: Spans, windows: StepWindows) -> Mask:
    """One thread cannot be in two steps at once, unless its clock was set back."""
    overlaps = np.zeros(len(windows.number), np.bool_)
    marks = np.flatnonzero((spans.kind == Kind.STEP) & (windows.of_span >= 0))
    if len(marks) < 2 or len(np.unique(spans.lane[marks])) > 1:
        return overlaps
    marks = marks[np.argsort(spans.start_ns[marks], kind="stable")]
    step, start, length = windows.of_span[marks], spans.start_ns[marks], spans.duration_ns[marks]
    shared = (start + length)[:-1] - start[1:]
    clash = (shared > _HARMLESS * np.median(length)) & (np.diff(windows.number[step]) < 0)
    # The step in which the clock was set back goes on before the next one's marker.
    since, until = start[:-1][clash] - int(np.median(length)), (start + length)[1:][clash]
    for first, last in zip(since.tolist(), until.tolist(), strict=True):
        overlaps |= (windows.end_ns > first) & (windows.start_ns < last)
    return overlaps


def _counts(windows: StepWindows, chosen: Mask | Integers) -> Integers:
    return np.bincount(windows.of_span[chosen] + 1, minlength=len(windows.number) + 1)[1:]
