"""Gives each excess to its cause, and joins those that a reader could not tell apart."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from laggard.analysis.diagnosis import causes, sentences, thresholds
from laggard.analysis.diagnosis.causes.cause import PLACE, Explanation
from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.diagnosis.excess.shapes import ROTATING, Doubt, Excess, Shape
from laggard.analysis.diagnosis.excess.survey import survey
from laggard.analysis.diagnosis.excess.unclaimed import Unclaimed
from laggard.analysis.diagnosis.results import Confidence
from laggard.analysis.replay.model import Link, Saving
from laggard.timeline.columns import Mask
from laggard.units import listed, ranks_named

_MOST_EVIDENCE = 9


@dataclass(frozen=True, kw_only=True)
class Claim:
    """Extra time with a cause. Replay decides whether it costs enough to be a finding."""

    cause: str
    confidence: Confidence
    # What makes it a suspect and no finding.
    doubt: Doubt | None
    saving: Saving
    # The steps in which it is at work.
    affected: Mask
    # The culprits, and all the ranks that have the extra time.
    ranks: tuple[int, ...]
    involved: tuple[int, ...]
    hosts: tuple[str, ...]
    stage: int | None
    # Whether it comes and goes. Its cost is then judged over the steps between its episodes too.
    episodic: bool
    rotating: bool
    evidence: tuple[str, ...]
    sql: str
    # The action, with `PLACE` for the culprits.
    advice: str
    # The largest of those that it joins.
    excess: Excess

    @property
    def established(self) -> bool:
        return self.doubt is None

    @property
    def action(self) -> str:
        return with_place(self.advice, self.ranks, self.hosts)

    @property
    def link(self) -> Link | None:
        """For the network, the slowest link."""
        return self.excess.links.links[0] if self.excess.links else None


def with_place(advice: str, ranks: tuple[int, ...], hosts: tuple[str, ...], gpus: int = 1) -> str:
    """`gpus` is how many GPUs a recorded rank stands for."""
    who = ranks_named(ranks)
    if hosts:
        return advice.replace(PLACE, f"{listed(hosts)} ({who})")
    return advice.replace(PLACE, f"the worker at {who} ({gpus} GPUs)" if gpus > 1 else who)


def claims_in(everything: Unclaimed) -> list[Claim]:
    evidence = everything.evidence
    found = [_claim(excess, evidence) for excess in survey(everything)]
    return merged([claim for claim in found if _can_be_seen(claim, evidence)], _same_fault)


def _claim(excess: Excess, evidence: Evidence) -> Claim:
    name, why = _explained(excess, evidence)
    if why.confidence == "confirmed" and evidence.job.info.steps < thresholds.FEWEST_STEPS:
        action = f"{why.action} To confirm that it lasts, record 5 steps or more."
        why = replace(why, confidence="likely", action=action)
    culprits = why.culprits(excess)
    doubt = None if why.establishes else excess.doubt
    said = [*sentences.measured(excess, evidence), why.evidence]
    return Claim(
        cause=name,
        confidence=why.confidence,
        doubt=doubt if len(evidence.every_rank) > 1 else Doubt.ONE_RANK,
        saving=_saving(excess, evidence, only_moves=why.only_moves),
        affected=excess.slow.rows,
        ranks=evidence.ranks(culprits),
        involved=evidence.ranks(excess.slow.columns),
        hosts=evidence.hosts(culprits),
        stage=excess.stage,
        episodic=excess.comes_and_goes,
        rotating=excess.shape in ROTATING and len(excess.slow.columns) > 1 and not len(culprits),
        evidence=tuple(line for line in said if line),
        sql=sentences.query(excess, evidence),
        advice=why.action,
        excess=excess,
    )


def _explained(excess: Excess, evidence: Evidence) -> tuple[str, Explanation]:
    for cause in causes.CAUSES:
        if why := cause.explain(excess, evidence):
            return cause.name, why
    raise AssertionError("the last cause explains anything")


def _saving(excess: Excess, evidence: Evidence, *, only_moves: bool) -> Saving:
    model = evidence.model
    if excess.links:
        return model.transfer_saving(excess.links.slow, excess.links.transfers)
    if excess.to_share is not None:
        return model.evening(excess.to_share)
    assert excess.part is not None
    evenly = excess.shape in (Shape.STAGE, Shape.GPU_MODEL)
    amounts = excess.cells.matrix(evidence.profile.own.shape)
    saving = model.saving(excess.part, amounts, evenly=evenly)
    if only_moves:
        for columns in evidence.profile.workers.stages.values():
            amounts[:, columns] = -np.nan_to_num(amounts[:, columns]).mean(axis=1, keepdims=True)
        saving += model.saving(excess.part, amounts, evenly=True)
    return saving


def _can_be_seen(claim: Claim, evidence: Evidence) -> bool:
    """Time that holds the waiting grows on every rank, whoever is late."""
    unmeasured = claim.excess.part is evidence.work_part and not evidence.checked.tells_waiting
    return not unmeasured or claim.excess.shape is Shape.LASTING


def _same_fault(one: Claim, other: Claim) -> bool:
    if (one.cause, one.established) != (other.cause, other.established):
        return False
    if one.ranks or other.ranks:
        one_machine = one.hosts and one.hosts == other.hosts and one.confidence == other.confidence
        at_fault = causes.cause_named(one.cause).host_at_fault == "yes"
        return bool(one_machine and at_fault) or not set(one.ranks).isdisjoint(other.ranks)
    return one.stage == other.stage or one.cause != "stage_imbalance"


def slow_together(one: Claim, other: Claim) -> bool:
    """Ranks that are slow for one reason over the same steps hide each other."""
    first, last = np.transpose([np.flatnonzero(c.affected)[[0, -1]] for c in (one, other)])
    shared = (last.min() - first.max() + 1) * thresholds.ALIKE >= last.max() - first.min() + 1
    alike = (one.cause, one.established) == (other.cause, other.established)
    return bool(one.ranks and other.ranks and alike and shared)


def merged(claims: list[Claim], belong_together: Callable[[Claim, Claim], bool]) -> list[Claim]:
    kept: list[Claim] = []
    for new in claims:
        for old in [old for old in kept if belong_together(old, new)]:
            kept = [other for other in kept if other is not old]
            new = _together(old, new)
        kept.append(new)
    return kept


def _together(one: Claim, other: Claim) -> Claim:
    main, minor = sorted((one, other), key=lambda claim: -np.maximum(claim.saving, 0).sum())
    # Naming more ranks must not make any of them more certain.
    unsure = minor.confidence == "likely" and not set(minor.ranks) <= set(main.ranks)
    return replace(
        main,
        confidence="likely" if unsure else main.confidence,
        advice=minor.advice if unsure else main.advice,
        saving=main.saving + minor.saving,
        affected=main.affected | minor.affected,
        ranks=tuple(sorted({*main.ranks, *minor.ranks})),
        involved=tuple(sorted({*main.involved, *minor.involved})),
        hosts=tuple(dict.fromkeys(one.hosts + other.hosts)),
        stage=main.stage if main.stage == minor.stage else None,
        episodic=main.episodic and minor.episodic,
        evidence=tuple(dict.fromkeys(main.evidence + minor.evidence))[:_MOST_EVIDENCE],
    )
