"""Finds all the extra time in a window of evidence, and counts none of it twice."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from laggard.analysis.diagnosis.excess import groups, job_wide, late_ranks, pauses, transfers
from laggard.analysis.diagnosis.excess.shapes import OF_RANKS, Excess, Shape
from laggard.analysis.diagnosis.excess.spikes import exact_interval
from laggard.analysis.diagnosis.excess.unclaimed import Unclaimed

# Each sees only the time that those before it left. So the order is the order of blame, and the
# network comes after everything that can look like it.
_FINDERS: tuple[Callable[[Unclaimed], list[Excess]], ...] = (
    pauses.saves,
    pauses.evaluations,
    late_ranks.slow_devices,
    late_ranks.late_ranks,
    late_ranks.all_but_a_few,
    groups.gpu_models,
    job_wide.slow_periods,
    pauses.pauses,
    job_wide.slow_steps,
    job_wide.uneven_work,
    groups.stages,
    job_wide.starved_input,
    transfers.slow_transfers,
    job_wide.noise,
)


def survey(left: Unclaimed) -> list[Excess]:
    for find in _FINDERS:
        left = left.without(find(left))
    steps = left.evidence.profile.steps
    return [_with_its_beat(excess, steps) for excess in _joined(left.claimed)]


def _joined(found: tuple[Excess, ...]) -> list[Excess]:
    """The stretches and the spikes of the same ranks are one excess."""
    joined: dict[object, Excess] = {}
    for index, excess in enumerate(found):
        key = (excess.part, excess.slow.columns.tobytes()) if excess.shape in OF_RANKS else index
        joined[key] = joined[key].joined(excess) if key in joined else excess
    return list(joined.values())


def _with_its_beat(excess: Excess, steps: np.ndarray) -> Excess:
    if excess.shape not in (*OF_RANKS, Shape.TOGETHER):
        return excess
    interval = exact_interval(steps, excess.slow.rows)
    periodic = interval and excess.shape in OF_RANKS
    return replace(excess, interval=interval, shape=Shape.PERIODIC if periodic else excess.shape)
