"""Small inputs are served before anything is compiled, and get the same answers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from laggard.kernels import compiler, rolling_quantiles, skew
from laggard.kernels.compiler import kernel
from laggard.kernels.primitives import pair_numbering, substitutes
from laggard.kernels.primitives.arguments import fractional
from support.cli import laggard
from support.kernel_references import DTYPES, PATTERNS, samples

EXAMPLE = Path(__file__).parents[2] / "data" / "gloo-slow-rank"


@pytest.fixture
def total(monkeypatch):
    """A kernel that no cache holds."""
    monkeypatch.delenv("LAGGARD_COMPILE")

    @kernel(interpret=True, allocates=False)
    def total(values):
        result = 0.0
        for value in values:
            result += value
        return result

    return total


def test_only_a_large_input_is_worth_compiling_for(total):
    assert (total(np.ones(9)), len(total.compiled.signatures)) == (9, 0)
    assert (total(np.ones(10**6)), len(total.compiled.signatures)) == (10**6, 1)


def test_a_check_can_insist_on_compiled_code(total):
    with compiler.always_compiling():
        assert (total(np.ones(9)), len(total.compiled.signatures)) == (9, 1)


def test_many_small_inputs_are_worth_compiling_for(total, monkeypatch):
    monkeypatch.setattr(compiler, "_PATIENCE_S", 0.002)
    assert {total(np.ones(1000)) for _ in range(500)} == {1000}
    assert total.compiled.signatures


def awkward_rows(dtype, length):
    pool = [-np.inf, -1e38, 0, 1, 3e38, np.inf, np.nan]
    pool = [-(2**63), -1, 0, 2**62 + 1, 2**63 - 1] if dtype == "int64" else pool
    extreme = np.random.default_rng(length).choice(np.array(pool, dtype), (20, length))
    return np.concatenate([extreme, *(samples(each, (3, length), dtype) for each in PATTERNS)])


@pytest.mark.parametrize("dtype", DTYPES)
def test_substitutes_give_the_bits_that_kernels_give(dtype):
    for length in (1, 2, 5, 130):
        x = awkward_rows(dtype, length)
        expected = skew(x)
        found = tuple(np.zeros_like(part) for part in expected)
        levels = [0, 0.3, 0.5, 0.99, 1]
        with np.errstate(all="ignore"):
            substitutes.skew_by_sorting(x, found)
            for ours, theirs in zip(found, expected, strict=True):
                assert_array_equal(ours, theirs)
            for window in {1, min(length, 4), length}:
                out = np.zeros((len(levels), *x.shape), fractional(x.dtype))
                substitutes.roll_by_sorting(x, window, levels, slice(0, length), out)
                assert_array_equal(out, rolling_quantiles(x, window, levels))


@pytest.mark.parametrize("size", [0, 1, 200])
def test_pairs_are_numbered_alike(monkeypatch, size):
    columns = np.random.default_rng(0).integers(-3, 3, (2, size), np.int32)
    expected = pair_numbering.distinct_pairs(*columns)
    monkeypatch.setattr(pair_numbering, "_number_pairs", pair_numbering._number_by_dictionary)
    pairs, numbers = pair_numbering.distinct_pairs(*columns)
    assert (pairs, numbers.tolist()) == (expected[0], expected[1].tolist())


def test_a_first_diagnosis_compiles_only_the_scanner_and_is_the_same(tmp_path):
    variables = {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "LAGGARD_COMPILE": ""}
    # On a loaded machine the patience could run out.
    code = (
        "import laggard.cli, laggard.kernels.compiler as c; c._PATIENCE_S = 9; laggard.cli.main()"
    )
    command = ["diagnose", EXAMPLE, "--format", "json", "--lake"]
    first = subprocess.check_output(
        [sys.executable, "-c", code, *command, tmp_path / "first"], env=os.environ | variables
    )
    assert {path.name.split(".")[2] for path in tmp_path.glob("cache/*/*")} == {"parsing"}
    assert rounded(first) == rounded(laggard(*command, tmp_path / "compiled").stdout)


def rounded(text):
    """Compiled code may add in another order."""
    return json.loads(text, parse_float=lambda number: f"{float(number):.9g}")
