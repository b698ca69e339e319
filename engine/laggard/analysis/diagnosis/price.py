"""Prices claims by replay, and keeps those that cost enough."""

from dataclasses import dataclass, replace

import numpy as np

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.causes import cause_named
from laggard.analysis.diagnosis.claims import Claim, merged, slow_together
from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.diagnosis.layout import follows_the_layout, share_saved_by_evening
from laggard.analysis.replay.model import Gain
from laggard.analysis.replay.profile import median
from laggard.timeline.columns import Mask


@dataclass(frozen=True)
class Priced:
    claim: Claim
    gain: Gain
    # If another finding hides it, the share of the time that fixing it alone saves.
    alone: float | None = None


def price(evidence: Evidence, claims: list[Claim]) -> list[Priced]:
    """The claims that cost `min_loss` of the steps they span. Suspects are priced apart."""
    suspects = merged([claim for claim in claims if not claim.established], slow_together)
    priced = _findings(evidence, [claim for claim in claims if claim.established])
    for claim in suspects:
        if _costs_enough(evidence, claim, gain := evidence.model.gain(claim.saving)):
            priced.append(Priced(claim, gain))
    return [replace(each, gain=_with_its_errors(evidence, each)) for each in priced]


def _findings(evidence: Evidence, claims: list[Claim]) -> list[Priced]:
    """Together, findings never cost more than fixing them all would save."""
    claims = merged(claims, _equally_slow_together)
    gains = [evidence.model.gain(claim.saving) for claim in claims]
    kept = merged(_worth_reporting(evidence, claims, gains), slow_together)
    if len(kept) != len(claims):
        gains = [evidence.model.gain(claim.saving) for claim in kept]
    priced = [Priced(*each) for each in zip(kept, gains, strict=True)]
    if len(kept) < 2:
        return priced
    joint = evidence.model.gain(np.asarray(sum(claim.saving for claim in kept)))
    claimed = sum(max(gain.total, 0) for gain in gains)
    if claimed > joint.total:
        scale = max(joint.total, 0) / max(claimed, 1)
        return [
            Priced(p.claim, Gain(p.gain.saved * scale, p.gain.low * scale, p.gain.high))
            for p in priced
        ]
    hidden = [p for p in priced if not _costs_enough(evidence, p.claim, p.gain)]
    weights = {id(p): max(_gain_last(evidence, p.claim, kept).total, 1) for p in hidden}
    unclaimed = joint.saved - np.sum([gain.saved for gain in gains], axis=0)
    whole, total = sum(weights.values()), float(evidence.model.replayed.sum())
    for index, each in enumerate(priced):
        if share := weights.get(id(each), 0) / max(whole, 1):
            saved = each.gain.saved + unclaimed * share
            high = float(saved.sum()) + (joint.high - joint.total) * share
            alone = max(each.gain.total / total, 0)
            priced[index] = Priced(each.claim, Gain(saved, each.gain.low, high), alone)
    return priced


def _equally_slow_together(one: Claim, other: Claim) -> bool:
    """Such ranks are judged as one. A milder one must cost enough by itself to be named too."""
    less, more = sorted(claim.excess.extra_ns for claim in (one, other))
    return slow_together(one, other) and less * thresholds.ALIKE >= more


def _worth_reporting(evidence: Evidence, claims: list[Claim], gains: list[Gain]) -> list[Claim]:
    """The claims that cost enough, as they are or once the others are fixed.

    Some noise always surfaces once everything else is fixed. So a vague claim counts in that way
    only if a definite one cannot save enough without it.
    """
    pairs = zip(claims, gains, strict=True)
    costly = {id(claim) for claim, gain in pairs if _costs_enough(evidence, claim, gain)}

    def counts(claim: Claim, among: list[Claim]) -> bool:
        return id(claim) in costly or (
            len(among) > 1 and _costs_enough(evidence, claim, _gain_last(evidence, claim, among))
        )

    kept = [c for c in claims if (id(c) in costly or _is_definite(c)) and counts(c, claims)]
    if len(kept) == len(claims) or all(counts(claim, kept) for claim in kept):
        return kept
    return [claim for claim in claims if counts(claim, claims)]


def _is_definite(claim: Claim) -> bool:
    return bool(claim.ranks) or not (cause_named(claim.cause).vague or claim.confidence == "likely")


def _gain_last(evidence: Evidence, claim: Claim, claims: list[Claim]) -> Gain:
    """What it would cost if it were the only thing wrong."""
    others = np.asarray(sum(other.saving for other in claims if other is not claim))
    return evidence.model.gain(claim.saving, given=others)


def _costs_enough(evidence: Evidence, claim: Claim, gain: Gain) -> bool:
    spanned = evidence.model.replayed[_judged_steps(claim)].sum()
    return bool(gain.total > 0 and gain.total >= evidence.min_loss * spanned)


def _judged_steps(claim: Claim) -> Mask:
    if not claim.episodic:
        return claim.affected
    rows, index = np.flatnonzero(claim.affected), np.arange(len(claim.affected))
    pauses = int(np.count_nonzero(np.diff(rows) > 1))
    if pauses < 2:
        return np.ones_like(claim.affected)
    # Each episode is spread over the quiet steps that follow it.
    reach = (rows[-1] - rows[0]) // pauses
    first = min(rows[0], len(index) - 1 - reach - rows[-1] + rows[0])
    return np.asarray((index >= first) & (index <= rows[-1] + reach))


def unrecorded_steps(evidence: Evidence, claim: Claim) -> Mask:
    """The steps that lack all of its culprits; none if it has no culprit."""
    own = evidence.profile.own[:, evidence.profile.workers.rank.searchsorted(claim.ranks)]
    return np.asarray(np.isnan(own).all(axis=1) & bool(claim.ranks))


def _if_a_slow_machine(evidence: Evidence, claim: Claim) -> float:
    """A heavy stage without replicas may be a slow machine, whose extra time would go, not move."""
    columns, part = claim.excess.slow.columns, claim.excess.part
    doubtful = claim.cause == "stage_imbalance" and evidence.kernels is None
    if not doubtful or part is None or evidence.has_replicas(columns):
        return 0.0
    spent, amounts = evidence.profile.parts[part], np.zeros(evidence.profile.own.shape)
    amounts[:, columns] = spent[:, columns] - median(np.delete(spent, columns, axis=1))
    return evidence.model.gain(evidence.model.saving(part, amounts, evenly=True)).high


def _share_if_a_stage(evidence: Evidence, claim: Claim) -> float:
    """Slow ranks may be an undeclared stage, whose extra time would move, not go."""
    doubtful = (
        claim.cause == "unknown" and claim.ranks and follows_the_layout(claim.excess, evidence)
    )
    return share_saved_by_evening(claim.excess, evidence) if doubtful else 1.0


def _with_its_errors(evidence: Evidence, priced: Priced) -> Gain:
    """Adds the steps that lack the culprit, and the error in the extra time that was measured."""
    claim, gain, saved = priced.claim, priced.gain, priced.gain.saved
    absent = unrecorded_steps(evidence, claim)
    seen = claim.affected & ~absent
    if not claim.episodic and absent.any() and seen.any():
        # There it costs as usual if its peers wait as usual or, failing that, the step is as long.
        usual, length = max(median(saved[seen]), 0), evidence.model.recorded_times()
        waited = evidence.least_wait - median(evidence.least_wait[seen])
        longer = length - median(length[seen]) + usual
        guess = np.clip(np.nan_to_num(np.where(np.isnan(waited), longer, waited)), 0, usual)
        saved = np.where(absent, np.maximum(guess, saved), saved)
    total = float(saved.sum())
    error = claim.excess.error * total + (total - gain.total) / 2
    below = np.hypot(gain.total - gain.low * _share_if_a_stage(evidence, claim), error)
    above = np.hypot(max(gain.high, _if_a_slow_machine(evidence, claim)) - gain.total, error)
    return Gain(saved, max(total - float(below), 0), total + float(above))
