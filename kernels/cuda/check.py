"""A small comparison of each GPU kernel with its CPU twin, run before the kernel is trusted."""

from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from laggard.kernels.cuda import launch
from laggard.kernels.gaps import cpu as gaps_cpu
from laggard.kernels.gaps.intervals import as_intervals
from laggard.kernels.primitives.arguments import fractional, skew_dtypes
from laggard.kernels.quantiles import cpu as quantiles_cpu
from laggard.kernels.spread import cpu as spread_cpu
from laggard.kernels.spread import runs

# What the CPU gave and what the GPU gave, for each case.
Comparisons = Iterator[tuple[Sequence[Any], Sequence[Any]]]


def disagreement(kernel: str, dtype: str) -> str | None:
    twins = {"rolling_quantiles": _rolling, "skew": _skew, "bubbles": _bubbles}
    for cpu, gpu in twins[kernel](dtype) if kernel in twins else _scan(kernel):
        for expected, found in zip(cpu, gpu, strict=True):
            if not np.array_equal(expected, found, equal_nan=True):
                return f"{kernel} on {dtype} gives other results on the GPU than on the CPU"
    return None


def _samples(shape: tuple[int, int], dtype: str) -> Any:
    """Both signs, ties and, where the dtype has them, holes."""
    rng = np.random.default_rng(0)
    samples = (rng.normal(0, 300, shape).round() * 1.1).astype(dtype)
    if dtype != "int64":
        samples[rng.random(shape) < 0.1] = np.nan
    return samples


def _rolling(dtype: str) -> Comparisons:
    rows, levels = _samples((2, launch.SHARED_SPAN + 9), dtype), np.array([0.5, 0.99])
    for window in (7, launch.SHARED_SPAN // 2 + 1):
        cpu, gpu = np.zeros((2, len(levels), *rows.shape), fractional(rows.dtype))
        quantiles_cpu.roll_rows(rows, window, levels, cpu)
        launch.roll_rows(rows, window, levels, gpu)
        yield [cpu], [gpu]


def _skew(dtype: str) -> Comparisons:
    for ranks in (4, 5 * launch.THREADS + 1):
        rows = _samples((4, ranks), dtype)
        cpu, gpu = (tuple(np.zeros(4, kind) for kind in skew_dtypes(rows.dtype)) for _ in range(2))
        spread_cpu.skew_rows(rows, cpu)
        launch.skew_rows(rows, gpu)
        yield cpu, gpu


def _bubbles(dtype: str) -> Comparisons:
    size = 5 * launch.THREADS + 1
    start = _samples((1, size), dtype)[0]
    end = (start + np.arange(size) % 4).astype(dtype)
    intervals = as_intervals(start, end, np.arange(size) // (2 * launch.THREADS + 1), None)
    yield gaps_cpu.find_gaps(intervals), launch.find_gaps(intervals)


def _scan(kernel: str) -> Comparisons:
    values = _samples((40, launch.THREADS + 1), "float64")
    vectors = [np.linspace(-100, 100, len(values))]
    if kernel == "best_runs":
        vectors += [np.linspace(0, top, values.shape[1]) for top in (50, 400)]
    found = getattr(launch, kernel)(cupy.asarray(values), *vectors)
    yield getattr(runs, kernel)(values, *vectors), [result.get() for result in found]
