"""Unchecked loads and vector searches over bytes, for use inside kernels.

Each reads up to `WIDTH` bytes from its position, so the array must end in that much padding.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

WIDTH = 32

# Takes an array and a position in it.
Probe = Callable[[Any, int], int]

_BYTE, _WORD = ir.IntType(8), ir.IntType(64)
_VECTOR = ir.VectorType(_BYTE, WIDTH)


def _load(
    context: Any, builder: Any, signature: Any, arguments: Any, value_type: Any, first: int = 0
) -> Any:
    array = context.make_array(signature.args[first])(context, builder, arguments[first])
    address = builder.gep(array.data, [arguments[first + 1]])
    return builder.load(builder.bitcast(address, value_type.as_pointer()), align=1)


def _first(builder: Any, hits: Any) -> Any:
    mask = builder.bitcast(hits, ir.IntType(WIDTH))
    return builder.zext(builder.cttz(mask, ir.Constant(ir.IntType(1), 0)), _WORD)


def _loader(value_type: Any) -> Probe:
    def load(_: Any, text: Any, position: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = _load(context, builder, signature, arguments, value_type)
            return value if value_type == _WORD else builder.zext(value, _WORD)

        return types.int64(text, types.int64), generate

    return cast(Probe, intrinsic(load))


def _finder(wanted: bytes, *, invert: bool = False) -> Probe:
    """An intrinsic giving the distance to the next wanted byte, or `WIDTH` if none is that near."""

    def find(_: Any, text: Any, position: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            block = _load(context, builder, signature, arguments, _VECTOR)
            hits = ir.Constant(ir.VectorType(ir.IntType(1), WIDTH), None)
            for byte in wanted:
                equal = builder.icmp_unsigned("==", block, ir.Constant(_VECTOR, [byte] * WIDTH))
                hits = builder.or_(hits, equal)
            return _first(builder, builder.not_(hits) if invert else hits)

        return types.int64(text, types.int64), generate

    return cast(Probe, intrinsic(find))


def one_of(wanted: bytes) -> Callable[[int], bool]:
    """An intrinsic that tests a byte. For `in`, Numba would compile a function for every tuple."""

    def test(_: Any, sign: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            hits = (builder.icmp_unsigned("==", arguments[0], _WORD(byte)) for byte in wanted)
            return functools.reduce(builder.or_, hits)

        return types.boolean(types.int64), generate

    return cast(Callable[[int], bool], intrinsic(test))


def _shared_prefix(_: Any, text: Any, position: Any, other: Any, index: Any) -> Any:
    """How many of `WIDTH` bytes agree, from an element of each of two arrays on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        blocks = [_load(context, builder, signature, arguments, _VECTOR, at) for at in (0, 2)]
        return _first(builder, builder.icmp_unsigned("!=", *blocks))

    return types.int64(text, types.int64, other, types.int64), generate


shared_prefix = intrinsic(_shared_prefix)
byte_at = _loader(_BYTE)
# Eight bytes from any element on. On int64 arrays, this is indexing without the test for wrapping.
word_at = _loader(_WORD)
to_quote = _finder(b'"\\')
to_bracket = _finder(b'"[]{}')
to_token = _finder(b" \n\r\t", invert=True)
to_delimiter = _finder(b' \n\r\t\0,:"{}[]')
