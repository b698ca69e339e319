"""Times hierarchical model averaging: ranks run freely, and groups of them meet now and then."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.compiler import kernel
from laggard.kernels.draws import draw, normal_above

Floats = NDArray[np.float64]

# One draw gives both the number of stalls, from its high bits, and the noise, from its low ones.
STALL_BITS = 33
_NOISE_BITS = 30
_CELL_BITS = 12
_FRACTION_BITS = _NOISE_BITS - _CELL_BITS
# Interpolation is too coarse in the outermost cells, which decide the maximum over many ranks.
_EXACT_CELLS = 4


class Cycle(NamedTuple):
    """The ticks from one meeting of all ranks to the next. A tick is a fixed number of steps."""

    # By tick: the size of the groups that meet at its end, and how long that takes.
    group_size: NDArray[np.int64]
    transfer: Floats
    # By rank: a tick without noise or stalls.
    nominal: Floats
    variability: float
    stall: float
    # A draw at or above limit k means more than k stalls in the tick. The last is never reached.
    stall_limits: NDArray[np.int64]


@kernel
def normal_table() -> Floats:
    table = np.empty(2**_CELL_BITS + 1)
    for cell in range(len(table)):
        table[cell] = normal_above(cell / 2**_CELL_BITS)
    return table


@kernel(inline=True, allocates=False)
def _normal(table: Floats, bits: int) -> float:
    cell = bits >> _FRACTION_BITS
    if cell < _EXACT_CELLS or cell >= 2**_CELL_BITS - _EXACT_CELLS:
        return normal_above((bits + 0.5) / 2**_NOISE_BITS)
    fraction = (bits & (2**_FRACTION_BITS - 1)) / 2**_FRACTION_BITS
    low = table[np.uint64(cell)]
    return float(low + fraction * (table[np.uint64(cell + 1)] - low))


@kernel(allocates=False)
def _advance(cycle: Cycle, table: Floats, key: int, clocks: Floats) -> None:
    limits, nominal, variability = cycle.stall_limits, cycle.nominal, cycle.variability
    never = limits[0]
    for rank in range(len(clocks)):
        bits = draw(key, rank)
        elapsed = nominal[rank]
        if variability > 0:
            elapsed *= max(0.0, 1.0 + variability * _normal(table, bits & (2**_NOISE_BITS - 1)))
        if bits >> _NOISE_BITS >= never:
            stalls = 1
            while bits >> _NOISE_BITS >= limits[stalls]:
                stalls += 1
            elapsed += stalls * cycle.stall
        clocks[rank] += elapsed


@kernel(allocates=False)
def _meet(clocks: Floats, size: int, transfer: float) -> None:
    for first in range(0, len(clocks), size):
        group = clocks[first : first + size]
        latest = 0.0
        for member in range(size):
            latest = max(latest, group[member])
        for member in range(size):
            group[member] = latest + transfer


@kernel
def cycle_times(cycle: Cycle, table: Floats, seed: int, first: int, count: int) -> Floats:
    """The lengths of cycles first, first + 1, ..., which are independent."""
    lengths = np.empty(count)
    clocks = np.empty(len(cycle.nominal))
    for number in range(count):
        clocks[:] = 0.0
        key = draw(seed, first + number)
        for tick in range(len(cycle.group_size)):
            _advance(cycle, table, draw(key, tick), clocks)
            if cycle.group_size[tick] > 1:
                _meet(clocks, cycle.group_size[tick], cycle.transfer[tick])
        lengths[number] = clocks[0]
    return lengths
