"""Fixes that a user asks `whatif` to try."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from laggard.analysis.diagnosis import causes
from laggard.analysis.diagnosis.results import DEFAULT_MIN_LOSS, Finding
from laggard.analysis.replay.findings import Traced, TracedWindow, traced_windows
from laggard.analysis.replay.model import Model, Saving
from laggard.analysis.replay.profile import Workers, row_medians
from laggard.errors import UsageError
from laggard.lake import StoredJob
from laggard.timeline.columns import Mask
from laggard.units import percent

_KINDS = ("rank", "host", "stage", "replica", "cause")
# A cause that the user names is fixed even where it costs too little to be a finding.
_ANY_LOSS = DEFAULT_MIN_LOSS / 6
# Fixes that gain less than this share of a finding's cost have not removed it.
_MOST = 0.8


@dataclass(frozen=True)
class Fix:
    kind: str
    value: str

    @classmethod
    def parse(cls, text: str) -> "Fix":
        kind, _, value = (part.strip() for part in text.partition("="))
        if kind not in _KINDS or not value:
            raise UsageError(
                f"cannot read the fix {text!r}; write KIND=VALUE, with a kind of "
                f"{', '.join(_KINDS)}"
            )
        names = sorted(cause.name for cause in causes.CAUSES)
        if kind == "cause" and value not in names:
            raise UsageError(f"{value!r} is not a cause; the causes are {', '.join(names)}")
        if kind not in ("host", "cause") and not (
            value.isascii() and value.isdigit() and len(value) < 10
        ):
            raise UsageError(f"cannot read the fix {text!r}; a {kind} is a whole number")
        return cls(kind, value if kind in ("host", "cause") else str(int(value)))

    def __str__(self) -> str:
        return f"{self.kind}={self.value}"


@dataclass(frozen=True)
class Fixed:
    """What the fixes gain together, with its range, as shares of the recorded time."""

    gain: float
    low: float
    high: float
    warnings: list[str]


def try_fixes(job: StoredJob, findings: Sequence[Finding], fixes: Sequence[Fix]) -> Fixed:
    """Replays the fixes together. A fix that removes a finding gains what the finding costs."""
    _check_present(job, fixes)
    removed = {index for index, found in enumerate(findings) if _removes(fixes, found)}
    unfound = _named(fixes, "cause") - {found.cause for found in findings}
    gains, total, cost, replayed = np.zeros(3), 0.0, 0.0, set[int | None]()
    for window in traced_windows(job, findings, _ANY_LOSS if unfound else DEFAULT_MIN_LOSS):
        if not window.of_history:
            break
        gone = [t for t in window.claims if t.finding in removed or t.claim.cause in unfound]
        spared = {rank for index in removed for rank in findings[index].ranks}
        gain = window.evidence.model.gain(_saving(window, gone, fixes, spared))
        gains += gain.total, gain.low, gain.high
        total += float(window.evidence.model.replayed.sum())
        cost += sum(traced.cost_ns for traced in gone if traced.finding in removed)
        replayed |= {traced.finding for traced in gone}
    gains /= max(total, 1)
    if len(removed & replayed) == 1 and cost > 0:
        gains *= (findings[min(removed & replayed)].lost_fraction or 0) * total / cost
    # Findings that only another recording shows cannot be replayed here, so their costs are added.
    gains += sum(findings[index].lost_fraction or 0 for index in removed - replayed)
    share, low, high = gains.tolist()
    return _with_doubts(Fixed(share, low, high, []), findings, removed, fixes)


def _with_doubts(
    fixed: Fixed, findings: Sequence[Finding], removed: set[int], fixes: Sequence[Fix]
) -> Fixed:
    """Widens the range to that of the removed findings, and warns of any that another hides."""
    low, high, warnings = fixed.low, fixed.high, []
    for index, found in enumerate(findings):
        if not (lost := found.lost_fraction):
            continue
        if index in removed and found.lost_fraction_range:
            least, most = (fixed.gain * end / lost for end in found.lost_fraction_range)
            low, high = min(low, least), max(high, most)
        touched = _named(fixes, "rank") & set(map(str, found.ranks))
        touched |= _named(fixes, "host") & set(found.hosts)
        if (touched or index in removed) and fixed.gain < _MOST * lost:
            warnings.append(
                f"The finding {found.cause} costs {percent(lost)}, but these fixes save less: "
                "another slow rank or another finding hides it. Fix them together."
            )
    return Fixed(fixed.gain, low, min(high, 1), warnings)


def _named(fixes: Sequence[Fix], kind: str) -> set[str]:
    return {fix.value for fix in fixes if fix.kind == kind}


def _removes(fixes: Sequence[Fix], finding: Finding) -> bool:
    ranks, hosts = set(map(str, finding.ranks)), set(finding.hosts)
    machines = ranks <= _named(fixes, "rank") or (hosts and hosts <= _named(fixes, "host"))
    return finding.cause in _named(fixes, "cause") or bool(ranks and machines)


def _saving(
    window: TracedWindow, gone: list[Traced], fixes: Sequence[Fix], spared: set[int]
) -> Saving:
    """Time that two fixes would both remove is removed once. `spared` ranks need no repair."""
    model, workers = window.evidence.model, window.evidence.profile.workers
    machines = _chosen(workers, fixes, "rank", "host") & ~np.isin(workers.rank, list(spared))
    savings = [model.ideal_saving(_chosen(workers, fixes, "stage", "replica"))]
    savings += [np.asarray(sum(traced.claim.saving for traced in gone))] if gone else []
    savings += [_repaired(model, machines)] if machines.any() else []
    removed = np.max(savings, axis=0)
    return np.asarray(np.where(removed > 0, removed, np.min(savings, axis=0)))


def _chosen(workers: Workers, fixes: Sequence[Fix], *kinds: str) -> Mask:
    chosen = np.zeros(len(workers.rank), np.bool_)
    for fix in fixes:
        if fix.kind in kinds:
            value = fix.value if fix.kind == "host" else int(fix.value)
            chosen |= np.asarray(getattr(workers, fix.kind)) == value
    return chosen


def _check_present(job: StoredJob, fixes: Sequence[Fix]) -> None:
    placements = [Workers.of(view) for view in (job, *job.attempts())]
    for fix in fixes:
        if fix.kind != "cause" and not any(_chosen(w, [fix], fix.kind).any() for w in placements):
            raise UsageError(f"job {job.id} has no recorded {fix.kind} {fix.value}")


def _repaired(model: Model, chosen: Mask) -> Saving:
    """Gives the chosen ranks their stage's median times; with no peer left, other stages'."""
    savings = []
    for part, spent in model.profile.parts.items():
        amounts = np.zeros_like(spent)
        for columns in model.profile.workers.stages.values():
            fixed, peers = columns[chosen[columns]], columns[~chosen[columns]]
            peers = peers if len(peers) else np.flatnonzero(~chosen)
            peers = peers if len(peers) else columns
            if len(fixed):
                amounts[:, fixed] = spent[:, fixed] - row_medians(spent[:, peers])[:, None]
        savings.append(model.saving(part, amounts))
    return np.asarray(sum(savings))
