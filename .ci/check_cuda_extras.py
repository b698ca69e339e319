"""Resolves each CUDA extra in a dry run, and checks that it brings numba-cuda and its compiler."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

OLDEST_NUMBA_CUDA = (0, 30)
# What PyTorch's builds pin stands in for PyTorch, since pip would download its gigabytes.
CUDA_12 = ("nvidia-cuda-nvcc-cu12", ["cuda-toolkit==12.8.1", "cuda-bindings>=12.9.4,<13"])
CUDA_13 = ("nvidia-nvvm", ["cuda-toolkit==13.0.3", "cuda-bindings>=13.0.3,<14"])
EXTRAS = {"cuda12": CUDA_12, "cuda13": CUDA_13, "cuda": CUDA_13}


def resolve(requirements):
    options = ["--dry-run", "--ignore-installed", "--quiet", "--only-binary=:all:", "--report=-"]
    report = subprocess.check_output(
        [sys.executable, "-m", "pip", "install", *options, *requirements]
    )
    packages = (entry["metadata"] for entry in json.loads(report)["install"])
    return {package["name"].replace("_", "-"): package["version"] for package in packages}


def main():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    shared = [each for each in project["dependencies"] if each.startswith(("numba", "numpy"))]
    resolved = {}
    for extra, (compiler, pins) in EXTRAS.items():
        wanted = (*shared, *project["optional-dependencies"][extra], *pins)
        found = resolved[wanted] = resolved.get(wanted) or resolve(wanted)
        print(f"{extra}: numba-cuda {found['numba-cuda']}, {compiler} {found.get(compiler)}")
        version = tuple(map(int, found["numba-cuda"].split(".")[:2]))
        if version < OLDEST_NUMBA_CUDA or compiler not in found:
            sys.exit(f"the extra {extra} resolves to an old numba-cuda, or to no compiler")


if __name__ == "__main__":
    main()
