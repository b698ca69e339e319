"""How often `diagnose` is right on generated jobs that it was not tuned on.

`python -m benchmarks.accuracy` breaks the figures down, lists the misses and draws the plot.
"""

from collections.abc import Iterator

from benchmarks.accuracy.cases import HELD_OUT_SEEDS, SETS, TUNING_SEEDS
from benchmarks.accuracy.summary import median_range_width, rates
from benchmarks.accuracy.trials import run_trials
from benchmarks.harness import Figure, Setting, benchmark

_AT_MOST = {"wrong blame": 1, "sick called healthy": 1}
_WIDEST_RANGE = 30


@benchmark
def generated_jobs(setting: Setting) -> Iterator[Figure]:
    at_least = {"right culprit": 99, "right cause": 95, "cost within a tenth": 95}
    yield from _figures(setting, "ordinary", 1000, at_least | {"cost in range": 90})


@benchmark
def hard_generated_jobs(setting: Setting) -> Iterator[Figure]:
    at_least = {"right culprit": 97, "cost within a tenth": 85, "cost in range": 90}
    yield from _figures(setting, "hard", 620, at_least)


def _figures(setting: Setting, name: str, jobs: int, at_least: dict[str, int]) -> Iterator[Figure]:
    # The ordinary seed 0 is a trace of 1,024 ranks, too slow for a quick run.
    seeds = setting.size(HELD_OUT_SEEDS[:jobs], quick=TUNING_SEEDS[1:6])
    cases = [SETS[name](seed) for seed in seeds]
    trials = list(run_trials(cases, setting.size(setting.threads, quick=1)))
    failures = [f"{trial.case.name}: {trial.found}" for trial in trials if trial.failed]
    assert not failures, "\n".join(failures)
    for score, rate in rates(trials).items():
        if rate.total:
            label = f"{score} ({rate.hits} of {rate.total})"
            yield Figure(label, rate.percent, "%", _AT_MOST.get(score), at_least.get(score))
    if (width := median_range_width(trials)) is not None:
        yield Figure("median width of the range", 100 * width, "%", _WIDEST_RANGE)
