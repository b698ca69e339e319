"""Prices suspicions by replay, and gathers those of all windows into findings."""

from dataclasses import dataclass, field, replace

import numpy as np

from laggard.analysis.causes import DETECTORS
from laggard.analysis.causes.actions import hosts_of
from laggard.analysis.causes.case import Case, Suspicion
from laggard.analysis.causes.statistics import fewest_steps
from laggard.analysis.results import Finding, Pattern
from laggard.lake.info import JobInfo
from laggard.timeline.columns import Floats, Mask

_NS_PER_HOUR = 3.6e12

Key = tuple[str, tuple[int, ...], int | None, str]


@dataclass(frozen=True)
class Priced:
    suspicion: Suspicion
    # For each step, the time that fixing it saves.
    saved: Floats
    # The same, were it the only thing wrong. That decides whether it is worth reporting.
    saved_alone: Floats


def investigate(case: Case) -> list[Priced]:
    """The suspicions of one window that cost at least `min_loss` of the steps they span."""
    suspicions = _merged([found for detect in DETECTORS for found in detect(case)])
    priced = _price(case, suspicions)
    kept = [found.suspicion for found in priced if _costs_enough(case, found)]
    return priced if len(kept) == len(priced) else _price(case, kept)


def _key(suspicion: Suspicion) -> Key:
    # One rank's lasting slowness and its spikes are one matter.
    subject = "" if suspicion.ranks else suspicion.subject
    stage = None if suspicion.ranks else suspicion.stage
    return suspicion.cause, suspicion.ranks, stage, subject


def _merged(suspicions: list[Suspicion]) -> list[Suspicion]:
    merged: dict[Key, Suspicion] = {}
    for new in suspicions:
        if old := merged.get(_key(new)):
            evidence = list(dict.fromkeys(old.evidence + new.evidence))
            new = replace(
                old,
                saving=old.saving + new.saving,
                affected=old.affected | new.affected,
                evidence=evidence,
            )
        merged[_key(new)] = new
    return list(merged.values())


def _price(case: Case, suspicions: list[Suspicion]) -> list[Priced]:
    """Each is priced by fixing it in the recorded job. Where they hide each other, they share."""
    model = case.model
    gains = [model.replayed - model.step_times(found.saving) for found in suspicions]
    if len(suspicions) < 2:
        return [Priced(found, gain, gain) for found, gain in zip(suspicions, gains, strict=True)]
    everything = np.asarray(sum(found.saving for found in suspicions))
    repaired = model.step_times(everything)
    alone = [model.step_times(everything - found.saving) - repaired for found in suspicions]
    own, solitary = (np.maximum(np.sum(times, axis=1), 0) for times in (gains, alone))
    joint = float((model.replayed - repaired).sum())
    hidden = np.maximum(solitary - own, 0)
    if own.sum() > max(joint, 0):
        gains = [gain * max(joint, 0) / own.sum() for gain in gains]
    elif (own < solitary / 2).any():
        shares = np.minimum((joint - own.sum()) / hidden.sum(), 1.0)
        gains = [
            gain + shares * (lone - gain) * (more > 0)
            for gain, lone, more in zip(gains, alone, hidden, strict=True)
        ]
    return [Priced(*each) for each in zip(suspicions, gains, alone, strict=True)]


def _costs_enough(case: Case, found: Priced) -> bool:
    span = _judged_steps(found.suspicion)
    saved = max(
        found.saved.sum(), found.saved_alone.sum() if _can_be_hidden(found.suspicion) else 0
    )
    return bool(saved > 0 and saved >= case.min_loss * case.model.replayed[span].sum())


def _can_be_hidden(suspicion: Suspicion) -> bool:
    """Jitter always surfaces once everything else is fixed, which makes it no finding."""
    return suspicion.cause != "jitter"


def _judged_steps(suspicion: Suspicion) -> Mask:
    affected = suspicion.affected
    if not suspicion.episodic:
        return affected
    rows = np.flatnonzero(affected)
    episodes = 1 + int(np.count_nonzero(np.diff(rows) > 1))
    if episodes < 3:
        return np.ones_like(affected)
    # Each episode is spread over the quiet steps that follow it.
    reach = (rows[-1] - rows[0]) // (episodes - 1)
    index = np.arange(len(affected))
    return np.asarray(
        (index >= min(rows[0], len(affected) - 1 - reach - rows[-1] + rows[0]))
        & (index <= rows[-1] + reach)
    )


@dataclass
class _Account:
    """One cause, over all the windows it appears in."""

    costliest: Suspicion
    hosts: list[str]
    first_step: int
    last_step: int = 0
    most_ns: float = 0.0
    saved_ns: float = 0.0
    affected_steps: int = 0
    reaches_the_end: bool = False


@dataclass
class Ledger:
    """Adds up the windows of a job."""

    total_ns: float = 0.0
    accounts: dict[Key, _Account] = field(default_factory=dict)

    def add(self, case: Case, priced: list[Priced], repeated: int) -> None:
        self.total_ns += float(case.model.replayed[repeated:].sum())
        for account in self.accounts.values():
            account.reaches_the_end = False
        for found in priced:
            suspicion = found.suspicion
            first, last = case.span(suspicion.affected)
            known = self.accounts.get(_key(suspicion))
            counted = repeated if known and known.last_step >= first else 0
            account = known or _Account(suspicion, hosts_of(case, suspicion.ranks), first)
            saved = float(found.saved[counted:].sum())
            if saved > account.most_ns:
                account.costliest, account.most_ns = suspicion, saved
            account.last_step = max(last, account.last_step)
            account.saved_ns += saved
            account.affected_steps += int(suspicion.affected[counted:].sum())
            account.reaches_the_end = _reaches_the_end(case, suspicion)
            self.accounts[_key(suspicion)] = account

    def findings(self, info: JobInfo, min_loss: float) -> list[Finding]:
        kept = [a for a in self.accounts.values() if self._matters(a, info, min_loss)]
        return [self._finding(a, info) for a in sorted(kept, key=lambda a: -a.saved_ns)]

    def _matters(self, account: _Account, info: JobInfo, min_loss: float) -> bool:
        """An episode or two that fill a window can still be nothing to a long job."""
        brief = account.costliest.episodic and account.affected_steps < fewest_steps(info.steps)
        return account.saved_ns > 0 and not (brief and account.saved_ns < min_loss * self.total_ns)

    def _finding(self, account: _Account, info: JobInfo) -> Finding:
        suspicion = account.costliest
        lasting = account.reaches_the_end and not suspicion.episodic
        pattern: Pattern = (
            "rotating" if suspicion.rotating else "persistent" if lasting else "transient"
        )
        return Finding(
            cause=suspicion.cause,
            ranks=list(suspicion.ranks),
            hosts=account.hosts,
            stage=suspicion.stage,
            pattern=pattern,
            first_step=account.first_step,
            last_step=account.last_step,
            lost_fraction=account.saved_ns / self.total_ns,
            lost_gpu_hours=account.saved_ns * info.world_size / _NS_PER_HOUR,
            evidence=suspicion.evidence,
            sql=suspicion.sql,
            action=suspicion.action,
        )


def _reaches_the_end(case: Case, suspicion: Suspicion) -> bool:
    """Whether it lasts as long as its ranks were recorded, give or take a lucky step or two."""
    columns = case.profile.workers.rank.searchsorted(suspicion.ranks) if suspicion.ranks else [0]
    recorded = ~np.isnan(case.profile.own[:, columns]).all(axis=1) | (not suspicion.ranks)
    rows = np.flatnonzero(suspicion.affected)
    return int(recorded[rows[-1] + 1 :].sum()) <= min(len(rows) // 10, 5)
