"""Keeps compiled CUDA kernels on disk, in numba-cuda's own cache.

That cache never finds a closure again, and misses edits to a device function in another module. So
each kernel is launched through a plain function whose name holds all that its code depends on.
"""

import functools
import hashlib
from types import FunctionType
from typing import Any

from numba import cuda

from laggard.kernels.cache import source_stamp

_kernel: Any = None


def _launcher(arguments: Any) -> None:
    _kernel(*arguments)


@functools.cache
def cached_launcher(kernel: Any, variant: str) -> Any:
    """A kernel that takes the arguments of `kernel` as one tuple.

    `variant` names the dtype and the GPU. With a file each, racing processes cannot mix them.
    """
    function = kernel.py_func
    digest = hashlib.sha256(source_stamp(function.__module__) + variant.encode()).hexdigest()
    name = f"{function.__name__}_{digest[:20]}"
    launcher = FunctionType(_launcher.__code__, globals() | {"_kernel": kernel}, name)
    launcher.__qualname__ = name
    try:
        return cuda.jit(cache=True)(launcher)
    except RuntimeError:  # No folder is writable.
        return cuda.jit(launcher)
