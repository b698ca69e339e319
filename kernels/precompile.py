"""Compiles every kernel ahead of its use, for the argument types listed in `signatures.txt`.

A line there is a kernel's name and its arguments, such as `graph.overlap.f(int64, float32[1C]r)`:
an array has its dimensions and layout in brackets, then `r` if it is read-only.
`tests/support/kernel_signatures.py` writes the file.
"""

import importlib
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import types

from laggard.errors import LaggardError
from laggard.kernels import processors
from laggard.kernels.cache import writable_cache_folder
from laggard.kernels.threads import run_parallel

SIGNATURES = Path(__file__).with_name("signatures.txt")
_PACKAGE = "laggard.kernels."
_GENERATOR = numba.typeof(np.random.default_rng(0))
_TOKEN = re.compile(r"[\w.]*\(|\)|\w+(?:\[\d[CFA]\]r?)?")
_ARRAY = re.compile(r"(\w+)\[(\d)([CFA])\](r?)")


def compile_everything(lines: list[str] | None = None) -> int:
    """Fill the cache for any processor of this one's family. Returns the number of kernels."""
    lines = SIGNATURES.read_text().splitlines() if lines is None else lines
    if writable_cache_folder(SIGNATURES.parent) is None:
        raise LaggardError("no folder for compiled kernels is writable; set NUMBA_CACHE_DIR to one")
    # Numba picks its processor once, and compiles on one thread, so the work needs processes.
    by_package = defaultdict(list)
    for line in lines:
        by_package[line.partition(".")[0]].append(line)
    run_parallel(_compile_in_a_process, sorted(by_package.values(), key=len, reverse=True))
    return len(lines)


def _compile_in_a_process(lines: list[str]) -> None:
    code = f"import gc; gc.set_threshold(200_000); import {__name__} as this; this._compile_input()"
    done = subprocess.run(
        [sys.executable, "-P", "-c", code],
        input="\n".join(lines),
        env=os.environ | processors.family().environment(),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise LaggardError(f"the kernels could not be compiled: {reason}")


def _compile_input() -> None:
    for line in sys.stdin:
        kernel, arguments = parse(line)
        kernel.compiled.compile(arguments)
        if not kernel.is_cached(arguments):
            sys.exit(f"{line.partition('(')[0]} could not be saved; is the disk full?")


def parse(line: str) -> tuple[Any, tuple[Any, ...]]:
    """The kernel and the Numba types of its arguments."""
    names: list[str] = []
    members: list[list[Any]] = []
    for token in _TOKEN.findall(line)[:-1]:
        if token.endswith("("):
            names.append(token[:-1])
            members.append([])
        elif token == ")":
            name, held = names.pop(), members.pop()
            members[-1].append(types.BaseTuple.from_types(held, _find(name) if name else None))
        elif array := _ARRAY.fullmatch(token):
            element = numba.from_dtype(np.dtype(array[1]))
            members[-1].append(types.Array(element, int(array[2]), array[3], bool(array[4])))
        elif token == str(_GENERATOR):
            members[-1].append(_GENERATOR)
        else:
            members[-1].append(numba.from_dtype(np.dtype(token)))
    return _find(names[0]), tuple(members[0])


def describe(owner: Any, members: Iterable[Any]) -> str:
    """A kernel and the types of its arguments, or a tuple, as `parse` reads them."""
    name = f"{owner.__module__}.{owner.__name__}".removeprefix(_PACKAGE) if owner else ""
    return f"{name}({', '.join(map(_describe_type, members))})"


def _describe_type(kind: Any) -> str:
    if isinstance(kind, types.Array):
        return f"{kind.dtype}[{kind.ndim}{kind.layout}]{'' if kind.mutable else 'r'}"
    if isinstance(kind, types.BaseTuple):
        return describe(getattr(kind, "instance_class", None), kind)
    return str(kind)


def _find(name: str) -> Any:
    module, _, member = (_PACKAGE + name).rpartition(".")
    return getattr(importlib.import_module(module), member)
