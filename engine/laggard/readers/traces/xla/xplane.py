"""Decodes an XSpace. Field numbers are those of XLA's xplane.proto."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.protobuf import ABSENT, PADDING, Integers, Messages, nested, number, span
from laggard.readers.spans import RankTrace
from laggard.readers.text.problems import shown
from laggard.readers.traces.xla.devices import device_traces, host_in_name
from laggard.readers.traces.xla.names import collective
from laggard.readers.traces.xla.profile import Line, Profile, XlaEvents

# The format's own limit.
_MOST_BYTES = 2**31 - 1 - PADDING
# Real profiles compress about five times.
_MOST_EXPANSION, _SMALL_BYTES = 50, 2**24
_MOST_LINES = 2**16
_BATCH_EVENTS = 2**16
_LATEST_NS = 2**61
_TEXT_STATS = ("hlo_op", "hlo_category", "hlo_module", "kernel_details")
_NUMBER_STATS = ("step_num", "correlation_id", "device_ordinal", "run_id", "_p", "_c")
_STATS = (*_TEXT_STATS, *_NUMBER_STATS)


def read_xplane(file: InputFile, context: ReadContext) -> Iterator[RankTrace]:
    return device_traces(read_profile(file, context), file, context)


def read_profile(file: InputFile, context: ReadContext) -> Profile:
    data = _content(file)
    # Even compressed, an event's times take more than a byte.
    messages = Messages(data, file.name, "XPlane profile", most=file.path.stat().st_size)
    space = span(np.zeros(1, np.int64), np.array([len(data) - PADDING]))
    for field in (2, 3):
        for remark in messages.repeated(space, nested(field))[0][:3].tolist():
            context.warn(file, f"the profiler reported {shown(messages.text(remark))}")
    places = messages.repeated(space, nested(1))[0]
    _check_count(file, len(places))
    lines: list[Line] = []
    facts: dict[str, int] = {}
    parts = []
    for place in places:
        plane = _Plane(messages, place)
        facts |= plane.facts()
        parts.append(plane.events(lines, file))
    origin = facts.get("profile_start_time", 0)
    events = XlaEvents.concatenate(parts)
    latest = int(events.start_ns.max(initial=0))
    # Times count from the session's start, except in old files, which give the wall clock.
    if 0 < origin < _LATEST_NS and latest < origin // 2:
        events.start_ns[:] += origin
        latest += origin
    named = messages.text(int(messages.fields(space, nested(4))[0, 0]))
    host = named if named not in ("", "localhost") else host_in_name(file)
    return Profile(events, lines, messages.texts(), host, facts.get("process_id"), latest > 10**18)


def _content(file: InputFile) -> NDArray[np.uint8]:
    size = file.path.stat().st_size
    limit = min(_MOST_BYTES, _SMALL_BYTES + _MOST_EXPANSION * size)
    content = bytearray()
    for block in file.blocks() if size <= limit else ():
        content += block
        if len(content) > limit:
            break
    if max(size, len(content)) > limit:
        cause = "is over 2 GiB" if limit == _MOST_BYTES else f"expands over {_MOST_EXPANSION} times"
        raise InputError(file.name, f"{cause}, which no XPlane profile does")
    content += bytes(PADDING)
    return np.frombuffer(content, np.uint8)


def _check_count(file: InputFile, count: int) -> None:
    if count > _MOST_LINES:
        raise InputError(file.name, f"has over {_MOST_LINES:,} planes, threads or streams")


class _Table:
    """Finds the row of an id. An unknown id gets the row after the last."""

    def __init__(self, ids: Integers) -> None:
        self._order = np.append(np.argsort(ids, kind="stable"), len(ids))
        self._sorted = np.append(np.sort(ids), ABSENT)

    def rows(self, ids: Integers) -> Integers:
        place = np.searchsorted(self._sorted[:-1], ids)
        return np.where(self._sorted[place] == ids, self._order[place], self._order[-1])


class _Plane:
    def __init__(self, messages: Messages, place: np.int64) -> None:
        self._messages, self._place = messages, np.array([place])
        self._name = messages.text(int(messages.fields(self._place, nested(2))[0, 0]))
        ids, entries = self._map(5)
        names = messages.fields(entries, nested(2))[0]
        # A stat's text is often a reference to the name of another stat.
        self._stat_table, self._stat_names = _Table(ids), np.append(messages.codes(names), 0)
        short = np.flatnonzero((names & 0xFFFFFFFF) - (names >> 32) < 20)
        self._stat_ids = {messages.text(int(names[row])): int(ids[row]) for row in short}

    def facts(self) -> dict[str, int]:
        stats = self._stats(self._place, 6, ("profile_start_time", "process_id"))
        return {name: int(values[0]) for name, values in stats.items() if values[0] != ABSENT}

    def events(self, lines: list[Line], file: InputFile) -> XlaEvents:
        """Also adds the plane's lines to `lines`."""
        messages = self._messages
        places = messages.repeated(self._place, nested(3))[0]
        _check_count(file, len(lines) + len(places))
        names, origins = messages.fields(places, nested(2), number(3))
        events, line = messages.repeated(places, nested(4))
        ids, kinds = self._map(4)
        # An empty message stands for any kind of event that the plane fails to list.
        table, kinds = _Table(ids), np.append(kinds, 0)
        name, short_name = messages.fields(kinds, nested(2), nested(4))
        # A TPU's operations are named by their whole instruction.
        name = messages.codes(np.where((short_name != 0) & ("TPU" in self._name), short_name, name))
        shared = self._stats(kinds, 5, _STATS)
        parts, flows = [], [np.empty((2, 0), np.int64)]
        for first in range(0, len(events), _BATCH_EVENTS):
            batch = slice(first, first + _BATCH_EVENTS)
            ids, offset, length = messages.fields(events[batch], number(1), number(2), number(3))
            kind = table.rows(ids)
            stats = self._stats(events[batch], 4, _STATS)
            for stat, values in shared.items():
                if (values != ABSENT).any():
                    stats[stat] = np.where(stats[stat] == ABSENT, values[kind], stats[stat])
            instruction = np.where(stats["hlo_op"] > 0, stats["hlo_op"], stats["hlo_category"])
            flows.append(np.stack([stats["_p"], stats["_c"]]))
            parts.append(
                XlaEvents(
                    line=line[batch] + len(lines),
                    start_ns=origins[line[batch]].clip(-_LATEST_NS, _LATEST_NS) + offset // 1000,
                    duration_ns=length // 1000,
                    name=name[kind],
                    instruction=instruction.clip(0),
                    module=stats["hlo_module"].clip(0),
                    kernel_details=stats["kernel_details"].clip(0),
                    step=stats["step_num"],
                    correlation=stats["correlation_id"],
                    ordinal=stats["device_ordinal"],
                    run=stats["run_id"],
                )
            )
        lines += [Line(self._name, messages.text(name)) for name in names.tolist()]
        return _until_finished(
            XlaEvents.concatenate(parts), np.concatenate(flows, axis=1), messages
        )

    def _map(self, field: int) -> Integers:
        entries = self._messages.repeated(self._place, nested(field))[0]
        return self._messages.fields(entries, number(1), nested(2))

    def _stats(self, owners: Integers, field: int, names: tuple[str, ...]) -> dict[str, Integers]:
        """Each stat's number, or the code of its text; ABSENT where an owner lacks it."""
        messages = self._messages
        stats = {name: np.full(len(owners), ABSENT) for name in names}
        used = [name for name in names if name in self._stat_ids]
        found = messages.by_key(owners, nested(field), [self._stat_ids[name] for name in used])
        for name, places in zip(used, found, strict=True):
            rows = np.flatnonzero(places)
            if name in _TEXT_STATS:
                text, reference = messages.fields(places[rows], nested(5), number(7))
                codes = self._stat_names[self._stat_table.rows(reference)]
                codes[text != 0] = messages.codes(text[text != 0])
                stats[name][rows] = codes
            else:
                unsigned, signed = messages.fields(places[rows], number(3), number(4))
                stats[name][rows] = unsigned | signed
        return stats


def _until_finished(events: XlaEvents, flows: Integers, messages: Messages) -> XlaEvents:
    """On a CPU, a collective's event may only start it. A later event then marks its end.

    Other operations have such marks too, which come late if their thread waits in a collective.
    """
    produces, consumes = flows
    started = np.flatnonzero((produces != ABSENT) & (events.instruction > 0))
    if not len(started):
        return events
    texts = messages.texts()
    started = started[np.array([bool(collective(t)) for t in texts])[events.instruction[started]]]
    is_end = np.array([text.startswith("end: ") for text in texts])
    ends = np.flatnonzero((consumes != ABSENT) & is_end[events.name])
    row = np.append(ends, -1)[_Table(consumes[ends]).rows(produces[started])]
    started, row = started[row >= 0], row[row >= 0]
    length = events.start_ns[row] - events.start_ns[started]
    events.duration_ns[started] = np.maximum(events.duration_ns[started], length)
    return events
