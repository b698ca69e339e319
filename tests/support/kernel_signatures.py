"""Writes kernels/signatures.txt: the argument types that `doctor --compile` compiles for.

Run the tests that use a new or changed kernel, and then this file. It adds the types that the cache
holds for today's sources, and drops the lines that do not compile any more.
"""

import pickle

from numba.core.errors import NumbaError

from laggard.kernels import precompile
from laggard.kernels.cache import CHECKSUM_BYTES

KERNELS = precompile.SIGNATURES.parent


def compiles(line):
    try:
        kernel, arguments = precompile.parse(line)
        kernel.compiled.compile(arguments)
    except (ImportError, AttributeError, TypeError, NumbaError):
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
    found = set(cached_lines(KERNELS.glob("*/__pycache__/*.kernel")))
    kept = set(filter(compiles, set(listed) - found))
    precompile.SIGNATURES.write_text("".join(f"{line}\n" for line in sorted(kept | found)))
