"""The sets of generated jobs. A job is named by its set and seed, as in `hard-17`."""

from benchmarks.accuracy import hard, ordinary
from benchmarks.accuracy.draws import Case

TUNING_SEEDS = range(1_000_000)
HELD_OUT_SEEDS = range(1_000_000, 2_000_000)
SETS = {"ordinary": ordinary.ordinary_case, "hard": hard.hard_case}
SCENARIOS = (*ordinary.SCENARIOS, *hard.SCENARIOS)
LAYOUTS = ordinary.LAYOUTS


def case_named(name: str) -> Case:
    set_name, seed = name.split("-")
    return SETS[set_name](int(seed))
