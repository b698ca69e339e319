"""Whether a change made a job faster, beyond noise, and where the time moved."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from laggard.analysis.operators.changes import OperatorChange, operator_changes, records_operators
from laggard.analysis.replay.profile import Part, Profile, median, robust_sigma
from laggard.analysis.replay.windows import step_models
from laggard.analysis.step_matrix import read_steps
from laggard.analysis.views import in_detail
from laggard.errors import InputError
from laggard.lake import StoredJob
from laggard.result import Result
from laggard.timeline.columns import Floats, Integers
from laggard.units import percent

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
    # Those that changed beyond noise, largest change first. Both jobs need profiler traces.
    operators: list[OperatorChange] = field(default_factory=list)


@dataclass(frozen=True)
class _Run:
    steps: Floats
    first_step: int
    activities: dict[str, float]
    warnings: list[str]


def compare(before: StoredJob, after: StoredJob) -> Comparison:
    old, new = _measure(before), _measure(after)
    change = float(new.steps.mean() / old.steps.mean() - 1)
    warnings = old.warnings + new.warnings
    if before.info.world_size != after.info.world_size:
        sizes = f"{before.info.world_size:,} and {after.info.world_size:,}"
        warnings.append(f"The jobs have {sizes} ranks, so a step may not be the same work.")
    operators = []
    untraced = [job.id for job in (before, after) if not records_operators(job)]
    if not untraced:
        firsts = old.first_step, new.first_step
        operators = operator_changes(
            in_detail(before), in_detail(after), firsts, float(old.steps.mean())
        )
    elif len(untraced) == 1:
        warnings.append(f"Job {untraced[0]} has no profiler trace, so operators are not compared.")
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
        operators=operators,
    )


def _measure(job: StoredJob) -> _Run:
    series: dict[str, list[Floats]] = {}
    numbers: list[int] = []
    for window in step_models(job) if job.info.steps else ():
        profile = window.model.profile
        tells_waiting = window.checked.tells_waiting
        spent = _activities(job, profile, tells_waiting) | {"step": profile.step_ns}
        ranks = np.maximum(np.count_nonzero(~np.isnan(profile.step_ns), axis=1), 1)
        for name, ns in spent.items():
            earlier = series.setdefault(name, [np.zeros(len(numbers))])
            earlier.append(np.nansum(ns, axis=1) / ranks)
        for name in series.keys() - spent.keys():
            series[name].append(np.zeros(len(profile.steps)))
        numbers += profile.steps.tolist()
    whole = {name: np.concatenate(parts) for name, parts in series.items()}
    steps = whole.pop("step", np.zeros(0))
    if not steps.any():
        raise InputError(job.id, "the job has no whole step to compare")
    usual = median(steps)
    warming = len(steps) > _FEWEST_STEPS and steps[0] > 1.1 * usual + 4 * robust_sigma(steps)
    kept = slice(int(warming), None)
    warnings = [f"The slow first step of {job.id} is left out as warm-up."] if warming else []
    # The recorder leaves its first step untimed, which needs no remark.
    if (untimed := job.info.steps - len(steps)) > 1:
        warnings.append(
            f"{untimed:,} of the {job.info.steps:,} steps of {job.id} are left out, because the "
            "input does not show where their time went."
        )
    activities = {name: float(ns[kept].mean()) for name, ns in whole.items()}
    if (unmeasured := activities["unmeasured"] / steps[kept].mean()) >= _RUN_TO_RUN:
        warnings.append(
            f"The input of {job.id} does not show where {percent(unmeasured)} of its time went, so "
            "its other activities may have taken longer than is shown."
        )
    return _Run(steps[kept], numbers[int(warming)], activities, warnings)


def _activities(job: StoredJob, profile: Profile, tells_waiting: bool) -> dict[str, Floats]:
    """Matrices of [step, rank] that sum to the step, if NaN is taken as zero."""
    spent = {part.name.lower(): ns for part, ns in profile.parts.items()}
    unexplained = spent.pop(Part.UNEXPLAINED.name.lower(), None)
    if tells_waiting:
        blocked = profile.step_ns - profile.own
        spent["wait"] = np.minimum(_waits(job, profile.steps, blocked), blocked)
        spent["transfer"] = blocked - spent["wait"]
        spent |= {} if unexplained is None else {"work": unexplained}
    return spent | {"unmeasured": profile.step_ns - sum(map(np.nan_to_num, spent.values()))}


def _waits(job: StoredJob, steps: Integers, blocked: Floats) -> Floats:
    """Where waits are not known, whatever a rank is held up beyond the least."""
    beyond_least = blocked - np.fmin.reduce(blocked, axis=1, keepdims=True)
    if job.history_kind == "step_table" or "wait_ns" not in job.info.measured:
        return np.asarray(beyond_least)
    span = int(steps[0]), int(steps[-1])
    chunk = next(read_steps(job, ["wait_ns"], steps_per_chunk=len(steps), steps=span))
    waits = chunk.values["wait_ns"]
    return np.where(np.isnan(waits), beyond_least, waits)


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
        # Rounding leaves less than a nanosecond unmeasured.
        if max(abs(was), abs(now)) >= 1e-9
    ]
    return sorted(shifts, key=lambda shift: -abs(shift.change_s))
