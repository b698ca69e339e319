"""The verdict on a stored job."""

from dataclasses import dataclass, field, replace

import numpy as np

from laggard.analysis import sufficiency
from laggard.analysis.causes.case import Case
from laggard.analysis.causes.doubts import doubts_about
from laggard.analysis.diagnosis.results import (
    DEFAULT_MIN_LOSS,
    Coverage,
    Diagnosis,
    Finding,
    Verdict,
)
from laggard.analysis.pricing import Ledger, investigate
from laggard.analysis.replay.barrier import BarrierModel
from laggard.analysis.replay.profile import row_medians
from laggard.analysis.replay.whatif import baseline_times
from laggard.analysis.replay.windows import windows
from laggard.errors import UsageError
from laggard.lake import StoredJob

# Past this, the replay has missed something and its prices deserve a warning.
_POOR_REPLAY = 0.05
_NOTABLY_UNLISTED = 0.2
# Step times that hold the waiting cannot show these.
_NEED_WORK = ("unknown", "jitter", "stage_imbalance")
_JOB_WIDE = ("network", "checkpoint", "data_loading", "gc_pause", "host_stall", "unknown")


@dataclass
class _Totals:
    recorded: float = 0.0
    replayed: float = 0.0
    ideal: float = 0.0
    # What even the rank that waited least spent in communication.
    least_blocked: float = 0.0
    doubts: list[str] = field(default_factory=list)
    remarks: dict[str, str] = field(default_factory=dict)
    by_graph: bool = True
    pipelined: bool = False
    any_wait: bool = False


def diagnose(job: StoredJob, min_loss: float = DEFAULT_MIN_LOSS) -> Diagnosis:
    if not 0 <= min_loss < 1:
        raise UsageError(
            f"the least loss is a fraction from 0 up to 1, such as 0.03, not {min_loss}"
        )
    kinds = ("trace", "op_log", "step_table", "flight_recorder", "inspector", "training_log")
    job = next(filter(None, map(job.recording, kinds)), job)
    if job.info.source == "flight_recorder":
        from laggard.analysis.diagnosis.hang.dumps import diagnose_hang

        return diagnose_hang(job)
    if job.info.source == "inspector":
        from laggard.analysis.collective_waits import diagnose_waits

        return diagnose_waits(job, min_loss)
    return _diagnose_steps(job, min_loss)


def _diagnose_steps(job: StoredJob, min_loss: float) -> Diagnosis:
    info, limits = job.info, sufficiency.assess(job)
    totals, findings = _analyse(job, min_loss, detect=not limits.to_say_nothing)
    warnings = [*info.warnings, *limits.to_say_nothing, *totals.remarks.values()]
    if not limits.sees_work:
        findings = [f for f in findings if f.ranks or f.cause not in _NEED_WORK]
    if not limits.sees_work or info.ranks_seen < 2:
        warnings += _slow_step_warnings(job)

    waits_unseen = "comm_ns" not in info.measured
    unlisted = totals.least_blocked / max(totals.recorded, 1)
    if waits_unseen and limits.sees_work and unlisted >= _NOTABLY_UNLISTED and not findings:
        warnings.append(
            f"{unlisted:.0%} of a step is in no recorded part; a straggler could hide there."
        )
    if findings and not totals.by_graph and totals.pipelined:
        warnings.append(
            "Step totals do not show what a pipeline's bubble hides, so costs may be off by a "
            "factor of two or more; a profiler trace of a few steps prices them better."
        )
    may_wait = waits_unseen or totals.least_blocked >= min_loss * totals.recorded
    hidden = bool(info.missing_ranks) and may_wait and not any(f.ranks for f in findings)
    if info.missing_ranks:
        warnings.append(sufficiency.missing_rank_warning(job, hidden))
    doubts = limits.not_to_clear or totals.doubts[:1]
    if not (waits_unseen or totals.any_wait or doubts or "compute_ns" in info.measured):
        doubts = ["No rank ever waits, so its step times must hold the waiting; check wait_time."]
    doubts = [] if findings or limits.to_say_nothing else doubts
    verdict: Verdict = "straggling" if findings else "healthy"
    if not findings and (limits.to_say_nothing or doubts or hidden):
        verdict = "inconclusive"
    judged = verdict != "inconclusive" and min(totals.ideal, totals.recorded) > 0
    error = abs(totals.replayed / totals.recorded - 1) if judged else None
    return Diagnosis(
        job=job.id,
        verdict=verdict,
        slowdown=_slowdown(totals, findings) if judged else None,
        steps=info.steps,
        coverage=_coverage(job, warnings + doubts + _replay_warnings(job, totals, error)),
        findings=[_on_known_hosts(job, finding) for finding in findings],
        step_s=totals.recorded / info.steps / 1e9 if info.steps else None,
        replay_error=error,
    )


def _analyse(job: StoredJob, min_loss: float, *, detect: bool) -> tuple[_Totals, list[Finding]]:
    ledger, totals, baselines = Ledger(), _Totals(), dict[object, float]()
    for window in windows(job, overlap=True) if job.info.steps else ():
        case = Case(job, window.model, min_loss, baselines, totals.doubts, totals.remarks)
        _add_totals(totals, case, slice(window.repeated, None))
        if detect:
            ledger.add(case, investigate(case), window.repeated)
            totals.doubts += [] if ledger.accounts or totals.doubts else doubts_about(case)
    return totals, ledger.findings(job.info, min_loss)


def _add_totals(totals: _Totals, case: Case, new: slice) -> None:
    model = case.model
    totals.recorded += float(model.recorded_times()[new].sum())
    totals.replayed += float(baseline_times(model)[new].sum())
    totals.ideal += float(case.ideal_times[new].sum())
    totals.by_graph = not isinstance(model, BarrierModel)
    totals.pipelined = len(model.profile.workers.stages) > 1
    totals.any_wait = totals.any_wait or bool((model.profile.step_ns > model.profile.own).any())
    if case.job.info.missing_ranks or "comm_ns" not in case.job.info.measured:
        totals.least_blocked += float(np.nansum(case.least_blocked[new]))


def _slowdown(totals: _Totals, findings: list[Finding]) -> float:
    """The ideal job averages over time, so it keeps what slows all ranks at once. This does not."""
    shared = sum(f.lost_fraction or 0 for f in findings if not f.ranks and f.cause in _JOB_WIDE)
    return max(totals.replayed / totals.ideal, 1 / max(1 - shared, 1e-9))


def _slow_step_warnings(job: StoredJob) -> list[str]:
    """What step times can show even where they name nobody."""
    from laggard.analysis.series.change_points import find_change_points
    from laggard.analysis.step_matrix import read_steps
    from laggard.units import duration

    chunks = [
        (chunk.steps, row_medians(chunk.values["step_ns"]))
        for chunk in read_steps(job, ["step_ns"])
    ]
    if sum(len(steps) for steps, _ in chunks) < 3:
        return []
    steps, times = (np.concatenate(side) for side in zip(*chunks, strict=True))
    usual, warnings = float(np.nanmedian(times)), []
    if (slow := times > 1.25 * usual).any():
        worst = int(np.nanargmax(times))
        warnings.append(
            f"{slow.sum():,} of {len(steps):,} steps took over 1.25 times the usual "
            f"{duration(usual)}; "
            f"the slowest is step {steps[worst]}, at {duration(times[worst])}."
        )
    if changes := find_change_points(times):
        before, after = np.split(times, changes)[-2:]
        warnings.append(
            f"At step {steps[changes[-1]]} the step time went from "
            f"{duration(float(np.nanmedian(before)))} "
            f"to {duration(float(np.nanmedian(after)))}."
        )
    return warnings


def _on_known_hosts(job: StoredJob, finding: Finding) -> Finding:
    """A rank that moved is on record with its latest host, which did not run the earlier steps."""
    moved = job.notes.get("host_since_step", {})
    since = max((moved.get(str(rank), -1) for rank in finding.ranks), default=-1)
    if finding.last_step is None or finding.last_step >= since:
        return finding
    note = f"It has run on another host since step {since}, and has not been slow there."
    return replace(
        finding,
        hosts=[],
        evidence=[*finding.evidence, note],
        action="Check the host that it ran on before that step.",
    )


def _replay_warnings(job: StoredJob, totals: _Totals, error: float | None) -> list[str]:
    warnings = []
    if error is not None and not totals.by_graph and job.info.source != "step_table":
        warnings.append(
            "Too few communications match to replay them, so costs assume one barrier a step."
        )
    if error is not None and error > _POOR_REPLAY:
        warnings.append(f"The replay is {error:.0%} off the recorded time, so costs are rough.")
    return warnings


def _coverage(job: StoredJob, warnings: list[str]) -> Coverage:
    uncertainty = job.read("ranks", ["clock_uncertainty_ns"])["clock_uncertainty_ns"].drop_nulls()
    return Coverage(
        ranks_seen=job.info.ranks_seen,
        missing_ranks=list(job.info.missing_ranks),
        warnings=warnings,
        world_size=job.info.world_size,
        clock_uncertainty_ns=int(uncertainty.to_numpy().max()) if len(uncertainty) else None,
    )
