import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numba
import numpy as np
import pytest

from laggard.kernels import cache

HEADER = "from laggard.kernels.compiler import kernel\n"
SOURCES = {
    "__init__": "",
    "callee": HEADER + "@kernel(inline=True)\ndef step(x): return x + 1\n",
    "caller": HEADER + "from toy.callee import step\n@kernel\ndef run(x): return 2 * step(x)\n",
    "other": HEADER + "@kernel\ndef run(x): return -x\n",
    "summing": HEADER + "import numpy\n@kernel\ndef run(x): return numpy.cumsum(x)[-1]\n",
}


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """A package of kernels, with every cache folder inside tmp_path."""
    (tmp_path / "toy").mkdir()
    for name, source in SOURCES.items():
        (tmp_path / "toy" / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    yield tmp_path / "toy"
    forget()


def forget():
    cache._scan.cache_clear()
    for name in [name for name in sys.modules if name.partition(".")[0] == "toy"]:
        del sys.modules[name]


def fresh_run(module="caller"):
    """The result for 3 after a new import, and whether it came from the cache."""
    forget()
    function = importlib.import_module(f"toy.{module}").run
    return function(3), not function.compiled.stats.cache_misses


def start(toy, code):
    command = [sys.executable, "-c", f"import logging; logging.basicConfig(level='INFO'); {code}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=toy.parent, text=True, **pipes)


def test_editing_a_callee_recompiles_its_callers_and_nothing_else(toy):
    assert (fresh_run(), fresh_run("other"), fresh_run()) == ((8, False), (-3, False), (8, True))
    (toy / "callee.py").write_text(SOURCES["callee"].replace("+ 1", "+ 2"))
    assert (fresh_run(), fresh_run("other")) == ((10, False), (-3, True))
    assert len(list(toy.rglob("*.kernel"))) == 2


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:999] + b[:998:-1]]
)
def test_a_damaged_file_is_replaced(toy, damage):
    fresh_run()
    for path in toy.rglob("*.kernel"):
        path.write_bytes(damage(path.read_bytes()))
    assert (fresh_run(), fresh_run()) == ((8, False), (8, True))


@pytest.mark.parametrize(
    ("blocked", "used"),
    [
        (["toy/__pycache__"], "home"),
        (["toy/__pycache__", "home"], f"laggard-kernels-{os.getuid()}"),
    ],
)
def test_a_read_only_installation_caches_elsewhere(toy, blocked, used):
    # A file in the folder's place stops even root, which permissions would not.
    for name in blocked:
        (toy.parent / name).touch()
    assert (fresh_run(), fresh_run()) == ((8, False), (8, True))
    assert list((toy.parent / used).rglob("*.kernel"))


def test_a_temporary_folder_that_others_can_write_is_not_used(toy):
    (toy / "__pycache__").touch()
    (toy.parent / "home").touch()
    shared = toy.parent / f"laggard-kernels-{os.getuid()}"
    shared.mkdir()
    shared.chmod(0o777)
    assert (fresh_run(), fresh_run()) == ((8, False), (8, False))
    assert cache.writable_cache_folder(toy) is None


def test_processes_starting_cold_together_with_different_signatures(toy):
    code = "from toy.caller import run; print(run({}))"
    cold = [start(toy, code.format(value)) for value in (3, 0.25, 3, 0.25)]
    outputs = [process.communicate() for process in cold]
    assert [out for out, _ in outputs] == ["8\n", "2.5\n"] * 2
    assert max(errors.count("compiling kernels") for _, errors in outputs) == 1
    assert start(toy, code.format("3), run(0.25")).communicate() == ("8 2.5\n", "")


def test_a_warm_start_does_not_load_the_compiler(toy):
    assert importlib.import_module("toy.summing").run(np.ones(3)) == 3
    code = "import sys, numpy, toy.summing; print(toy.summing.run(numpy.ones(3)), *sys.modules)"
    result, *modules = start(toy, code).communicate()[0].split()
    assert result == "3.0"
    assert not {"numba.np.arraymath", "scipy.linalg"} & set(modules)


def test_the_bare_package_name_is_refused():
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", "import kernels"], cwd=root, capture_output=True)
    assert b"import this package as laggard.kernels" in done.stderr
