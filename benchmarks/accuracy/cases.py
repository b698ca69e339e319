"""The sets of generated jobs. A job is named by its set and seed, as in `hard-17`."""

from dataclasses import replace

from benchmarks.accuracy import hard, ordinary
from benchmarks.accuracy.draws import Case

TUNING_SEEDS = range(1_000_000)
# The start moves on whenever misses among the first seeds have been studied.
HELD_OUT_SEEDS = range(1_002_000, 2_000_000)
SETS = {"ordinary": ordinary.ordinary_case, "hard": hard.hard_case}
SCENARIOS = (*ordinary.SCENARIOS, *hard.SCENARIOS)
LAYOUTS = ordinary.LAYOUTS


def case_named(name: str) -> Case:
    """`hard-17+cost=0.04` gives each fault that cost, and `+noise=2` doubles the job's noise."""
    job, *changes = name.split("+")
    set_name, seed = job.split("-")
    case = replace(SETS[set_name](int(seed)), name=name)
    for change in changes:
        setting, value = change.split("=")
        case = _CHANGES[setting](case, float(value))
    return case


def _costing(case: Case, cost: float) -> Case:
    return replace(case, costs=tuple(each and cost for each in case.costs))


def _noisier(case: Case, factor: float) -> Case:
    noise = case.job.noise
    scaled = {name: factor * getattr(noise, name) for name in ("jitter", "gpu_spread", "drift")}
    return replace(case, job=replace(case.job, noise=replace(noise, **scaled)))


_CHANGES = {"cost": _costing, "noise": _noisier}
