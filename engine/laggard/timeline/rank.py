"""Reduces one rank's spans to its steps, its operations and the work between them."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.graph.coverage import paint, stalls, time_between
from laggard.readers.spans import NO_TIME, Kind, RankTrace
from laggard.timeline.columns import Columns, Integers, Mask, number_groups
from laggard.timeline.flaws import Flaws, find_flaws
from laggard.timeline.step_windows import StepWindows, find_steps

# A rank may do this share of a wait's length in other work and still have been held up by it: a
# small kernel on a side stream, or a span that closes a moment after the wait has returned.
_STALL_SLACK = 0.25
# An operation that starts this soon after another on its lane was queued behind it.
_QUEUED_NS = 100_000


class _Doing(IntEnum):
    """Where activities overlap, the highest one gets the time."""

    NOTHING = 0
    DATALOAD = 1
    CHECKPOINT = 2
    GC = 3
    COPYING = 4
    COMMUNICATING = 5
    BUSY = 6


_HOST_KINDS = {
    Kind.DATALOAD: _Doing.DATALOAD,
    Kind.CHECKPOINT: _Doing.CHECKPOINT,
    Kind.GC: _Doing.GC,
}


@dataclass
class Steps(Columns):
    step: Integers
    start_ns: Integers
    step_ns: Integers
    comm_ns: Integers
    blocked_ns: Integers
    compute_ns: Integers
    dataload_ns: Integers
    gc_ns: Integers
    checkpoint_ns: Integers
    # Those that the rank's own recording shows.
    flaws: Flaws


@dataclass
class Segments(Columns):
    """The rank's own work, cut wherever it starts an operation or waits for one."""

    step: Integers
    start_ns: Integers
    duration_ns: Integers
    compute_ns: Integers
    dataload_ns: Integers
    gc_ns: Integers
    checkpoint_ns: Integers
    # How many operations the step had started before, which is the same work on every peer.
    phase: NDArray[np.int32]


@dataclass
class Operations(Columns):
    """Communications inside steps, in the order they started. Times are on the rank's clock."""

    step: Integers
    op: NDArray[np.int8]
    group: NDArray[np.int32]
    bytes: Integers
    seq: Integers
    peer: NDArray[np.int32]
    on_device: Mask
    lane: Integers
    start_ns: Integers
    duration_ns: Integers
    exposed_ns: Integers
    # When the rank's work let it start; earlier than `start_ns` if it queued.
    ready_ns: Integers
    # When the rank went on after waiting for it; NO_TIME if it never waited.
    resumed_ns: Integers
    # How many rows back the operation lies that it queued behind; 0 if none.
    queued_behind: NDArray[np.int32]


@dataclass
class KernelTotals(Columns):
    step: Integers
    name: NDArray[np.int32]
    shape: NDArray[np.int32]
    calls: Integers
    total_ns: Integers
    clear_calls: Integers
    clear_ns: Integers


@dataclass(frozen=True)
class RankTimeline:
    windows: StepWindows
    steps: Steps
    segments: Segments
    operations: Operations
    kernels: KernelTotals
    copies: KernelTotals


def summarise(trace: RankTrace) -> RankTimeline:
    windows = find_steps(trace)
    spans = trace.spans
    doing = np.zeros(len(spans.kind), np.int8)
    doing[spans.kind == Kind.COMPUTE] = _Doing.BUSY
    doing[spans.kind == Kind.MEMORY] = _Doing.COPYING
    doing[spans.kind == Kind.COMMUNICATION] = _Doing.COMMUNICATING
    for kind, label in _HOST_KINDS.items():
        doing[(spans.kind == kind) & ~spans.on_device] = label
    rows = np.flatnonzero(doing)
    start, end = spans.start_ns[rows], spans.start_ns[rows] + spans.duration_ns[rows]
    activity = _Activity(start, end, doing[rows])
    operations = _operations(trace, windows, activity)
    held, since, until = _stalls(operations, activity, bool(spans.on_device.any()))
    np.maximum.at(operations.resumed_ns, held, until)
    segments = _segments(trace, windows, operations, activity.with_waits(since, until))
    steps = _steps(windows, activity, segments, find_flaws(trace, windows))
    communication = activity.only(activity.label == _Doing.COMMUNICATING)
    kernels = _totals(trace, windows, communication, Kind.COMPUTE)
    copies = _totals(trace, windows, communication, Kind.MEMORY)
    return RankTimeline(windows, steps, segments, operations, kernels, copies)


class _Activity:
    """What the rank was doing at each moment."""

    def __init__(self, start: Integers, end: Integers, label: NDArray[np.int8]) -> None:
        self.start, self.end, self.label = start, end, label
        self.edges, self.owner = paint(start, end, label, len(_Doing))

    def between(self, start: Integers, end: Integers) -> Integers:
        return time_between(self.edges, self.owner, len(_Doing), start, end)

    def only(self, rows: Mask) -> "_Activity":
        return _Activity(self.start[rows], self.end[rows], self.label[rows])

    def with_waits(self, since: Integers, until: Integers) -> "_Activity":
        """The same, with communication counted only where it held the rank up."""
        rest = self.label != _Doing.COMMUNICATING
        return _Activity(
            np.append(self.start[rest], since),
            np.append(self.end[rest], until),
            np.append(self.label[rest], np.full(len(since), _Doing.COMMUNICATING, np.int8)),
        )


def _operations(trace: RankTrace, windows: StepWindows, activity: _Activity) -> Operations:
    spans, found = trace.spans, trace.communications
    rows = np.flatnonzero(windows.of_span[found.span] >= 0)
    rows = rows[np.argsort(spans.start_ns[found.span[rows]], kind="stable")]
    span = found.span[rows]
    start, duration, lane = spans.start_ns[span], spans.duration_ns[span], spans.lane[span]
    index = windows.of_span[span]
    behind = _queued_behind(lane, start, start + duration)
    ready = _ready_times(trace, span, behind)
    unknown = (behind > 0) & spans.on_device[span] & _without_own_launch(trace, span)
    if unknown.any():
        ready = np.where(unknown, _ready_without_launches(trace, span, behind), ready)
    return Operations(
        step=windows.number[index],
        op=found.op[rows],
        group=found.group[rows],
        bytes=found.bytes[rows],
        seq=found.seq[rows],
        peer=found.peer[rows],
        on_device=spans.on_device[span],
        lane=lane,
        start_ns=start,
        duration_ns=duration,
        exposed_ns=activity.between(start, start + duration)[:, _Doing.COMMUNICATING],
        ready_ns=np.minimum(np.maximum(ready, windows.start_ns[index]), start),
        resumed_ns=np.full(len(rows), NO_TIME),
        queued_behind=behind,
    )


def _queued_behind(lane: Integers, start: Integers, end: Integers) -> NDArray[np.int32]:
    order = np.argsort(lane, kind="stable")
    earlier, later = order[:-1], order[1:]
    gap = start[later] - end[earlier]
    queued = (lane[later] == lane[earlier]) & (gap >= 0) & (gap <= _QUEUED_NS)
    behind = np.zeros(len(lane), np.int32)
    behind[later[queued]] = (later - earlier)[queued]
    return behind


def _ready_times(trace: RankTrace, span: Integers, behind: NDArray[np.int32]) -> Integers:
    """A queued operation was ready once it was launched and the work launched before had run."""
    spans = trace.spans
    start, launch = spans.start_ns[span], spans.launch_ns[span]
    queued = (behind > 0) & (launch != NO_TIME)
    if not queued.any():
        return start
    work = np.flatnonzero((spans.kind == Kind.COMPUTE) & (spans.launch_ns != NO_TIME))
    work = work[np.argsort(spans.launch_ns[work], kind="stable")]
    done = np.maximum.accumulate(np.append(NO_TIME, spans.start_ns[work] + spans.duration_ns[work]))
    inputs = done[np.searchsorted(spans.launch_ns[work], launch)]
    return np.where(queued, np.maximum(launch, inputs), start)


def _without_own_launch(trace: RankTrace, span: Integers) -> Mask:
    """The one launch of a whole graph says nothing about when each of its kernels was ready."""
    spans = trace.spans
    launch = spans.launch_ns[span]
    of_kernels = np.sort(np.append(NO_TIME, spans.launch_ns[spans.kind == Kind.COMPUTE]))
    return np.asarray(of_kernels[np.searchsorted(of_kernels, launch, side="right") - 1] == launch)


def _ready_without_launches(
    trace: RankTrace, span: Integers, behind: NDArray[np.int32]
) -> Integers:
    """Estimates when queued operations were ready, by spreading them evenly between the kernels.

    Their start times only say when the queue released them. Using those would build the recorded
    wait into every replay.
    """
    spans = trace.spans
    start, work = spans.start_ns[span], spans.kind == Kind.COMPUTE
    done = np.sort(np.append(NO_TIME, (spans.start_ns + spans.duration_ns)[work]))
    order = np.argsort(spans.lane[span], kind="stable")
    latest = np.searchsorted(done, start[order], side="right") - 1
    heads = np.flatnonzero(behind[order] == 0)
    sizes = np.diff(heads, append=len(order))
    head, tail = np.repeat(heads, sizes), np.repeat(heads + sizes - 1, sizes)
    kernels = (latest[tail] - latest[head]) * (np.arange(len(order)) - head)
    after = np.minimum(latest[head] + kernels // np.maximum(tail - head, 1), latest)
    ready = np.empty(len(order), np.int64)
    ready[order] = np.maximum(done[after], start[order][head])
    return ready


def _stalls(
    operations: Operations, activity: _Activity, has_device: bool
) -> tuple[Integers, Integers, Integers]:
    if not has_device:
        # Without a device, a host that is loading or collecting is plainly not waiting.
        label = np.where(activity.label == _Doing.COMMUNICATING, activity.label, _Doing.BUSY)
        activity = _Activity(activity.start, activity.end, label.astype(np.int8))
    start, end = operations.start_ns, operations.start_ns + operations.duration_ns
    return stalls(activity.edges, activity.owner != _Doing.BUSY, start, end, _STALL_SLACK)


def _segments(
    trace: RankTrace, windows: StepWindows, operations: Operations, activity: _Activity
) -> Segments:
    waiting = activity.owner == _Doing.COMMUNICATING
    wait_edges = activity.edges[waiting | np.append(False, waiting[:-1])[: len(waiting)]]
    marks = (windows.start_ns, windows.end_ns, operations.ready_ns, wait_edges)
    cuts = np.unique(np.concatenate(marks))
    start, end = cuts[:-1], cuts[1:]
    index = np.searchsorted(windows.start_ns, start, side="right") - 1
    inside = start < np.append(windows.end_ns, NO_TIME)[index]
    kept = inside & (activity.between(start, end)[:, _Doing.COMMUNICATING] == 0)
    # Empty segments open and close each step, so that even one spent waiting has both ends.
    every = np.arange(len(windows.number))
    index = np.concatenate((every, index[kept], every))
    start = np.concatenate((windows.start_ns, start[kept], windows.end_ns))
    end = np.concatenate((windows.start_ns, end[kept], windows.end_ns))
    order = np.argsort(index, kind="stable")
    index, start, end = index[order], start[order], end[order]
    spent = activity.between(start, end)
    if not (trace.spans.kind == Kind.DATALOAD).any():
        spent[:, _Doing.DATALOAD] = _idle_before_first_kernel(
            trace, windows, activity, index, start, end
        )
    started = np.sort(operations.ready_ns)
    phase = np.searchsorted(started, start, side="right")
    phase = np.maximum(phase - np.searchsorted(started, windows.start_ns)[index], 0)
    return Segments(
        step=windows.number[index],
        start_ns=start,
        duration_ns=end - start,
        compute_ns=spent[:, _Doing.BUSY] + spent[:, _Doing.COPYING],
        dataload_ns=spent[:, _Doing.DATALOAD],
        gc_ns=spent[:, _Doing.GC],
        checkpoint_ns=spent[:, _Doing.CHECKPOINT],
        phase=phase.astype(np.int32),
    )


def _idle_before_first_kernel(
    trace: RankTrace,
    windows: StepWindows,
    activity: _Activity,
    index: Integers,
    start: Integers,
    end: Integers,
) -> Integers:
    """The idle time before a step's first kernel, which stands in for missing data loader spans."""
    spans = trace.spans
    computing = (spans.kind == Kind.COMPUTE) & (windows.of_span >= 0)
    first = windows.end_ns.copy()
    np.minimum.at(first, windows.of_span[computing], spans.start_ns[computing])
    first = np.where(first == windows.end_ns, windows.start_ns, first)
    return activity.between(start, np.clip(first[index], start, end))[:, _Doing.NOTHING]


def _steps(windows: StepWindows, activity: _Activity, segments: Segments, flaws: Flaws) -> Steps:
    length = windows.end_ns - windows.start_ns
    firsts = np.flatnonzero(np.diff(segments.step, prepend=-1))

    def total(column: Integers) -> Integers:
        return np.add.reduceat(column, firsts) if len(firsts) else length

    return Steps(
        step=windows.number,
        start_ns=windows.start_ns,
        step_ns=length,
        comm_ns=activity.between(windows.start_ns, windows.end_ns)[:, _Doing.COMMUNICATING],
        blocked_ns=length - total(segments.duration_ns),
        compute_ns=total(segments.compute_ns),
        dataload_ns=total(segments.dataload_ns),
        gc_ns=total(segments.gc_ns),
        checkpoint_ns=total(segments.checkpoint_ns),
        flaws=flaws,
    )


def _totals(
    trace: RankTrace, windows: StepWindows, communication: _Activity, kind: Kind
) -> KernelTotals:
    spans = trace.spans
    rows = np.flatnonzero((spans.kind == kind) & (windows.of_span >= 0))
    start, duration = spans.start_ns[rows], spans.duration_ns[rows]
    clear = communication.between(start, start + duration)[:, _Doing.COMMUNICATING] == 0
    group, groups = number_groups(windows.of_span[rows], spans.name[rows], spans.shape[rows])
    example = np.empty(groups, np.int64)
    example[group] = rows
    return KernelTotals(
        step=windows.number[windows.of_span[example]],
        name=spans.name[example],
        shape=spans.shape[example],
        calls=np.bincount(group, minlength=groups),
        total_ns=np.bincount(group, duration, groups).astype(np.int64),
        clear_calls=np.bincount(group[clear], minlength=groups),
        clear_ns=np.bincount(group[clear], duration[clear], groups).astype(np.int64),
    )
