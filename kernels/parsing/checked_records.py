"""Finds the records of a TFRecord file, such as TensorBoard's.

Each is a 64-bit length, a checksum of the length, the payload, and a checksum of the payload.
"""

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.compiler import kernel

Bytes = NDArray[np.uint8]
Integers = NDArray[np.int64]

HEADER_BYTES, FRAME_BYTES = 12, 16
_LOW = 0xFFFFFFFF


def crc_table() -> Integers:
    """For CRC-32C, a byte at a time."""
    table = np.arange(256, dtype=np.int64)
    for _ in range(8):
        table = (table >> 1) ^ (0x82F63B78 * (table & 1))
    return table


@kernel(inline=True, allocates=False)
def _little_endian(data: Bytes, position: int, size: int) -> int:
    value = 0
    for place in range(size):
        value |= int(np.int64(data[position + place])) << (8 * place)
    return value


@kernel(inline=True, allocates=False)
def _is_intact(data: Bytes, start: int, stop: int, table: Integers) -> bool:
    """Whether the masked checksum that follows these bytes is theirs."""
    crc = _LOW
    for position in range(start, stop):
        crc = table[(crc ^ data[position]) & 0xFF] ^ (crc >> 8)
    crc ^= _LOW
    return bool(((crc >> 15 | crc << 17) + 0xA282EAD8) & _LOW == _little_endian(data, stop, 4))


@kernel(allocates=False)
def find_records(
    data: Bytes, size: int, longest: int, table: Integers, spans: Integers
) -> tuple[int, int, int]:
    """Lists intact payloads in `spans`, as `start << 32 | stop`, and steps over damage.

    Returns their count, the bytes stepped over, and where the first unfinished record starts.
    """
    position, count, damaged = 0, 0, 0
    while position + HEADER_BYTES <= size:
        length = _little_endian(data, position, 8)
        if not 0 <= length <= longest or not _is_intact(data, position, position + 8, table):
            position, damaged = position + 1, damaged + 1
            continue
        start = position + HEADER_BYTES
        if position + FRAME_BYTES + length > size:
            break
        if _is_intact(data, start, start + length, table):
            spans[count] = start << 32 | (start + length)
            count += 1
        else:
            damaged += FRAME_BYTES + length
        position += FRAME_BYTES + length
    return count, damaged, position
