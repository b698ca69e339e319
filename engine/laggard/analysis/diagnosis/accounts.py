"""Adds up what each fault costs, over the windows and attempts in which it appears."""

from dataclasses import dataclass, replace

import numpy as np

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.causes import cause_named
from laggard.analysis.diagnosis.causes.cause import PLACE
from laggard.analysis.diagnosis.claims import Claim
from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.diagnosis.excess.shapes import Doubt, Shape
from laggard.analysis.diagnosis.operators import extra_operators
from laggard.analysis.diagnosis.price import Priced, unrecorded_steps
from laggard.analysis.diagnosis.results import Confidence, Frame, Operator, Pattern
from laggard.analysis.operators import extra_frames, extra_host_operators
from laggard.analysis.replay.profile import Part
from laggard.units import listed, ranks_named


@dataclass(frozen=True, kw_only=True)
class Account:
    """One fault and its cost: a finding, but for what only the whole job can say."""

    cause: str
    confidence: Confidence
    doubt: Doubt | None
    ranks: tuple[int, ...]
    involved: tuple[int, ...]
    hosts: tuple[str, ...]
    stage: int | None = None
    pattern: Pattern
    episodic: bool = False
    first_step: int | None = None
    last_step: int | None = None
    affected_steps: int = 0
    # The nanoseconds that a fix would save: the estimate, and the low and high end of its range.
    cost: tuple[float, float, float]
    evidence: tuple[str, ...]
    sql: str
    advice: str
    operators: tuple[Operator, ...] = ()
    frames: tuple[Frame, ...] = ()
    # Whether all ranks lose the time alike, so that even a balanced job would lose it.
    job_wide: bool = False

    @property
    def established(self) -> bool:
        return self.doubt is None

    @property
    def saved_ns(self) -> float:
        return self.cost[0]


def with_window(accounts: list[Account], evidence: Evidence, priced: list[Priced]) -> list[Account]:
    """The accounts of an attempt after one more of its windows."""
    accounts = [_ended(account) for account in accounts]
    for each in priced:
        claim = each.claim
        known = next((account for account in accounts if _is_about(account, claim)), None)
        first = evidence.span(claim.affected)[0]
        seen = evidence.repeated if known and (known.last_step or 0) >= first else 0
        new = _account(evidence, each, seen)
        accounts = [a for a in accounts if a is not known] + [_added(known, new) if known else new]
    return accounts


def with_attempt(earlier: list[Account], later: list[Account]) -> list[Account]:
    """Joins the faults of a further attempt to those before it. Blame stays with the host."""
    before, joined = [_ended(account) for account in earlier], []
    for new in later:
        known = next((account for account in before if _follows(account, new)), None)
        before = [account for account in before if account is not known]
        joined.append(_again(known, new) if known else new)
    return before + joined


def _is_about(account: Account, claim: Claim) -> bool:
    # Ranks that may be a heavy stage in one window are none if another saw them start or stop.
    changed = len(claim.ranks) > 1 and {account.cause, claim.cause} == {"slow_worker", "unknown"}
    same = (account.cause == claim.cause or changed) and account.established == claim.established
    if account.ranks or claim.ranks:
        return same and account.ranks == claim.ranks
    return same and (account.stage == claim.stage or claim.excess.shape is not Shape.STAGE)


def _follows(earlier: Account, later: Account) -> bool:
    if (earlier.cause, earlier.established) != (later.cause, later.established):
        return False
    if earlier.hosts and earlier.hosts == later.hosts:
        return True
    # Kernels that show two slow GPUs outweigh the coincidence that both held this rank.
    two_machines = later.cause == "slow_worker" and earlier.hosts != later.hosts
    if two_machines and "confirmed" in (earlier.confidence, later.confidence):
        return False
    return (earlier.ranks, earlier.stage) == (later.ranks, later.stage)


def _again(earlier: Account, later: Account) -> Account:
    both = replace(
        _added(earlier, later),
        ranks=tuple(sorted({*earlier.ranks, *later.ranks})),
        hosts=tuple(dict.fromkeys(earlier.hosts + later.hosts)),
    )
    if earlier.hosts == later.hosts and earlier.ranks != later.ranks:
        said = (
            f"The slowness followed {listed(later.hosts)} from {ranks_named(earlier.ranks)} to "
            f"{ranks_named(later.ranks)} when the job restarted."
        )
        return replace(both, evidence=(*both.evidence, said))
    if not earlier.hosts or not later.hosts or not set(earlier.hosts).isdisjoint(later.hosts):
        return both
    said = (
        f"The slowness stayed with {ranks_named(later.ranks)} when it moved from "
        f"{listed(earlier.hosts)} to {listed(later.hosts)}, so it follows the work and not a "
        "machine."
    )
    both = replace(both, evidence=(*both.evidence, said))
    if both.cause != "slow_worker":
        return both
    advice = f"Profile {PLACE} beside a peer, to see what gives it more to do."
    return replace(both, cause="extra_work", advice=advice)


def _ended(account: Account) -> Account:
    return replace(account, pattern="transient") if account.pattern == "persistent" else account


def _added(earlier: Account, later: Account) -> Account:
    """The costlier part describes the whole, unless only the other knows the cause."""
    main = max(earlier, later, key=lambda account: (account.cause != "unknown", account.saved_ns))
    saved, low, high = (a + b for a, b in zip(earlier.cost, later.cost, strict=True))
    return replace(
        main,
        pattern=later.pattern if main.pattern in ("persistent", "transient") else main.pattern,
        first_step=min(earlier.first_step or 0, later.first_step or 0),
        last_step=max(earlier.last_step or 0, later.last_step or 0),
        affected_steps=earlier.affected_steps + later.affected_steps,
        cost=(saved, low, high),
    )


def _account(evidence: Evidence, priced: Priced, seen: int) -> Account:
    """`seen` steps at the window's start have been counted already."""
    claim, gain = priced.claim, priced.gain
    first, last = evidence.span(claim.affected)
    new = float(gain.saved[seen:].sum()) / gain.total if gain.total else 0.0
    scale, said = new * evidence.stands_for, claim.evidence
    if priced.alone is not None:
        said += (
            f"Another finding hides it: fixed alone it saves {priced.alone:.1%}, and the cost "
            "given needs both fixed.",
        )
    elif len(claim.ranks) > 1 and len(claim.hosts) != 1 and not claim.episodic:
        said += ("These ranks hide each other, so the cost given needs all of them fixed.",)
    operators, frames = _code_at_fault(evidence, claim)
    rankless = not claim.ranks and claim.excess.shape not in (
        Shape.STAGE,
        Shape.UNEVEN,
        Shape.NOISE,
    )
    return Account(
        cause=claim.cause,
        confidence=claim.confidence,
        doubt=claim.doubt,
        ranks=claim.ranks,
        involved=claim.involved,
        hosts=claim.hosts,
        stage=claim.stage,
        pattern=_pattern(evidence, claim),
        episodic=claim.episodic,
        first_step=first,
        last_step=last,
        affected_steps=int(claim.affected[seen:].sum()),
        cost=(gain.total * scale, gain.low * scale, gain.high * scale),
        evidence=said,
        sql=claim.sql,
        advice=_advice(claim, frames),
        operators=tuple(operators),
        frames=tuple(frames),
        job_wide=rankless,
    )


def _advice(claim: Claim, frames: list[Frame]) -> str:
    """A function that holds the extra time is a better lead than any general advice."""
    # On a slow machine every function takes longer, and none is to blame.
    if not frames or cause_named(claim.cause).host_at_fault == "yes":
        return claim.advice
    extra_ns = claim.excess.level_ns - claim.excess.usual_ns
    if (frames[0].extra_ns or 0) < thresholds.EXPLAINS * extra_ns:
        return claim.advice
    return f"Start with {frames[0].function}, which holds the extra time. {claim.advice}"


def _pattern(evidence: Evidence, claim: Claim) -> Pattern:
    if claim.excess.interval:
        return "periodic"
    if claim.rotating:
        return "rotating"
    # It lasts as long as its ranks were recorded, give or take a lucky step or two.
    rows, recorded = np.flatnonzero(claim.affected), ~unrecorded_steps(evidence, claim)
    lasts = recorded[rows[-1] + 1 :].sum() <= min(
        thresholds.LOOSE_END * len(rows), evidence.fewest_steps
    )
    return "persistent" if lasts and not claim.episodic else "transient"


def _code_at_fault(evidence: Evidence, claim: Claim) -> tuple[list[Operator], list[Frame]]:
    job, profile, excess = evidence.job, evidence.profile, claim.excess
    slow, sound = excess.slow, excess.sound
    if excess.part is None or slow is sound or not evidence.shows_idle_device:
        return [], []
    if excess.shape is Shape.SCATTERED or excess.shape is Shape.ROUNDS:
        # Each rank has its spikes in other steps, so one rank must stand for all.
        column = np.argmax(np.bincount(excess.cells.column, excess.cells.ns))
        rows = excess.cells.take(excess.cells.column == column).rows(len(profile.steps))
        slow = replace(slow, columns=np.array([column]), rows=rows)
        sound = replace(slow, rows=~rows & evidence.warm)
    ranks = evidence.ranks(slow.columns), evidence.ranks(sound.columns)
    sides = (*ranks, profile.steps[slow.rows], profile.steps[sound.rows])
    frames = extra_frames(job, *sides)
    if excess.part is Part.COMPUTE:
        return extra_operators(job, profile, slow, sound), frames
    return extra_host_operators(job, *sides), frames
