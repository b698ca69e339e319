"""The recorder's own cost, in CPU time, and whether it finds faults planted in unchanged jobs."""

import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Figure, Process, Setting, benchmark
from benchmarks.unchanged_jobs import jobs
from benchmarks.unchanged_jobs.jobs import LAYOUTS, Job
from laggard.api.diagnose import diagnose
from laggard.recorder import Recorder

_COLLECTIVES, _STEP_US = 200, 200_000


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


@benchmark
def hooks(setting: Setting) -> Iterator[Figure]:
    rounds = setting.size(300, quick=3)
    code = "from benchmarks.unchanged_jobs.hook_costs import main; main()"
    costs = json.loads(Process.python(code, setting.scratch, str(rounds)).run().result)
    for call in ("a collective's launch or wait", "a functional collective's launch or wait"):
        yield Figure(f"added to {call}", costs[call] / 2, "µs", at_most=5)
        share = 100 * _COLLECTIVES * costs[call] / _STEP_US
        kind = call.removeprefix("a ").partition("'")[0]
        yield Figure(f"of a 200 ms step with 200 {kind}s", share, "%", at_most=0.5)


@benchmark
def planted_faults(setting: Setting) -> Iterator[Figure]:
    """Two to four processes run each job, so use an idle machine."""
    layouts = setting.size([name for name in LAYOUTS if name != "deepspeed"], quick=["ddp"])
    steps, plan = setting.size(24, quick=8), {}
    for layout in layouts:
        plan[layout] = Job(layout, steps=steps)
        plan[f"{layout}-slow"] = Job(layout, "slow", steps=steps)
        # Only a pipeline's first stage loads before its peers can start.
        plan[f"{layout}-loader"] = Job(layout, "loader", rank=0, steps=steps)
    outcomes = jobs.run(plan, setting.scratch / "jobs")
    right, close, healthy = [], [], []
    for name, job in plan.items():
        diagnosis = diagnose(outcomes[name].folder, lake=setting.scratch / "lake")
        if job.fault is None:
            healthy.append(diagnosis.verdict == "healthy")
            continue
        found = diagnosis.findings[0] if diagnosis.findings else None
        truth = ("slow_worker" if job.fault == "slow" else "data_loading", [job.rank])
        right.append(found is not None and (found.cause, found.ranks) == truth)
        real = 100 * (1 - outcomes[job.layout].step_s() / outcomes[name].step_s())
        predicted = 100 * (found.lost_fraction or 0) if found else 0.0
        close.append(abs(predicted - real) <= real / 10)
        said = f"{found.cause}, ranks {found.ranks}" if found else diagnosis.verdict
        yield Figure(f"{name} ({said}): the rerun gained {real:.1f}%; predicted", predicted, "%")
    for title, passed in (
        ("healthy jobs called healthy", healthy),
        ("right rank and cause", right),
        ("predicted gain within a tenth of the rerun's", close),
    ):
        yield Figure(f"{title}, of {len(passed)}", sum(passed), at_least=len(passed))
