"""What each communication in a Kineto trace was: operation, group, size, counter and peer."""

import json
import math
import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from laggard import limits
from laggard.kernels.primitives.pair_numbering import distinct_pairs
from laggard.readers.spans import Communications, Kind, Op, ProcessGroup
from laggard.readers.traces.classify import Role, element_bytes, op_named, peer_in_label
from laggard.readers.traces.event_stream import Field
from laggard.readers.traces.events import ABSENT, Integers
from laggard.readers.traces.groups import bounded, configured_groups, process_group, within_limits
from laggard.readers.traces.process import Process

# The tensors, the group, the peer and a tag.
_PEER_IN_CALL = re.compile(r'\["","","(\d{1,8})","-?\d+"\]')
_PIPELINE = re.compile(r"pipe|(?<![a-z])pp(?![a-z])", re.IGNORECASE)
_LARGEST_MESSAGE = 2**50


def describe_communications(
    process: Process, launch: Integers, distributed: dict[str, Any], world_size: int | None
) -> tuple[Communications, tuple[ProcessGroup, ...]]:
    """`launch` is, for every span, the row of the host call behind it, or -1."""
    sources = _Sources(process, launch)
    op = sources.ops()
    configured = configured_groups(distributed.get("pg_config"), world_size)
    group, groups = sources.groups(configured, world_size)
    point_to_point = op >= Op.SEND
    # Sends and receives have a counter of their own, which peers do not share.
    seq = np.where(point_to_point, -1, process.events.numbers(sources.argument(Field.SEQ)))
    peer = np.full(len(op), -1, np.int32)
    if len(messages := np.flatnonzero((op == Op.SEND) | (op == Op.RECV))):
        peer[messages] = sources.peers(messages, group, groups, bounded(distributed.get("rank")))
    sizes = np.array([*(entry.size or 0 for entry in groups), 0], np.int64)[group]
    communications = Communications(
        span=sources.rows,
        op=op,
        group=group,
        bytes=sources.message_bytes(op, sizes),
        seq=seq,
        peer=peer,
    )
    return communications, tuple(groups)


class _Sources:
    """For each communication, the rows of the spans that may describe it, or -1."""

    def __init__(self, process: Process, launch: Integers) -> None:
        self.process = process
        self.events = process.events
        self.rows = np.flatnonzero(process.kind == Kind.COMMUNICATION)
        launches = launch[self.rows]
        on_device = process.on_device[self.rows]
        self.parameters, label, call = (
            process.enclosing(process.role == role, np.where(on_device, launches, -1))
            for role in (Role.PARAMETERS, Role.LABEL, Role.CALL)
        )
        self.label = np.where(on_device, label, self.rows)
        self.call = np.where(on_device, call, launches)
        # A batch of sends and receives is one kernel, launched after all of their calls return.
        self.batch = self._last_batched(np.where(on_device & (call < 0), launches, -1), launches)

    def _last_batched(self, alone: Integers, launches: Integers) -> Integers:
        """For each launch in `alone`, the span that describes the last message queued for it."""
        process, start = self.process, self.events.start_ns
        if (alone < 0).all():
            return alone
        calls = np.flatnonzero((process.role == Role.CALL) | (process.role == Role.PARAMETERS))
        named = self.events.apply(op_named, process.field(Field.COLLECTIVE, calls))
        is_message = np.isin(np.maximum(named, process.op[calls]), (Op.SEND, Op.RECV))
        rows = np.append(calls[is_message], np.unique(launches[launches >= 0]))
        rows = rows[np.lexsort((start[rows], process.thread[rows]))]
        follows = (np.diff(process.thread[rows]) == 0) & (process.kind[rows[:-1]] != Kind.LAUNCH)
        before = np.full(len(start) + 1, -1)
        before[rows[1:][follows]] = rows[:-1][follows]
        return np.asarray(before[alone])

    def argument(self, field: Field) -> NDArray[np.int32]:
        own = self.process.field(field, self.rows)
        return np.where(own == ABSENT, self.process.field(field, self.parameters), own)

    def group_argument(self, field: Field) -> NDArray[np.int32]:
        """The messages of a batch share their group, but not their size or peer."""
        own = self.argument(field)
        return np.where(own == ABSENT, self.process.field(field, self.batch), own)

    def ops(self) -> NDArray[np.int8]:
        op = self.events.apply(op_named, self.argument(Field.COLLECTIVE)).astype(np.int8)
        for rows in (self.label, self.call, self.rows):
            op = np.where((op == Op.UNKNOWN) & (rows >= 0), self.process.op[rows], op)
        # RCCL gives all its kernels one name.
        op[(op == Op.UNKNOWN) & (self.batch >= 0)] = Op.SEND_RECV
        # A kernel launched before the recording has no label, so it goes by its labelled twins.
        vague = (self.label < 0) & ((op == Op.UNKNOWN) | (op == Op.SEND_RECV))
        if vague.any() and (self.label >= 0).any():
            field = self.process.field
            _, twin = distinct_pairs(field(Field.NAME, self.rows), field(Field.TID, self.rows))
            for number in np.unique(twin[vague]):
                known = np.unique(op[(twin == number) & (self.label >= 0)])
                if len(known) == 1 and known[0] < Op.SEND:
                    op[vague & (twin == number)] = known[0]
        return op

    def groups(
        self, configured: list[ProcessGroup], world_size: int | None
    ) -> tuple[NDArray[np.int32], list[ProcessGroup]]:
        groups = list(configured)
        index = {group.name: number for number, group in enumerate(groups)}
        ranks = self.group_argument(Field.GROUP_RANKS)
        description = self.group_argument(Field.GROUP_DESCRIPTION)
        size = self.events.numbers(self.group_argument(Field.GROUP_SIZE))
        pairs, pair = distinct_pairs(self.group_argument(Field.GROUP_NAME), ranks)
        example = np.empty(len(pairs), np.int64)
        example[pair] = np.arange(len(pair))
        seen = (
            process_group(
                self.events.text(name),
                self.events.text(int(description[row])),
                self.events.text(members),
                bounded(int(size[row]), limits.MAX_RANK + 1),
                world_size,
            )
            for (name, members), row in zip(pairs, example.tolist(), strict=True)
        )
        numbers = [_register(each, groups, index) for each in within_limits("", seen)]
        group = np.array(numbers, np.int32)[pair]
        if len(configured) == len(groups) == 1:
            group[self.process.role[self.rows] != Role.CUSTOM] = 0
        return group, groups

    def message_bytes(self, op: NDArray[np.int8], group_size: Integers) -> Integers:
        elements = np.maximum(
            *(
                self.events.numbers(self.argument(f))
                for f in (Field.IN_ELEMENTS, Field.OUT_ELEMENTS)
            )
        )
        width = self.events.apply(element_bytes, self.argument(Field.DTYPE))
        stated = (elements >= 0) & (elements < _LARGEST_MESSAGE) & (width > 0)
        if stated.all():
            return elements * width
        # The backend's span lists only inputs, and an all-gather's output is the larger.
        given = self._tensor_bytes(self.label)
        gathered = np.where((given < _LARGEST_MESSAGE >> 12) & (group_size > 0), group_size, -1)
        given = np.where((op == Op.ALL_GATHER) & (given > 0), given * gathered, given)
        shaped = np.maximum(given, self._tensor_bytes(self.call)).clip(min=-1)
        return np.where(stated, elements * width, shaped)

    def peers(
        self, rows: Integers, group: NDArray[np.int32], groups: list[ProcessGroup], rank: int | None
    ) -> Integers:
        """The other end of these communications, which are sends and receives."""
        field, apply = self.process.field, self.events.apply
        # NCCL's label and the arguments of gloo's call give a place within the group.
        place = np.maximum(
            apply(peer_in_label, field(Field.NAME, self.label[rows])),
            apply(_peer_in_call, field(Field.CALL_INPUTS, self.call[rows])),
        ).astype(np.int32)
        unnamed = np.unique(place[(group[rows] < 0) & (place >= 0)]).tolist()
        likely = _groups_for_messages(groups, unnamed, rank)

        def member(place: int, number: int) -> int:
            lists = [groups[number].ranks] if number >= 0 else likely
            found = {ranks[place] for ranks in lists if 0 <= place < len(ranks)}
            return found.pop() if len(found) == 1 else -1

        pairs, pair = distinct_pairs(place, group[rows])
        placed = np.array([member(*both) for both in pairs], np.int64)[pair]
        stated = self.events.numbers(self.argument(Field.PEER)[rows])
        return np.where((stated >= 0) & (stated <= limits.MAX_RANK), stated, placed)

    def _tensor_bytes(self, rows: Integers) -> Integers:
        field, text = self.process.field, self.events.text
        pairs, pair = distinct_pairs(field(Field.DIMS, rows), field(Field.TYPES, rows))
        sizes = [_largest_tensor(text(dims), text(types)) for dims, types in pairs]
        return np.array(sizes, np.int64)[pair]


def _peer_in_call(inputs: str) -> int:
    match = _PEER_IN_CALL.match(inputs)
    return int(match[1]) if match else -1


def _groups_for_messages(
    groups: list[ProcessGroup], places: list[int], rank: int | None
) -> list[tuple[int, ...]]:
    """The members of each group in which a rank could have addressed all these places."""
    possible = [
        group
        for group in groups
        if all(place < len(group.ranks) and group.ranks[place] != rank for place in places)
    ]
    pipelines = [group for group in possible if _PIPELINE.search(group.description)]
    return [group.ranks for group in pipelines or possible]


def _register(seen: ProcessGroup, groups: list[ProcessGroup], index: dict[str, int]) -> int:
    if not seen.name:
        if not seen.ranks:
            return -1
        # Early 2024 gave members but no name.
        twins = [group for group in groups if group.ranks == seen.ranks]
        stride = seen.ranks[1] - seen.ranks[0] if len(seen.ranks) > 1 else 1
        label = f"ranks {seen.ranks[0]}:{seen.ranks[-1]}:{stride}"
        seen = twins[0] if len(twins) == 1 else replace(seen, name=label)
    number = index.setdefault(seen.name, len(groups))
    if number == len(groups):
        groups.append(seen)
    elif seen.ranks and not groups[number].ranks:
        groups[number] = seen
    return number


@lru_cache(maxsize=4096)
def _largest_tensor(dims: str, types: str) -> int:
    try:
        sizes = [
            math.prod(shape) * element_bytes(dtype)
            for shape, dtype in zip(json.loads(dims), json.loads(types), strict=False)
            if element_bytes(dtype) and all(type(length) is int for length in shape)
        ]
    except (ValueError, TypeError, AttributeError):
        return -1
    largest: int = max(sizes, default=-1)
    return largest if 0 <= largest < _LARGEST_MESSAGE else -1
