"""Decodes Parquet's DELTA_BINARY_PACKED integers straight to float64.

A page holds its first value, then blocks of differences. Each block gives its least difference,
and its miniblocks hold the excess over that, each in as many bits as it needs.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from laggard.kernels.compiler import kernel
from laggard.kernels.primitives.arguments import Array

# With up to seven bits of the value before it, such a value still fits in one load.
_WIDEST = 57


def _load(_: Any, data: Any, position: Any) -> Any:
    """The eight bytes from `position` on, as a number."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        address = builder.gep(array.data, [arguments[1]])
        return builder.load(builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)

    return types.int64(data, types.int64), generate


_word: Any = intrinsic(_load)


@kernel(inline=True, allocates=False)
def _varint(data: Array, at: int) -> tuple[int, int]:
    """The value and the place after it, which is past the end if the data stops early."""
    value, shift = 0, 0
    while at < len(data) and shift < 64:
        byte = data[at]
        value |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if byte < 0x80:
            return value, at
    return 0, len(data) + 1


@kernel(inline=True, allocates=False)
def _signed(data: Array, at: int) -> tuple[int, int]:
    value, at = _varint(data, at)
    return ((value >> 1) & 0x7FFF_FFFF_FFFF_FFFF) ^ -(value & 1), at


@kernel(inline=True, allocates=False)
def _unpack(data: Array, at: int, width: int, least: int, value: int, out: Array) -> int:
    mask = (1 << width) - 1
    for eighth in range(len(out) // 8):
        # Eight values fill whole bytes, so their offsets and shifts are the same in every round.
        start = at + eighth * width
        for i in range(8):
            value += ((_word(data, start + (i * width >> 3)) >> (i * width & 7)) & mask) + least
            out[np.uint64(8 * eighth + i)] = value
    return value


@kernel(allocates=False)
def _unpack_by_bits(data: Array, at: int, width: int, least: int, value: int, out: Array) -> int:
    for i in range(len(out)):
        excess = 0
        for bit in range(width):
            place = i * width + bit
            excess |= ((data[at + (place >> 3)] >> (place & 7)) & 1) << bit
        value += excess + least
        out[i] = value
    return value


@kernel(allocates=False)
def decode_deltas(data: Array, out: Array) -> bool:
    """Fills `out` from the bytes `data`. False if they are malformed or hold another count."""
    block, at = _varint(data, 0)
    parts, at = _varint(data, at)
    count, at = _varint(data, at)
    value, at = _signed(data, at)
    if at > len(data) or count != len(out) or not 0 < parts <= block <= 2**20 or count == 0:
        return False
    size, done = block // parts, 1
    out[0] = value
    while done < count:
        least, widths = _signed(data, at)
        at = widths + parts
        for part in range(parts):
            if done == count:
                break
            if at > len(data) or size % 8 or data[widths + part] > 64:
                return False
            width, values = data[widths + part] & 0xFF, out[done : done + size]
            end = at + size * width // 8
            if len(values) == size and width <= _WIDEST and end + 8 <= len(data):
                value = _unpack(data, at, width, least, value, values)
            elif at + (len(values) * width + 7) // 8 <= len(data):
                value = _unpack_by_bits(data, at, width, least, value, values)
            else:
                return False
            at, done = end, done + len(values)
    return True
