"""Prices suspicions by replay, and gathers those of all windows into findings."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from laggard.analysis.causes import DETECTORS
from laggard.analysis.causes.actions import action_for, hosts_of
from laggard.analysis.causes.case import Case, Suspicion
from laggard.analysis.causes.statistics import fewest_steps
from laggard.analysis.diagnosis.results import Finding, Pattern
from laggard.analysis.replay.profile import median
from laggard.lake.info import JobInfo
from laggard.timeline.columns import Floats, Mask

_NS_PER_HOUR = 3.6e12
_SAME_STEPS = 0.6
_MOST_EVIDENCE = 9

Key = tuple[str, tuple[int, ...], int | None, str]


@dataclass(frozen=True)
class Priced:
    suspicion: Suspicion
    # For each step, the time that fixing it saves.
    saved: Floats


def investigate(case: Case) -> list[Priced]:
    """The suspicions of one window that cost at least `min_loss` of the steps they span."""
    suspicions = _merged(
        case, [found for detect in DETECTORS for found in detect(case)], _one_matter
    )
    gains, alone = _gains(case, suspicions), _gains_alone(case, suspicions)
    kept = [
        found
        for found, gain, lone in zip(suspicions, gains, alone, strict=True)
        if _costs_enough(case, found, gain)
        or (_definite(found) and _costs_enough(case, found, lone))
    ]
    kept = _merged(case, kept, _accomplices)
    return _price(case, kept, gains if len(kept) == len(suspicions) else _gains(case, kept))


def _definite(suspicion: Suspicion) -> bool:
    """Some noise always surfaces once everything else is fixed, which makes it no finding."""
    return bool(suspicion.ranks) or suspicion.cause not in ("jitter", "host_stall", "unknown")


def _key(suspicion: Suspicion) -> Key:
    if suspicion.ranks:
        return suspicion.cause, suspicion.ranks, None, ""
    return suspicion.cause, (), suspicion.stage, suspicion.subject


def _one_matter(one: Suspicion, other: Suspicion) -> bool:
    """As a rank's lasting slowness and its spikes are."""
    same_ranks = one.cause == other.cause and not set(one.ranks).isdisjoint(other.ranks)
    return same_ranks or _key(one) == _key(other)


def _accomplices(one: Suspicion, other: Suspicion) -> bool:
    """Ranks that are slow for one reason over the same steps hide each other."""
    first, last = np.transpose([np.flatnonzero(s.affected)[[0, -1]] for s in (one, other)])
    shared = (last.min() - first.max() + 1) / (last.max() - first.min() + 1)
    return bool(one.ranks and other.ranks and one.cause == other.cause and shared >= _SAME_STEPS)


def _merged(
    case: Case, suspicions: list[Suspicion], belong_together: Callable[[Suspicion, Suspicion], bool]
) -> list[Suspicion]:
    merged: list[Suspicion] = []
    for new in suspicions:
        for old in [old for old in merged if belong_together(old, new)]:
            merged = [other for other in merged if other is not old]
            new = _together(case, old, new)
        merged.append(new)
    return merged


def _together(case: Case, old: Suspicion, new: Suspicion) -> Suspicion:
    ranks, one_stage = tuple(sorted({*old.ranks, *new.ranks})), old.stage == new.stage
    return replace(
        old,
        saving=old.saving + new.saving,
        affected=old.affected | new.affected,
        ranks=ranks,
        stage=old.stage if one_stage else None,
        episodic=old.episodic and new.episodic,
        evidence=list(dict.fromkeys(old.evidence + new.evidence))[:_MOST_EVIDENCE],
        sql=old.sql if one_stage else f"({old.sql}) UNION ALL BY NAME ({new.sql})",
        action=action_for(case, old.cause, ranks) if ranks else old.action,
    )


def _gains(case: Case, suspicions: list[Suspicion]) -> list[Floats]:
    """What fixing each one saves in the recorded job, step by step."""
    return [case.model.replayed - case.model.step_times(found.saving) for found in suspicions]


def _gains_alone(case: Case, suspicions: list[Suspicion]) -> list[Floats]:
    """What each would cost if it were the only thing wrong."""
    if len(suspicions) < 2:
        return [np.zeros(len(case.profile.steps)) for _ in suspicions]
    everything = np.asarray(sum(found.saving for found in suspicions))
    repaired = case.model.step_times(everything)
    return [case.model.step_times(everything - found.saving) - repaired for found in suspicions]


def _price(case: Case, suspicions: list[Suspicion], gains: list[Floats]) -> list[Priced]:
    """Together, findings never cost more than fixing them all would save."""
    if len(suspicions) < 2:
        return [Priced(*each) for each in zip(suspicions, gains, strict=True)]
    model = case.model
    joint = model.replayed - model.step_times(np.asarray(sum(s.saving for s in suspicions)))
    claimed = sum(max(float(gain.sum()), 0) for gain in gains)
    if claimed > joint.sum():
        scale = max(float(joint.sum()), 0) / max(claimed, 1)
        return [Priced(found, gain * scale) for found, gain in zip(suspicions, gains, strict=True)]
    hidden = [not _costs_enough(case, *each) for each in zip(suspicions, gains, strict=True)]
    alone = _gains_alone(case, suspicions) if any(hidden) else gains
    weights = np.maximum(np.sum(alone, axis=1), 1) * hidden
    unclaimed = joint - np.sum(gains, axis=0)
    return [
        _behind_another(case, found, gain, unclaimed * weight / weights.sum())
        if weight
        else Priced(found, gain)
        for found, gain, weight in zip(suspicions, gains, weights, strict=True)
    ]


def _behind_another(case: Case, found: Suspicion, gain: Floats, share: Floats) -> Priced:
    alone = max(float(gain.sum() / case.model.replayed.sum()), 0)
    note = (
        f"Another finding hides it: fixed alone it saves {alone:.1%}, and the cost given needs "
        "both fixed."
    )
    return Priced(replace(found, evidence=[*found.evidence, note]), gain + share)


def _costs_enough(case: Case, found: Suspicion, gain: Floats) -> bool:
    spanned = case.model.replayed[_judged_steps(found)].sum()
    return bool(gain.sum() > 0 and gain.sum() >= case.min_loss * spanned)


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
            saved = float(_with_unrecorded_steps(case, found)[counted:].sum())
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


def _unrecorded(case: Case, ranks: tuple[int, ...]) -> Mask:
    """The steps that lack all of these ranks; none if no rank is given."""
    own = case.profile.own[:, case.profile.workers.rank.searchsorted(ranks)]
    return np.asarray(np.isnan(own).all(axis=1) & bool(ranks))


def _with_unrecorded_steps(case: Case, found: Priced) -> Floats:
    """Where a lasting culprit has no record, it costs as usual if its peers wait as usual."""
    suspicion = found.suspicion
    absent = _unrecorded(case, suspicion.ranks)
    seen = suspicion.affected & ~absent
    if suspicion.episodic or not absent.any() or not seen.any():
        return found.saved
    waited = np.nan_to_num(case.least_blocked - median(case.least_blocked[seen]))
    guess = np.clip(waited, 0, max(median(found.saved[seen]), 0))
    return np.where(absent, np.maximum(guess, found.saved), found.saved)


def _reaches_the_end(case: Case, suspicion: Suspicion) -> bool:
    """Whether it lasts as long as its ranks were recorded, give or take a lucky step or two."""
    recorded = ~_unrecorded(case, suspicion.ranks)
    rows = np.flatnonzero(suspicion.affected)
    return int(recorded[rows[-1] + 1 :].sum()) <= min(len(rows) // 10, 5)
