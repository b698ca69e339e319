"""Exact array kernels, each with a CPU and a CUDA implementation.

They work along the last axis of NumPy or CuPy arrays of float32, float64 or int64. NaN is a
missing sample. The public names are in `__init__.pyi`, and load on first use.
"""

import lazy_loader

if __name__ != "laggard.kernels":
    # Compiled code is cached with its module's name, which must therefore never vary.
    raise ImportError(f"import this package as laggard.kernels, not as {__name__}")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
