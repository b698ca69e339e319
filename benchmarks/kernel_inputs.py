"""Seeded inputs for the kernel benchmarks."""

import numpy as np

PATTERNS = ("sorted", "constant", "tied", "drifting", "NaN-laden")


def step_times(shape, pattern="noise", dtype=np.float32):
    """Times near a million units with a long right tail, patterned along the last axis."""
    rng = np.random.default_rng(0)
    noise = rng.standard_normal(shape, np.float32)
    if pattern == "drifting":
        return (1e6 + 100 * noise.cumsum(axis=-1)).astype(dtype)
    times = 1e6 * np.exp(0.1 * noise)
    if pattern == "sorted":
        times.sort()
    elif pattern == "constant":
        times[:] = 1e6
    elif pattern == "tied":
        times = times.round(-5)
    elif pattern == "NaN-laden":
        times[rng.random(shape, np.float32) < 0.2] = np.nan
    return times.astype(dtype)


def intervals(count, order="sorted", mean_length=300):
    """Nanosecond intervals that start 100 apart on average; at length 300 one in 30 ends a gap."""
    rng = np.random.default_rng(0)
    start = 1_700_000_000_000_000_000 + rng.integers(0, 200, count).cumsum()
    end = start + 1 + rng.exponential(mean_length, count).astype(np.int64)
    if order == "shuffled":
        rows = rng.permutation(count)
    elif order == "nearly sorted":
        rows = np.argsort(np.arange(count) + rng.normal(0, 3, count), kind="stable")
    elif order == "stream after stream":
        rows = np.argsort(rng.integers(0, 4, count, np.int8), kind="stable")
    else:
        return start, end
    return start[rows], end[rows]
