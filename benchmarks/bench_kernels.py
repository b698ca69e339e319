"""Rolling quantiles, skew and bubbles on the CPU: the headline cases, then a search for cliffs."""

import numpy as np
import polars as pl
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks import kernel_peers as peers
from benchmarks.harness import Race, benchmark
from benchmarks.kernel_inputs import PATTERNS, intervals, step_times
from laggard import kernels
from laggard.kernels.threads import run_parallel, split_evenly

P99, THREE = (0.99,), (0.5, 0.95, 0.99)


@benchmark
def rolling(setting):
    x = step_times(setting.size((64, 100_000), quick=(2, 3000)))
    yield _rolling("p99, window 1,000, 64 x 100k float32", x, 1000, P99, target=5, aim=10)
    yield _rolling("p50, p95 and p99 of the same", x, 1000, THREE, target=5, aim=10)


@benchmark
def rolling_cliffs(setting):
    shape = setting.size((4, 250_000), quick=(2, 300))
    cases = [(f"window {w:,}", step_times(shape), w) for w in (10, 100, 10_000, 100_000)]
    cases += [(pattern, step_times(shape, pattern), 1000) for pattern in PATTERNS]
    cases += [("drifting, window 100,000", step_times(shape, "drifting"), 100_000)]
    cases += [(dtype, step_times(shape, dtype=dtype), 1000) for dtype in ("float64", "int64")]
    for name, x, window in cases:
        window = min(window, shape[1] // 2)
        yield _rolling(f"p99, {name}", x, window, P99)
        yield _rolling(f"p50, p95 and p99, {name}", x, window, THREE)


@benchmark
def skew(setting):
    x = step_times(setting.size((4000, 4096), quick=(20, 300)))
    yield _skew("4,000 steps x 4,096 ranks, float32", x, target=5, aim=12)


@benchmark
def skew_cliffs(setting):
    size = setting.size(4_096_000, quick=8192)
    for ranks in (8, 64, 128, 512, 100_000):
        yield _skew(f"{ranks:,} ranks", step_times((max(1, size // ranks), ranks)))
    for pattern in PATTERNS:
        yield _skew(f"4,096 ranks, {pattern}", step_times((size // 4096, 4096), pattern))
    # In the headline case every step has the same distribution, which our kernel exploits.
    unsteady = step_times((size // 4096, 4096)) * (step_times((size // 4096, 1)) / np.float32(1e6))
    yield _skew("4,096 ranks, whole steps faster and slower", unsteady)
    for dtype in ("float64", "int64"):
        yield _skew(f"4,096 ranks, {dtype}", step_times((size // 4096, 4096), dtype=dtype))


@benchmark
def bubbles(setting):
    count = setting.size(20_000_000, quick=5000)
    for order in ("sorted", "shuffled"):
        yield _bubbles(f"20M intervals, {order}", *intervals(count, order), target=5, aim=10)


@benchmark
def bubbles_cliffs(setting):
    count = setting.size(5_000_000, quick=5000)
    for order in ("nearly sorted", "stream after stream"):
        yield _bubbles(order, *intervals(count, order))
    for order in ("sorted", "shuffled"):
        yield _bubbles(f"{order}, a gap after every other", *intervals(count, order, 80))
        yield _bubbles(f"{order}, no gaps", *intervals(count, order, 30_000))
    start, end = intervals(count, "shuffled")
    yield _bubbles("shuffled, tied starts", start - start % 1000, end - start % 1000)


def _rolling(name, x, window, levels, **goals):
    """Peers that are always far behind run only where there is a target."""
    rivals = {"Polars": peers.polars_rolling(x, window, levels)}
    if levels == P99 and not np.isnan(x).any():
        rivals["SciPy"] = peers.scipy_rolling(x, window, *levels)
    if goals and levels == P99:
        rivals["pandas"] = peers.pandas_rolling(x, window, *levels)
    elif goals:
        rivals["DuckDB"] = peers.duckdb_rolling(x, window, levels)

    def check(ours, theirs):
        if isinstance(theirs, pl.DataFrame):
            theirs = theirs.sort("i", "j")["q"].list.to_array(len(levels)).to_numpy().T
        elif isinstance(theirs[0], np.ndarray):
            # SciPy's rank, in whole windows, is a quantile that needs no interpolation.
            level = int((window - 1) * levels[0]) / (window - 1)
            ours = kernels.rolling_quantiles(x, window, level, device="cpu")[:, window:]
            theirs = np.array(theirs)[:, window:]
        else:
            theirs = [column.to_numpy() for column in theirs]
        assert_allclose(ours, np.reshape(theirs, ours.shape), rtol=1e-6)

    return Race(
        name,
        lambda: kernels.rolling_quantiles(x, window, levels, device="cpu"),
        rivals,
        check,
        items=x.size,
        limit=("copy", lambda: _copies(x, len(levels))),
        **goals,
    )


def _skew(name, x, **goals):
    rivals = {
        "tuned NumPy": peers.numpy_skew(x),
        "Bottleneck": peers.bottleneck_skew(x),
        "Polars": peers.polars_skew(x),
    }
    if goals:
        rivals["usual NumPy"] = peers.usual_numpy_skew(x)
        rivals["DuckDB"] = peers.duckdb_skew(x)

    def check(ours, theirs):
        if isinstance(theirs, pl.DataFrame):
            theirs = theirs.sort("i").drop("i").to_numpy().T
        assert_allclose(ours.skew, theirs[0], rtol=0, atol=0.25)  # Two float32 steps, near 10**6.
        # Peers may name any of several equally slow ranks.
        assert_array_equal(ours.max, x[np.arange(len(x)), theirs[1].astype(int)])

    limit = ("max", lambda: _read(x.ravel()))
    return Race(
        name,
        lambda: kernels.skew(x, device="cpu"),
        rivals,
        check,
        items=x.size,
        limit=limit,
        **goals,
    )


def _bubbles(name, start, end, **goals):
    rivals = {
        "tuned NumPy": peers.numpy_bubbles(start, end),
        "Polars": peers.polars_bubbles(start, end),
    }
    if goals:
        rivals["usual NumPy"] = peers.usual_numpy_bubbles(start, end)
        rivals["DuckDB"] = peers.duckdb_bubbles(start, end)

    def check(ours, theirs):
        assert_array_equal(ours.start, np.sort(theirs["idle_from"]))
        assert_array_equal(ours.end, np.sort(theirs["idle_until"]))

    return Race(
        name,
        lambda: kernels.bubbles(start, end, device="cpu"),
        rivals,
        check,
        items=len(start),
        unit="intervals",
        limit=("read", lambda: (_read(start), _read(end))),
        **goals,
    )


def _read(values):
    return run_parallel(lambda part: values[part].max(), split_evenly(len(values), 100_000))


def _copies(x, count):
    out = np.empty((count, *x.shape), x.dtype)
    run_parallel(lambda part: np.copyto(out[:, part], x[part]), split_evenly(len(x)))
