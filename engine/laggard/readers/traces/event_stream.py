"""Feeds a Chrome-format JSON file to the scanner, block by block."""

import re
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from laggard import limits
from laggard.errors import InputError
from laggard.kernels.parsing import event_scan, interning, json_keys
from laggard.readers.files import InputFile, TruncatedError


class Field(IntEnum):
    """The columns of a signature."""

    PHASE = 0
    NAME = event_scan.NAME - event_scan.PHASE
    CALL_INPUTS = event_scan.CALL_INPUTS - event_scan.PHASE
    PID = 3
    TID = 4
    STREAM = 5
    DEVICE = 6
    GRID = 7
    DIMS = 8
    TYPES = 9
    RANK = 10
    STEP = 11
    LABEL = 12
    COLLECTIVE = 13
    IN_ELEMENTS = 14
    # Only a copy has this, and it has no elements, so the two share a column.
    BYTES = 14
    OUT_ELEMENTS = 15
    DTYPE = 16
    GROUP_NAME = 17
    GROUP_DESCRIPTION = 18
    GROUP_RANKS = 19
    GROUP_SIZE = 20
    SEQ = 21
    PEER = 22
    CATEGORY = 23
    # XLA's arguments take columns that only Kineto's traces use otherwise.
    INSTRUCTION, MODULE, RUN = COLLECTIVE, GROUP_NAME, SEQ


_SCANNED = event_scan.PHASE
_EVENT_KEYS = {
    "args": event_scan.ARGS,
    "ts": event_scan.START,
    "dur": event_scan.DURATION,
    "ph": _SCANNED + Field.PHASE,
    "cat": _SCANNED + Field.CATEGORY,
    "name": _SCANNED + Field.NAME,
    "pid": _SCANNED + Field.PID,
    "tid": _SCANNED + Field.TID,
}
_ARGUMENT_KEYS = dict.fromkeys(("correlation", "correlation_id"), event_scan.CORRELATION) | {
    key: _SCANNED + field
    for key, field in {
        "stream": Field.STREAM,
        "device": Field.DEVICE,
        "grid": Field.GRID,
        "Input Dims": Field.DIMS,
        "Input dims": Field.DIMS,
        "Concrete Inputs": Field.CALL_INPUTS,
        "Input type": Field.TYPES,
        "rank": Field.RANK,
        "iteration": Field.STEP,
        "step": Field.STEP,
        "name": Field.LABEL,
        "Collective name": Field.COLLECTIVE,
        "In msg nelems": Field.IN_ELEMENTS,
        "Out msg nelems": Field.OUT_ELEMENTS,
        "bytes": Field.BYTES,
        "dtype": Field.DTYPE,
        "Process Group Name": Field.GROUP_NAME,
        "Process Group Description": Field.GROUP_DESCRIPTION,
        "Process Group Ranks": Field.GROUP_RANKS,
        "Group size": Field.GROUP_SIZE,
        "Seq": Field.SEQ,
        "Src Rank": Field.PEER,
        "Dst Rank": Field.PEER,
        "peer": Field.PEER,
        "step_num": Field.STEP,
        "hlo_op": Field.INSTRUCTION,
        "hlo_module": Field.MODULE,
        "run_id": Field.RUN,
        "device_ordinal": Field.DEVICE,
        "kernel_details": Field.GRID,
    }.items()
}
_KEYS = list(_EVENT_KEYS | _ARGUMENT_KEYS)
_FIELD_OF_KEY = np.array(
    [[_EVENT_KEYS.get(key, -1), _ARGUMENT_KEYS.get(key, -1)] for key in ["", *_KEYS]], np.int64
).ravel()

_BARE_LIST = re.compile(rb"\s*\[")
_EVENT_LIST = re.compile(rb'"traceEvents"\s*:\s*\[')
_BLOCK_BYTES = 2**20
_BATCH_EVENTS = 16_384
_SIGNATURE_BYTES = 4 * len(Field)


@cache
def _key_pool() -> interning.Pool:
    # Sparse, so that most unwanted keys miss at the first probe.
    pool = interning.new_pool(512, 8 * len(_KEYS))
    for key in _KEYS:
        text = np.frombuffer(bytearray(key.encode() + bytes(event_scan.PADDING)), np.uint8)
        interning.intern(pool, text, 0, len(key))
    return pool


class EventStream:
    """The scan of one file. `run` fills in the attributes."""

    def __init__(self, file: InputFile) -> None:
        self.file = file
        # The text before and after the list of events, and whether that list was closed.
        self.before = self.after = b""
        self.complete = False
        self.tokens = interning.new_pool(1024, 2**13)
        self.signatures = interning.new_pool(1024, 2**14)
        # Signature, start, duration and correlation id of each event.
        self.columns: list[NDArray[Any]] = [
            np.empty(0, dtype) for dtype in (np.int32, np.int64, np.int64, np.int64)
        ]
        self._count = 0
        self._batch = np.empty((len(self.columns), _BATCH_EVENTS), np.int64)
        self._places = np.zeros(2 * (_SCANNED + len(Field)), np.int64)
        self._signature = np.zeros(len(Field) + event_scan.PADDING, np.int32)
        self._guesses = json_keys.no_guesses()
        self._blocks = self._content()
        self._offset = 0

    def run(self) -> None:
        pending = self._read_header()
        while True:
            size = len(pending)
            pending += bytes(event_scan.PADDING)
            status, position = self._scan(pending, size)
            self._offset += position
            pending = pending[position:size]
            if status == event_scan.FINISHED:
                self.complete = True
                self.after = self._read_rest(pending[1:])
                break
            if status == event_scan.DAMAGED:
                self._refuse_unless_cut(pending)
                break
            if not self._extend(pending, f"the event at byte {self._offset:,}"):
                break
        for column in self.columns:
            column.resize(self._count, refcheck=False)

    def _content(self) -> Iterator[bytes]:
        # A cut shows in the JSON too, unless all that is lost is the checksum.
        with suppress(TruncatedError):
            yield from self.file.utf8_blocks(_BLOCK_BYTES)

    def _extend(self, pending: bytearray, what: str) -> bool:
        """At least double `pending`, so that a huge record is rescanned only a few times."""
        size = len(pending)
        if size > limits.MAX_RECORD_BYTES:
            limit = limits.MAX_RECORD_BYTES >> 20
            raise InputError(self.file.name, f"{what} is damaged or over the limit of {limit} MiB")
        for block in self._blocks:
            pending += block
            if len(pending) >= min(2 * size, limits.MAX_RECORD_BYTES + 1):
                break
        return len(pending) > size

    def _read_header(self) -> bytearray:
        pending = bytearray()
        while not (match := _BARE_LIST.match(pending) or _EVENT_LIST.search(pending)):
            if not self._extend(pending, "the header"):
                raise InputError(self.file.name, "no list of events (traceEvents); is it cut off?")
        self._offset = match.end()
        self.before = bytes(pending[: self._offset])
        del pending[: self._offset]
        return pending

    def _read_rest(self, pending: bytearray) -> bytes:
        while self._extend(pending, f"what follows the events, from byte {self._offset:,},"):
            pass
        return bytes(pending).rstrip(b"\0")

    def _refuse_unless_cut(self, pending: bytearray) -> None:
        """A crash can leave a file that ends in zeros; any other bad syntax is damage."""
        text = bytes(pending).rstrip(b"\0")
        if len(text) < len(pending) and not any(block.strip(b"\0") for block in self._blocks):
            padded = bytearray(text + bytes(event_scan.PADDING))
            if self._scan(padded, len(text))[0] == event_scan.NEEDS_DATA:
                return
        excerpt = " ".join(pending[:200].decode(errors="replace").split())[:60]
        raise InputError(
            self.file.name,
            f"damaged JSON, or nesting over {limits.MAX_JSON_DEPTH} deep, in the event at byte "
            f"{self._offset:,}: {excerpt!r}",
        )

    def _scan(self, padded: bytearray, size: int) -> tuple[int, int]:
        text = np.frombuffer(padded, np.uint8)
        position = 0
        while True:
            status, position, count = event_scan.scan_events(
                text,
                position,
                size,
                _key_pool(),
                self._guesses,
                _FIELD_OF_KEY,
                limits.MAX_JSON_DEPTH,
                self.tokens,
                self.signatures,
                self._places,
                self._signature[: len(Field)],
                self._signature.view(np.uint8),
                self._batch,
            )
            self._keep(count)
            if status != event_scan.NEEDS_ROOM:
                return status, position
            self.tokens = interning.with_room(self.tokens, len(Field), size - position)
            self.signatures = interning.with_room(self.signatures, 1, _SIGNATURE_BYTES)

    def _keep(self, count: int) -> None:
        first, self._count = self._count, self._count + count
        for column, values in zip(self.columns, self._batch, strict=True):
            if len(column) < self._count:
                # In place, so that a large column is remapped and never held twice.
                column.resize(self._count + first // 4, refcheck=False)
            column[first : self._count] = values[:count]
