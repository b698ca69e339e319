import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.cli import laggard
from support.step_jobs import store_matrix


@pytest.fixture
def lake(tmp_path):
    store_matrix(tmp_path / "lake", np.ones((2, 2)))
    return tmp_path / "lake"


@pytest.fixture
def offered(monkeypatch):
    def ask(line):
        monkeypatch.setenv("_LAGGARD_COMPLETE", "complete_bash")
        monkeypatch.setenv("COMP_WORDS", line)
        monkeypatch.setenv("COMP_CWORD", str(len(line.split()) - 1))
        run = laggard()
        assert (run.status, run.stderr) == (0, "")
        return run.stdout.split()

    return ask


def test_commands_options_and_queries_complete(offered):
    assert offered("laggard bub") == ["bubbles"]
    assert offered("laggard bubbles --fo") == ["--format"]
    assert offered("laggard bubbles --format js") == ["json", "jsonl"]
    assert "late_ranks" in offered("laggard query late")


def test_jobs_come_from_the_lake_on_the_line(offered, lake):
    assert offered(f"laggard bubbles --lake {lake} r") == ["run"]
    assert offered(f"laggard compare --lake {lake} run r") == ["run"]
    assert offered("laggard bubbles r") == []


def test_bash_completes_a_job_with_the_installed_script(lake):
    script = """
        eval "$(_LAGGARD_COMPLETE=source_bash laggard)"
        COMP_WORDS=(laggard bubbles ru) COMP_CWORD=2
        _laggard_completion laggard; echo "${COMPREPLY[@]}"
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "LAGGARD_LAKE": str(lake)}
    done = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout == "run\n", done.stderr
