"""Whether a change made a job faster, beyond noise, and where the time moved."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from laggard.analysis.causes.statistics import robust_sigma
from laggard.analysis.replay.profile import Part, median
from laggard.analysis.replay.windows import step_models
from laggard.analysis.step_matrix import read_steps
from laggard.errors import InputError
from laggard.lake import StoredJob
from laggard.result import Result
from laggard.timeline.columns import Floats, Integers

_FEWEST_STEPS = 3
_MOST_BATCHES = 20
# Two runs of one job differ by about this share, which no number of steps in one run reveals.
_RUN_TO_RUN = 0.005
# Student's t at 97.5%, by degrees of freedom.
_T = {1: 12.71, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 7: 2.365, 10: 2.228, 20: 2.086, 40: 2.021}


@dataclass(frozen=True, kw_only=True)
class Shift(Result):
    """The mean time a step in one activity, over all ranks."""

    activity: str
    before_s: float
    after_s: float
    change_s: float


@dataclass(frozen=True, kw_only=True)
class Comparison(Result):
    before: str
    after: str
    verdict: Literal["faster", "slower", "no_clear_change", "inconclusive"]
    before_step_s: float
    after_step_s: float
    # The change in the mean step as a share of the step before, and its 95% interval.
    change: float
    change_low: float | None
    change_high: float | None
    # Largest change first. The changes sum to that of the step.
    moved: list[Shift]
    warnings: list[str]


@dataclass(frozen=True)
class _Run:
    steps: Floats
    activities: dict[str, float]
    warnings: list[str]


def compare(before: StoredJob, after: StoredJob) -> Comparison:
    old, new = _measure(before), _measure(after)
    change = float(new.steps.mean() / old.steps.mean() - 1)
    warnings = old.warnings + new.warnings
    if before.info.world_size != after.info.world_size:
        sizes = f"{before.info.world_size:,} and {after.info.world_size:,}"
        warnings.append(f"The jobs have {sizes} ranks, so a step may not be the same work.")
    low = high = None
    verdict: Literal["faster", "slower", "no_clear_change", "inconclusive"] = "inconclusive"
    if min(len(old.steps), len(new.steps)) >= _FEWEST_STEPS:
        reach = _log_ratio_reach(old.steps, new.steps)
        low, high = (1 + change) * math.exp(-reach) - 1, (1 + change) * math.exp(reach) - 1
        verdict = "faster" if high < 0 else "slower" if low > 0 else "no_clear_change"
    else:
        warnings.append(f"An interval needs {_FEWEST_STEPS} steps or more of each job.")
    return Comparison(
        before=before.id,
        after=after.id,
        verdict=verdict,
        before_step_s=float(old.steps.mean()) / 1e9,
        after_step_s=float(new.steps.mean()) / 1e9,
        change=change,
        change_low=low,
        change_high=high,
        moved=_shifts(old.activities, new.activities),
        warnings=warnings,
    )


def _measure(job: StoredJob) -> _Run:
    series: dict[str, list[Floats]] = {}
    for window in step_models(job) if job.info.steps else ():
        profile = window.model.profile
        blocked = profile.step_ns - profile.own
        transfer = _rank_mean(blocked - np.minimum(_waits(job, profile.steps, blocked), blocked))
        spent = {_name(part): _rank_mean(ns) for part, ns in profile.parts.items()}
        spent |= {"wait": _rank_mean(blocked) - transfer, "transfer": transfer}
        for name, values in (spent | {"step": _rank_mean(profile.step_ns)}).items():
            series.setdefault(name, []).append(values)
    whole = {name: np.concatenate(parts) for name, parts in series.items()}
    steps = whole.pop("step", np.zeros(0))
    if not steps.any():
        raise InputError(job.id, "the job has no whole step to compare")
    usual = median(steps)
    warming = len(steps) > _FEWEST_STEPS and steps[0] > 1.1 * usual + 4 * robust_sigma(steps)
    kept = slice(int(warming), None)
    warnings = [f"The slow first step of {job.id} is left out as warm-up."] if warming else []
    return _Run(steps[kept], {name: float(ns[kept].mean()) for name, ns in whole.items()}, warnings)


def _waits(job: StoredJob, steps: Integers, blocked: Floats) -> Floats:
    """Where waits are not known, whatever a rank is held up beyond the least."""
    beyond_least = blocked - np.fmin.reduce(blocked, axis=1, keepdims=True)
    if job.info.source == "step_table" or "wait_ns" not in job.info.measured:
        return np.asarray(beyond_least)
    span = int(steps[0]), int(steps[-1])
    chunk = next(read_steps(job, ["wait_ns"], steps_per_chunk=len(steps), steps=span))
    waits = chunk.values["wait_ns"]
    return np.where(np.isnan(waits), beyond_least, waits)


def _name(part: Part) -> str:
    return "work" if part is Part.UNEXPLAINED else part.name.lower()


def _rank_mean(matrix: Floats) -> Floats:
    return np.asarray(np.nansum(matrix, axis=1) / np.maximum((matrix == matrix).sum(axis=1), 1))


def _log_ratio_reach(old: Floats, new: Floats) -> float:
    """Welch's interval on means of consecutive batches, since neighbouring steps are alike."""
    variances, freedom = [], []
    for steps in (old, new):
        batches = min(max(math.isqrt(len(steps)), min(len(steps), 8)), _MOST_BATCHES)
        means = np.array([batch.mean() for batch in np.array_split(steps, batches)]) / steps.mean()
        variances.append(float(means.var(ddof=1)) / batches)
        freedom.append(batches - 1)
    spread = sum(v**2 / f for v, f in zip(variances, freedom, strict=True))
    degrees = sum(variances) ** 2 / spread if spread else math.inf
    t = float(np.interp(degrees, list(_T), list(_T.values())))
    return math.hypot(t * math.sqrt(sum(variances)), 1.96 * _RUN_TO_RUN)


def _shifts(old: dict[str, float], new: dict[str, float]) -> list[Shift]:
    pairs = {name: (old.get(name, 0.0) / 1e9, new.get(name, 0.0) / 1e9) for name in old | new}
    shifts = [
        Shift(activity=name, before_s=was, after_s=now, change_s=now - was)
        for name, (was, now) in pairs.items()
        if was or now
    ]
    return sorted(shifts, key=lambda shift: -abs(shift.change_s))
