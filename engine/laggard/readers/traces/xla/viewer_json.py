"""The Chrome trace that XLA derives from an XPlane. Its process ids are planes, not ranks."""

import zlib
from collections.abc import Iterator

import numpy as np

from laggard.kernels.primitives.pair_numbering import distinct_pairs
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.spans import NO_TIME, RankTrace
from laggard.readers.traces.event_stream import Field
from laggard.readers.traces.events import ABSENT, Events, Integers, read_events
from laggard.readers.traces.xla.devices import device_traces, host_in_name
from laggard.readers.traces.xla.profile import Line, Profile, XlaEvents
from laggard.units import counted

# XLA keeps the earliest events up to this many, unless TF_PROFILER_TRACE_VIEWER_MAX_EVENTS is set.
_USUAL_CAP = 1_000_000
_LATEST_NS = 2**61


def read_viewer_json(file: InputFile, context: ReadContext) -> Iterator[RankTrace]:
    events, _, truncated = read_events(file, context)
    is_span = events.has_phase("X")[events.signature]
    if is_span.sum() == _USUAL_CAP:
        truncated = True
        context.warn(
            file,
            f"XLA cut it at {_USUAL_CAP:,} events; give the .xplane.pb file, which has them all",
        )
    timed = is_span & (events.start_ns > -_LATEST_NS) & (events.start_ns < _LATEST_NS)
    if untimed := int((is_span & ~timed).sum()):
        context.warn(file, f"left out {counted(untimed, 'event')} with no usable start time")
    lines, line = _lines(events)
    signature, fields = events.signature[timed], events.fields

    def text(field: Field) -> Integers:
        return np.where(fields[:, field] < 0, ~fields[:, field], 0).astype(np.int64)[signature]

    def whole(field: Field) -> Integers:
        numbers = events.numbers(fields[:, field])
        return np.where(numbers < 0, NO_TIME, numbers)[signature]

    # A run's id can be any 64 bits, and only has to tell runs apart.
    run = events.apply(lambda text: zlib.crc32(text.encode()), fields[:, Field.RUN])
    columns = XlaEvents(
        line=line[signature],
        start_ns=events.start_ns[timed],
        duration_ns=events.duration_ns[timed].clip(0),
        name=text(Field.NAME),
        instruction=text(Field.INSTRUCTION),
        module=text(Field.MODULE),
        kernel_details=text(Field.GRID),
        step=whole(Field.STEP),
        correlation=events.correlation[timed],
        ordinal=whole(Field.DEVICE),
        run=run[signature],
    )
    profile = Profile(columns, lines, events.texts, host_in_name(file), truncated=truncated)
    return device_traces(profile, file, context)


def _lines(events: Events) -> tuple[list[Line], Integers]:
    """The lines, and the place of each signature among them."""
    fields = events.fields
    labels: dict[tuple[str, int, int], str] = {}
    for row in fields[events.has_phase("M") & (fields[:, Field.LABEL] != ABSENT)].tolist():
        kind = events.text(row[Field.NAME])
        thread = row[Field.TID] if kind == "thread_name" else 0
        labels[kind, row[Field.PID], thread] = events.text(row[Field.LABEL])
    threads, line = distinct_pairs(fields[:, Field.PID], fields[:, Field.TID])
    lines = [
        Line(labels.get(("process_name", pid, 0), ""), labels.get(("thread_name", pid, tid), ""))
        for pid, tid in threads
    ]
    return lines, line.astype(np.int64)
