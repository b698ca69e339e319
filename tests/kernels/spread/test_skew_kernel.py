import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from laggard.errors import UsageError
from laggard.kernels import skew
from support import kernel_references as reference
from support.kernel_references import DTYPES, PATTERNS, samples

NAN, INF = np.nan, np.inf


def assert_same(result, expected):
    for ours, theirs in zip(result, expected, strict=True):
        assert_array_equal(ours, theirs)


def test_rows_one_can_check_by_eye():
    result = skew([[1, 9, 2, 9], [NAN, 5, 1, 3], [NAN] * 4])
    assert_same(result, ([3.5, 2, NAN], [5.5, 3, NAN], [9, 5, NAN], [1, 1, -1]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_every_width_and_pattern(dtype, pattern):
    for ranks in (1, 2, 3, 4, 7, 8, 9, 16, 31, 33, 41, 64, 80, 81, 128, 129, 256, 257, 402, 1027):
        x = samples(pattern, (35, ranks), dtype, seed=ranks)
        assert_same(skew(x), reference.skew(x))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pattern", ["noise", "tied", "two values", "holes"])
@pytest.mark.parametrize("shape", [(2000, 300), (5, 100_000), (40_001, 12)])
def test_large_input_on_several_threads(monkeypatch, dtype, pattern, shape):
    monkeypatch.setenv("LAGGARD_THREADS", "3")
    x = samples(pattern, shape, dtype)
    result = skew(x)
    assert_array_equal(result.median, np.nanmedian(x, axis=1))
    assert_array_equal(result.argmax, np.nanargmax(x, axis=1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_steady_stretches_broken_by_any_other_kind_of_row(dtype):
    rng = np.random.default_rng(0)
    largest = np.iinfo(dtype).max // 2 if dtype == "int64" else 1e38
    stretches = [
        samples(pattern, (rng.integers(1, 12), 262), dtype, seed) + rng.choice([0, 0, 900, largest])
        for seed, pattern in enumerate(rng.choice(PATTERNS, 120))
    ]
    x = np.concatenate(stretches).astype(dtype)
    assert_same(skew(x), reference.skew(x))


@pytest.mark.parametrize("ranks", [4, 300])
def test_nanosecond_timestamps_keep_their_skew(ranks):
    delays = np.random.default_rng(0).integers(0, 50, (20, ranks))
    result = skew(1_700_000_000_000_000_001 + delays)
    assert_array_equal(result.skew, skew(delays).skew)
    assert_array_equal(result.max - 1_700_000_000_000_000_001, delays.max(axis=1), strict=True)


@pytest.mark.parametrize("copies", [1, 100])
def test_extreme_values(copies):
    floats = np.repeat([[1, 2, INF], [NAN, -INF, -INF], [1.7e308] * 3], copies, axis=1)
    expected = ([INF, NAN, 0], [2, -INF, 1.7e308], [INF, -INF, 1.7e308], [2 * copies, copies, 0])
    assert_same(skew(floats), expected)
    whole = np.repeat([[-(2**63), -(2**63), 2**63 - 1], [-(2**63)] * 3], copies, axis=1)
    assert_same(skew(whole), reference.skew(whole))


def test_shapes_dtypes_and_layouts():
    x = samples("noise", (2, 3, 70), "float32")
    assert_same([part.ravel() for part in skew(np.asfortranarray(x))], skew(x.reshape(6, 70)))
    assert [part.dtype for part in skew(x)] == ["float32"] * 3 + ["int64"]
    assert skew(x).skew.shape == (2, 3)
    assert skew(np.array([3, 1, 7], np.int16)) == (4, 3, 7, 2)


def test_a_processor_without_avx2():
    code = (
        "import numpy as np; from laggard.kernels import skew\n"
        "for size in (63, 999):\n"
        "    x = np.random.default_rng(0).random((50, size), np.float32)\n"
        "    assert (skew(x).median == np.median(x, axis=1)).all()"
    )
    environment = {**os.environ, "NUMBA_CPU_NAME": "generic"}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0


def test_empty_input():
    assert skew(np.empty((0, 4), np.int64)).skew.shape == (0,)
    assert_same(skew(np.empty((2, 0))), ([NAN] * 2, [NAN] * 2, [NAN] * 2, [-1, -1]))
    with pytest.raises(UsageError, match="no samples"):
        skew(np.empty((2, 0), np.int64))
