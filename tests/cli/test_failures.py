import errno
import logging
import subprocess
import sys

import numpy as np
import pytest

from laggard.cli.options import parse_ranks, parse_steps
from laggard.errors import InputError, LakeError, UsageError
from support.cli import laggard
from support.step_jobs import store_matrix


@pytest.fixture
def run_with(monkeypatch):
    """Runs a command whose first act is `action`."""

    def run(action):
        monkeypatch.setattr("laggard.cli.options.Inputs.resolve", lambda *_: action())
        return laggard("bubbles", "run")

    return run


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (InputError("a.json", "is empty"), 1, "error: a.json: is empty"),
        (InputError("a\x1b[2J.json", "is empty"), 1, "error: a\\x1b[2J.json: is empty"),
        (LakeError("s3://key:secret@host/x is down"), 1, "error: s3://***@host/x is down"),
        (UsageError("no such unit"), 2, "error: no such unit"),
        (OSError(errno.ENOSPC, "No space left", "out.csv"), 1, "error: out.csv: No space left"),
        (MemoryError(), 1, "error: out of memory"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_an_expected_failure_is_one_line(run_with, error, status, message):
    def fail():
        raise error

    run = run_with(fail)
    assert (run.status, run.stdout) == (status, "")
    assert run.stderr.startswith(message)
    assert run.stderr.count("\n") == 1


def test_a_bug_keeps_its_traceback(run_with):
    with pytest.raises(ZeroDivisionError):
        run_with(lambda: 1 / 0)


def test_notices_and_warnings_go_to_standard_error(run_with):
    def speak():
        logging.getLogger("laggard").info("compiling")
        logging.getLogger("laggard.lake").warning("odd")
        raise UsageError("stop")

    assert run_with(speak).stderr == "compiling\nwarning: odd\nerror: stop\n"


def test_a_closed_pipe_is_quiet(tmp_path):
    store_matrix(tmp_path / "lake", np.ones((2, 2)))
    command = [sys.executable, "-m", "laggard", "sql", "FROM range(5000000)", "--format", "csv"]
    command += ["--lake", tmp_path / "lake"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"range\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_output_never_replaces_an_input(tmp_path):
    table = tmp_path / "steps.csv"
    table.write_text("step,rank,step_time\n0,0,1\n")
    run = laggard("bubbles", table, "--out", table)
    assert (run.status, table.read_text()) == (2, "step,rank,step_time\n0,0,1\n")
    assert "is an input" in run.stderr


def test_ranges_of_steps_and_ranks():
    assert [parse_steps(text) for text in ("7", "7-9", None)] == [(7, 7), (7, 9), None]
    assert parse_ranks("8-10, 0,9") == [0, 8, 9, 10]
    for text in ("", "9-7", "x", "1,,2", "0-99999999999"):
        with pytest.raises(UsageError):
            parse_ranks(text)
