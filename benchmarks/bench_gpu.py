"""The CUDA kernels beside CuPy's own routines, our CPU kernels and the device's copy bandwidth.

It needs only NumPy, Numba, numba-cuda and CuPy. Without a GPU there are no rows.
"""

from functools import partial

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.harness import Figure, Race, benchmark, measure
from benchmarks.kernel_inputs import intervals, step_times
from laggard.kernels import bubbles, devices, rolling_quantiles, skew

LEVELS = (0.5, 0.95, 0.99)
# CuPy sorts a copy of every window, so it takes this many samples at a time.
_CUPY_BATCH = 2**26


@benchmark
def kernels(setting):
    if devices.missing_gpu():
        return
    import cupy

    block = cupy.zeros(setting.size(2**27, quick=64), np.float32)
    bandwidth = 2 * block.nbytes / _seconds(block.copy, setting)
    yield Figure("device copy, bytes read and written", bandwidth / 1e9, "GB/s")
    compare = partial(_compare, setting, bandwidth)

    for shape, window in setting.size(
        [((64, 100_000), 1000), ((8, 100_000), 10_000)], quick=[((1, 12), 4)]
    ):
        yield from compare(
            f"rolling p50, p95 and p99, window {window:,}",
            partial(rolling_quantiles, window=window, quantiles=LEVELS),
            partial(_cupy_rolling, window=window),
            [step_times(shape)],
        )
    x = step_times(setting.size((16_000, 4096), quick=(2, 6)))
    yield from compare(f"skew, {x.shape[1]:,} ranks", skew, _cupy_skew, [x])
    for order in ("sorted", "shuffled"):
        times = intervals(setting.size(20_000_000, quick=9), order, setting.size(300, quick=50))
        yield from compare(f"bubbles, {order}", bubbles, _cupy_bubbles, times)


def _compare(setting, bandwidth, name, kernel, with_cupy, arrays):
    import cupy

    resident = [cupy.asarray(array) for array in arrays]
    ours = _finished(lambda: kernel(*resident))
    on_cpu = {"our CPU kernel": lambda: kernel(*arrays, device="cpu")}
    race = partial(Race, items=arrays[0].size)

    def same(gpu, cpu):
        for found, expected in zip(gpu, cpu, strict=True):
            assert_array_equal(cupy.asnumpy(found), expected)

    def close(gpu, theirs):
        # CuPy gives only whole windows, and rounds in float32.
        for found, expected in zip(gpu, theirs, strict=True):
            found, expected = cupy.asnumpy(found), cupy.asnumpy(expected)
            tail = found[..., found.shape[-1] - expected.shape[-1] :] if found.ndim > 1 else found
            if found.dtype.kind == "i":
                assert_array_equal(tail, expected)
            else:
                assert_allclose(tail, expected, rtol=1e-6, atol=0.25)

    cupy_itself = {"CuPy": _finished(lambda: with_cupy(*resident))}
    yield race(f"{name}, CuPy input", ours, cupy_itself, close, target=5)
    yield race(f"{name}, CuPy input", ours, on_cpu, same)
    # No target: where the copy costs more than the CPU's work, `auto` keeps to the CPU.
    yield race(f"{name}, host input", lambda: kernel(*arrays, device="cuda"), on_cpu, same, 0)
    moved = sum(array.nbytes for array in (*resident, *ours()))
    share = moved / _seconds(ours, setting) / bandwidth
    yield Figure(f"{name}, share of the copy bandwidth", share, at_least=0.5)


def _finished(function):
    import cupy

    def run():
        result = function()
        cupy.cuda.get_current_stream().synchronize()
        return result

    return run


def _seconds(function, setting):
    _finished(function)()
    return measure(_finished(function), 1 if setting.quick else setting.runs).seconds


def _cupy_rolling(x, window):
    import cupy

    steps, batch = x.shape[1] - window + 1, max(1, _CUPY_BATCH // window)
    pieces = []
    for row in range(len(x)):
        for first in range(0, steps, batch):
            samples = x[row, first : first + batch + window - 1]
            windows = cupy.lib.stride_tricks.sliding_window_view(samples, window)
            pieces.append(cupy.quantile(windows, cupy.asarray(LEVELS), axis=1))
    return cupy.concatenate(pieces, axis=1).reshape(len(LEVELS), len(x), steps)


def _cupy_skew(x):
    import cupy

    median, top = cupy.median(x, axis=1), x.max(axis=1)
    return top - median, median, top, x.argmax(axis=1)


def _cupy_bubbles(start, end):
    """CuPy has no running maximum. Starts and ends sorted apart have the same gaps."""
    import cupy

    starts = start if (start[1:] >= start[:-1]).all() else cupy.sort(start)
    ends = cupy.sort(end)
    gaps = cupy.flatnonzero(starts[1:] > ends[:-1])
    return ends[gaps], starts[1:][gaps], cupy.zeros(len(gaps), np.int64)
