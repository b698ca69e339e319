"""The CUDA kernels against our own CPU kernels. Without a GPU there are no rows."""

from functools import partial

from numpy.testing import assert_array_equal

from benchmarks.harness import Race, benchmark
from benchmarks.kernel_inputs import intervals, step_times
from laggard.kernels import bubbles, rolling_quantiles, skew
from laggard.kernels.devices import missing_gpu


@benchmark
def kernels(setting):
    if missing_gpu():
        return
    x = step_times(setting.size((512, 100_000), quick=(2, 30_000)))
    for window in (1000, 10_000):
        name = f"rolling p50, p95 and p99, window {window:,}"
        yield from _races(name, partial(rolling_quantiles, window=window), x)
    yield from _races("skew, 4,096 ranks", skew, step_times((setting.size(16_000, quick=9), 4096)))
    for order in ("sorted", "shuffled"):
        times = intervals(setting.size(20_000_000, quick=5000), order)
        yield from _races(f"bubbles, {order}", bubbles, *times)


def _races(name, kernel, *arrays):
    import cupy

    resident = [cupy.asarray(array) for array in arrays]

    def finished(function):
        result = function()
        cupy.cuda.get_current_stream().synchronize()
        return result

    def check(gpu, cpu):
        for ours, theirs in zip(gpu, cpu, strict=True):
            assert_array_equal(cupy.asnumpy(ours), theirs)

    race = partial(
        Race,
        peers={"our CPU kernel": lambda: kernel(*arrays, device="cpu")},
        check=check,
        items=arrays[0].size,
    )
    copy = ("device copy", lambda: finished(lambda: [array.copy() for array in resident]))
    yield race(f"{name}, CuPy input", lambda: finished(lambda: kernel(*resident)), limit=copy)
    # No target: where the copy costs more than the CPU's work, `auto` keeps to the CPU.
    yield race(f"{name}, host input", lambda: kernel(*arrays, device="cuda"), target=0)
