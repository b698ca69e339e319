"""Enters a job as its `sitecustomize` module. Every Python process of the job runs this.

It loads the recorder only once the process imports PyTorch.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_PACKAGE = "_laggard_recorder"
_BUNDLE = __file__.rpartition(os.sep)[0]


def _attach(torch: Any) -> None:
    try:
        importlib.import_module(_PACKAGE + ".attach").install(_BUNDLE)
    except Exception as error:
        sys.stderr.write("laggard: this process is not recorded: " + repr(error) + "\n")


def _run_shadowed_module() -> None:
    """Runs the `sitecustomize` that Python would have found without this one."""
    later = sys.path[sys.path.index(_BUNDLE) + 1 :] if _BUNDLE in sys.path else []
    others = [entry for entry in later if entry != _BUNDLE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    try:
        # The job's helper programs may run on an older Python.
        if sys.version_info[:2] >= (3, 10) and _PACKAGE not in sys.modules:
            importlib.import_module(_PACKAGE + ".patching").when_imported("torch", _attach)
    finally:
        _run_shadowed_module()
