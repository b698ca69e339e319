import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from laggard.kernels.devices import missing_gpu

HERE = Path(__file__).parent
CASES = ["-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "cuda_cases.py"]

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("numba_cuda"), reason="needs numba-cuda"
)


def python(*arguments, **variables):
    folders = os.pathsep.join(map(str, (HERE.parent, HERE.parents[1] / "engine")))
    environment = {**os.environ, "PYTHONPATH": folders, **variables}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def find_ptxas():
    """The one from NVIDIA's wheels matches the compiler that they bring."""
    wheels = importlib.util.find_spec("nvidia")
    folders = wheels.submodule_search_locations if wheels else []
    bundled = (path for folder in folders for path in Path(folder).glob("*/bin/ptxas"))
    return next(bundled, None) or shutil.which("ptxas") or pytest.skip("needs ptxas")


def test_kernels_and_launch_code_on_the_simulator():
    assert re.search(r"\d\d passed in", python(*CASES, NUMBA_ENABLE_CUDASIM="1"))


@pytest.mark.gpu
def test_kernels_and_launch_code_on_a_gpu():
    if reason := missing_gpu():
        pytest.skip(reason)
    assert re.search(r"\d\d passed", python(*CASES, NUMBA_ENABLE_CUDASIM="0"))


def test_every_kernel_assembles_for_three_architectures_without_spills():
    builds = json.loads(python(HERE / "cuda_compile.py", find_ptxas(), NUMBA_ENABLE_CUDASIM="0"))
    sources = "".join(path.read_text() for path in HERE.parents[1].glob("kernels/**/*.py"))
    kernels = re.findall(r"@global_function\s+def (\w+)", sources)
    once_per_dtype = {
        (name, f"sm_{n}"): 1 if name == "best_runs_kernel" else 3
        for name in kernels
        for n in (80, 90, 100)
    }
    assert kernels
    assert Counter((build["kernel"], build["architecture"]) for build in builds) == once_per_dtype
    for build in builds:
        spilled = re.findall(r"(\d+) bytes (?:spill|stack frame)", build["report"])
        assert set(spilled) == {"0"}, build


def test_a_second_process_finds_the_kernels_on_disk(tmp_path):
    variables = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_ENABLE_CUDASIM": "0"}
    assert [python(HERE / "cuda_compile.py", **variables) for _ in range(2)] == ["0\n", "2\n"]


def test_tails_skew_and_diagnose_on_the_simulator():
    pytest.importorskip("polars")
    assert "3 passed" in python(*CASES[:-1], HERE / "cuda_analyses.py", NUMBA_ENABLE_CUDASIM="1")
