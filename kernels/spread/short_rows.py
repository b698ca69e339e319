"""Skew of short rows on the CPU. They stand as the columns of a tile, and no branch sees the data.

Missing samples and padding become the lowest and the highest value by turns, which leaves every
column's median in the middle of the tile. The two halves of the tile are sorted, and one pass over
them finds the middle pair. Positions are held in the samples' dtype, to have as many lanes.
"""

from typing import Any

from laggard.kernels.compiler import kernel
from laggard.kernels.primitives import simd, tiles
from laggard.kernels.primitives.arguments import extremes
from laggard.kernels.primitives.scalars import record_skew
from laggard.kernels.primitives.sorting_networks import network, new_tile
from laggard.kernels.primitives.substitutes import skew_by_sorting
from laggard.kernels.primitives.tiles import BLOCK

# The lines of the second tile: two constants, then what is found for each column.
_LOWEST, _HIGHEST, _PEAK, _ARGMAX, _NEXT_FILLER, _LOW, _HIGH = range(7)


def skew_of_short_rows(rows: Any, results: tuple[Any, ...]) -> None:
    blocks, width = -(-rows.shape[1] // (2 * BLOCK)), tiles.LINE_BYTES // rows.itemsize
    tile, found = (new_tile(lines, rows.dtype, width) for lines in (2 * BLOCK * blocks, _HIGH + 1))
    found[_LOWEST], found[_HIGHEST] = extremes(rows.dtype)
    # A network that sorts samples also sorts sorted blocks, if each comparison merges two.
    _skew_short(rows, network(blocks, BLOCK), tile, found, results)


@kernel(inline=True, allocates=False)
def _fill_tile(rows: Any, first: int, tile: Any) -> None:
    ranks, width = rows.shape[1], simd.lanes(tiles.load(tile, 0))
    # Squares reach past the end of a row, which must not be the end of the array.
    if (first + width) * ranks + width <= rows.size:
        for rank in range(0, ranks, width):
            tiles.transpose(rows, first * ranks + rank, ranks, tile, rank)
        return
    for column in range(min(width, len(rows) - first)):
        for rank in range(ranks):
            tile[rank, column] = rows[first + column, rank]


@kernel(inline=True, allocates=False)
def _survey(tile: Any, ranks: int, found: Any) -> None:
    """Find each column's peak, and fill its holes and padding."""
    peak = spare = tiles.load(found, _LOWEST)
    filler = tiles.load(found, _HIGHEST)
    where = simd.splat(peak, -1)
    for line in range(ranks, len(tile)):
        tiles.store(tile, line, filler)
        filler, spare = spare, filler
    place = simd.splat(peak, ranks)
    for line in range(ranks - 1, -1, -1):
        vector, place = tiles.load(tile, line), simd.add(place, -1)
        where = simd.blend(place, where, simd.at_most(peak, vector))
        peak = simd.maximum(vector, peak)
        present = simd.equal(vector, vector)
        if simd.count_bits(present) < simd.lanes(vector):
            tiles.store(tile, line, simd.blend(vector, filler, present))
            filler, spare = simd.blend(filler, spare, present), simd.blend(spare, filler, present)
    tiles.store(found, _PEAK, peak)
    tiles.store(found, _ARGMAX, where)
    tiles.store(found, _NEXT_FILLER, filler)


@kernel(inline=True, allocates=False)
def _find_middle(tile: Any, merges: Any, found: Any) -> None:
    half = len(tile) >> 1
    for line in range(0, len(tile), BLOCK):
        tiles.sort_block(tile, line)
    for merge in range(2 * len(merges)):
        pair, start = merges[merge >> 1], half * (merge & 1)
        tiles.merge_blocks(tile, start + pair[0], start + pair[1])
    # Of each sample and its mirror image, the smaller belongs to the lower half of the whole.
    low, high = tiles.load(found, _LOWEST), tiles.load(found, _HIGHEST)
    for line in range(half):
        one, other = tiles.load(tile, line), tiles.load(tile, len(tile) - 1 - line)
        low = simd.maximum(simd.minimum(one, other), low)
        high = simd.minimum(simd.maximum(one, other), high)
    is_odd = simd.less(tiles.load(found, _NEXT_FILLER), 0)
    tiles.store(found, _LOW, low)
    tiles.store(found, _HIGH, simd.blend(low, high, is_odd))


@kernel(allocates=False, substitute=skew_by_sorting)
def _skew_short(rows: Any, merges: Any, tile: Any, found: Any, results: Any) -> None:
    ranks, width = rows.shape[1], simd.lanes(tiles.load(tile, 0))
    for first in range(0, len(rows), width):
        _fill_tile(rows, first, tile)
        for line in range(ranks):
            simd.prefetch(rows, (first + 2 * width) * ranks + line * width)
        _survey(tile, ranks, found)
        _find_middle(tile, merges, found)
        for column in range(min(width, len(rows) - first)):
            peak, slowest = found[_PEAK, column], int(found[_ARGMAX, column])
            low, high = found[_LOW, column], found[_HIGH, column]
            record_skew(results, first + column, peak, slowest, low, high)
