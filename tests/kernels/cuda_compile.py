"""Compiles whatever the launch code launches, and prints ptxas's report on each as JSON.

Run by test_cuda.py in a process of its own, with the path of ptxas. Without that, it loads two
kernels as a launch would, and prints how many of them came from the disk cache.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from numba import cuda
from numba.cuda import dispatcher
from numba.cuda.cudadrv import devices

from support import simulated_cupy
from support.kernel_references import DTYPES

ARCHITECTURES = ((8, 0), (9, 0), (10, 0))


def launched_kernels():
    cupy = simulated_cupy.install()
    from laggard.kernels import bubbles, rolling_quantiles, skew
    from laggard.kernels import devices as choice
    from laggard.kernels.cuda import launch
    from laggard.kernels.cuda.disk_cache import cached_launcher

    launched = {}

    def host_twin(argument):
        if isinstance(argument, tuple):
            return tuple(map(host_twin, argument))
        return argument.memory if isinstance(argument, cupy.ndarray) else argument

    def record(kernel, blocks, threads, *arguments):
        launcher = cached_launcher(kernel, launch.variant(arguments))
        launched[launcher] = (launcher.typeof_pyval(host_twin(arguments)),)

    launch.launch = record
    choice.missing_gpu = choice.gpu_fault = lambda *arguments: None
    for dtype in DTYPES:
        x = cupy.asarray(np.arange(6000).astype(dtype).reshape(2, -1))
        skew(x)
        rolling_quantiles(x, 10)
        rolling_quantiles(x, 3000)
        bubbles(x[0], x[1])
    launch.best_runs(cupy.asarray(np.ones((2, 2))), *np.ones((3, 2)))
    return launched


def assemble(launcher, signature, capability, ptxas):
    # Numba asks for the current device whenever it meets a device function.
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
    ptx, _ = cuda.compile_ptx(launcher.py_func, signature, cc=capability)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ptx")
        source.write_text(ptx)
        architecture = "sm_{}{}".format(*capability)
        command = [ptxas, "-v", f"-arch={architecture}", source, "-o", Path(folder, "kernel.cubin")]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    name = launcher.py_func.__name__.rpartition("_")[0]
    return {"kernel": name, "architecture": architecture, "report": report}


def count_cache_hits(kernels):
    """Only loading a kernel onto the device, and asking what that is, need a GPU."""
    device = SimpleNamespace(compute_capability=(8, 0))
    dispatcher.get_current_device = lambda: device
    devices.get_context = lambda: SimpleNamespace(device=device)
    dispatcher._Kernel.bind = lambda kernel: None
    for launcher, signature in kernels:
        launcher.compile(signature)
    return sum(sum(launcher.stats.cache_hits.values()) for launcher, _ in kernels)


if __name__ == "__main__":
    kernels = list(launched_kernels().items())
    if len(sys.argv) == 1:
        names = ("find_reach", "best_runs")
        small = [each for each in kernels if each[0].py_func.__name__.startswith(names)]
        print(count_cache_hits(small[-2:]))
    else:
        builds = [assemble(*kernel, cc, sys.argv[1]) for kernel in kernels for cc in ARCHITECTURES]
        print(json.dumps(builds))
