"""Prices every mitigation that fits a finding, and ranks them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from laggard.analysis.diagnosis.causes import cause_named
from laggard.analysis.diagnosis.results import Diagnosis, Finding, Verdict
from laggard.analysis.replay.findings import TracedWindow, traced_windows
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

# A finding's index, and a mitigation.
_Key = tuple[int, str]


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
    # What its finding costs, as `diagnose` gives it.
    lost_fraction: float | None = None
    # Whether another finding hides that one, so that the whole cost goes only with both.
    hidden: bool = False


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
    # What all findings together cost, as `diagnose` gives it.
    lost_fraction: float | None = None


@dataclass
class _Tally:
    """What replay says of each finding and each remedy, over all windows."""

    findings: Sequence[Finding]
    remedies: dict[_Key, Remedy] = field(default_factory=dict)
    saved_ns: Counter[_Key] = field(default_factory=Counter)
    # By finding.
    cost_ns: Counter[int] = field(default_factory=Counter)
    present_ns: Counter[int] = field(default_factory=Counter)
    hidden: set[int] = field(default_factory=set)
    recurring: set[int] = field(default_factory=set)

    def add(self, window: TracedWindow, facts: Facts) -> None:
        evidence = window.evidence
        for traced in window.claims:
            if traced.finding is not None:
                claim = traced.claim
                first, last = np.flatnonzero(claim.affected)[[0, -1]]
                # The quiet steps between episodes are part of what such a cause is like.
                recurs = claim.episodic or claim.rotating
                rows = slice(None) if recurs else slice(first, last + 1)
                self.recurring |= {traced.finding} if recurs else set()
                self.present_ns[traced.finding] += round(evidence.model.replayed[rows].sum())
                self.cost_ns[traced.finding] += round(traced.cost_ns)
                self.hidden |= {traced.finding} if traced.hidden else set()
        for key, remedy in _offers(window, facts):
            self.remedies[key] = replace(remedy, saving=None)
            self.saved_ns[key] += round(remedy.saved_ns(evidence))

    def add_unreplayed(self) -> None:
        """A finding from a recording without steps can still be repaired, for what it costs."""
        for index, found in enumerate(self.findings):
            if index not in self.cost_ns and (offer := cause_named(found.cause).repair):
                remedy = Remedy(cause=found.cause, action=found.action, **vars(offer))
                self.remedies[index, remedy.mitigation] = remedy

    def option(self, key: _Key) -> Option:
        index, remedy, saved = key[0], self.remedies[key], self.saved_ns[key]
        found, cost = self.findings[index], self.cost_ns[index]
        # On the scale of the finding's cost, which may draw on more than this replay.
        gain = (found.lost_fraction or 0) * (max(saved, 0) / cost if cost > 0 else 1)
        ended = found.pattern == "transient" and index not in self.recurring
        return Option(
            mitigation=remedy.mitigation,
            cause=remedy.cause,
            action=remedy.action,
            gain=gain,
            gain_while_present=max(saved / max(self.present_ns[index], 1), gain),
            ended_at_step=found.last_step if ended else None,
            price=remedy.price,
            risk=remedy.risk,
            changes_convergence=remedy.changes_convergence,
            method="replay" if remedy.modelled_ns is None else "model",
            ranks=found.ranks if remedy.ranks or index not in self.cost_ns else [],
            split=remedy.split,
            lost_fraction=found.lost_fraction,
            hidden=index in self.hidden,
        )


def advise(job: StoredJob, diagnosis: Diagnosis, facts: Facts, min_loss: float) -> Advice:
    lost = diagnosis.lost_fraction
    advice = Advice(
        job=job.id,
        verdict=diagnosis.verdict,
        summary=_no_options(diagnosis),
        options=[],
        lost_fraction=lost,
    )
    if diagnosis.verdict != "straggling":
        return advice
    tally = _Tally([found for found in diagnosis.findings if not found.drill])
    for window in traced_windows(job, tally.findings, min_loss):
        tally.add(window, facts)
    tally.add_unreplayed()
    options = _ranked({key: tally.option(key) for key in tally.remedies}, lost or 0)
    if not options:
        return advice
    best = [key for key, option in options.items() if option.method == "replay"][:_TOGETHER]
    joint = sum(options[key].gain for key in best)
    if len(best) > 1:
        again = traced_windows(job, tally.findings, min_loss)
        joint = min(_gain_together(again, facts, {k: options[k] for k in best}), lost or 1)
    packs = any(option.mitigation == "pack_sequences" for option in options.values())
    return replace(
        advice,
        summary=next(iter(options.values())).action,
        options=list(options.values()),
        combined=[mitigation for _, mitigation in best],
        combined_gain=joint if best else None,
        packing_plan=facts.packing.plan if facts.packing and packs else None,
    )


def _offers(window: TracedWindow, facts: Facts) -> Iterator[tuple[_Key, Remedy]]:
    for traced in window.claims:
        if traced.finding is not None:
            problem = Problem(window.evidence, traced.claim, facts)
            for mitigation in MITIGATIONS:
                yield from (((traced.finding, r.mitigation), r) for r in mitigation(problem))


def _ranked(options: dict[_Key, Option], lost: float) -> dict[_Key, Option]:
    """A repair is listed even where another cause hides its gain, since together they pay."""
    kept: dict[_Key, Option] = {}
    for key, new in sorted(options.items(), key=lambda o: (o[1].changes_convergence, -o[1].gain)):
        repeated = any(old.action == new.action for old in kept.values())
        if new.method == "replay" or (new.gain > _WORTHWHILE * lost and not repeated):
            kept[key] = new
    return kept


def _gain_together(
    windows: Iterable[TracedWindow], facts: Facts, chosen: dict[_Key, Option]
) -> float:
    """Remedies for findings that only another recording shows are taken to add to the rest."""
    saved, total, replayed = 0.0, 0.0, set[_Key]()
    for window in windows:
        if not window.of_history:
            break
        offered = [(key, remedy) for key, remedy in _offers(window, facts) if key in chosen]
        if savings := [remedy.saving for _, remedy in offered if remedy.saving is not None]:
            saved += window.evidence.model.gain(np.asarray(sum(savings))).total
            saved -= sum(remedy.added_ns for _, remedy in offered)
        replayed |= {key for key, _ in offered}
        total += float(window.evidence.model.replayed.sum())
    others = sum(option.gain for key, option in chosen.items() if key not in replayed)
    return max(saved, 0) / max(total, 1) + others


def _no_options(diagnosis: Diagnosis) -> str:
    if diagnosis.findings:
        return diagnosis.findings[0].action
    if diagnosis.verdict == "healthy":
        return "Do nothing: the job is healthy."
    return " ".join(
        [
            "Change nothing yet: the input cannot tell whether the job has a straggler.",
            *diagnosis.coverage.warnings[-1:],
        ]
    )
