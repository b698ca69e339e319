"""Prices every mitigation that fits a finding, and ranks them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from laggard.analysis.diagnosis.claims import Claim
from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.diagnosis.results import Diagnosis, Verdict
from laggard.analysis.diagnosis.windows import priced_windows
from laggard.analysis.views import measuring
from laggard.lake import StoredJob
from laggard.result import Result
from laggard.simulate.advice import pipelines, relaxed, repairs
from laggard.simulate.advice.remedy import Facts, Problem, Remedy

MITIGATIONS: tuple[Callable[[Problem], Iterable[Remedy]], ...] = (
    repairs.repair,
    repairs.plan_gc,
    repairs.pack_sequences,
    repairs.cap_outliers,
    pipelines.rebalance,
    pipelines.change_schedule,
    pipelines.absorb_slow_link,
    relaxed.hierarchical,
    relaxed.k_sync,
    relaxed.nonuniform_tensor,
)
_TOGETHER = 3
# A modelled option must save this share of what the findings cost.
_WORTHWHILE = 0.1

_Key = tuple[str, tuple[int, ...], tuple[str | None, ...]]
_Offers = dict[_Key, tuple[Problem, Remedy]]


@dataclass
class _Tally:
    """One remedy, over all the windows in which it is offered."""

    remedy: Remedy
    saved_ns: float = 0.0
    present_ns: float = 0.0
    last_step: int = 0
    recurs: bool = False

    def add(self, problem: Problem, remedy: Remedy) -> None:
        evidence, found = problem.evidence, problem.found
        self.remedy = replace(remedy, saving=None)
        self.saved_ns += remedy.saved_ns(evidence)
        first, last = np.flatnonzero(found.affected)[[0, -1]]
        # The quiet steps between episodes are part of what such a cause is like.
        self.recurs = found.episodic or found.rotating
        present = slice(None) if self.recurs else slice(first, last + 1)
        self.present_ns += float(evidence.model.replayed[present].sum())
        self.last_step = int(evidence.profile.steps[last])


@dataclass(frozen=True, kw_only=True)
class Option(Result):
    mitigation: str
    cause: str
    action: str
    # The share of the recorded time that it would save, taken alone.
    gain: float
    # The same, of the steps from the cause's first to its last: what it is worth from now on.
    gain_while_present: float
    # The cause's last step, if the job then ran on without it.
    ended_at_step: int | None
    price: str
    risk: str
    changes_convergence: bool
    # "replay" of the job itself, or a "model" fitted to it.
    method: str
    ranks: list[int]
    # Layers for each stage, or their shares if the number of layers is not known.
    split: list[float] | None


@dataclass(frozen=True, kw_only=True)
class Advice(Result):
    """Options come by gain, but those that change convergence come last."""

    job: str
    verdict: Verdict
    summary: str
    options: list[Option]
    # The best that can be replayed, up to three, and what they save together.
    combined: list[str] = field(default_factory=list)
    combined_gain: float | None = None
    # With sequence lengths: where each sequence goes.
    packing_plan: pl.DataFrame | None = None


def advise(job: StoredJob, diagnosis: Diagnosis, facts: Facts, min_loss: float) -> Advice:
    if diagnosis.verdict != "straggling" or not job.info.steps:
        return Advice(
            job=job.id, verdict=diagnosis.verdict, summary=_no_options(diagnosis), options=[]
        )
    tallies: dict[_Key, _Tally] = {}
    total = 0.0
    for evidence, offered in _offers(job, diagnosis, facts, min_loss):
        total += float(evidence.model.replayed.sum())
        for key, (problem, remedy) in offered.items():
            tallies.setdefault(key, _Tally(remedy)).add(problem, remedy)
    remedies = {key: tally.remedy for key, tally in tallies.items()}
    saved = {key: tally.saved_ns for key, tally in tallies.items()}
    least = _WORTHWHILE * sum(finding.lost_fraction or 0 for finding in diagnosis.findings)
    # A repair is listed even where another cause hides its gain, since together they pay.
    keys = [k for k in saved if saved[k] > least * total or remedies[k].modelled_ns is None]
    keys.sort(key=lambda key: (remedies[key].changes_convergence, -saved[key]))
    best = [key for key in keys if remedies[key].modelled_ns is None][:_TOGETHER]
    options = [_option(tallies[key], total, diagnosis) for key in keys]
    joint = sum(saved[key] for key in best)
    if len(best) > 1:
        again = _offers(job, diagnosis, facts, min_loss)
        joint = sum(_saved_together(evidence, offered, best) for evidence, offered in again)
    packs = any(key[0] == "pack_sequences" for key in keys)
    return Advice(
        job=job.id,
        verdict=diagnosis.verdict,
        summary=options[0].action if options else _no_options(diagnosis),
        options=options,
        combined=[key[0] for key in best],
        combined_gain=joint / total if best else None,
        packing_plan=facts.packing.plan if facts.packing and packs else None,
    )


def _offers(
    job: StoredJob, diagnosis: Diagnosis, facts: Facts, min_loss: float
) -> Iterator[tuple[Evidence, _Offers]]:
    causes = {finding.cause for finding in diagnosis.findings}
    # Each attempt has its own hosts, so a repair in one is not a repair in another.
    for attempt in (view for view in job.attempts() if view.info.steps):
        for evidence, claims in priced_windows(measuring(attempt, "work_ns"), min_loss):
            offered: _Offers = {}
            for priced in (each for each in claims if each.claim.established):
                claim = priced.claim
                claim = claim if claim.cause in causes else _as_diagnosed(claim, diagnosis)
                problem = Problem(evidence, claim, facts)
                for mitigation in MITIGATIONS if claim.cause in causes else ():
                    for remedy in mitigation(problem):
                        hosts = _hosts_of(evidence, remedy.ranks)
                        offered[remedy.mitigation, remedy.ranks, hosts] = (problem, remedy)
            yield evidence, offered


def _as_diagnosed(claim: Claim, diagnosis: Diagnosis) -> Claim:
    """A profile may have found the cause of what the table shows only as extra time."""
    for finding in diagnosis.findings:
        if claim.ranks and (tuple(finding.ranks), tuple(finding.hosts)) == (
            claim.ranks,
            claim.hosts,
        ):
            return replace(claim, cause=finding.cause, advice=finding.action)
    return claim


def _hosts_of(evidence: Evidence, ranks: tuple[int, ...]) -> tuple[str | None, ...]:
    workers = evidence.model.profile.workers
    return tuple(workers.host[place] for place in np.flatnonzero(np.isin(workers.rank, ranks)))


def _saved_together(evidence: Evidence, offered: _Offers, chosen: list[_Key]) -> float:
    remedies = [offered[key][1] for key in chosen if key in offered]
    savings = [remedy.saving for remedy in remedies if remedy.saving is not None]
    if not savings:
        return 0.0
    shorter = evidence.model.replayed - evidence.model.step_times(np.sum(savings, axis=0))
    return float(shorter.sum()) - sum(remedy.added_ns for remedy in remedies)


def _option(tally: _Tally, total_ns: float, diagnosis: Diagnosis) -> Option:
    remedy, saved_ns = tally.remedy, max(tally.saved_ns, 0)
    same = [found for found in diagnosis.findings if found.cause == remedy.cause]
    ended = not tally.recurs and any(
        found.pattern == "transient" and found.last_step == tally.last_step for found in same
    )
    # Telemetry may have told the diagnosis more exactly what to repair.
    exact = (
        found.action
        for found in same
        if found.detail and tuple(found.ranks) == remedy.ranks and repairs.is_repair(remedy)
    )
    return Option(
        mitigation=remedy.mitigation,
        cause=remedy.cause,
        action=next(exact, remedy.action),
        gain=saved_ns / total_ns,
        gain_while_present=saved_ns / tally.present_ns,
        ended_at_step=tally.last_step if ended else None,
        price=remedy.price,
        risk=remedy.risk,
        changes_convergence=remedy.changes_convergence,
        method="replay" if remedy.modelled_ns is None else "model",
        ranks=list(remedy.ranks),
        split=remedy.split,
    )


def _no_options(diagnosis: Diagnosis) -> str:
    if diagnosis.findings:
        return diagnosis.findings[0].action
    if diagnosis.verdict == "healthy":
        return "Do nothing: the job is healthy."
    return " ".join(
        ["Change nothing yet: the input cannot tell.", *diagnosis.coverage.warnings[-1:]]
    )
