"""Slow, obvious versions of the public kernels, and the kinds of input that trouble fast ones."""

from fractions import Fraction

import numpy as np

DTYPES = ["float32", "float64", "int64"]
PATTERNS = [
    "noise", "rising", "falling", "constant", "tied", "two values", "drifting", "sawtooth",
    "holes", "mostly holes", "outage",
]  # fmt: skip


def samples(pattern, shape, dtype, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(0, 1e4, shape)
    position = np.arange(shape[-1])
    x = {
        "rising": np.sort(x),
        "falling": -np.sort(x),
        "constant": np.full(shape, 7.0),
        "tied": np.round(x / 4e3),
        "two values": np.sign(x),
        "drifting": np.cumsum(x, axis=-1),
        "sawtooth": x / 1e3 + 100 * (position % 257),
    }.get(pattern, x).astype(dtype)
    if dtype != "int64" and "holes" in pattern:
        x[rng.random(shape) < (0.2 if pattern == "holes" else 0.95)] = np.nan
    if dtype != "int64" and pattern == "outage":
        x[..., position * 5 // shape[-1] % 2 == 0] = np.nan
    return x


def rolling_quantiles(x, window, quantiles):
    out = np.full((len(quantiles), *x.shape), np.nan)
    for *row, step in np.ndindex(x.shape):
        held = x[tuple(row)][max(0, step + 1 - window) : step + 1].astype(np.float64)
        held = held[~np.isnan(held)]
        if held.size:
            out[(slice(None), *row, step)] = np.quantile(held, quantiles)
    return out.astype(np.float32 if x.dtype == np.float32 else np.float64)


def skew(x):
    """Lists of skew, median, max and argmax for a matrix of finite samples and NaN."""
    between = np.float32 if x.dtype == np.float32 else np.float64
    rows = []
    for row in x.tolist():
        present = sorted(value for value in row if value == value)
        if not present:
            rows.append((np.nan, np.nan, np.nan, -1))
            continue
        low, high, top = present[(len(present) - 1) // 2], present[len(present) // 2], present[-1]
        # The median rounds as NumPy's does. The skew of integers uses the true one.
        median, middle = (
            between(float(low) / 2 + float(high) / 2),
            (Fraction(low) + Fraction(high)) / 2,
        )
        excess = float(top - middle) if x.dtype == np.int64 else between(top) - median
        rows.append((excess, median, top, row.index(top)))
    return list(zip(*rows, strict=True))


def bubbles(start, end, groups=None, bounds=None):
    """(start, end, group) for each gap. `bounds` maps every group to its (first, last)."""
    groups = [0] * len(start) if groups is None else groups.tolist()
    busy = {group: [] for group in bounds or groups}
    for begins, ends, group in zip(start.tolist(), end.tolist(), groups, strict=True):
        if ends > begins:
            busy[group].append((begins, ends))
    gaps = []
    for group, intervals in sorted(busy.items()):
        if not bounds and not intervals:
            continue
        now, last = bounds[group] if bounds else (min(intervals)[0], max(e for _, e in intervals))
        for begins, ends in sorted([*intervals, (last, last)]):
            if min(begins, last) > now:
                gaps.append((now, min(begins, last), group))
            now = max(now, ends)
    return gaps


def as_tuples(gaps):
    return list(zip(*(column.tolist() for column in gaps), strict=True))
