"""What one recording shows by itself, over all its attempts."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from laggard.analysis.diagnosis import doubts
from laggard.analysis.diagnosis.accounts import Account, with_attempt, with_window
from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.diagnosis.excess.job_wide import lowest_levels
from laggard.analysis.diagnosis.excess.statistics import fewest_steps
from laggard.analysis.diagnosis.excess.unclaimed import Unclaimed
from laggard.analysis.diagnosis.windows import priced_windows
from laggard.analysis.replay.calibration import Calibrated
from laggard.analysis.replay.graph import GraphModel
from laggard.analysis.replay.profile import Part
from laggard.analysis.replay.whatif import baseline_times
from laggard.lake import StoredJob
from laggard.timeline.columns import Floats, Integers

UNMEASURED = "unmeasured"
_PART_NAMES = {
    Part.COMPUTE: "compute",
    Part.DATALOAD: "data_loading",
    Part.GC: "gc_pause",
    Part.CHECKPOINT: "checkpoint",
    Part.EVALUATION: "evaluation",
    Part.HOST: "host",
    Part.UNEXPLAINED: "work",
}


@dataclass(frozen=True)
class Pace:
    """How long each step took."""

    steps: Integers = field(default_factory=lambda: np.zeros(0, np.int64))
    ns: Floats = field(default_factory=lambda: np.zeros(0))


@dataclass(frozen=True, kw_only=True)
class Reading:
    job: StoredJob
    min_loss: float
    accounts: list[Account]
    # Why it cannot clear the job, even without a finding.
    doubts: list[str]
    warnings: list[str] = field(default_factory=list)
    # The time that the accounts' costs are shares of, and how the same steps were recorded.
    total_ns: float = 0.0
    recorded_ns: float = 0.0
    # What `slowdown` compares: the replay as recorded, and with the work spread evenly.
    baseline_ns: float = 0.0
    ideal_ns: float = 0.0
    # The time of all ranks by where it went.
    spent: dict[str, float] = field(default_factory=dict)
    pace: Pace = field(default_factory=Pace)
    tells_waiting: bool = True


def read_steps_of(recording: StoredJob, min_loss: float, job: StoredJob) -> Reading:
    barred = doubts.nothing_to_compare(recording)
    accounts: list[Account] = []
    doubted, warnings, paces = list(barred), [], [Pace()]
    totals, spent, tells_waiting = np.zeros(4), Counter[str](), True
    last: Evidence | None = None
    for attempt in recording.attempts():
        own: list[Account] = []
        # A restart on as many ranks should keep its pace.
        alike = last and last.job.info.world_size == attempt.info.world_size
        earlier = lowest_levels(Unclaimed.all_of(last)) if last and alike else None
        detect = not doubts.of_two_jobs(attempt)
        windows = priced_windows(
            attempt, min_loss, overlap=True, detect=detect, whole_job=job, earlier=earlier
        )
        for evidence, priced in windows:
            own, last = with_window(own, evidence, priced), evidence
            if detect and not doubted and not any(account.established for account in own):
                doubted += doubts.doubts_about(evidence)
            warnings += [*evidence.checked.warnings, *_remarks(evidence, bool(priced))]
            new, model = slice(evidence.repeated, None), evidence.model
            times = (
                model.replayed,
                model.recorded_times(),
                baseline_times(model),
                evidence.ideal_times,
            )
            totals += [each[new].sum() * evidence.stands_for for each in times]
            paces.append(Pace(evidence.profile.steps[new], model.recorded_times()[new]))
            spent.update(_time_spent(evidence))
            tells_waiting &= evidence.checked.tells_waiting
        accounts = with_attempt(accounts, own)
    total, recorded, baseline, ideal = totals.tolist()
    return Reading(
        job=recording,
        min_loss=min_loss,
        accounts=[a for a in accounts if _matters(a, recording.info.steps, min_loss * total)],
        doubts=doubted or doubts.too_short(recording.info.steps),
        warnings=list(dict.fromkeys(warnings)),
        total_ns=total,
        recorded_ns=recorded,
        baseline_ns=baseline,
        ideal_ns=ideal,
        spent=dict(spent),
        pace=Pace(*(np.concatenate([getattr(p, name) for p in paces]) for name in ("steps", "ns"))),
        tells_waiting=tells_waiting and not barred,
    )


def _matters(account: Account, steps: int, least_ns: float) -> bool:
    """An episode or two that fill a window can still be nothing to a long job."""
    brief = account.episodic and account.affected_steps < fewest_steps(steps)
    return account.saved_ns > 0 and not (brief and account.saved_ns < least_ns)


def _time_spent(evidence: Evidence) -> dict[str, float]:
    profile, checked, new = evidence.profile, evidence.checked, slice(evidence.repeated, None)
    whole, own = _total(profile.step_ns[new]), _total(profile.own[new])
    spent = {_PART_NAMES[part]: max(_total(ns[new]), 0) for part, ns in profile.parts.items()}
    if checked.tells_waiting:
        waits = _total(evidence.waits[new])
        least = np.nan_to_num(evidence.least_wait[new]).clip(0)
        transfer = min(float(least.sum()) * len(evidence.every_rank), waits)
        spent |= {
            "waiting": waits - transfer,
            "transfer": transfer,
            UNMEASURED: whole - own - waits,
        }
    else:
        spent = {name: ns for name, ns in spent.items() if name != _PART_NAMES[Part.UNEXPLAINED]}
        spent[UNMEASURED] = whole - sum(spent.values())
    spent[UNMEASURED] = max(spent[UNMEASURED], 0) + whole * (evidence.stands_for - 1)
    return spent


def _total(matrix: Floats) -> float:
    total = float(matrix.sum())
    return total if total == total else float(np.nansum(matrix))


def _remarks(evidence: Evidence, priced: bool) -> list[str]:
    if not priced or isinstance(evidence.model, GraphModel):
        return []
    if evidence.job.files("collectives"):
        return ["Too few communications match to replay them, so costs assume one barrier a step."]
    if len(evidence.profile.workers.stages) > 1 and not isinstance(evidence.model, Calibrated):
        return [
            "Step totals do not show all that a pipeline's bubble hides, so the range of a cost is "
            "wide; a profiler trace of a few steps narrows it."
        ]
    return []
