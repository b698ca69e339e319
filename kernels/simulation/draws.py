"""Random numbers as pure functions of a key and an index, the same on any number of threads."""

import math

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.compiler import kernel


@kernel(inline=True)
def draw(key: int, index: int) -> int:
    """63 random bits (SplitMix64)."""
    mixed = np.uint64(key) + np.uint64(index + 1) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64((mixed ^ (mixed >> np.uint64(31))) >> np.uint64(1)))


@kernel
def normal_above(chance: float) -> float:
    """The value that a standard normal exceeds with this chance."""
    tail = max(min(chance, 1.0 - chance), 1e-300)
    # Abramowitz and Stegun 26.2.22, then Halley's method.
    t = math.sqrt(-2.0 * math.log(tail))
    z = t - (2.30753 + 0.27061 * t) / (1.0 + t * (0.99229 + 0.04481 * t))
    for _ in range(2):
        error = (0.5 * math.erfc(z / math.sqrt(2.0)) - tail) * math.sqrt(2.0 * math.pi)
        error *= math.exp(0.5 * z * z)
        z += error / (1.0 - 0.5 * z * error)
    return z if chance <= 0.5 else -z


@kernel
def normal_maxima(counts: NDArray[np.int64], uniforms: NDArray[np.float64]) -> NDArray[np.float64]:
    """The largest of counts[i] standard normals, drawn exactly from one uniform; -inf of none."""
    maxima = np.full(len(counts), -np.inf)
    for i in range(len(counts)):
        if counts[i] > 0:
            maxima[i] = normal_above(-math.expm1(math.log(uniforms[i]) / counts[i]))
    return maxima
