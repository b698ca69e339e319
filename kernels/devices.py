"""Where a kernel runs. Nothing here imports CUDA until a GPU is asked for or would pay."""

import contextlib
import functools
import importlib.util
import logging
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

from laggard.errors import UsageError
from laggard.kernels import speeds
from laggard.kernels.primitives.arguments import Array, on_gpu

Value = TypeVar("Value")

GPU_KERNELS = ("rolling_quantiles", "skew", "bubbles")
# The diagnosis's own, which take float64 only.
GPU_SCANS = ("best_runs", "cells_above")

_preferred = ContextVar("device", default="auto")
_log = logging.getLogger("laggard")


class _AutoState:
    """What `auto` has learnt in this process."""

    # The time that a GPU, had it been started, would have saved so far.
    missed_saving_s = 0.0
    gave_up = False


def check_device_name(device: str) -> None:
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError(f"device must be auto, cpu or cuda, not {device!r}")


@contextlib.contextmanager
def preferring(device: str) -> Iterator[None]:
    """Set the device of every `Chunk` that is made inside and names none."""
    check_device_name(device)
    if device == "cuda":
        _refuse_if(missing_gpu())
    token = _preferred.set(device)
    try:
        yield
    finally:
        _preferred.reset(token)


def preferred() -> str:
    return _preferred.get()


def gpu_name() -> str:
    import cupy

    gpu = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
    memory = f"{gpu['totalGlobalMem'] / 2**30:.0f} GiB"
    return f"{gpu['name'].decode()}, sm_{gpu['major']}{gpu['minor']}, {memory}"


@functools.cache
def missing_gpu() -> str | None:
    """Why there is no GPU to run on, or None if there is one."""
    if not all(importlib.util.find_spec(name) for name in ("cupy", "numba_cuda")):
        return (
            "GPU support needs numba-cuda and CuPy: pip install 'laggard[cuda12]' or "
            "'laggard[cuda13]', to match the driver's version of CUDA"
        )
    try:
        import cupy

        return None if cupy.cuda.runtime.getDeviceCount() else "no CUDA device was found"
    except Exception as error:  # A missing driver or library has many spellings.
        return f"no usable CUDA device was found ({summary(error)})"


@functools.cache
def gpu_fault(kernel: str, dtype: str) -> str | None:
    """How a GPU kernel failed its check against the CPU, or None if it passed."""
    try:
        from laggard.kernels.cuda.check import disagreement

        return disagreement(kernel, dtype)
    except Exception as error:
        return summary(error)


def run_on(
    device: str,
    kernel: str,
    data: Array,
    *,
    cpu: Callable[[], Value],
    cuda: Callable[[], Value],
    passes: Sequence[str] = (),
    returned_bytes: int = 0,
) -> Value:
    """Call `cpu` or `cuda`. Without `passes`, `auto` leaves a host array on the CPU."""
    check_device_name(device)
    if on_gpu(data):
        if device == "cpu":
            raise UsageError("the array is on the GPU: pass array.get() to run on the CPU")
        device = "cuda"
    if wants_gpu(device, data, passes, returned_bytes):
        return try_gpu(device, kernel, data.dtype.name, cpu=cpu, cuda=cuda)
    return cpu()


def wants_gpu(device: str, matrix: Array, passes: Sequence[str], returned_bytes: int = 0) -> bool:
    """`auto` starts the GPU once it would have earned its start-up, in one call or over many."""
    if device != "auto":
        return device == "cuda"
    known = speeds.measured() if passes and not _AutoState.gave_up else None
    saving_s = known.saving_s(passes, matrix.shape, matrix.nbytes, returned_bytes) if known else 0
    if known is None or saving_s <= 0:
        return False
    _AutoState.missed_saving_s += saving_s
    return _AutoState.missed_saving_s >= known.start_up_s and _is_present(known.gpu)


def try_gpu(
    device: str, kernel: str, dtype: str, *, cpu: Callable[[], Value], cuda: Callable[[], Value]
) -> Value:
    """Call `cuda`. If the GPU was only `auto`'s choice and fails, warn once and call `cpu`."""
    if device == "cuda":
        _refuse_if(missing_gpu() or gpu_fault(kernel, dtype))
        return cuda()
    if not _AutoState.gave_up:
        try:
            if not (fault := gpu_fault(kernel, dtype)):
                return cuda()
        except Exception as error:
            fault = summary(error)
        _AutoState.gave_up = True
        _log.warning("the GPU failed, so kernels run on the CPU: %s", fault)
    return cpu()


@functools.cache
def _is_present(gpu: str) -> bool:
    with contextlib.suppress(Exception):  # A GPU that cannot be asked its name is no use.
        return not missing_gpu() and gpu_name() == gpu
    return False


def _refuse_if(reason: str | None) -> None:
    if reason:
        raise UsageError(f"cannot run on device cuda: {reason}")


def summary(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
