import itertools
import re
import runpy
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from laggard.cli.app import command_names
from support.cli import laggard

GENERATOR = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "generate_commands.py"))
LEAVES = {path: c for path, c in GENERATOR["commands"]() if not hasattr(c, "commands")}


@pytest.mark.parametrize("path", LEAVES)
def test_each_command_has_an_example_that_uses_only_its_own_options(path):
    run = laggard(*path.split()[1:], "--help")
    assert run.status == 0
    section = run.stdout.partition("Example")[2].partition("\n\n")[0].replace("\\\n", " ")
    examples = [line[line.index(path) :] for line in section.splitlines() if path in line]
    assert examples
    known = {flag for p in LEAVES[path].params for flag in (*p.opts, *p.secondary_opts)}
    for example in examples:
        words = shlex.split(example, comments=True)
        own = itertools.takewhile(lambda word: word not in ("|", "--"), words)
        assert {word.partition("=")[0] for word in own if word.startswith("--")} <= known


def test_the_reference_page_is_current():
    current = GENERATOR["PAGE"].read_text(encoding="utf-8") == GENERATOR["page"]()
    assert current, "run python docs/generate_commands.py"


def test_help_imports_no_heavy_library():
    heavy = {"numpy", "polars", "duckdb", "pyarrow", "numba", "plotly", "jinja2", "rich"}
    code = (
        "import sys; from laggard.cli import main; assert main(['--help']) == 0;"
        f"sys.exit(' '.join({heavy} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "diagnose" in done.stdout


def test_help_lists_every_command_once_under_a_task_and_diagnose_first():
    sections = laggard("--help").stdout.partition("Find out why a job is slow:")[2]
    listed = re.findall(r"^  ([a-z]+)  ", sections, re.MULTILINE)
    assert listed[0] == "diagnose"
    assert sorted(listed) == command_names()
    assert "Other commands" not in sections


def test_version():
    assert laggard("--version").stdout == f"laggard {version('laggard')}\n"


def test_a_mistyped_command_suggests_the_nearest():
    run = laggard("bubles")
    assert run.status == 2
    assert "Did you mean 'bubbles'" in run.stderr
