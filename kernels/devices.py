"""Where a kernel runs. Nothing here imports CUDA until a GPU is asked for or would pay."""

import functools
import importlib.util
import logging
from collections.abc import Callable
from typing import TypeVar

from laggard.errors import UsageError
from laggard.kernels.primitives.arguments import Array, on_gpu
from laggard.kernels.threads import thread_count

Value = TypeVar("Value")

GPU_KERNELS = ("rolling_quantiles", "skew", "bubbles")

# Estimates, not measurements: importing CUDA and compiling for it, and moving host memory through
# a pinned buffer and over PCIe.
_START_UP_S = 10.0
_BYTES_PER_S = 8e9
_LAUNCH_S = 1e-3

_log = logging.getLogger("laggard")


class _AutoState:
    """What `auto` has learnt in this process."""

    # The time that a GPU, had it been started, would have saved so far.
    missed_saving_s = 0.0
    gave_up = False


def check_device_name(device: str) -> None:
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError(f"device must be auto, cpu or cuda, not {device!r}")


def gpu_name() -> str:
    import cupy

    gpu = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
    memory = f"{gpu['totalGlobalMem'] / 2**30:.0f} GiB"
    return f"{gpu['name'].decode()}, sm_{gpu['major']}{gpu['minor']}, {memory}"


@functools.cache
def missing_gpu() -> str | None:
    """Why there is no GPU to run on, or None if there is one."""
    if not all(importlib.util.find_spec(name) for name in ("cupy", "numba_cuda")):
        return "GPU support needs numba-cuda and CuPy, which Laggard's cuda extra installs"
    try:
        import cupy

        return None if cupy.cuda.runtime.getDeviceCount() else "no CUDA device was found"
    except Exception as error:  # A missing driver or library has many spellings.
        return f"no usable CUDA device was found ({_summary(error)})"


@functools.cache
def gpu_fault(kernel: str, dtype: str) -> str | None:
    """How a GPU kernel failed its check against the CPU, or None if it passed."""
    try:
        from laggard.kernels.cuda.check import disagreement

        return disagreement(kernel, dtype)
    except Exception as error:
        return _summary(error)


def run_on(
    device: str,
    kernel: str,
    data: Array,
    *,
    cpu: Callable[[], Value],
    cuda: Callable[[], Value],
    cpu_ns_per_value: float = 0,
    copies: int = 1,
) -> Value:
    """Call `cpu` or `cuda`. The GPU would have to move `copies` times the bytes of `data`."""
    check_device_name(device)
    if on_gpu(data) and device == "cpu":
        raise UsageError("the array is on the GPU: pass array.get() to run on the CPU")
    if on_gpu(data) or device == "cuda":
        if reason := missing_gpu() or gpu_fault(kernel, data.dtype.name):
            raise UsageError(f"cannot run on device cuda: {reason}")
        return cuda()
    cpu_s = data.size * cpu_ns_per_value * 1e-9 / thread_count()
    if device == "auto" and _gpu_is_worth_starting(
        cpu_s - copies * data.nbytes / _BYTES_PER_S - _LAUNCH_S
    ):
        try:
            if not (fault := gpu_fault(kernel, data.dtype.name)):
                return cuda()
        except Exception as error:
            fault = _summary(error)
        _AutoState.gave_up = True
        _log.warning("the GPU failed, so kernels run on the CPU: %s", fault)
    return cpu()


def _gpu_is_worth_starting(saving_s: float) -> bool:
    """Start the GPU once it would have earned its start-up, in one call or over many."""
    if saving_s <= 0 or _AutoState.gave_up:
        return False
    _AutoState.missed_saving_s += saving_s
    return _AutoState.missed_saving_s >= _START_UP_S and not missing_gpu()


def _summary(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
