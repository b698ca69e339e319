"""The only place that decides a verdict, and that makes the parts of an answer agree."""

from dataclasses import replace

import numpy as np

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.accounts import Account
from laggard.analysis.diagnosis.claims import with_place
from laggard.analysis.diagnosis.excess.shapes import Doubt
from laggard.analysis.diagnosis.extremes import Extremes
from laggard.analysis.diagnosis.hang import Stoppage
from laggard.analysis.diagnosis.readings import UNMEASURED, Pace, Reading
from laggard.analysis.diagnosis.results import Coverage, Diagnosis, Finding, Verdict
from laggard.analysis.replay.profile import median
from laggard.lake import StoredJob
from laggard.units import duration, percent, ranks_named

_NS_PER_HOUR = 3.6e12
_TO_COLLECT = {
    Doubt.FEW_STEPS: "So few steps cannot tell a fault from bad luck; record 10 or more.",
    Doubt.ONE_RANK: "Collect every rank, to see whether the others lose the same time.",
    Doubt.MISSING_RANKS: "The suspect may be waiting for a missing rank; collect every rank.",
    Doubt.FEW_FAST_RANKS: "Very few ranks are far faster than the rest. Either the rest are slow "
    "or those have less to do; profile a few steps with record_shapes=True to tell.",
    Doubt.MAY_BE_MORE_WORK: "All ranks compute for longer than they did. If the batch or the model "
    "did not grow, look at power limits and cooling; a tokens column would tell.",
    Doubt.HAPPENED_ONCE: "It happened once; record for longer to see whether it recurs.",
    Doubt.MAY_OVERLAP: "Profile a few steps to see whether the GPUs idle while input loads.",
    Doubt.UNMARKED_GAP: "Every rank idles at the start of a step, which may be loading or other "
    "work on the host; time the loader, as `laggard run` does.",
}
# These are measured, and are no straggler even if they are real.
_HARMLESS = (Doubt.HAPPENED_ONCE, Doubt.MAY_OVERLAP)


def conclude(
    job: StoredJob, reading: Reading | None, stoppage: Stoppage, extremes: Extremes
) -> Diagnosis:
    """`reading` is None for a job of which only a hang or a crash is known."""
    accounts = sorted(reading.accounts, key=lambda a: -a.saved_ns) if reading else []
    asides: list[str] = []
    if reading and (stoppage.finding or stoppage.crashed):
        accounts, asides = _without_jitter(accounts, reading)
    findings = [_finding(a, reading) for a in accounts if a.established] if reading else []
    suspects = [_suspect(a, reading) for a in accounts if not a.established] if reading else []
    if extremes.findings:
        # A log's own slow steps are the same loss, without a culprit.
        findings = extremes.findings + [each for each in findings if each.cause != "unknown"]
    suspects += extremes.suspects
    doubts = _doubts(reading) if reading else []
    verdict: Verdict = "inconclusive" if doubts or asides or not reading else "healthy"
    verdict = "hung" if stoppage.finding else "straggling" if findings else verdict
    warnings = [*job.info.warnings, *_missing_ranks(job)]
    if reading and (not reading.tells_waiting):
        warnings += _changes_of_pace(reading.pace)
    warnings += [*reading.warnings, *asides] if reading else []
    warnings += (
        stoppage.warnings + extremes.warnings + (doubts if verdict == "inconclusive" else [])
    )
    diagnosis = Diagnosis(
        job=job.id,
        verdict=verdict,
        slowdown=None,
        steps=job.info.steps,
        coverage=_coverage(job, warnings),
        findings=[stoppage.finding, *findings] if stoppage.finding else findings,
        suspects=suspects,
        failure=stoppage.failure,
        crashed=stoppage.crashed,
    )
    if reading:
        return _with_figures(diagnosis, reading, accounts)
    lost = min(sum(finding.lost_fraction or 0 for finding in findings), 0.99)
    return replace(diagnosis, lost_fraction=lost, slowdown=1 / (1 - lost)) if lost else diagnosis


def with_open_question(diagnosis: Diagnosis, suspects: list[Finding], why: str) -> Diagnosis:
    """Adds suspects from outside the job's own recordings, which keep it from being healthy."""
    found = replace(diagnosis, suspects=[*suspects, *diagnosis.suspects])
    if not suspects or found.verdict != "healthy":
        return found
    coverage = replace(found.coverage, warnings=[*found.coverage.warnings, why])
    return replace(
        found, verdict="inconclusive", slowdown=None, lost_fraction=None, coverage=coverage
    )


def _without_jitter(accounts: list[Account], reading: Reading) -> tuple[list[Account], list[str]]:
    """Jitter names nobody and does not explain why a job stopped, so there it is only a note."""
    lost_ns = sum(a.saved_ns for a in accounts if a.cause == "jitter" and a.established)
    share = percent(min(lost_ns / reading.total_ns, 1.0)) if reading.total_ns else "some"
    note = f"Before it stopped, the job lost {share} of its time to jitter, on no one rank."
    return [a for a in accounts if a.cause != "jitter"], [note] if lost_ns else []


def _doubts(reading: Reading) -> list[str]:
    """Healthy is earned: nothing that is left open may hide a straggler."""
    open_questions = (a.doubt for a in reading.accounts if a.doubt and a.doubt not in _HARMLESS)
    return reading.doubts or [_TO_COLLECT[doubt] for doubt in open_questions][:1]


def _with_figures(diagnosis: Diagnosis, reading: Reading, accounts: list[Account]) -> Diagnosis:
    whole, steps = sum(reading.spent.values()), len(reading.pace.steps)
    shares = {name: ns / whole for name, ns in reading.spent.items() if ns > 0} if whole else {}
    coverage = replace(
        diagnosis.coverage, unmeasured_fraction=shares.get(UNMEASURED, 0.0) if shares else None
    )
    diagnosis = replace(
        diagnosis,
        coverage=coverage,
        step_s=float(reading.pace.ns.mean()) / 1e9 if steps else None,
        time_shares=dict(sorted(shares.items(), key=lambda item: -item[1])),
    )
    lost = sum(finding.lost_fraction or 0 for finding in diagnosis.findings)
    if diagnosis.verdict == "inconclusive" or not reading.total_ns:
        return diagnosis
    if not min(reading.ideal_ns, reading.recorded_ns) > 0:
        return replace(diagnosis, lost_fraction=lost, slowdown=1 / (1 - lost) if lost else None)
    # The ideal job averages over time, so it keeps what slows all ranks at once.
    unseen = not reading.tells_waiting
    shared = sum(a.saved_ns for a in accounts if a.established and (a.job_wide or unseen))
    slowdown = max(
        reading.baseline_ns / reading.ideal_ns, 1 / max(1 - shared / reading.total_ns, 1e-9)
    )
    if slowdown < 1 + thresholds.EXPLAINS * lost:
        # It also keeps what slows most ranks, and a straggling job is not 1.00x.
        slowdown = 1 / max(1 - lost, 1e-9)
    error = abs(reading.baseline_ns / reading.recorded_ns - 1)
    if error > thresholds.POOR_REPLAY:
        warning = f"The replay is {error:.0%} off the recorded time, so costs are rough."
        coverage = replace(coverage, warnings=[*coverage.warnings, warning])
    return replace(
        diagnosis, slowdown=slowdown, replay_error=error, lost_fraction=lost, coverage=coverage
    )


def _finding(account: Account, reading: Reading) -> Finding:
    total = reading.total_ns
    saved, low, high = (min(ns / total, 1.0) if total else None for ns in account.cost)
    hours = account.saved_ns * reading.job.info.world_size / _NS_PER_HOUR
    gpus = reading.job.info.gpus_per_rank
    everyone = len(account.involved) == reading.job.info.ranks_seen
    return Finding(
        cause=account.cause,
        ranks=list(account.ranks),
        hosts=list(account.hosts),
        stage=account.stage,
        pattern=account.pattern,
        first_step=account.first_step,
        last_step=account.last_step,
        lost_fraction=saved,
        lost_gpu_hours=hours if total else None,
        evidence=list(account.evidence),
        sql=account.sql,
        action=with_place(account.advice, account.ranks or account.involved, account.hosts, gpus),
        confidence=account.confidence,
        lost_fraction_range=None if low is None or high is None else [low, high],
        operators=list(account.operators),
        frames=list(account.frames),
        involved_ranks=[] if everyone or account.ranks else list(account.involved),
    )


def _suspect(account: Account, reading: Reading) -> Finding:
    """Nothing is done to a machine on a suspicion."""
    finding = replace(_finding(account, reading), confidence="likely")
    if account.doubt is None or account.first_step is None:
        return finding
    # What to do about time that all ranks lose harms no machine, so it can stay.
    stays = account.doubt is Doubt.ONE_RANK and not account.ranks
    return replace(finding, action=_TO_COLLECT[account.doubt] + f" {finding.action}" * stays)


def _missing_ranks(job: StoredJob) -> list[str]:
    missing = job.info.missing_ranks
    if not missing or not job.info.steps:
        return []
    whole = len(missing) + job.info.ranks_seen
    return [f"Missing {len(missing):,} of {whole:,} ranks: {ranks_named(missing)}."]


def _changes_of_pace(pace: Pace) -> list[str]:
    """What step times can show even where they name nobody."""
    from laggard.analysis.series.change_points import find_change_points

    steps, times = pace.steps, pace.ns
    if len(steps) < thresholds.FEWEST_STEPS:
        return []
    usual, warnings, factor = median(times), [], 1 + thresholds.BURST
    if (slow := times > factor * usual).any():
        worst = int(np.nanargmax(times))
        warnings.append(
            f"{slow.sum():,} of {len(steps):,} steps took over {factor} times the usual "
            f"{duration(usual)}; the slowest is step {steps[worst]}, at {duration(times[worst])}."
        )
    if changes := find_change_points(times):
        before, after = (duration(median(part)) for part in np.split(times, changes)[-2:])
        warnings.append(
            f"At step {steps[changes[-1]]} the step time went from {before} to {after}."
        )
    return warnings


def _coverage(job: StoredJob, warnings: list[str]) -> Coverage:
    traces = job.recording("trace") or job
    scatter = traces.read("ranks", ["clock_uncertainty_ns"])["clock_uncertainty_ns"].drop_nulls()
    return Coverage(
        ranks_seen=job.info.ranks_seen,
        missing_ranks=list(job.info.missing_ranks),
        warnings=list(dict.fromkeys(warnings)),
        world_size=job.info.world_size,
        clock_uncertainty_ns=int(scatter.to_numpy().max()) if len(scatter) else None,
    )
