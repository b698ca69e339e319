"""The recorder's own cost a step, in CPU time of the whole process, so the writer counts too."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Figure, Setting, benchmark
from laggard.recorder import Recorder


def _recorded_loop(folder: Path, steps: int) -> float:
    began = time.process_time()
    with Recorder(folder) as recorder:
        for step in recorder.loader(range(steps)):
            # Twice, as under DDP with buffers.
            with recorder.waiting():
                pass
            with recorder.waiting():
                pass
            recorder.step(step, tokens=4096)
    spent = time.process_time() - began
    lines = sum(path.read_bytes().count(b"\n") - 1 for path in folder.glob("*.csv"))
    assert lines == steps, f"{lines} of {steps} steps were written"
    return spent / steps * 1e6


@benchmark
def bookkeeping(setting: Setting) -> Iterator[Figure]:
    steps = setting.size(40_000, quick=2_000)
    costs = sorted(
        _recorded_loop(Path(tempfile.mkdtemp(dir=setting.scratch)), steps)
        for _ in range(setting.runs)
    )
    name = "a step with loading, two waits and its row written (host clock)"
    yield Figure(name, costs[len(costs) // 2], "µs", at_most=20)
