"""Times the kernels on both devices, and the copies between them."""

import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from laggard.kernels import devices, rolling_quantiles, skew
from laggard.kernels.cuda import launch
from laggard.kernels.speeds import MEASURED_LENGTH, Speeds
from laggard.kernels.spread import runs
from laggard.kernels.threads import run_parallel, split_evenly, thread_count

# 32 MiB, which is about what the analyses hold at once.
SHAPE = (4096, MEASURED_LENGTH)
_RUNS = 3
_START_UP = """
import time
from laggard.kernels import devices, rolling_quantiles
began = time.perf_counter()
assert not devices.missing_gpu() and not devices.gpu_fault("rolling_quantiles", "float64")
print(time.perf_counter() - began)
"""


def measure_speeds() -> Speeds:
    host = np.random.default_rng(0).lognormal(0, 0.1, SHAPE)
    resident, tiny = cupy.asarray(host), host[:1, :8].copy()
    # Windows must be whole for most of a row.
    long_rows = (-1, 4 * SHAPE[1])

    def on_all_threads(scan: Callable[..., Any]) -> Callable[[Any], Any]:
        return lambda x: run_parallel(lambda rows: scan(runs, x[rows]), split_evenly(len(x)))

    def best_runs(home: Any, x: Any) -> Any:
        return home.best_runs(x, np.ones(len(x)), *np.full((2, x.shape[1]), 0.2))

    def cells_above(home: Any, x: Any) -> Any:
        return home.cells_above(x, np.full(len(x), 1.5))

    def roll(x: Any, device: str) -> Any:
        return rolling_quantiles(x.reshape(long_rows), SHAPE[1], 0.99, device=device)

    twins = {
        "rolling_quantiles": (lambda x: roll(x, "cpu"), lambda x: roll(x, "cuda")),
        "skew": (lambda x: skew(x, device="cpu"), lambda x: skew(x, device="cuda")),
        "best_runs": (on_all_threads(best_runs), lambda x: best_runs(launch, x)),
        "cells_above": (on_all_threads(cells_above), lambda x: cells_above(launch, x)),
    }
    to_ns = 1e9 / host.size
    return Speeds(
        gpu=devices.gpu_name(),
        threads=thread_count(),
        cpu_ns_per_value={name: to_ns * _seconds(cpu, host) for name, (cpu, _) in twins.items()},
        gpu_ns_per_value={
            name: to_ns * _seconds(gpu, resident) for name, (_, gpu) in twins.items()
        },
        call_s=_seconds(lambda x: [part.get() for part in skew(cupy.asarray(x))], tiny),
        upload_bytes_per_s=host.nbytes / _seconds(cupy.asarray, host),
        download_bytes_per_s=host.nbytes / _seconds(lambda x: x.get(), resident),
        start_up_s=_start_up_s(),
    )


def _seconds(function: Callable[[Any], Any], array: Any) -> float:
    """The best of a few runs, the first of which may compile."""
    times = []
    for _ in range(_RUNS):
        began = time.perf_counter()
        function(array)
        cupy.cuda.get_current_stream().synchronize()
        times.append(time.perf_counter() - began)
    return min(times)


def _start_up_s() -> float:
    command = [sys.executable, "-P", "-c", _START_UP]
    return float(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])
