"""Profiles a watched job at an alert, within a budget, and says what the profiles show."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from laggard.analysis.diagnosis.results import Diagnosis, Finding
from laggard.errors import LaggardError
from laggard.operations.recording import capture
from laggard.operations.recording.capture import Capture, Pending
from laggard.operations.watch.alerts import Condition
from laggard.units import ranks_named, size

_DAY_S = 86_400.0
_log = logging.getLogger("laggard")

# Diagnoses the job with a new capture. Returns the diagnosis and where its report is.
Explain = Callable[[Capture], tuple[Diagnosis, str]]


@dataclass(frozen=True)
class CaptureBudget:
    """Profiling slows a job for a few steps and fills its disk, so both are bounded."""

    per_day: int = 4
    # For all the captures in the job's folder, whoever asked for them.
    disk_bytes: int = 10 * 2**30
    steps: int = capture.DEFAULT_STEPS
    # Profiling can itself raise an alert, which must not ask for another profile.
    apart_s: float = 600.0


class CaptureLog(msgspec.Struct):
    pending: Pending | None = None
    # The Unix times of the last day's requests.
    asked_s: list[float] = []


def ask_within(budget: CaptureBudget, log: CaptureLog, folder: Path, now_s: float) -> str:
    """Asks for a capture if the budget allows. Returns what to add to the alert's message."""
    log.asked_s = [asked_s for asked_s in log.asked_s if now_s - asked_s < _DAY_S]
    if log.pending or (log.asked_s and now_s - log.asked_s[-1] < budget.apart_s):
        return ""
    if len(log.asked_s) >= budget.per_day:
        return (
            f"; not profiled, as the {budget.per_day} captures allowed in a day are used up "
            "(see --captures-per-day)"
        )
    try:
        stored = capture.stored_bytes(folder)
        if sum(stored) + max(stored, default=0) > budget.disk_bytes:
            return (
                f"; not profiled, as captures may take only {size(budget.disk_bytes)} of "
                "disk (see --capture-gib)"
            )
        log.pending = capture.ask(folder, budget.steps)
    except (LaggardError, OSError) as error:
        return f"; not profiled: {error}"
    log.asked_s.append(now_s)
    return "; profiling a few steps"


def collect(log: CaptureLog, folder: Path) -> Capture | None:
    """The capture that has arrived since the last look, if one has."""
    pending, log.pending = log.pending, None
    try:
        outcome = capture.check(folder, pending) if pending else None
    except (LaggardError, OSError) as error:
        _log.warning("the capture failed: %s", error)
        return None
    if isinstance(outcome, Pending):
        log.pending = outcome
        return None
    return outcome


def explained(taken: Capture, explain: Explain, trouble: Condition) -> tuple[Condition, str]:
    """What the profiles show, and the message's ending. `trouble` stands if they show nothing."""
    profile = f"the profile of steps {taken.first_step} to {taken.last_step}"
    try:
        diagnosis, report = explain(taken)
    except (LaggardError, OSError) as error:
        message = f"{profile} is in {taken.folder}, but was not diagnosed: {error}"
        return Condition(trouble.state, message, taken.last_step), ""
    ending = f"; report: {report}"
    ongoing = [f for f in diagnosis.findings if (f.last_step or 0) >= taken.first_step]
    if not (findings := ongoing or diagnosis.findings):
        return Condition(trouble.state, f"{profile} shows no culprit", taken.last_step), ending
    worst = findings[0]
    message = f"{profile} shows {summary(worst)}"
    return Condition(
        "straggling",
        message,
        taken.last_step,
        worst.ranks,
        worst.hosts,
        diagnosis.slowdown,
        diagnosis.lost_fraction,
    ), ending


def summary(finding: Finding) -> str:
    """The cause, where it is, the operator or line, and the cost."""
    text = f"a drill ({finding.cause})" if finding.drill else finding.cause
    if finding.ranks:
        text += f" on {ranks_named(finding.ranks)}"
    elif finding.stage is not None:
        text += f" in stage {finding.stage}"
    if finding.operators:
        text += f", in {finding.operators[0].name}"
    if finding.frames:
        frame = finding.frames[0]
        text += f", at {frame.function}" + (f" ({frame.file}:{frame.line})" if frame.file else "")
    if finding.lost_fraction is not None:
        text += f", costing {finding.lost_fraction:.0%} of the time"
    return text
