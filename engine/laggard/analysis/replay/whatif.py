"""How fast a job would run without its stragglers."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from laggard.analysis.diagnosis.results import Diagnosis
from laggard.analysis.replay.fixes import Fix, try_fixes
from laggard.analysis.replay.graph import GraphModel
from laggard.analysis.replay.model import Model
from laggard.analysis.replay.profile import Workers
from laggard.analysis.replay.windows import windows
from laggard.analysis.views import with_graph
from laggard.errors import InputError
from laggard.lake import StoredJob
from laggard.result import Result
from laggard.timeline.columns import Floats, Integers

_WORST_SHARE = 0.03


@dataclass(frozen=True, kw_only=True)
class WhatIf(Result):
    """Each `by_` entry is the slowdown of an ideal job in which only that part is as recorded."""

    job: str
    slowdown: float
    recorded_step_s: float
    replayed_step_s: float
    ideal_step_s: float
    # The distance of the replayed step from the recorded one, as a fraction.
    replay_error: float
    # The share of the slowdown that goes if the worst 3% of workers, or the last stage, are ideal.
    worst_workers_gain: float | None
    last_stage_gain: float | None
    worst_workers: list[int]
    by_stage: dict[int, float]
    by_replica: dict[int, float]
    by_rank: dict[int, float]
    by_type: dict[str, float]
    fixes: list[str] = field(default_factory=list)
    # With all the fixes together: the step, and the share of the time that they save.
    fixed_step_s: float | None = None
    fixed_gain: float | None = None
    warnings: list[str] = field(default_factory=list)
    fixed_gain_range: list[float] | None = None
    # What all findings together cost, as `diagnose` gives it.
    lost_fraction: float | None = None


def with_diagnosis(
    result: WhatIf, job: StoredJob, diagnosis: Diagnosis, fixes: Sequence[Fix]
) -> WhatIf:
    """Adds the time that the findings cost, and how much of it the fixes would save."""
    result = replace(result, lost_fraction=diagnosis.lost_fraction)
    if not fixes:
        return result
    fixed = try_fixes(job, diagnosis.findings, fixes)
    # The gain is a share of all attempts, of which the other figures may cover only the last.
    whole_run = diagnosis.step_s if len(job.attempts()) > 1 else None
    return replace(
        result,
        fixes=[str(fix) for fix in fixes],
        fixed_step_s=(whole_run or result.replayed_step_s) * (1 - fixed.gain),
        fixed_gain=fixed.gain,
        fixed_gain_range=[fixed.low, fixed.high] if fixed.low < fixed.high else None,
        warnings=result.warnings + fixed.warnings,
    )


def whatif(job: StoredJob) -> WhatIf:
    job = with_graph(job)
    if not job.info.steps:
        raise InputError(job.id, "the job has no whole step, so there is nothing to replay")
    first = next(iter(windows(job))).model
    # A graph is the whole job, and worth building only once.
    whole = [first] if len(first.profile.steps) == job.info.steps else None

    def models() -> Iterable[Model]:
        return whole or (window.model for window in windows(job))

    return analyse(job, models)


def analyse(job: StoredJob, models: Callable[[], Iterable[Model]]) -> WhatIf:
    totals: dict[str, Floats] = {}
    steps = 0
    for model in models():
        workers, steps = model.profile.workers, steps + len(model.profile.steps)
        for name, value in _totals(model).items():
            totals[name] = totals.get(name, 0) + np.asarray(value)
    recorded, replayed, ideal = (float(totals[n]) for n in ("recorded", "replayed", "ideal"))
    if ideal <= 0:
        raise InputError(job.id, "its steps take no time, so there is nothing to replay")

    def slowdowns(name: str, ids: np.ndarray) -> dict[int, float]:
        pairs = zip(np.unique(ids).tolist(), totals[name].tolist(), strict=True)
        return {number: total / ideal for number, total in pairs if number >= 0}

    worst = _worst_workers(job, workers, totals)
    repaired = np.array([worst, workers.stage == workers.stage.max()])
    each = np.arange(len(worst))
    without = sum(model.mixed_totals(each, ~repaired) for model in models())
    gains = [
        (replayed - t) / (replayed - ideal) if replayed > ideal else None
        for t in np.asarray(without).tolist()
    ]
    return WhatIf(
        job=job.id,
        slowdown=replayed / ideal,
        recorded_step_s=recorded / steps / 1e9,
        replayed_step_s=replayed / steps / 1e9,
        ideal_step_s=ideal / steps / 1e9,
        replay_error=abs(replayed / recorded - 1),
        worst_workers_gain=gains[0],
        last_stage_gain=gains[1] if workers.stage.any() else None,
        worst_workers=workers.rank[worst].tolist(),
        by_stage=slowdowns("stage", workers.stage),
        by_replica=slowdowns("replica", workers.replica),
        by_rank=slowdowns("rank", workers.rank),
        by_type={n[5:]: float(t) / ideal for n, t in totals.items() if n.startswith("type:")},
        warnings=_warnings(job),
    )


def baseline_times(model: Model) -> Floats:
    """The replayed steps that `slowdown` compares with the ideal ones."""
    if isinstance(model, GraphModel) and model.baseline is not model.graph.duration:
        return model.times_of(model.baseline)
    return model.replayed


def _totals(model: Model) -> dict[str, float | Floats]:
    workers = model.profile.workers
    totals: dict[str, float | Floats] = {
        "recorded": model.recorded_times().sum(),
        "replayed": baseline_times(model).sum(),
        "ideal": model.ideal_times().sum(),
    }
    for name, ids in (
        ("stage", workers.stage),
        ("replica", workers.replica),
        ("rank", workers.rank),
    ):
        totals[name] = model.lone_totals(_dense(ids))
    totals |= {f"type:{name}": total for name, total in model.type_totals().items()}
    return totals


def _worst_workers(job: StoredJob, workers: Workers, totals: dict[str, Floats]) -> np.ndarray:
    score = totals["rank"]
    if job.history_kind == "op_log":
        # As in "Understanding Stragglers", so that its M_W is reproduced: a worker's slowdown is
        # the smaller of its stage's and its replica's.
        score = np.minimum(
            totals["stage"][_dense(workers.stage)], totals["replica"][_dense(workers.replica)]
        )
    worst = np.zeros(len(score), np.bool_)
    worst[np.lexsort((-totals["rank"], -score))[: math.ceil(_WORST_SHARE * len(score))]] = True
    return worst


def _dense(ids: np.ndarray) -> Integers:
    return np.unique(ids, return_inverse=True)[1]


def _warnings(job: StoredJob) -> list[str]:
    info, warnings = job.info, []
    if job.is_partial:
        part = "the profile" if job.history_kind == "trace" else f"attempt {job.attempt}"
        which = "" if job.attempt is None else f" of {part}"
        warnings.append(f"Only steps {info.first_step} to {info.last_step}{which} are replayed.")
    if info.missing_ranks:
        warnings.append(
            f"Some ranks are missing from the input ({len(info.missing_ranks):,}), so time spent "
            "waiting for them counts as transfer time."
        )
    if not {"comm_ns", "compute_ns"} & set(info.measured):
        warnings.append(
            "Step times include waiting, and the input does not say how much, so the "
            "replay cannot see stragglers."
        )
    return warnings
