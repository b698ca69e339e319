"""The simulator at 100,000 GPUs and 10,000 steps, against the same models in vectorised NumPy.

NumPy draws every GPU's time, in float32, in cache-sized blocks and on as many threads as we use.
Our barrier draws each step's maximum directly, so its cost does not grow with the cluster.
"""

import json
import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness import Figure, Process, Race, Setting, benchmark
from laggard import simulate
from laggard.kernels.threads import run_parallel

Estimate = tuple[float, float]

_VARIABILITY = 0.05
_LEVELS = {2: 8, 4: 32}
_CYCLE = 8
_COMPUTE_S, _STALL_S, _STALL_RATE = 0.055, 1.0, 0.01
_STEPS_A_TASK = 40


@benchmark
def models(setting: Setting) -> Iterator[Race | Figure]:
    gpus, steps = setting.size((100_000, 10_000), quick=(320, 400))
    levels = _LEVELS | {_CYCLE: gpus}

    def barrier() -> Estimate:
        result = simulate.barrier(gpus=gpus, steps=steps, slow_gpus=0, variability=_VARIABILITY)
        return result.step_s, (result.step_interval_s[1] - result.step_s) / 2

    def hierarchical() -> Estimate:
        result = simulate.hierarchical(
            gpus=gpus, steps=steps, levels=levels, variability=_VARIABILITY
        )
        return result.step_s, (result.step_interval_s[1] - result.step_s) / 2

    size = f"{gpus:,} GPUs, {steps:,} steps"
    for ours, peer in ((barrier, _numpy_barrier), (hierarchical, _numpy_hierarchical)):
        yield Race(
            f"{ours.__name__}, {size}",
            ours=ours,
            peers={"NumPy": partial(_threaded, peer, gpus, steps)},
            check=_agree,
            target=2,
            items=gpus * steps,
            unit="GPU-steps",
            runs=3,
        )
    shared = ["--gpus", str(gpus), "--format", "json"]
    noisy = ["--steps", str(steps), "--variability", str(_VARIABILITY)]
    commands = {
        "barrier": noisy,
        "hierarchical": noisy,
        "ntp": ["--tensor", "32", "--draws", str(steps)],
    }
    for model, options in commands.items():
        run = Process.laggard("simulate", model, *shared, *options).run()
        assert json.loads(run.result)["gpus"] == gpus
        yield Figure(f"`simulate {model}`, {size}", run.seconds, "s", at_most=10)
        yield Figure("its peak memory", (run.peak_bytes or 0) / 2**20, "MiB", at_most=1024)


def _agree(ours: Estimate, theirs: Estimate) -> bool:
    return abs(ours[0] - theirs[0]) < 5 * math.hypot(ours[1], theirs[1])


def _threaded(
    model: Callable[[np.random.Generator, int], list[float]], gpus: int, steps: int
) -> Estimate:
    """The mean step and its standard error."""

    def run(task: int) -> list[float]:
        return model(np.random.Generator(np.random.SFC64(task)), gpus)

    draws = np.concatenate(run_parallel(run, range(steps // _STEPS_A_TASK)))
    return float(draws.mean()), float(draws.std(ddof=1) / math.sqrt(len(draws)))


def _numpy_barrier(random: np.random.Generator, gpus: int) -> list[float]:
    noise = np.empty(gpus, np.float32)
    worst = [
        random.standard_normal(dtype=np.float32, out=noise).max() for _ in range(_STEPS_A_TASK)
    ]
    return [0.11 + 0.3 * (1 + _VARIABILITY * float(z)) for z in worst]


def _numpy_hierarchical(random: np.random.Generator, gpus: int) -> list[float]:
    """Two steps at a time, with one clock for each smallest group."""
    period, size = next(iter(_LEVELS.items()))
    spread = np.float32(_COMPUTE_S * _VARIABILITY * math.sqrt(period))
    elapsed = np.empty((size, gpus // size), np.float32)
    steps = []
    for _ in range(_STEPS_A_TASK // _CYCLE):
        clocks: NDArray[np.float32] = np.zeros(gpus // size, np.float32)
        for step in range(period, _CYCLE + 1, period):
            random.standard_normal(dtype=np.float32, out=elapsed)
            elapsed *= spread
            for _ in range(period):
                stalls = random.binomial(gpus, _STALL_RATE)
                elapsed.ravel()[random.choice(gpus, stalls, replace=False, shuffle=False)] += (
                    _STALL_S
                )
            clocks += elapsed.max(axis=0)
            if step % 4 == 0:
                groups = clocks.reshape(_LEVELS[4] // size, -1)
                groups[:] = groups.max(axis=0)
        steps.append(_COMPUTE_S + float(clocks.max()) / _CYCLE)
    return steps
