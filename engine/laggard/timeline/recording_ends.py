"""Tidies the steps at both ends of a recording, where the profiler starts, stops or is cut off.

`of_span` gives each span's step as an index, or -1, and `length` each step's length.
"""

import numpy as np

from laggard.readers.spans import NO_TIME, Kind, RankTrace, Spans, is_work
from laggard.timeline.columns import Integers, Mask

# Stopping the profiler leaves a last marker about this much shorter than a step.
_STUB = 0.1
# A step that differs from the others by this share, in length or in kernels, is unlike them.
_UNLIKE = 0.1
# A step that lacks no more than this share of its kernels, at its very end, counts as whole.
_FEW_KERNELS = 0.05


def complete_steps(trace: RankTrace, of_span: Integers, length: Integers) -> Mask:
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
    whole[whole] = ~_partial_ends(trace, of_span, length, whole)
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


def _partial_ends(trace: RankTrace, of_span: Integers, length: Integers, kept: Mask) -> Mask:
    """Of the kept steps, those at either end that the recording holds only a part of."""
    rows = np.append(np.flatnonzero(is_work(trace.spans)), trace.lost_launches)
    work, length = np.bincount(of_span[rows] + 1, minlength=len(kept) + 1)[1:][kept], length[kept]
    partial = np.zeros(len(work), np.bool_)
    if len(work) < 4:
        return partial
    less = work < (1 - _UNLIKE) * np.quantile(work[1:-1], 0.25, method="higher")
    # A step that hangs also does less, but it is a long one.
    less &= length < (1 + _UNLIKE) * np.median(length)
    if less[-1] and _device_recorded_to_the_end(trace.spans, length):
        partial = np.logical_and.accumulate(less[::-1])[::-1].copy()
    partial[0] = less[0] and not less[1] and length[0] < (1 - _UNLIKE) * np.median(length)
    return partial


def _device_recorded_to_the_end(spans: Spans, length: Integers) -> bool:
    end, work = spans.start_ns + spans.duration_ns, spans.on_device & is_work(spans)
    host_end = end[~spans.on_device & (spans.kind != Kind.OTHER)].max(initial=NO_TIME)
    return bool(work.any() and int(end[work].max()) + int(_UNLIKE * np.median(length)) >= host_end)


def _still_queued(trace: RankTrace, length: Integers) -> Mask:
    """For each lost launch, whether the recording simply ended before its kernel did."""
    spans, lost = trace.spans, trace.lost_launches
    if not len(lost) or not len(length) or not _device_recorded_to_the_end(spans, length):
        return np.zeros(len(lost), np.bool_)
    latest = spans.launch_ns[spans.on_device & is_work(spans)].max()
    return np.asarray(spans.start_ns[lost] > latest)


def dropped_launches(trace: RankTrace, of_span: Integers, length: Integers) -> Integers:
    """The lost launches, less the last few, whose kernels a profiler often misses as it stops."""
    lost, queued = trace.lost_launches, _still_queued(trace, length)
    if not queued.any():
        return lost
    last = is_work(trace.spans) & (of_span == len(length) - 1)
    return lost[~queued] if queued.sum() <= _FEW_KERNELS * last.sum() else lost


def without_profiler_stop(
    spans: Spans, of_span: Integers, start: Integers, end: Integers
) -> Integers:
    """A last marker that stays open while the profiler stops is closed when the others would be."""
    length = end - start
    if len(length) < 2 or length[-1] <= (1 + _UNLIKE) * length[:-1].max():
        return end
    rows = np.flatnonzero(_shows_progress(spans) & (of_span >= 0))
    done = start.copy()
    np.maximum.at(done, of_span[rows], (spans.start_ns + spans.duration_ns)[rows])
    usual_tail = max(int(np.median((end - done)[:-1])), 0)
    closed = max(done[-1] + usual_tail, start[-1] + int(np.median(length[:-1])))
    return np.append(end[:-1], min(end[-1], closed))


def after_earlier_work(spans: Spans, of_span: Integers, start: Integers, end: Integers) -> Integers:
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
    elif spans.start_ns[orphan].min(initial=begins) < spans.launch_ns[launched].min():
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
