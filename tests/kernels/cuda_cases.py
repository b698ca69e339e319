"""What the CUDA back end must do, on a real device or, with tiny blocks, on the simulator.

test_cuda.py runs this file in a process of its own, since Numba chooses the simulator on import.
"""

import os
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from benchmarks.__main__ import main as run_benchmarks
from laggard.errors import UsageError
from laggard.kernels import bubbles, devices, rolling_quantiles, skew
from laggard.kernels.chunk import Chunk
from support import kernel_references as reference
from support import simulated_cupy
from support.kernel_references import DTYPES, as_tuples, samples

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
cupy = simulated_cupy.install() if SIMULATED else pytest.importorskip("cupy")

from laggard.kernels.cuda import launch, timing  # noqa: E402

if SIMULATED:
    sys.setswitchinterval(1e-5)  # The simulator polls its threads at every barrier.
    launch.THREADS, launch.BLOCKS, launch.SHARED_SPAN = 4, 3, 32
    devices.missing_gpu = lambda: None

NAN, INF = np.nan, np.inf
LEVELS = (0, 0.5, 0.95, 1)
CHECK = devices.gpu_fault


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """Leave the self-check to its own tests, so that others fail with the values that differ."""
    monkeypatch.setattr(devices, "gpu_fault", lambda kernel, dtype: None)


def extreme(dtype, shape):
    pool = (
        [-(2**63), -1, 0, 2**62 + 1, 2**63 - 1] if dtype == "int64" else [-INF, -0.0, 0, INF, NAN]
    )
    return np.random.default_rng(0).choice(np.array(pool, dtype), shape)


def fetched(arrays):
    assert all(isinstance(array, cupy.ndarray) for array in arrays)
    return [array.get() for array in arrays]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("spans", [0, 0.3, 0.6], ids=["window 1", "shared", "global"])
def test_rolling_quantiles(dtype, spans):
    window = max(1, int(spans * launch.SHARED_SPAN))
    x = samples("outage" if dtype == "float32" else "holes", (1, 2 * launch.SHARED_SPAN + 3), dtype)
    (result,) = fetched([rolling_quantiles(cupy.asarray(x), window, LEVELS)])
    assert_array_equal(result, reference.rolling_quantiles(x, window, LEVELS), strict=True)


def test_a_span_with_more_words_than_threads():
    x = samples("tied", (16 * launch.THREADS + 5,), "float32")
    result = rolling_quantiles(x, len(x), 0.9, device="cuda")
    assert_array_equal(result, reference.rolling_quantiles(x, len(x), [0.9])[0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_skew(dtype):
    for ranks in (1, launch.THREADS, 9 * launch.THREADS + 1):
        patterns = ("noise", "tied", "constant", "holes", "mostly holes")
        x = np.stack([samples(pattern, (ranks,), dtype) for pattern in patterns])
        for ours, expected in zip(fetched(skew(cupy.asarray(x))), reference.skew(x), strict=True):
            assert_array_equal(ours, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES)
def test_extreme_values_give_what_the_cpu_gives(dtype):
    x = extreme(dtype, (2, 3 * launch.THREADS))
    for gpu, cpu in zip(skew(x, device="cuda"), skew(x, device="cpu"), strict=True):
        assert_array_equal(gpu, cpu, strict=True)
    gpu, cpu = (rolling_quantiles(x, 4, LEVELS, device=device) for device in ("cuda", "cpu"))
    assert_array_equal(gpu, cpu)


def some_intervals(dtype):
    rng, size = np.random.default_rng(0), 11 * launch.THREADS + 1
    start = rng.integers(-size, size, size)
    end = start + rng.integers(0, 7, size)
    end[0] = start[0] + size // 2
    return start.astype(dtype), end.astype(dtype), rng.choice([0, 2], size)


@pytest.mark.parametrize("dtype", DTYPES)
def test_bubbles(dtype):
    start, end, groups = some_intervals(dtype)
    on_device = [cupy.asarray(column) for column in (start, end, groups)]
    assert as_tuples(fetched(bubbles(*on_device[:2]))) == reference.bubbles(start, end)
    edges = {0: (-9, 10**5), 1: (3, 4), 2: (-(10**5), 9)}
    gaps = bubbles(*on_device, bounds=tuple(zip(*edges.values(), strict=True)))
    assert as_tuples(fetched(gaps)) == reference.bubbles(start, end, groups, edges)


def test_bubbles_of_rows_labels_and_nothing():
    start, end = cupy.asarray([[0, 3, NAN], [1, 2, 6]]), cupy.asarray([[1, 4, NAN], [2, 5, INF]])
    assert as_tuples(fetched(bubbles(start, end))) == [(1, 3, 0), (5, 6, 1)]
    labels = cupy.asarray([-7, 10**12, -7])
    assert as_tuples(fetched(bubbles(start[1], end[1], labels))) == [(2, 6, -7)]
    assert as_tuples(fetched(bubbles(start[0], start[0]))) == []
    assert as_tuples(bubbles([], [], bounds=(0, 1), device="cuda")) == [(0, 1, 0)]
    with pytest.raises(UsageError, match="interval 0 ends at 0"):
        bubbles(end, start)


def test_device_arrays_of_any_layout_on_the_callers_stream():
    x = samples("noise", (2, 2, 12), "float32")
    with cupy.cuda.Stream(non_blocking=True):
        median = skew(cupy.asarray(x)[..., ::2]).median.get()
    assert_array_equal(median, np.median(x[..., ::2], axis=-1))
    with pytest.raises(UsageError, match="on the GPU"):
        skew(cupy.asarray(x), device="cpu")


def test_host_arrays_larger_than_a_chunk(monkeypatch):
    monkeypatch.setattr(launch, "chunk_bytes", lambda: 200)
    x = samples("holes", (2, 60), "float64")
    result = rolling_quantiles(x, 8, [0.9], device="cuda")
    assert_array_equal(result, reference.rolling_quantiles(x, 8, [0.9]))
    assert_array_equal(skew(x.reshape(15, 8), device="cuda"), reference.skew(x.reshape(15, 8)))
    start, end, groups = some_intervals("int64")
    for grouping in (None, groups, np.sort(groups)):
        gaps = bubbles(start, end, grouping, device="cuda")
        assert as_tuples(gaps) == reference.bubbles(start, end, grouping)


@pytest.mark.parametrize("kernel", devices.GPU_KERNELS + devices.GPU_SCANS)
def test_the_self_check_passes(kernel):
    assert CHECK(kernel, "float32" if kernel in devices.GPU_KERNELS else "float64") is None


def test_the_self_check_catches_a_kernel_that_does_nothing(monkeypatch):
    monkeypatch.setattr(launch, "launch", lambda *arguments: None)
    assert "other results" in CHECK.__wrapped__("skew", "float64")


def read_by_every_kernel(chunk, rows, columns):
    level, allowance = np.linspace(-5000, 5000, rows), np.linspace(0, 4000, columns)
    level[:2] = NAN, INF
    return [
        *chunk.skew(),
        *chunk.skew(np.array([0, 3, 4])),
        *chunk.best_runs(level, allowance, 2 * allowance),
        *chunk.cells_above(level),
        *chunk.worst_quantile(3, 0.99, 2),
        chunk.last_quantiles(3, LEVELS),
    ]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_chunk_gives_what_the_cpu_gives():
    x = samples("holes", (5, 3 * launch.THREADS + 2), "float64")
    x[3], x[4, :2] = NAN, (INF, -INF)
    gpu, cpu = (read_by_every_kernel(Chunk(x, [], device), *x.shape) for device in ("cuda", "cpu"))
    for found, expected in zip(gpu, cpu, strict=True):
        assert_array_equal(found, expected, strict=True)


def test_both_devices_are_timed(monkeypatch):
    if SIMULATED:
        monkeypatch.setattr(timing, "SHAPE", (4, 2))
        monkeypatch.setattr(timing, "_START_UP", "print(1.5)")
        monkeypatch.setattr(devices, "gpu_name", lambda: "simulator")
    speeds = timing.measure_speeds()
    assert set(speeds.gpu_ns_per_value) == {"rolling_quantiles", "skew", *devices.GPU_SCANS}
    assert min(*speeds.gpu_ns_per_value.values(), speeds.start_up_s, speeds.call_s) > 0


def test_the_benchmark_checks_and_prints_every_peer(capsys):
    assert run_benchmarks(["gpu", "--quick"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("| CuPy ") == printed.count("our CPU kernel") / 2 == 4
    assert "GB/s" in printed


def test_nothing_else_of_laggard_or_its_libraries_was_needed():
    loaded = {name.partition(".")[0] for name in sys.modules}
    assert not loaded & {"duckdb", "lazy_loader", "msgspec", "polars", "pyarrow", "rich", "typer"}


if SIMULATED:

    def test_a_chunk_is_copied_once_and_only_results_return():
        x = samples("noise", (3, 20), "float64")
        simulated_cupy.copied_up.clear(), simulated_cupy.copied_down.clear()
        read_by_every_kernel(Chunk(x, [], "cuda"), *x.shape)
        assert simulated_cupy.copied_up.count(x.size) == 1
        assert max(simulated_cupy.copied_down) <= x.shape[1]

    def test_copies_are_queued_around_each_launch(monkeypatch):
        monkeypatch.setattr(launch, "chunk_bytes", lambda: 1)
        simulated_cupy.history.clear()
        skew(np.ones((3, 1)), device="cuda")
        events = list(dict.fromkeys(simulated_cupy.history))
        first, second, third = (stream for kind, stream in events if kind == "upload")
        waited = events.index(("synchronize", first))
        assert {("launch", second), ("upload", third)} <= set(events[:waited])
