"""How often `diagnose` is right on 1,000 generated jobs that it was not tuned on.

`python -m benchmarks.accuracy` breaks the figures down, lists the misses and draws the plot.
"""

from collections.abc import Iterator

from benchmarks.accuracy.cases import HELD_OUT_SEEDS, TUNING_SEEDS
from benchmarks.accuracy.summary import rates
from benchmarks.accuracy.trials import run_trials
from benchmarks.harness import Figure, Setting, benchmark

_AT_LEAST = {"right culprit": 99, "right cause": 95, "cost within a tenth": 95}
_AT_MOST = {"healthy jobs with a rank named": 0.5}


@benchmark
def generated_jobs(setting: Setting) -> Iterator[Figure]:
    # Seed 0 is a trace of 1,024 ranks, too slow for a quick run.
    seeds = setting.size(HELD_OUT_SEEDS[:1000], quick=TUNING_SEEDS[1:11])
    trials = list(run_trials(seeds, setting.size(setting.threads, quick=1)))
    failures = [f"seed {trial.case.seed}: {trial.found}" for trial in trials if trial.failed]
    assert not failures, "\n".join(failures)
    for name, rate in rates(trials).items():
        if rate.total:
            label = f"{name} ({rate.hits} of {rate.total})"
            yield Figure(label, rate.percent, "%", _AT_MOST.get(name), _AT_LEAST.get(name))
