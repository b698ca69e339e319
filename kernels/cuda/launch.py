"""The GPU twins of `roll_rows`, `skew_rows`, `find_gaps`, `best_runs` and `cells_above`.

CuPy arrays are processed where they are, on CuPy's current stream. Host arrays are streamed.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np
from numba import config, cuda

from laggard.kernels.cuda.block import THREADS
from laggard.kernels.cuda.disk_cache import cached_launcher
from laggard.kernels.cuda.streaming import chunk_bytes, stream_chunks
from laggard.kernels.gaps import cpu as gaps_cpu
from laggard.kernels.gaps.cuda import run_kernels
from laggard.kernels.gaps.intervals import Bubbles, Intervals, refuse_inverted
from laggard.kernels.primitives.arguments import extremes, on_gpu
from laggard.kernels.quantiles.cuda import SHARED_SPAN, directory_shape, rolling_kernels
from laggard.kernels.spread.cuda import best_runs_kernel, skew_kernel

__all__ = [
    "SHARED_SPAN",
    "THREADS",
    "best_runs",
    "cells_above",
    "find_gaps",
    "roll_rows",
    "skew_rows",
]

# Blocks loop over their tasks, and this many fill any current device.
BLOCKS = 2048
_WARP = 32


def launch(kernel: Any, blocks: int, threads: int, *arguments: Any) -> None:
    """Queue a kernel on CuPy's current stream, which orders it after whatever made its inputs."""
    if not config.ENABLE_CUDASIM:  # The simulator compiles nothing.
        kernel, arguments = cached_launcher(kernel, variant(arguments)), (arguments,)
    pointer = cupy.cuda.get_current_stream().ptr
    stream = cuda.external_stream(pointer) if pointer else 0
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Grid size")  # Small inputs need few blocks.
        configured = kernel[blocks, threads, stream]
    configured(*map(_for_numba, arguments))


def variant(arguments: tuple[Any, ...]) -> str:
    """What tells apart the compiled forms of one kernel. Its first array gives the dtype."""
    samples = arguments[0][0] if isinstance(arguments[0], tuple) else arguments[0]
    return f"{samples.dtype} sm_{cupy.cuda.Device().compute_capability}"


def _for_numba(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_for_numba, argument))
    # By default Numba would wait for the array's stream, which would end all overlap.
    return cuda.as_cuda_array(argument, sync=False) if on_gpu(argument) else argument


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _slices(size: int, length: int) -> Iterator[slice]:
    length = max(1, length)
    return (slice(first, min(first + length, size)) for first in range(0, size, length))


def skew_rows(rows: Any, results: tuple[Any, ...]) -> None:
    if on_gpu(rows):
        threads = min(THREADS, max(_WARP, _power_of_two(rows.shape[1])))
        kernel = skew_kernel(rows.dtype.name)
        launch(kernel, min(len(rows), BLOCKS), threads, cupy.ascontiguousarray(rows), *results)
        return

    def compute(_: slice, chunk: Any) -> tuple[Any, ...]:
        parts = tuple(cupy.empty(len(chunk), result.dtype) for result in results)
        skew_rows(chunk, parts)
        return parts

    def collect(part: slice, *pieces: Any) -> None:
        for result, piece in zip(results, pieces, strict=True):
            result[part] = piece

    parts = _slices(len(rows), chunk_bytes() // (rows[0].nbytes + 32))
    stream_chunks(((part, [rows[part]]) for part in parts), compute, collect)


def best_runs(values: Any, baseline: Any, allowance: Any, cap: Any) -> tuple[Any, ...]:
    """The matrix is on the device, and the vectors are on the host."""
    columns, vectors = values.shape[1], tuple(map(cupy.asarray, (baseline, allowance, cap)))
    results = tuple(cupy.empty(columns, dtype) for dtype in (np.float64, np.int64, np.int64))
    # Columns are few beside a GPU's threads, so small blocks spread them over more of it.
    threads = min(THREADS, _WARP)
    blocks = min(-(-columns // threads), BLOCKS)
    launch(best_runs_kernel, blocks, threads, cupy.ascontiguousarray(values), vectors, *results)
    return results


def cells_above(values: Any, limit: Any) -> tuple[Any, ...]:
    """The matrix is on the device, and the limits are on the host."""
    return tuple(cupy.nonzero(values > cupy.asarray(limit)[:, None]))


def roll_rows(rows: Any, window: int, levels: Any, out: Any) -> None:
    if on_gpu(rows):
        _roll(cupy.ascontiguousarray(rows), window, cupy.asarray(levels), out)
        return
    # A chunk is several rows, or a stretch of one long row with the window before it.
    values = chunk_bytes() // (out.itemsize * len(levels))
    chunks = (
        ((part, steps), [rows[part, max(0, steps.start - window + 1) : steps.stop], levels])
        for part in _slices(len(rows), values // rows.shape[1])
        for steps in _slices(rows.shape[1], max(values, window))
    )

    def compute(place: tuple[slice, slice], chunk: Any, chunk_levels: Any) -> list[Any]:
        piece = cupy.empty((len(levels), len(chunk), place[1].stop - place[1].start), out.dtype)
        _roll(chunk, window, chunk_levels, piece)
        return [piece]

    def collect(place: tuple[slice, slice], piece: Any) -> None:
        out[:, place[0], place[1]] = piece

    stream_chunks(chunks, compute, collect)


def _roll(rows: Any, window: int, levels: Any, out: Any) -> None:
    in_shared, in_global = rolling_kernels(rows.dtype.name)
    # A span serves span - window + 1 steps. Longer ones overlap less, but cost more to sort.
    span = min(_power_of_two(max(4 * window, 2 * THREADS)), SHARED_SPAN)
    span = max(span, _power_of_two(2 * window), _WARP)
    blocks = min(len(rows) * -(-out.shape[2] // (span - window + 1)), BLOCKS)
    if span <= SHARED_SPAN:
        launch(in_shared, blocks, THREADS, rows, window, levels, span, out)
        return
    blocks = max(1, min(blocks, 6 * chunk_bytes() // (24 * span)))
    keys, tags = cupy.empty((blocks, span), np.int64), cupy.empty((blocks, 2, span), np.int32)
    directory = cupy.empty((blocks, *directory_shape(span)), np.int64)
    launch(in_global, blocks, THREADS, rows, window, levels, span, out, keys, tags, directory)


def find_gaps(intervals: Intervals) -> Bubbles:
    if on_gpu(intervals.start):
        start, end, group = _merge(intervals, *_with_bounds(intervals))
        inner = group[1:] == group[:-1]
        return Bubbles(end[:-1][inner], start[1:][inner], group[1:][inner])
    # Each chunk comes back merged, and the CPU joins what is left.
    columns = [column for column in intervals[:3] if column is not None]
    parts = _slices(len(intervals.start), chunk_bytes() // 24)
    pieces = [[intervals.start[:0], intervals.end[:0], np.empty(0, np.int64)]]
    stream_chunks(
        ((part, [column[part] for column in columns]) for part in parts),
        lambda _, *chunk: _merge(intervals, *chunk),
        lambda _, *runs: pieces.append([column.copy() for column in runs]),
    )
    start, end, group = map(np.concatenate, zip(*pieces, strict=True))
    groups = None if intervals.groups is None else group
    return gaps_cpu.find_gaps(intervals._replace(start=start, end=end, groups=groups))


def _with_bounds(intervals: Intervals) -> tuple[Any, Any, Any]:
    """Cover all time outside each group's bounds, so that idle edges become ordinary gaps."""
    start, end, groups = intervals[:3]
    if intervals.bounds is None:
        return start, end, groups
    groups = cupy.zeros(len(start), np.int64) if groups is None else groups
    each = cupy.arange(intervals.group_count, dtype=np.int64)
    past, future = (cupy.full(len(each), edge, start.dtype) for edge in extremes(start.dtype))
    first, last = intervals.bounds
    columns = [past, start, last], [first, end, future], [each, groups, each]
    start, end, groups = (cupy.concatenate(parts) for parts in columns)
    return start, end, groups


def _merge(whole: Intervals, start: Any, end: Any, groups: Any = None) -> tuple[Any, ...]:
    """The runs (start, end, group) of some of the intervals of `whole`."""
    groups = cupy.zeros(len(start), np.int64) if groups is None else groups
    if (end < start).any():
        refuse_inverted(whole)
    columns = _in_order(start, end, groups)
    size = len(columns[0])
    if not size:
        return columns
    share = -(-size // (BLOCKS * THREADS)) * THREADS
    blocks = -(-size // share)
    find_reach, count_runs, write_runs = run_kernels(start.dtype.name)
    reaches, counts = cupy.empty(blocks, np.int64), cupy.zeros(blocks, np.int64)
    launch(find_reach, blocks, THREADS, columns, share, reaches)
    launch(count_runs, blocks, THREADS, columns, share, reaches, counts)
    through = counts.cumsum()
    total = int(through[-1])
    runs = tuple(cupy.empty(total, column.dtype) for column in columns)
    launch(write_runs, blocks, THREADS, columns, share, reaches, through - counts, runs)
    return runs


def _in_order(start: Any, end: Any, groups: Any) -> tuple[Any, ...]:
    """Contiguous copies without empty intervals, by group and then start."""
    kept = cupy.flatnonzero(end > start)
    start, end, groups = start[kept], end[kept], groups[kept]
    same = groups[1:] == groups[:-1]
    if ((groups[1:] < groups[:-1]) | (same & (start[1:] < start[:-1]))).any():
        order = cupy.argsort(start)
        if not same.all():
            order = order[cupy.argsort(groups[order], kind="stable")]
        return start[order], end[order], groups[order]
    return start, end, groups
