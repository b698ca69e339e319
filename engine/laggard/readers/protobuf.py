"""Protocol buffer messages as arrays, for formats whose own libraries are too heavy to require.

Messages and strings are passed around as spans: see `laggard.kernels.parsing.protobuf`.
"""

import numpy as np
from numpy.typing import NDArray

from laggard.errors import InputError
from laggard.kernels.parsing import interning, protobuf
from laggard.kernels.parsing.protobuf import DELIMITED, FIXED32, FIXED64, VARINT

Integers = NDArray[np.int64]

ABSENT = np.iinfo(np.int64).min
# Strings are hashed a word at a time, which reads a little past their end.
PADDING = 8
# Longer strings, such as a whole instruction in place of its name, are cut.
_LONGEST_TEXT = 4096


def number(field: int) -> int:
    return field << 3 | VARINT


def nested(field: int) -> int:
    """The tag of a message, a string or bytes."""
    return field << 3 | DELIMITED


def double(field: int) -> int:
    return field << 3 | FIXED64


def single(field: int) -> int:
    return field << 3 | FIXED32


def span(start: Integers, stop: Integers) -> Integers:
    return start << 32 | stop


class Messages:
    """Decodes parts of `data`, which ends in PADDING spare bytes and is under 2 GiB."""

    def __init__(self, data: NDArray[np.uint8], file_name: str, kind: str, most: int) -> None:
        """A field that repeats over `most` times is refused, which bounds memory."""
        self.data = data
        self._file_name, self._kind, self._most = file_name, kind, most
        self._pool = interning.new_pool(1024, 2**13)
        self._encode(np.zeros(1, np.int64))

    def repeated(self, spans: Integers, tag: int) -> tuple[Integers, Integers]:
        """Every value of the field, and the row of the message that holds it."""
        spans, ends = np.array(spans), np.zeros(len(spans), np.int64)
        self._check(protobuf.list_repeated(self.data, spans, tag, ends, np.empty(0, np.int64)))
        count = int(ends.max(initial=0))
        if count > self._most:
            cause = (
                f"holds {count:,} records, more than a genuine {self._kind} of its size can hold"
            )
            raise InputError(self._file_name, cause)
        found = np.empty(count, np.int64)
        protobuf.list_repeated(self.data, spans, tag, ends, found)
        return found, np.repeat(np.arange(len(spans)), np.diff(ends, prepend=0))

    def fields(self, spans: Integers, *tags: int, default: int = 0) -> Integers:
        """A row of values for each tag. Floats come as their bits."""
        values = np.full((len(tags), len(spans)), default, np.int64)
        self._check(protobuf.read_fields(self.data, np.array(spans), np.array(tags), values))
        return values

    def by_key(self, spans: Integers, tag: int, keys: list[int]) -> Integers:
        """For each key, the inner message whose field 1 holds it, or 0."""
        found = np.zeros((len(keys), len(spans)), np.int64)
        wanted = np.array(keys, np.int64)
        self._check(protobuf.pick_by_key(self.data, np.array(spans), tag, wanted, found))
        return found

    def codes(self, spans: Integers) -> Integers:
        """The place of each string in `texts()`. The empty one has place 0."""
        start = spans >> 32
        return self._encode(span(start, np.minimum(spans & 0xFFFFFFFF, start + _LONGEST_TEXT)))

    def texts(self) -> list[str]:
        return [text.decode(errors="replace") for text in interning.strings_of(self._pool)]

    def text(self, place: int) -> str:
        start, stop = place >> 32, place & 0xFFFFFFFF
        return bytes(self.data[start : min(stop, start + _LONGEST_TEXT)]).decode(errors="replace")

    def _encode(self, spans: Integers) -> Integers:
        codes, row = np.empty(len(spans), np.int64), 0
        while (row := protobuf.number_strings(self.data, spans, row, self._pool, codes)) < len(
            spans
        ):
            self._pool = interning.with_room(self._pool, 1, _LONGEST_TEXT)
        return codes

    def _check(self, position: int) -> None:
        if position != protobuf.SOUND:
            cause = f"the {self._kind} is damaged or cut off in the field at byte {position:,}"
            raise InputError(self._file_name, cause)
