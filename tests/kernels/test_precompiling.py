import ast
import os
import subprocess
import sys

import numba
import pytest

from laggard.errors import LaggardError
from laggard.kernels import precompile, processors

KERNELS = precompile.SIGNATURES.parent
LINES = precompile.SIGNATURES.read_text().splitlines()
REGENERATE = "run the kernel's tests, and then tests/support/kernel_signatures.py"


def kernels_that_no_kernel_calls():
    defined, called = set(), set()
    for path in KERNELS.glob("*/*.py"):
        for function in ast.walk(ast.parse(path.read_text())):
            marks = [ast.unparse(mark) for mark in getattr(function, "decorator_list", [])]
            if any(mark.startswith(("kernel", "pasted")) for mark in marks):
                nodes = list(ast.walk(function))
                called |= {getattr(node, field, None) for node in nodes for field in ("id", "attr")}
                defined.add((f"{path.parent.name}.{path.stem}", function.name))
    return {f"{module}.{name}" for module, name in defined if name not in called}


def test_every_kernel_is_listed_with_arguments_that_fit_it():
    listed = {line.partition("(")[0] for line in LINES}
    assert kernels_that_no_kernel_calls() <= listed, REGENERATE
    for line in LINES:
        kernel, arguments = precompile.parse(line)
        assert len(arguments) == kernel.__wrapped__.__code__.co_argcount, REGENERATE
        assert precompile.describe(kernel, arguments) == line


@pytest.mark.skipif(processors.family().name == "generic", reason="needs x86-64 with AVX2")
def test_an_image_serves_another_processor_of_the_family(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    lines = [line for line in LINES if "_skew_short(float64" in line]
    assert precompile.compile_everything(lines) == 1
    code = (
        "import logging; logging.basicConfig(level='INFO'); import numpy, laggard.kernels\n"
        "x = numpy.random.default_rng(0).random((99, 21))\n"
        "assert (laggard.kernels.skew(x).median == numpy.median(x, axis=1)).all()"
    )

    def compiles_on(name, features):
        variables = os.environ | processors.Processor("", name, features).environment()
        done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True)
        assert done.returncode == 0, done.stderr
        return b"compiling" in done.stderr

    assert not compiles_on(*processors.compiled_for()[1:])
    assert not compiles_on("haswell", processors.family().features + ",+aes")
    assert compiles_on("nehalem", "+popcnt")


def test_nowhere_to_write_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(LaggardError, match="set NUMBA_CACHE_DIR"):
        precompile.compile_everything()
