"""Unchecked loads and vector searches over bytes, for use inside kernels.

Each reads up to `WIDTH` bytes from its position, so the array must end in that much padding.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

WIDTH = 32

_BYTE, _WORD = ir.IntType(8), ir.IntType(64)
_VECTOR = ir.VectorType(_BYTE, WIDTH)


def _load(context: Any, builder: Any, signature: Any, arguments: Any, value_type: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    address = builder.gep(array.data, [arguments[1]])
    return builder.load(builder.bitcast(address, value_type.as_pointer()), align=1)


def _loader(value_type: Any) -> Any:
    def load(_: Any, text: Any, position: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = _load(context, builder, signature, arguments, value_type)
            return value if value_type == _WORD else builder.zext(value, _WORD)

        return types.int64(text, types.int64), generate

    return intrinsic(load)


def _finder(wanted: bytes, *, invert: bool = False) -> Any:
    """An intrinsic giving the distance to the next wanted byte, or `WIDTH` if none is that near."""

    def find(_: Any, text: Any, position: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            block = _load(context, builder, signature, arguments, _VECTOR)
            hits = ir.Constant(ir.VectorType(ir.IntType(1), WIDTH), None)
            for byte in wanted:
                equal = builder.icmp_unsigned("==", block, ir.Constant(_VECTOR, [byte] * WIDTH))
                hits = builder.or_(hits, equal)
            mask = builder.bitcast(hits, ir.IntType(WIDTH))
            mask = builder.not_(mask) if invert else mask
            return builder.zext(builder.cttz(mask, ir.Constant(ir.IntType(1), 0)), _WORD)

        return types.int64(text, types.int64), generate

    return intrinsic(find)


byte_at = _loader(_BYTE)
word_at = _loader(_WORD)
to_quote = _finder(b'"\\')
to_bracket = _finder(b'"[]{}')
to_token = _finder(b" \n\r\t", invert=True)
to_delimiter = _finder(b' \n\r\t\0,:"{}[]')
