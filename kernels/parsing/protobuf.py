"""Decodes many protocol buffer messages at once, without their schema.

A span is the place of a message or string in the data, packed as `start << 32 | stop`; 0 is empty.
A tag is a field's number and wire type as they are written, so a field of another type is ignored.
Functions that can meet damage return its position, or SOUND.
"""

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.compiler import kernel
from laggard.kernels.parsing import interning

Bytes = NDArray[np.uint8]
Integers = NDArray[np.int64]

SOUND = -1
VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
_LOW = 0xFFFFFFFF


@kernel(inline=True, allocates=False)
def _varint(data: Bytes, position: int, stop: int) -> tuple[int, int]:
    """The value and the position after it, which lies past `stop` if it is malformed."""
    value, shift = 0, 0
    while position < stop and shift < 70:
        byte = int(np.int64(data[np.uint64(position)]))
        value |= (byte & 0x7F) << shift
        position += 1
        if byte < 0x80:
            return int(value), position
        shift += 7
    return 0, stop + 1


@kernel(inline=True, allocates=False)
def _field(data: Bytes, position: int, stop: int) -> tuple[int, int, int]:
    """The tag, the value or span, and the position after it, as in `_varint`."""
    tag, position = _varint(data, position, stop)
    wire = tag & 7
    if wire in (VARINT, DELIMITED):
        value, position = _varint(data, position, stop)
        if wire == DELIMITED:
            if not 0 <= value <= stop - position:
                return 0, 0, stop + 1
            value, position = position << 32 | (position + value), position + value
        return tag, value, position if tag >= 8 else stop + 1
    size = 8 if wire == FIXED64 else 4
    if (wire != FIXED64 and wire != FIXED32) or position + size > stop:
        return 0, 0, stop + 1
    value = 0
    for place in range(size):
        value |= int(np.int64(data[position + place])) << (8 * place)
    return tag, value, position + size


@kernel(allocates=False)
def list_repeated(data: Bytes, spans: Integers, tag: int, ends: Integers, found: Integers) -> int:
    """Counts a repeated field into `ends`, as running totals, and lists what fits in `found`."""
    count = 0
    for row in range(len(spans)):
        position, stop = spans[row] >> 32, spans[row] & _LOW
        while position < stop:
            seen, value, after = _field(data, position, stop)
            if after > stop:
                return int(position)
            if seen == tag:
                if count < len(found):
                    found[count] = value
                count += 1
            position = after
        ends[row] = count
    return SOUND


@kernel(allocates=False)
def read_fields(data: Bytes, spans: Integers, tags: Integers, values: Integers) -> int:
    """Sets `values[column, row]` wherever message `row` has the field `tags[column]`."""
    for row in range(len(spans)):
        position, stop = spans[row] >> 32, spans[row] & _LOW
        while position < stop:
            seen, value, after = _field(data, position, stop)
            if after > stop:
                return int(position)
            for column in range(len(tags)):
                if tags[column] == seen:
                    values[column, row] = value
            position = after
    return SOUND


@kernel(allocates=False)
def pick_by_key(data: Bytes, spans: Integers, tag: int, keys: Integers, found: Integers) -> int:
    """Among the repeated messages `tag`, finds those whose first field is 1 and holds a key.

    Their spans go to `found[key's place, row]`.
    """
    for row in range(len(spans)):
        position, stop = spans[row] >> 32, spans[row] & _LOW
        while position < stop:
            seen, span, after = _field(data, position, stop)
            if after > stop:
                return int(position)
            if seen == tag:
                first, key = span >> 32, 0
                if first < after and data[first] == 8:
                    key, _ = _varint(data, first + 1, after)
                for column in range(len(keys)):
                    if keys[column] == key:
                        found[column, row] = span
            position = after
    return SOUND


@kernel(allocates=False)
def number_strings(
    data: Bytes, spans: Integers, first: int, pool: interning.Pool, numbers: Integers
) -> int:
    """Interns the strings from row `first` on, and returns the row at which the pool was full."""
    for row in range(first, len(spans)):
        start, stop = spans[row] >> 32, spans[row] & _LOW
        if not interning.has_room(pool, 1, stop - start):
            return row
        numbers[row] = interning.intern(pool, data, start, stop)
    return len(spans)
