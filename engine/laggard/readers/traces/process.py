"""The spans of one process, classified, before anything is linked."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.graph import span_nesting
from laggard.kernels.primitives.pair_numbering import distinct_pairs
from laggard.readers.spans import Kind
from laggard.readers.traces import timing
from laggard.readers.traces.classify import Class, Role
from laggard.readers.traces.event_stream import Field
from laggard.readers.traces.events import ABSENT, Events, Integers, whole_number


@dataclass(frozen=True)
class Process:
    """Columns by span. Where a span's own field is wanted, `field` gives it."""

    events: Events
    kind: NDArray[np.int8]
    on_device: NDArray[np.bool_]
    role: NDArray[np.int8]
    op: NDArray[np.int8]
    step: Integers

    @classmethod
    def classify(
        cls, events: Events, classify: Callable[[str, str], Class], warn: Callable[[str], None]
    ) -> "Process":
        """Spans whose times cannot be true are given no length and no meaning."""
        fields = events.fields
        pairs, pair = distinct_pairs(fields[:, Field.CATEGORY], fields[:, Field.NAME])
        classes = [classify(events.text(category), events.text(name)) for category, name in pairs]
        table = np.fromiter(chain.from_iterable(classes), np.int64).reshape(-1, len(Class._fields))
        row = pair[events.signature]
        kind, on_device, role, op = table[:, :4].T.astype(np.int8).take(row, axis=1)
        step = table[:, 4][row]
        process = cls(events, kind, on_device.view(np.bool_), role, op, step)
        impossible = timing.neutralise_impossible(events.start_ns, events.duration_ns)
        impossible = np.append(impossible, process._overrunning())
        events.duration_ns[impossible] = 0
        kind[impossible], role[impossible], step[impossible] = Kind.OTHER, Role.NONE, -1
        if len(impossible):
            warn(timing.impossible_warning(len(impossible)))
        return process

    def _overrunning(self) -> Integers:
        """Kernels that are longer than the whole recording, though their stream went on."""
        start, duration = self.events.start_ns, self.events.duration_ns
        if not len(start):
            return np.empty(0, np.int64)
        kernel = self.on_device & np.isin(self.kind, (Kind.COMPUTE, Kind.COMMUNICATION))
        rows = np.flatnonzero(kernel & (duration > start.max() - start.min()))
        if not len(rows):
            return rows
        latest = np.full(self.thread.max() + 1, start.min())
        np.maximum.at(latest, self.thread[kernel], start[kernel])
        return rows[start[rows] < latest[self.thread[rows]]]

    def field(self, field: Field, rows: Integers) -> NDArray[np.int32]:
        """The field's code for each row; absent where the row is -1."""
        codes: NDArray[np.int32] = self.events.fields[:, field].take(self.events.signature[rows])
        codes[rows < 0] = ABSENT
        return codes

    @cached_property
    def thread(self) -> NDArray[np.int32]:
        """Threads and streams, numbered from zero."""
        fields = self.events.fields
        _, thread = distinct_pairs(fields[:, Field.PID], fields[:, Field.TID])
        return thread[self.events.signature]

    def enclosing(self, candidates: NDArray[np.bool_], rows: Integers) -> Integers:
        """The innermost candidate around each row; -1 if there is none or the row is -1."""
        found = np.full(len(rows), -1, np.int64)
        known = rows >= 0
        found[known] = span_nesting.enclosing(
            np.flatnonzero(candidates),
            rows[known],
            self.thread,
            self.events.start_ns,
            self.events.duration_ns,
        )
        return found

    def mark_host_compute(self, exclusive: NDArray[np.bool_]) -> Integers:
        """Make the outermost tensor operators compute, unless in or around an `exclusive` span."""
        role = (self.role == Role.TENSOR).astype(np.int8) * np.int8(span_nesting.CANDIDATE)
        role[(self.kind == Kind.STEP) | (self.kind == Kind.COMMUNICATION)] = span_nesting.DIVIDER
        role[exclusive | (self.role == Role.WAIT)] = span_nesting.EXCLUSIVE
        role[(self.kind == Kind.DATALOAD) | (self.kind == Kind.CHECKPOINT)] = span_nesting.EXCLUSIVE
        rows = span_nesting.outermost(
            role, self.thread, self.events.start_ns, self.events.duration_ns
        )
        self.kind[rows] = Kind.COMPUTE
        return rows

    def lanes(self) -> Integers:
        """The stream or thread id. One that is a name, not a number, gets a negative id."""
        events = self.events
        stream = events.numbers(events.fields[:, Field.STREAM])[events.signature]
        tid = events.fields[:, Field.TID]
        lane = events.apply(lambda text: whole_number(text.removeprefix("stream ")), tid)
        lane = np.where(lane >= 0, lane, tid)[events.signature]
        np.copyto(lane, stream, where=self.on_device & (stream >= 0))
        return lane

    def names(self) -> tuple[NDArray[np.int32], list[str]]:
        """Each span's index into the list of distinct names, and that list."""
        strings, index = self.events.distinct_texts(self.events.fields[:, Field.NAME])
        return index[self.events.signature], strings
