"""Reports the installation, and checks that its kernels give right answers."""

import platform
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from laggard import kernels
from laggard.errors import UsageError
from laggard.kernels import devices, speeds
from laggard.kernels.cache import writable_cache_folder
from laggard.kernels.compiler import always_compiling
from laggard.kernels.precompile import compile_everything
from laggard.kernels.threads import thread_count
from laggard.result import Result

_LIBRARIES = ("laggard", "numpy", "numba", "polars", "duckdb", "pyarrow")
_EXTRAS = ("numba-cuda", "cupy", "cupy-cuda12x", "cupy-cuda13x", "distributed")


@dataclass(frozen=True)
class KernelCheck(Result):
    device: str
    kernel: str
    dtype: str
    # None if the kernel gave the right answer.
    fault: str | None


@dataclass(frozen=True)
class Installation(Result):
    """`ok` is whether every check passed. Having no GPU is no fault."""

    ok: bool
    python: str
    platform: str
    libraries: dict[str, str]
    threads: int
    # None if nowhere is writable, so that every run must compile its kernels.
    kernel_cache: str | None
    gpu: str | None
    why_no_gpu: str | None
    checks: list[KernelCheck]
    # How many kernels `compile=True` left in the cache.
    compiled: int | None = None
    # The fields of `kernels.speeds.Speeds`, if there is a GPU and it passed.
    speeds: dict[str, Any] | None = None


def doctor(*, device: str = "auto", compile: bool = False) -> Installation:
    """Check the CPU kernels against NumPy and, if there is a GPU, its kernels against the CPU's.

    `device="cpu"` leaves the GPU alone, and `device="cuda"` demands one. A GPU that passes is timed
    against the CPU, and `device="auto"` decides from those figures from then on. `compile=True`
    first compiles every CPU kernel, for any processor of this one's family.
    """
    devices.check_device_name(device)
    why_no_gpu = "not asked for" if device == "cpu" else devices.missing_gpu()
    if why_no_gpu and device == "cuda":
        raise UsageError(f"cannot run on device cuda: {why_no_gpu}")
    compiled = compile_everything() if compile else None
    checks, timed = _check_cpu(), None
    if not why_no_gpu:
        checks += [
            KernelCheck("cuda", kernel, dtype, devices.gpu_fault(kernel, dtype))
            for kernel in devices.GPU_KERNELS
            for dtype in ("float32", "float64", "int64")
        ]
        checks += [
            KernelCheck("cuda", scan, "float64", devices.gpu_fault(scan, "float64"))
            for scan in devices.GPU_SCANS
        ]
        if not any(check.fault for check in checks):
            try:
                timed = _time_both_devices()
            except Exception as error:  # Such as a GPU whose memory a training job has taken.
                checks.append(KernelCheck("cuda", "timing", "float64", devices.summary(error)))
    cache = writable_cache_folder(Path(kernels.__file__).parent)
    return Installation(
        ok=not any(check.fault for check in checks),
        python=platform.python_version(),
        platform=platform.platform(),
        libraries={name: found for name in _LIBRARIES + _EXTRAS if (found := _version(name))},
        threads=thread_count(),
        kernel_cache=str(cache) if cache else None,
        gpu=None if why_no_gpu else devices.gpu_name(),
        why_no_gpu=why_no_gpu,
        checks=checks,
        compiled=compiled,
        speeds=timed,
    )


@always_compiling()
def _time_both_devices() -> dict[str, Any]:
    from laggard.kernels.cuda.timing import measure_speeds

    measured = measure_speeds()
    speeds.remember(measured)
    return measured._asdict()


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


@always_compiling()
def _check_cpu() -> list[KernelCheck]:
    x = np.random.default_rng(0).integers(0, 10**6, (3, 1000))
    start = np.sort(x[0])
    answers = {
        "rolling_quantiles": (
            kernels.rolling_quantiles(x, 300, 0.95, device="cpu")[:, -1],
            np.quantile(x[:, -300:], 0.95, axis=1),
        ),
        "skew": (kernels.skew(x, device="cpu").skew, x.max(axis=1) - np.median(x, axis=1)),
        "bubbles": (
            kernels.bubbles(x[0], x[0] + 500, device="cpu").end,
            start[1:][np.diff(start) > 500],
        ),
    }
    return [
        KernelCheck("cpu", name, "int64", None if np.array_equal(*pair) else "differs from NumPy")
        for name, pair in answers.items()
    ]
