"""Finds the kernels that a job ran but its profiler dropped, or wrote without their times."""

import re

import numpy as np

from laggard.readers.spans import NO_TIME, Kind
from laggard.readers.traces.event_stream import Field
from laggard.readers.traces.events import Integers, Mask
from laggard.readers.traces.process import Process

# Copies and fills are left out, since an empty one leaves no record.
_STARTS_A_KERNEL = re.compile(r"Launch\w*Kernel|GraphLaunch")
# The device's clock and the host's never disagree by this much.
_LONG_BEFORE_NS = 60 * 10**9
# Old traces round to microseconds, so only a kernel that is usually this long cannot last zero.
_MEASURABLE_NS = 10_000


def discard_zeroed(process: Process) -> Integers:
    """Takes the meaning from kernels whose start or length was zeroed; returns their rows."""
    start, duration = process.events.start_ns, process.events.duration_ns
    rows = np.flatnonzero(_is_device_work(process))
    host = start[~process.on_device]
    zeroed = start[rows] < (int(host.min()) - _LONG_BEFORE_NS if len(host) else NO_TIME)
    empty = duration[rows] == 0
    if empty.any():
        _, name = np.unique(process.field(Field.NAME, rows), return_inverse=True)
        timed = np.bincount(name, ~empty)
        usual = np.bincount(name, duration[rows]) / np.maximum(timed, 1)
        never_timed = (timed == 0) & (empty.mean() > 0.5)
        zeroed |= empty & ((usual >= _MEASURABLE_NS) | never_timed)[name]
    rows = rows[zeroed]
    process.kind[rows], duration[rows] = Kind.OTHER, 0
    return rows


def lost_launches(process: Process, launch: Integers) -> Integers:
    """The rows of launches whose kernel is missing. `launch` gives each span's launch, or -1."""
    events, work = process.events, _is_device_work(process)
    answered = np.zeros(len(work), np.bool_)
    answered[launch[work & (launch >= 0)]] = True
    if work.any() and not answered.any():
        return np.empty(0, np.int64)
    calls = np.flatnonzero((process.kind == Kind.LAUNCH) & ~answered)
    names = process.field(Field.NAME, calls)
    starts_one = events.apply(lambda name: bool(_STARTS_A_KERNEL.search(name)), names) > 0
    rows: Integers = calls[starts_one & (events.correlation[calls] != NO_TIME)]
    if not len(rows):
        return rows
    # A runtime call and the driver call inside it start one kernel between them.
    lost = np.zeros(len(work), np.bool_)
    lost[rows] = True
    around = process.enclosing(lost, np.flatnonzero(answered))
    lost[around[around >= 0]] = False
    rows = rows[lost[rows] & (process.enclosing(answered, rows) < 0)]
    return rows[~_while_capturing(process, calls, rows)]


def _while_capturing(process: Process, calls: Integers, rows: Integers) -> Mask:
    """A launch that is being captured into a graph runs nothing."""
    events = process.events
    change = events.apply(
        lambda name: ("BeginCapture" in name) - ("EndCapture" in name),
        process.field(Field.NAME, calls),
    )
    begun, ended = (
        np.searchsorted(np.sort(events.start_ns[calls[change == sign]]), events.start_ns[rows])
        for sign in (1, -1)
    )
    return np.asarray(begun > ended)


def _is_device_work(process: Process) -> Mask:
    return process.on_device & np.isin(
        process.kind, (Kind.COMPUTE, Kind.MEMORY, Kind.COMMUNICATION)
    )
