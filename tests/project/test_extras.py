"""A command that needs an optional package names the extra that installs it."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
WITHOUT = """
import sys
sys.modules[sys.argv[1]] = None
from laggard.cli import main
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.parametrize(
    ("package", "command", "extras"),
    [
        ("tornado", ["serve", "--demo"], ["serve"]),
        ("torch", ["sweep", "--out", "results"], ["sweep"]),
        ("cupy", ["skew", ROOT / "data/gloo-slow-rank", "--device", "cuda"], ["cuda12", "cuda13"]),
    ],
)
def test_the_missing_extra_is_named(package, command, extras, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT, package, *command],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )

    assert done.returncode != 0
    assert re.findall(r"laggard\[(\w+)\]", done.stderr) == extras
    assert set(extras) <= set(EXTRAS)
    assert "generating" not in done.stderr and "Traceback" not in done.stderr
