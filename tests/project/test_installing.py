"""The main job runs from a wheel and from a git install, away from this folder."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_diagnoses_queries_and_reports(source, tmp_path):
    pip = (sys.executable, "-m", "pip", "--disable-pip-version-check")
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        [package] = tmp_path.glob("laggard-*.whl")
    elif shutil.which("git") and (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs a git checkout")
    site = tmp_path / "site"
    run(*pip, "install", "--no-deps", "--target", site, package)
    shutil.copytree(ROOT / "data" / "gloo-slow-rank", tmp_path / "traces")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}

    home = run(sys.executable, "-c", "import laggard.kernels as k; print(k.__file__)", **options)
    laggard = site / "bin" / "laggard"
    verdict = run(laggard, "diagnose", "traces", "--format", "json", "--html", "r.html", **options)

    assert Path(home.strip()).is_relative_to(site)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {
        "bin",
        "laggard",
    }
    assert json.loads(verdict)["findings"][0]["ranks"] == [2]
    assert "node-2" in (tmp_path / "r.html").read_text()
    assert "late_ranks" in run(laggard, "query", **options)
