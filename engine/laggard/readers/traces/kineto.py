"""One process of a PyTorch profiler (Kineto) trace."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from laggard import limits
from laggard.kernels.primitives.pair_numbering import distinct_pairs
from laggard.readers.spans import NO_TIME, Kind, RankTrace, Spans
from laggard.readers.traces.classify import Role
from laggard.readers.traces.event_stream import Field
from laggard.readers.traces.events import ABSENT, Integers
from laggard.readers.traces.groups import bounded, printable
from laggard.readers.traces.kineto_communications import describe_communications
from laggard.readers.traces.launches import match_ids, pair_calls
from laggard.readers.traces.lost_kernels import discard_zeroed, lost_launches
from laggard.readers.traces.process import Process

_HIGHEST_DEVICE = 2**16


def kineto_trace(process: Process, distributed: dict[str, Any]) -> RankTrace:
    """`distributed` is the header's `distributedInfo`."""
    events = process.events
    world_size = bounded(distributed.get("world_size"), limits.MAX_RANK + 1) or None
    zeroed = discard_zeroed(process)
    launch = _find_launches(process)
    lost = lost_launches(process, launch)
    compute = np.flatnonzero(process.kind == Kind.COMPUTE)
    if has_device_work(process) or len(zeroed) or len(lost):
        operator = _launching_operators(process, launch[compute])
    else:
        operator = compute = process.mark_host_compute(_communication_calls(process))
    name, strings = process.names()
    shape = np.full(len(name), -1, np.int32)
    shape[compute] = _shapes(process, compute, operator, strings)
    copies = np.flatnonzero(process.kind == Kind.MEMORY)
    shape[copies] = _sizes(process, copies, strings)
    communications, groups = describe_communications(process, launch, distributed, world_size)
    launch_ns = events.start_ns[launch]
    launch_ns[launch < 0] = NO_TIME
    del launch
    spans = Spans(
        kind=process.kind,
        name=name,
        start_ns=events.start_ns,
        duration_ns=events.duration_ns,
        on_device=process.on_device,
        lane=process.lanes(),
        launch_ns=launch_ns,
        shape=shape,
        step=process.step,
    )
    return RankTrace(
        spans,
        communications,
        strings,
        world_size=world_size,
        gpu=_busiest_device(process, compute),
        backend=printable(distributed.get("backend")) or None,
        groups=groups,
        lost_launches=lost,
    )


def has_device_work(process: Process) -> bool:
    kind = process.kind
    return bool((process.on_device & ((kind == Kind.COMPUTE) | (kind == Kind.COMMUNICATION))).any())


def _find_launches(process: Process) -> Integers:
    """For each span, the row of the runtime or c10d call behind it, or -1."""
    events, kind = process.events, process.kind
    launch = np.full(len(kind), -1, np.int64)
    calls, work = np.flatnonzero(kind == Kind.LAUNCH), np.flatnonzero(process.on_device)
    ids, start = events.correlation, events.start_ns
    matched = match_ids(ids[calls], start[calls], ids[work], start[work])
    launch[work] = np.append(calls, -1)[matched]
    queued = np.flatnonzero((kind == Kind.COMMUNICATION) & ~process.on_device)
    if len(queued):
        calls = np.flatnonzero(process.role == Role.CALL)
        matched = pair_calls(start[calls], process.op[calls], start[queued], process.op[queued])
        launch[queued] = np.append(calls, -1)[matched]
    return launch


def _launching_operators(process: Process, launches: Integers) -> Integers:
    has_dims = process.events.fields[:, Field.DIMS] != ABSENT
    if not has_dims.any():
        return np.full(len(launches), -1, np.int64)
    operator = process.enclosing(process.kind == Kind.OPERATOR, launches)
    # A wrapper's inputs, such as a whole compiled graph's, say little about one of its kernels.
    return np.where(process.role[operator] == Role.WRAPPER, -1, operator)


def _communication_calls(process: Process) -> NDArray[np.bool_]:
    """Spans whose operators belong to a communication, not to the model."""
    calls: NDArray[np.bool_] = process.role == Role.CALL
    # A send's span stays open on the caller's thread while that goes on computing.
    callers = np.unique(process.thread[calls | (process.kind == Kind.STEP)])
    spans = np.flatnonzero(process.kind == Kind.COMMUNICATION)
    calls[spans[~np.isin(process.thread[spans], callers)]] = True
    return calls


def _shapes(process: Process, rows: Integers, operator: Integers, strings: list[str]) -> Integers:
    """Add each row's input dims, or else its launch grid, to `strings`; return the indexes."""
    text = process.events.text
    pairs, pair = distinct_pairs(
        process.field(Field.DIMS, operator), process.field(Field.GRID, rows)
    )
    index = {"": -1}
    numbers = []
    for dims, grid in pairs:
        shape = text(dims)
        if not (shape.startswith("[") and shape.strip("[],")):
            shape = text(grid) and f"grid{text(grid)}"
        numbers.append(index.setdefault(shape, len(strings) + len(index) - 1))
    strings.extend(list(index)[1:])
    return np.array(numbers, np.int64)[pair]


def _sizes(process: Process, copies: Integers, strings: list[str]) -> Integers:
    """Add each copy's size in bytes to `strings`; return the indexes."""
    sizes = process.events.numbers(process.field(Field.BYTES, copies))
    distinct, index = np.unique(sizes, return_inverse=True)
    first = len(strings)
    strings.extend(map(str, distinct.tolist()))
    return np.where(sizes < 0, -1, first + index)


def _busiest_device(process: Process, compute: Integers) -> int | None:
    rows = compute if len(compute) else np.flatnonzero(process.kind == Kind.COMMUNICATION)
    rows = rows[process.on_device[rows]]
    device = process.events.numbers(process.field(Field.DEVICE, rows))
    device = device[(device >= 0) & (device < _HIGHEST_DEVICE)]
    return int(np.bincount(device).argmax()) if len(device) else None
