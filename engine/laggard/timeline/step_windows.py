"""Divides one rank's spans into steps."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from laggard.readers.spans import NO_TIME, Kind, RankTrace, Spans, is_work
from laggard.timeline import recording_ends
from laggard.timeline.columns import Integers, group_max, group_min
from laggard.timeline.step_inference import infer_boundaries

StepSource = Literal["markers", "inferred", "whole"]

# A gap between markers above this share of a step is time the job spent, not profiler overhead.
_COUNTED_GAP = 0.01
# A host that issues a step in this share of the device's quickest one was not waiting for it.
_UNHINDERED = 0.8


@dataclass(frozen=True)
class StepWindows:
    """Steps in time order. A window runs until the device has done what the step launched."""

    number: Integers
    start_ns: Integers
    end_ns: Integers
    # For each span, the index of its step, or -1.
    of_span: Integers
    source: StepSource
    # How many step numbers a restart undid; only their last run is kept.
    redone: int
    # The rows of launches whose kernel ran during the recording, but is not in it.
    dropped_launches: Integers
    # How long the host needs to issue a step, if it ran ahead of the device and so showed that.
    issue_ns: int | None


def find_steps(trace: RankTrace) -> StepWindows:
    spans = trace.spans
    issued = np.where(spans.launch_ns != NO_TIME, spans.launch_ns, spans.start_ns)
    source: StepSource = "markers"
    step, redone = _last_runs(spans)
    undone = np.sort(spans.start_ns[step != spans.step])
    if (step >= 0).any():
        number, start, end = _marked_steps(spans, step, undone)
    else:
        edges = infer_boundaries(trace, issued)
        number, start, end = np.arange(len(edges) - 1), edges[:-1], edges[1:]
        source = "inferred" if len(number) > 1 else "whole"
    of_span = _locate(issued, start, end)
    # An undone step begins at the very moment that a kept one ends.
    of_span[np.isin(issued, undone)] = -1
    if (step >= 0).any():
        by_number = np.argsort(number)
        told = step >= 0
        of_span[told] = by_number[np.searchsorted(number[by_number], step[told])]
    kept = recording_ends.complete_steps(trace, of_span, end - start)
    of_span = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1)[of_span]
    number, start, end = number[kept], start[kept], end[kept]
    if source == "markers":
        end = recording_ends.without_profiler_stop(spans, of_span, start, end)
    marked = start, end
    start, end = _follow_device(spans, of_span, start, end)
    issue_ns = _issue_time(*marked, start, end) if source == "markers" else None
    if source != "whole":
        start = recording_ends.after_earlier_work(spans, of_span, start, end)
    # A kernel whose launch was not recorded belongs to the step that the device was running.
    orphan = spans.on_device & (spans.launch_ns == NO_TIME) & (spans.step < 0)
    if source == "markers" or (spans.on_device & (spans.launch_ns != NO_TIME)).any():
        of_span[orphan] = _locate(spans.start_ns[orphan], start, end)
    dropped = recording_ends.dropped_launches(trace, of_span, end - start)
    return StepWindows(number, start, end, of_span, source, redone, dropped, issue_ns)


def _last_runs(spans: Spans) -> tuple[Integers, int]:
    """Each span's stated step, or -1 if a restart ran that step again; and how many it did."""
    marks = np.flatnonzero((spans.kind == Kind.STEP) & (spans.step >= 0))
    marks = marks[np.argsort(spans.start_ns[marks], kind="stable")]
    number, start = spans.step[marks], spans.start_ns[marks]
    over = np.maximum.accumulate(start + spans.duration_ns[marks])
    restarts = 1 + np.flatnonzero((np.diff(number) < 0) & (start[1:] >= over[:-1]))
    if not len(restarts):
        return spans.step, 0
    attempt = np.searchsorted(start[restarts], spans.start_ns, side="right")
    # Going back to a step undoes all that were run from there on.
    undone_from = np.minimum.accumulate(np.append(number[restarts], number.max() + 1)[::-1])[::-1]
    undone = spans.step >= undone_from[attempt]
    return np.where(undone, -1, spans.step), len(np.unique(number[undone[marks]]))


def _marked_steps(
    spans: Spans, step: Integers, undone: Integers
) -> tuple[Integers, Integers, Integers]:
    marks = (spans.kind == Kind.STEP) & (step >= 0)
    marks |= (step >= 0) & ~np.isin(step, step[marks])
    number, index = np.unique(step[marks], return_inverse=True)
    began = spans.start_ns[marks]
    start = group_min(index, began, len(number))
    end = group_max(index, began + spans.duration_ns[marks], len(number))
    order = np.argsort(start, kind="stable")
    number, start, end = number[order], start[order], end[order]
    end[:-1] = np.minimum(end[:-1], start[1:])
    gap = start[1:] - end[:-1]
    counted = (np.diff(number) == 1) & (gap > _COUNTED_GAP * (end - start)[1:])
    # Do not count the gap before a step that was run again, since the first attempt fills that gap.
    counted &= np.searchsorted(undone, end[:-1]) == np.searchsorted(undone, start[1:])
    start[1:] -= np.where(counted, gap, 0)
    return number, start, end


def _locate(moments: Integers, start: Integers, end: Integers) -> Integers:
    index = np.searchsorted(start, moments, side="right") - 1
    return np.where(moments <= np.append(end, NO_TIME)[index], index, -1)


def _follow_device(
    spans: Spans, of_span: Integers, start: Integers, end: Integers
) -> tuple[Integers, Integers]:
    """Stretch the host's markers to when the device, which lags behind, finished each step."""
    launched = spans.on_device & (of_span >= 0) & (spans.launch_ns != NO_TIME)
    work = launched & is_work(spans)
    active = work | (launched & (spans.kind == Kind.COMMUNICATION))
    finished = end.copy()
    np.maximum.at(finished, of_span[active], (spans.start_ns + spans.duration_ns)[active])
    # What still runs once the next step computes is overlap, and no longer holds this step open.
    computing = launched & (spans.kind == Kind.COMPUTE)
    resumed = np.full(len(start) + 1, np.iinfo(np.int64).max)
    np.minimum.at(resumed, of_span[computing], spans.start_ns[computing])
    finished = np.maximum.accumulate(np.maximum(end, np.minimum(finished, resumed[1:])))
    return np.maximum(start, np.append(NO_TIME, finished[:-1])[: len(start)]), finished


def _issue_time(
    host_start: Integers, host_end: Integers, start: Integers, end: Integers
) -> int | None:
    """The usual length of the markers that were over before the device began their step."""
    length = host_end - host_start
    free = (host_end <= start) & (length < _UNHINDERED * (end - start).min(initial=2**62))
    return int(np.median(length[free])) if free.any() else None
