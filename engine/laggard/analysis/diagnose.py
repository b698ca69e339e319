"""The verdict on a stored job."""

from dataclasses import dataclass, field, replace

import numpy as np

from laggard.analysis import sufficiency
from laggard.analysis.causes.case import Case
from laggard.analysis.pricing import Ledger, investigate
from laggard.analysis.replay.barrier import BarrierModel
from laggard.analysis.replay.profile import row_medians
from laggard.analysis.replay.windows import Window, windows
from laggard.analysis.results import DEFAULT_MIN_LOSS, Coverage, Diagnosis, Finding, Verdict
from laggard.analysis.whatif import baseline_times
from laggard.errors import UsageError
from laggard.lake import StoredJob

# Past this, the replay has missed something and its prices deserve a warning.
_POOR_REPLAY = 0.05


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


def diagnose(job: StoredJob, min_loss: float = DEFAULT_MIN_LOSS) -> Diagnosis:
    if not 0 <= min_loss < 1:
        raise UsageError(
            f"the least loss is a fraction from 0 up to 1, such as 0.03, not {min_loss}"
        )
    if job.info.source == "flight_recorder":
        from laggard.analysis.hang import diagnose_hang

        return diagnose_hang(job)
    if job.info.source == "inspector":
        from laggard.analysis.collective_waits import diagnose_waits

        return diagnose_waits(job, min_loss)
    return _diagnose_steps(job, min_loss)


def _diagnose_steps(job: StoredJob, min_loss: float) -> Diagnosis:
    info, limits = job.info, sufficiency.assess(job)
    ledger, totals, baselines = Ledger(), _Totals(), dict[object, float]()
    for window in windows(job, overlap=True) if info.steps else ():
        _add_totals(totals, window, bool(info.missing_ranks))
        if not limits.to_say_nothing:
            case = Case(job, window.model, min_loss, baselines, totals.doubts, totals.remarks)
            ledger.add(case, investigate(case), window.repeated)
    findings = ledger.findings(info, min_loss)
    warnings = [*info.warnings, *limits.to_say_nothing, *totals.remarks.values()]
    if not limits.sees_work:
        findings = [
            f
            for f in findings
            if f.ranks or f.cause not in ("unknown", "jitter", "stage_imbalance")
        ]
    if not limits.sees_work or info.ranks_seen < 2:
        warnings += _slow_step_warnings(job)
    findings = [_on_known_hosts(job, finding) for finding in findings]

    waits_unseen = (
        "comm_ns" not in info.measured or totals.least_blocked >= min_loss * totals.recorded
    )
    hidden = bool(info.missing_ranks) and waits_unseen and not any(f.ranks for f in findings)
    if info.missing_ranks:
        warnings.append(sufficiency.missing_rank_warning(job, hidden))
    open_questions = [] if findings else [*limits.not_to_clear, *dict.fromkeys(totals.doubts)]
    verdict: Verdict = "straggling" if findings else "healthy"
    if not findings and (limits.to_say_nothing or open_questions or hidden):
        verdict = "inconclusive"
    error = abs(totals.replayed / totals.recorded - 1) if totals.recorded else None
    judged = verdict != "inconclusive" and totals.ideal > 0
    if judged:
        warnings += _replay_warnings(job, totals, error)
    return Diagnosis(
        job=job.id,
        verdict=verdict,
        slowdown=totals.replayed / totals.ideal if judged else None,
        steps=info.steps,
        coverage=_coverage(job, warnings + open_questions),
        findings=findings,
        step_s=totals.recorded / info.steps / 1e9 if info.steps else None,
        replay_error=error if judged else None,
    )


def _add_totals(totals: _Totals, window: Window, ranks_missing: bool) -> None:
    model, new = window.model, slice(window.repeated, None)
    totals.recorded += float(model.recorded_times()[new].sum())
    totals.replayed += float(baseline_times(model)[new].sum())
    totals.ideal += float(model.ideal_times()[new].sum())
    totals.by_graph = not isinstance(model, BarrierModel)
    if ranks_missing:
        blocked = model.profile.step_ns[new] - model.profile.own[new]
        totals.least_blocked += float(np.nansum(np.fmin.reduce(blocked, axis=1)))


def _slow_step_warnings(job: StoredJob) -> list[str]:
    """What step times can show even where they name nobody."""
    from laggard.analysis.change_points import find_change_points
    from laggard.analysis.step_matrix import read_steps
    from laggard.wording import span_of_time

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
            f"{span_of_time(usual)}; "
            f"the slowest is step {steps[worst]}, at {span_of_time(times[worst])}."
        )
    if changes := find_change_points(times):
        before, after = np.split(times, changes)[-2:]
        warnings.append(
            f"At step {steps[changes[-1]]} the step time went from "
            f"{span_of_time(float(np.nanmedian(before)))} "
            f"to {span_of_time(float(np.nanmedian(after)))}."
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
    if not totals.by_graph and job.info.source != "step_table":
        warnings.append("No dependency graph could be built, so costs assume one barrier a step.")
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
