"""Writes kernels/signatures.txt: the argument types that `doctor --compile` compiles for.

Run the tests that use a new or changed kernel, and then this file. It adds the types that the cache
holds for today's sources, and drops the lines that no longer fit a kernel.
"""

import inspect
import pickle
import sys
from pathlib import Path

from laggard.kernels import precompile
from laggard.kernels.cache import CHECKSUM_BYTES

KERNELS = precompile.SIGNATURES.parent


def fits(line):
    try:
        kernel, arguments = precompile.parse(line)
        inspect.signature(kernel).bind(*arguments)
    except (ImportError, AttributeError, TypeError):
        return False
    return True


def cached_lines(files):
    for path in files:
        module, _, name = path.name.partition("-")[0].rpartition(".")
        try:
            kernel = getattr(__import__(module, fromlist=[name]), name)
            arguments = pickle.loads(path.read_bytes()[CHECKSUM_BYTES:])[3].args
        except (ImportError, AttributeError):
            continue
        if hasattr(kernel, "is_cached") and kernel.is_cached(arguments):
            yield precompile.describe(kernel, arguments)


if __name__ == "__main__":
    listed = precompile.SIGNATURES.read_text().splitlines()
    folders = [*KERNELS.glob("*/__pycache__"), *map(Path, sys.argv[1:])]
    found = set(cached_lines(path for folder in folders for path in folder.glob("*.kernel")))
    # Once a kernel has run, what was listed for an earlier form of it may no longer compile.
    names = {line.partition("(")[0] for line in found}
    kept = {line for line in listed if fits(line) and line.partition("(")[0] not in names}
    precompile.SIGNATURES.write_text("".join(f"{line}\n" for line in sorted(kept | found)))
