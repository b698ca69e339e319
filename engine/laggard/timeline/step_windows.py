"""Divides one rank's spans into steps."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from laggard.readers.spans import NO_TIME, Kind, RankTrace, Spans
from laggard.timeline.columns import Integers, Mask, group_max, group_min
from laggard.timeline.step_inference import infer_boundaries

StepSource = Literal["markers", "inferred", "whole"]

# A gap between markers above this share of a step is time the job spent, not profiler overhead.
_COUNTED_GAP = 0.01
# Stopping the profiler leaves a last marker about this much shorter than a step.
_STUB = 0.1
# A step that lacks no more than this share of its kernels, at its very end, counts as whole.
_FEW_KERNELS = 0.05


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
    kept = _complete_steps(trace, of_span, end - start)
    of_span = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1)[of_span]
    number, start, end = number[kept], start[kept], end[kept]
    if source == "markers":
        end = _without_profiler_stop(spans, of_span, start, end)
    start, end = _follow_device(spans, of_span, start, end)
    if source != "whole":
        start = _after_earlier_work(spans, of_span, start, end)
    # A kernel whose launch was not recorded belongs to the step that the device was running.
    orphan = spans.on_device & (spans.launch_ns == NO_TIME) & (spans.step < 0)
    if source == "markers" or (spans.on_device & (spans.launch_ns != NO_TIME)).any():
        of_span[orphan] = _locate(spans.start_ns[orphan], start, end)
    dropped = _dropped_launches(trace, of_span, end - start)
    return StepWindows(number, start, end, of_span, source, redone, dropped)


def is_work(spans: Spans) -> Mask:
    return np.asarray((spans.kind == Kind.COMPUTE) | (spans.kind == Kind.MEMORY))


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
    # Not so the time between a step and one that was run again, which holds the first attempt.
    counted &= np.searchsorted(undone, end[:-1]) == np.searchsorted(undone, start[1:])
    start[1:] -= np.where(counted, gap, 0)
    return number, start, end


def _locate(moments: Integers, start: Integers, end: Integers) -> Integers:
    index = np.searchsorted(start, moments, side="right") - 1
    return np.where(moments <= np.append(end, NO_TIME)[index], index, -1)


def _complete_steps(trace: RankTrace, of_span: Integers, length: Integers) -> Mask:
    kept = np.ones(len(length), np.bool_)
    if len(length) < 2 and not trace.truncated:
        return kept
    spans = trace.spans
    if trace.truncated:
        return _untouched_by_truncation(trace, of_span, len(length))
    active = is_work(spans) | (spans.kind == Kind.COMMUNICATION)
    counts = np.bincount(of_span[active & (of_span >= 0)], minlength=len(length))
    is_stub = length[-1] < _STUB * np.median(length[:-1])
    kept[-1] = not (is_stub and counts[-1] <= _STUB * np.median(counts[:-1]))
    # However long the profiler took to stop, a marker with nothing in it is no step.
    busy = np.bincount(of_span[_shows_progress(spans)] + 1, minlength=len(length) + 1)[1:] > 0
    kept[-1] &= busy[-1] or not busy[-2]
    whole = kept & ~_cut_by_the_end(trace, of_span, length)
    return whole if whole.any() else kept


def _shows_progress(spans: Spans) -> Mask:
    """Stopping the profiler synchronises the device and runs Python code, but none of these."""
    return ~np.isin(spans.kind, (Kind.OTHER, Kind.STEP, Kind.LAUNCH, Kind.PYTHON))


def _cut_by_the_end(trace: RankTrace, of_span: Integers, length: Integers) -> Mask:
    """Steps of which a good part was still queued when the recording ended."""
    steps, lost = len(length), trace.lost_launches
    queued = _still_queued(trace, length)
    waiting, launched, missing = (
        np.bincount(of_span[rows] + 1, minlength=steps + 1)[1:]
        for rows in (lost[queued], is_work(trace.spans), lost)
    )
    cut = np.logical_or.accumulate(waiting > _FEW_KERNELS * launched)
    # Where the step before lacks kernels too, records were being lost all along.
    return cut & (cut[0] or not missing[cut.argmax() - 1])


def _still_queued(trace: RankTrace, length: Integers) -> Mask:
    """For each lost launch, whether the recording simply ended before its kernel did."""
    spans, lost = trace.spans, trace.lost_launches
    none = np.zeros(len(lost), np.bool_)
    if not len(lost) or not len(length):
        return none
    end, recorded = spans.start_ns + spans.duration_ns, spans.on_device & is_work(spans)
    host = ~spans.on_device & (spans.kind != Kind.OTHER)
    if not recorded.any() or end[recorded].max() < end[host].max() - _STUB * np.median(length):
        return none
    return np.asarray(spans.start_ns[lost] > spans.launch_ns[recorded].max())


def _dropped_launches(trace: RankTrace, of_span: Integers, length: Integers) -> Integers:
    """The lost launches, less the last few, whose kernels a profiler often misses as it stops."""
    lost, queued = trace.lost_launches, _still_queued(trace, length)
    if not queued.any():
        return lost
    last = is_work(trace.spans) & (of_span == len(length) - 1)
    return lost[~queued] if queued.sum() <= _FEW_KERNELS * last.sum() else lost


def _without_profiler_stop(
    spans: Spans, of_span: Integers, start: Integers, end: Integers
) -> Integers:
    """A last marker that stays open while the profiler stops is closed when the others would be."""
    length = end - start
    if len(length) < 2 or length[-1] <= (1 + _STUB) * length[:-1].max():
        return end
    rows = np.flatnonzero(_shows_progress(spans) & (of_span >= 0))
    done = start.copy()
    np.maximum.at(done, of_span[rows], (spans.start_ns + spans.duration_ns)[rows])
    usual_tail = max(int(np.median((end - done)[:-1])), 0)
    closed = max(done[-1] + usual_tail, start[-1] + int(np.median(length[:-1])))
    return np.append(end[:-1], min(end[-1], closed))


def _after_earlier_work(
    spans: Spans, of_span: Integers, start: Integers, end: Integers
) -> Integers:
    """The first step begins once the device has done what was launched before it."""
    computing = spans.on_device & (spans.kind == Kind.COMPUTE)
    orphan = computing & (spans.launch_ns == NO_TIME)
    launched = computing & ~orphan
    own = launched & (of_span == 0)
    if not own.any():
        return start
    begins = spans.start_ns[own].min()
    earlier = launched & (of_span < 0) & (spans.start_ns < begins)
    orphan &= spans.start_ns < begins
    if len(start) > 1:
        # Kernels without a launch are the step's own if it would be short of kernels without them.
        lacking = (
            np.median(np.bincount(of_span[launched] + 1, minlength=len(start) + 1)[2:]) - own.sum()
        )
        later = computing & ~launched & (spans.start_ns >= start[1])
        if lacking + later.sum() / (len(start) - 1) < orphan.sum() / 2:
            earlier |= orphan
    elif (
        spans.start_ns[orphan].min(initial=begins) < spans.start_ns[spans.kind == Kind.LAUNCH].min()
    ):
        earlier |= orphan
    done = (spans.start_ns + spans.duration_ns)[earlier].max(initial=start[0])
    return np.append(max(start[0], min(done, begins, end[0])), start[1:])


def _untouched_by_truncation(trace: RankTrace, of_span: Integers, steps: int) -> Mask:
    """The leading steps that hold as many spans of each kind as the fullest.

    Events are not written in time order, so a cut can take the waits out of any step and leave its
    marker. That would make a victim look like the culprit.
    """
    inside = of_span >= 0
    cells = of_span[inside] * len(Kind) + trace.spans.kind[inside]
    counts = np.bincount(cells, minlength=steps * len(Kind)).reshape(steps, len(Kind))
    busy, comm = counts[:, Kind.COMPUTE], counts[:, Kind.COMMUNICATION]
    # The first step may do more than the others.
    fullest = counts[1:].max(axis=0, initial=1)
    whole = (comm >= fullest[Kind.COMMUNICATION]) & (busy >= 0.98 * fullest[Kind.COMPUTE])
    kept = np.logical_and.accumulate(whole)
    # One step alone has nothing to show that it is whole.
    return np.asarray(kept & (kept.sum() > 1))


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
