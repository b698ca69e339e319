"""256-bit vectors for kernels, where LLVM cannot vectorise a plain loop by itself.

A vector holds 8 float32 or 4 float64 or int64. A comparison gives an integer with a bit per lane,
and is false for NaN. The second operand of any operation may be a scalar. Nothing checks bounds.
All is portable LLVM IR, but for one AVX2 shortcut, so any processor runs it.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from laggard.kernels import processors

_BYTE, _WORD, _LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, bits: int = 256) -> None:
        self.dtype = dtype
        self.lanes = bits // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {self.lanes})")


def _vector_for(kind: Any) -> Vector:
    return kind if isinstance(kind, Vector) else Vector(kind.dtype)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Vector) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


class _Emitter:
    """Writes the IR of one operation. `kind` is the vector that suits its first argument."""

    def __init__(self, context: Any, builder: Any, signature: Any) -> None:
        self.context, self.ir, self.types = context, builder, signature.args

    @property
    def kind(self) -> Vector:
        return _vector_for(self.types[0])

    def vector(self, value: Any, position: int) -> Any:
        """The argument at `position`, repeated in every lane if it is a scalar."""
        if isinstance(self.types[position], Vector):
            return value
        scalar = self.context.cast(self.ir, value, self.types[position], self.kind.dtype)
        blank = ir.Constant(self.context.get_value_type(self.kind), None)
        return self.shuffle(self.ir.insert_element(blank, scalar, _WORD(0)), lambda lane: 0)

    def address(self, array: Any, index: Any, target: Any = None) -> Any:
        data = self.context.make_array(self.types[0])(self.context, self.ir, array).data
        index = self.context.cast(self.ir, index, self.types[1], types.intp)
        pointer = (target or self.context.get_value_type(self.kind)).as_pointer()
        return self.ir.bitcast(self.ir.gep(data, [index]), pointer)

    def shuffle(self, vector: Any, source: Callable[[int], int], other: Any = None) -> Any:
        picks = [_WORD(source(lane)) for lane in range(self.kind.lanes)]
        order = ir.Constant(ir.VectorType(_WORD, len(picks)), picks)
        return self.ir.shuffle_vector(vector, vector if other is None else other, order)

    def compare(self, operator: str, left: Any, right: Any) -> Any:
        whole = isinstance(self.kind.dtype, types.Integer)
        return (self.ir.icmp_signed if whole else self.ir.fcmp_ordered)(operator, left, right)

    def bits(self, operator: str, left: Any, right: Any) -> Any:
        flags = self.compare(operator, left, self.vector(right, 1))
        return self.ir.zext(self.ir.bitcast(flags, ir.IntType(self.kind.lanes)), _LONG)

    def pick(self, operator: str, left: Any, right: Any) -> Any:
        return self.ir.select(self.compare(operator, left, right), left, right)

    def exchange(self, vector: Any, flip: int) -> Any:
        """One step of a sorting network: order each lane with the lane at `index ^ flip`."""
        partner = self.shuffle(vector, lambda lane: lane ^ flip)
        lanes, dtype = self.kind.lanes, self.kind.dtype
        # Not `pick`: LLVM would fuse two selects and the shuffle into code three times as slow.
        if isinstance(dtype, types.Integer):
            names, flags = [f"llvm.s{op}.v{lanes}i64" for op in ("min", "max")], []
        else:
            names = [f"llvm.{op}num.v{lanes}f{dtype.bitwidth}" for op in ("min", "max")]
            flags = ["nnan", "nsz"]
        low, high = (self.call(name, vector.type, vector, partner, flags=flags) for name in names)
        return self.shuffle(low, lambda lane: lane + lanes * (lane ^ flip < lane), high)

    def reduce(self, operator: str, vector: Any) -> Any:
        for flip in _halves(self.kind.lanes):
            vector = self.pick(operator, vector, self.shuffle(vector, flip.__xor__))
        return self.ir.extract_element(vector, _WORD(0))

    def call(self, name: str, result: Any, *arguments: Any, flags: Any = ()) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.ir.module, kind, name)
        return self.ir.call(function, arguments, fastmath=flags)


def _halves(size: int) -> list[int]:
    return [size >> shift for shift in range(1, size.bit_length())]


def _operation(returns: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a function that writes IR callable from kernels.

    `returns` is a Numba type, or "vector" or "scalar" for the first argument's dtype.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return emit(_Emitter(context, builder, signature), *arguments)

        def typed(*arguments: Any) -> Any:
            if not isinstance(returns, str):
                return returns(*arguments), generate
            vector = _vector_for(arguments[0])
            return (vector if returns == "vector" else vector.dtype)(*arguments), generate

        # Numba reads the number of arguments from the definition.
        definition: Any = (
            lambda context, a: typed(a),
            lambda context, a, b: typed(a, b),
            lambda context, a, b, c: typed(a, b, c),
        )[emit.__code__.co_argcount - 2]
        definition.__name__, definition.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(definition)

    return define


@_operation(types.int64)
def lanes(emit: _Emitter, array: Any) -> Any:
    return _LONG(emit.kind.lanes)


@_operation("vector")
def splat(emit: _Emitter, array: Any, value: Any) -> Any:
    """A vector like the first argument, or of that array's dtype, with `value` in every lane."""
    return emit.vector(value, 1)


@_operation("vector")
def load(emit: _Emitter, array: Any, index: Any) -> Any:
    return emit.ir.load(emit.address(array, index), align=4)


@_operation(types.void)
def store(emit: _Emitter, array: Any, index: Any, value: Any) -> None:
    # The fence costs nothing. Without it, LLVM turns a choice between a loaded value and another
    # into a masked store, which is ten times slower on AMD.
    floats = ir.VectorType(ir.FloatType(), 8)
    bits = emit.ir.bitcast(emit.vector(value, 2), floats)
    fenced = emit.call("llvm.arithmetic.fence.v8f32", floats, bits)
    emit.ir.store(fenced, emit.address(array, index, floats), align=4)


@_operation(types.int64)
def load_word(emit: _Emitter, array: Any, index: Any) -> Any:
    """The eight bytes from any index of a byte array."""
    return emit.ir.load(emit.address(array, index, _LONG), align=1)


@_operation(types.void)
def store_word(emit: _Emitter, array: Any, index: Any, word: Any) -> None:
    emit.ir.store(word, emit.address(array, index, _LONG), align=1)


@_operation(types.void)
def prefetch(emit: _Emitter, array: Any, index: Any) -> None:
    """Start fetching an element into the second-level cache. Any index is safe."""
    address = emit.address(array, index, _BYTE)
    emit.call("llvm.prefetch.p0", ir.VoidType(), address, _WORD(0), _WORD(2), _WORD(1))


@_operation(types.int64)
def less(emit: _Emitter, left: Any, right: Any) -> Any:
    return emit.bits("<", left, right)


@_operation(types.int64)
def at_most(emit: _Emitter, left: Any, right: Any) -> Any:
    return emit.bits("<=", left, right)


@_operation(types.int64)
def greater(emit: _Emitter, left: Any, right: Any) -> Any:
    return emit.bits(">", left, right)


@_operation(types.int64)
def equal(emit: _Emitter, left: Any, right: Any) -> Any:
    return emit.bits("==", left, right)


@_operation("vector")
def minimum(emit: _Emitter, left: Any, right: Any) -> Any:
    """Where `left` is NaN, this and `maximum` give `right`."""
    return emit.pick("<", left, emit.vector(right, 1))


@_operation("vector")
def maximum(emit: _Emitter, left: Any, right: Any) -> Any:
    return emit.pick(">", left, emit.vector(right, 1))


@_operation("vector")
def add(emit: _Emitter, left: Any, right: Any) -> Any:
    whole = isinstance(emit.kind.dtype, types.Integer)
    return (emit.ir.add if whole else emit.ir.fadd)(left, emit.vector(right, 1))


@_operation("scalar")
def smallest(emit: _Emitter, vector: Any) -> Any:
    return emit.reduce("<", vector)


@_operation("scalar")
def largest(emit: _Emitter, vector: Any) -> Any:
    return emit.reduce(">", vector)


@_operation("vector")
def blend(emit: _Emitter, chosen: Any, other: Any, bits: Any) -> Any:
    """The lanes of `chosen` where `bits` is set, and those of `other` elsewhere."""
    count = emit.kind.lanes
    narrow = emit.ir.trunc(bits, ir.IntType(count))
    flags = emit.ir.bitcast(narrow, ir.VectorType(ir.IntType(1), count))
    return emit.ir.select(flags, chosen, emit.vector(other, 1))


@_operation("vector")
def reverse(emit: _Emitter, vector: Any) -> Any:
    return emit.shuffle(vector, (emit.kind.lanes - 1).__xor__)


@_operation("vector")
def sort_lanes(emit: _Emitter, vector: Any) -> Any:
    for half in reversed(_halves(emit.kind.lanes)):
        vector = functools.reduce(emit.exchange, [2 * half - 1, *_halves(half)], vector)
    return vector


@_operation("vector")
def sort_bitonic(emit: _Emitter, vector: Any) -> Any:
    """Sort lanes that rise and then fall, or a rotation of such lanes."""
    return functools.reduce(emit.exchange, _halves(emit.kind.lanes), vector)


@_operation("vector")
def compress(emit: _Emitter, vector: Any, bits: Any) -> Any:
    """Move the lanes whose bit is set to the front, in order."""
    entry = emit.ir.gep(_compress_table(emit), [_LONG(0), _LONG(0)])
    entry = emit.ir.gep(emit.ir.bitcast(entry, ir.VectorType(_BYTE, 8).as_pointer()), [bits])
    eight_words = ir.VectorType(_WORD, 8)
    order = emit.ir.zext(emit.ir.load(entry, align=1), eight_words)
    words = moved = emit.ir.bitcast(vector, eight_words)
    if "+avx2" in processors.compiled_for().features:
        moved = emit.call("llvm.x86.avx2.permd", eight_words, words, order)
    else:
        for word in map(_WORD, range(8)):
            picked = emit.ir.extract_element(words, emit.ir.extract_element(order, word))
            moved = emit.ir.insert_element(moved, picked, word)
    return emit.ir.bitcast(moved, vector.type)


def _compress_table(emit: _Emitter) -> Any:
    """For each set of lanes, the eight 32-bit words of a vector with those lanes' words first."""
    count = emit.kind.lanes
    table = bytearray()
    for bits in range(1 << count):
        kept = [word for word in range(8) if bits >> (word * count // 8) & 1]
        table += bytes(kept).ljust(8, b"\0")
    name = emit.ir.module.get_unique_name("compress_table")
    return cgutils.global_constant(emit.ir, name, cgutils.make_bytearray(table))


@_operation(types.int64)
def count_bits(emit: _Emitter, bits: Any) -> Any:
    return emit.ir.ctpop(bits)


@_operation(types.int64)
def first_bit(emit: _Emitter, bits: Any) -> Any:
    return emit.ir.cttz(bits, ir.IntType(1)(0))
