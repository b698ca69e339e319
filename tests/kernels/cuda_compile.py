"""Compiles whatever the launch code launches, and prints ptxas's report on each as JSON.

Run by test_cuda.py in a process of its own, with the path of ptxas.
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

from support import simulated_cupy
from support.kernel_references import DTYPES

ARCHITECTURES = ((8, 0), (9, 0), (10, 0))


def launched_kernels():
    cupy = simulated_cupy.install()
    from laggard.kernels import bubbles, devices, rolling_quantiles, skew
    from laggard.kernels.cuda import launch

    launched = {}

    def host_twin(argument):
        if isinstance(argument, tuple):
            return tuple(map(host_twin, argument))
        return argument.memory if isinstance(argument, cupy.ndarray) else argument

    def record(kernel, blocks, threads, *arguments):
        launched[kernel.py_func] = tuple(map(kernel.typeof_pyval, host_twin(arguments)))

    launch.launch = record
    devices.missing_gpu = devices.gpu_fault = lambda *arguments: None
    for dtype in DTYPES:
        x = cupy.asarray(np.arange(6000).astype(dtype).reshape(2, -1))
        skew(x)
        rolling_quantiles(x, 10)
        rolling_quantiles(x, 3000)
        bubbles(x[0], x[1])
    return launched


def assemble(function, signature, capability, ptxas):
    # Numba asks for the current device whenever it meets a device function.
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
    ptx, _ = cuda.compile_ptx(function, signature, cc=capability)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ptx")
        source.write_text(ptx)
        architecture = "sm_{}{}".format(*capability)
        command = [ptxas, "-v", f"-arch={architecture}", source, "-o", Path(folder, "kernel.cubin")]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {"kernel": function.__name__, "architecture": architecture, "report": report}


if __name__ == "__main__":
    kernels, ptxas = launched_kernels().items(), sys.argv[1]
    print(json.dumps([assemble(*kernel, cc, ptxas) for kernel in kernels for cc in ARCHITECTURES]))
