"""Times hierarchical model averaging: ranks run freely, and groups of them meet now and then."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.compiler import kernel
from laggard.kernels.simulation.draws import draw, normal_above

Floats = NDArray[np.float64]

# One draw gives both the number of stalls, from its high bits, and the noise, from its low ones.
STALL_BITS = 33
_NOISE_BITS = 30
_NOISE_MASK = 2**_NOISE_BITS - 1
_CELL_BITS = 12
_FRACTION_BITS = _NOISE_BITS - _CELL_BITS
# Interpolation is too coarse in the outermost cells, which decide the maximum over many ranks.
_EXACT_CELLS = 4


class Cycle(NamedTuple):
    """The ticks from one meeting of all ranks to the next. A tick is a fixed number of steps."""

    gpus: int
    # Ranks that meet after every tick share one clock. This many do.
    unit: int
    # By tick: how many units meet at its end, and how long that takes.
    group_units: NDArray[np.int64]
    transfer: Floats
    # A tick without noise or stalls, for the first `healthy` ranks and for the rest.
    healthy: int
    nominal: float
    slow_nominal: float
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
def _elapsed(cycle: Cycle, table: Floats, nominal: float, bits: int) -> float:
    noise = _normal(table, bits & _NOISE_MASK) if cycle.variability > 0 else 0.0
    stalls = 0
    while bits >> _NOISE_BITS >= cycle.stall_limits[stalls]:
        stalls += 1
    return nominal * max(0.0, 1.0 + cycle.variability * noise) + stalls * cycle.stall


@kernel(allocates=False)
def _advance(cycle: Cycle, table: Floats, key: int, clocks: Floats) -> None:
    size, healthy, stalled = cycle.unit, cycle.healthy, cycle.stall_limits[0]
    for unit in range(len(clocks)):
        # Among ordinary ranks the lowest bits make the longest tick, so only those are converted.
        longest, lowest = 0.0, _NOISE_MASK + 1
        for rank in range(unit * size, (unit + 1) * size):
            bits = draw(key, rank)
            if rank < healthy and bits >> _NOISE_BITS < stalled:
                lowest = min(lowest, bits & _NOISE_MASK)
            else:
                nominal = cycle.nominal if rank < healthy else cycle.slow_nominal
                longest = max(longest, _elapsed(cycle, table, nominal, bits))
        if lowest <= _NOISE_MASK:
            noise = _normal(table, lowest)
            longest = max(longest, cycle.nominal * (1.0 + cycle.variability * noise))
        clocks[unit] += longest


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
    clocks = np.empty(cycle.gpus // cycle.unit)
    for number in range(count):
        clocks[:] = 0.0
        key = draw(seed, first + number)
        for tick in range(len(cycle.group_units)):
            _advance(cycle, table, draw(key, tick), clocks)
            _meet(clocks, cycle.group_units[tick], cycle.transfer[tick])
        lengths[number] = clocks[0]
    return lengths
