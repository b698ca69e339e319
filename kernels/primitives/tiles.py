"""Operations on tiles: matrices in which each line holds one of the processor's widest vectors.

A tile's columns are sorted side by side, BLOCK lines at a time, in registers.
Nothing checks bounds.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from laggard.kernels import processors
from laggard.kernels.primitives.simd import Vector

# Code compiled for another processor may be loaded from the cache, so a tile's layout never varies.
# A narrower vector leaves the rest of its line unused.
LINE_BYTES = 64
VECTOR_BYTES = 64 if "+avx512f" in processors.compiled_for().features else 32
BLOCK = 8

_WORD = ir.IntType(32)


def _merges(size: int, from_runs_of: int) -> list[tuple[int, int]]:
    """The comparisons of Batcher's merge sort, for a power of two, given sorted runs."""
    pairs = []
    run = from_runs_of
    while run < size:
        for distance in (run >> shift for shift in range(run.bit_length())):
            for first in range(distance % run, size - distance, 2 * distance):
                lower = range(first, min(first + distance, size - distance))
                pairs += [(i, i + distance) for i in lower if i ^ (i + distance) < 2 * run]
        run *= 2
    return pairs


class _Lines:
    """Writes the IR that loads and stores lines. The first argument gives their dtype."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.builder, self.kind = builder, _line_of(signature.args[0])
        self._vector = context.get_value_type(self.kind)
        self._arguments = [
            context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Array)
            else value
            for kind, value in zip(signature.args, arguments, strict=True)
        ]

    def at(self, array: int, index: int, spacing: Any = None, count: int = 0) -> Any:
        """The address of a line, `count` after the one that two arguments name.

        Lines are `spacing` elements apart, and the index counts elements; without, it counts lines.
        """
        start, place = self._arguments[array], self._arguments[index]
        if spacing is None:
            spacing = place.type(8 * LINE_BYTES // self.kind.dtype.bitwidth)
            place = self.builder.mul(place, spacing)
        place = self.builder.add(place, self.builder.mul(spacing, place.type(count)))
        return self.builder.bitcast(self.builder.gep(start, [place]), self._vector.as_pointer())

    def sort(self, places: Sequence[Any], pairs: list[tuple[int, int]]) -> None:
        whole = isinstance(self.kind.dtype, types.Integer)
        compare = self.builder.icmp_signed if whole else self.builder.fcmp_ordered
        lines = [self.builder.load(place, align=4) for place in places]
        for i, j in pairs:
            left, right = lines[i], lines[j]
            lines[i] = self.builder.select(compare("<", left, right), left, right)
            lines[j] = self.builder.select(compare(">", right, left), right, left)
        for line, place in zip(lines, places, strict=True):
            self.builder.store(line, place, align=4)

    def shuffle(self, left: Any, right: Any, source: Callable[[int], int]) -> Any:
        picks = [_WORD(source(lane)) for lane in range(self.kind.lanes)]
        order = ir.Constant(ir.VectorType(_WORD, len(picks)), picks)
        return self.builder.shuffle_vector(left, right, order)


def _line_of(array: Any) -> Vector:
    return Vector(array.dtype, 8 * VECTOR_BYTES)


def _load(_: Any, tile: Any, line: Any) -> Any:
    def generate(*call: Any) -> Any:
        lines = _Lines(*call)
        return lines.builder.load(lines.at(0, 1), align=4)

    return _line_of(tile)(tile, types.int64), generate


def _store(_: Any, tile: Any, line: Any, vector: Any) -> Any:
    def generate(*call: Any) -> None:
        lines = _Lines(*call)
        lines.builder.store(call[-1][2], lines.at(0, 1), align=4)

    return types.void(tile, types.int64, vector), generate


def _sort_block(_: Any, tile: Any, first: Any) -> Any:
    """Sort the block that starts at a line. It holds no NaN."""

    def generate(*call: Any) -> None:
        lines = _Lines(*call)
        lines.sort([lines.at(0, 1, count=i) for i in range(BLOCK)], _merges(BLOCK, 1))

    return types.void(tile, types.int64), generate


def _merge_blocks(_: Any, tile: Any, first: Any, second: Any) -> Any:
    """Given two sorted blocks, leave the lower half in the first and the upper in the second."""

    def generate(*call: Any) -> None:
        lines = _Lines(*call)
        places = [lines.at(0, block, count=i) for block in (1, 2) for i in range(BLOCK)]
        lines.sort(places, _merges(2 * BLOCK, BLOCK))

    return types.void(tile, types.int64, types.int64), generate


def _transpose(_: Any, source: Any, start: Any, spacing: Any, tile: Any, line: Any) -> Any:
    """Copy a square of `source`, whose rows are `spacing` elements apart, as columns."""

    def generate(*call: Any) -> None:
        lines = _Lines(*call)
        lanes = lines.kind.lanes
        rows = [lines.builder.load(lines.at(0, 1, call[-1][2], i), align=4) for i in range(lanes)]

        def swap(row: int, bit: int) -> Any:
            """Each round swaps one bit of the row's number with that bit of the lane's."""
            return lines.shuffle(
                rows[row & ~bit],
                rows[row | bit],
                lambda lane: (lane & ~bit | row & bit) + (lanes if lane & bit else 0),
            )

        for shift in range(1, lanes.bit_length()):
            rows = [swap(row, lanes >> shift) for row in range(lanes)]
        for i, row in enumerate(rows):
            lines.builder.store(row, lines.at(3, 4, count=i), align=4)

    return types.void(source, types.int64, types.int64, tile, types.int64), generate


load, store, transpose = intrinsic(_load), intrinsic(_store), intrinsic(_transpose)
sort_block, merge_blocks = intrinsic(_sort_block), intrinsic(_merge_blocks)
