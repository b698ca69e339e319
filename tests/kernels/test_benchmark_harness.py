import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(monkeypatch, capsys):
    """Run the command on one benchmark that yields what `cases(harness)` returns."""
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("POLARS_MAX_THREADS", "2")  # So that the command's own setting is undone.
    from benchmarks import __main__ as command
    from benchmarks import harness

    def run(cases, *arguments):
        monkeypatch.setitem(harness.BENCHMARKS, "toy.case", lambda setting: iter(cases(harness)))
        return command.main(["toy", *arguments]), capsys.readouterr().out

    return run


def test_a_wrong_result_fails_the_run(run):
    status, out = run(lambda h: [h.Race("sum", lambda: 1, {"peer": lambda: 2}, int.__eq__)])
    assert status == 1 and "toy.case FAILED" in out


def test_a_missed_target_fails_only_a_strict_run(run):
    def cases(harness):
        return [harness.Figure("memory", 3000, "MiB", at_most=2048)]

    assert run(cases)[0] == 0
    status, out = run(cases, "--strict")
    assert status == 3 and "| memory | 3,000 MiB |  |  | at most 2,048 |  | **no** |" in out


def test_a_process_is_charged_for_its_own_memory_only(run):
    def cases(h):
        small, large = (h.Process.python(f"print(len(b'x' * {n}))") for n in (1, 2**27))
        assert h.measure(small).peak_bytes < 2**26 < 2**27 < h.measure(large).peak_bytes
        return [h.Race("fill", large, {"peer": large}, str.__eq__, target=0, max_bytes=2**26)]

    assert run(cases, "--strict", "--runs", "1")[0] == 3


def test_the_kernel_benchmarks_agree_with_their_peers():
    for peer in ("bottleneck", "pandas", "scipy"):
        pytest.importorskip(peer)
    command = [sys.executable, "-m", "benchmarks", "--quick", "kernels", "gpu"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("DuckDB") == 4
