"""Mitigations for a pipeline: another split of the layers, or another schedule."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.replay.profile import Part, mean, median
from laggard.simulate.advice.remedy import Problem, Remedy
from laggard.simulate.models.pipeline import pipeline
from laggard.timeline.columns import Floats, Integers

# A backward pass takes about twice as long as its forward pass.
_FORWARD_SHARE = 1 / 3
_SCHEDULES = {
    "interleaved": (
        "Interleave two model chunks on each stage.",
        "Twice the pipeline traffic, and more activation memory.",
    ),
    "zero-bubble": (
        "Use a zero-bubble schedule, which fills idle time with weight gradients.",
        "A framework that splits the backward pass.",
    ),
}


def rebalance(problem: Problem) -> Iterator[Remedy]:
    found, evidence = problem.found, problem.evidence
    if found.cause != "stage_imbalance":
        return
    part, levels = _stage_work(evidence)
    layers = np.array(problem.facts.split or np.ones(len(levels)), np.float64)
    if len(layers) != len(levels):
        return
    # The stage with the least work a layer has nothing but layers; the rest of another's is fixed.
    per_layer = max(float((levels / np.maximum(layers, 1e-9)).min()), 1.0)
    fixed = levels - per_layer * layers
    if problem.facts.split:
        split = _whole_layers(fixed, per_layer, int(layers.sum())).astype(np.float64)
        change = f"from {_listed(layers)} to {_listed(split)} layers"
    else:
        split = _level_shares(fixed, per_layer, float(layers.sum()))
        change = f"to {_listed(_percentages(split), '%')} of the layers, if they are even today"
    if np.array_equal(split, layers):
        return
    target = fixed + per_layer * split
    amounts = np.zeros(evidence.profile.own.shape)
    for index, columns in enumerate(evidence.profile.workers.stages.values()):
        share = 1 - target[index] / max(levels[index], 1)
        amounts[:, columns] = evidence.profile.parts[part][:, columns] * share
    yield Remedy(
        mitigation="rebalance_stages",
        cause=found.cause,
        action=f"Move layers off stage {found.stage}: change the split {change}.",
        price="A resharded checkpoint and one restart, and more memory on the stages that gain "
        "layers.",
        risk="Low."
        if problem.facts.split
        else (
            "Low. Layers cannot be divided; give --layers or --split to get a split in "
            "whole layers."
        ),
        saving=evidence.model.saving(part, amounts, evenly=True),
        split=(split if problem.facts.split else split / split.sum()).tolist(),
    )


def change_schedule(problem: Problem) -> Iterator[Remedy]:
    """A way round a heavy stage, offered where whole layers are too coarse to lighten it."""
    evidence, found, settings = problem.evidence, problem.found, _fitted(problem.evidence)
    if found.cause != "stage_imbalance" or settings is None:
        return
    cost = evidence.model.gain(found.saving).total
    if any(remedy.saved_ns(evidence) > cost / 2 for remedy in rebalance(problem)):
        return
    today = pipeline(**settings).step_s
    for schedule, (action, price) in _SCHEDULES.items():
        if schedule == "interleaved" and settings["microbatches"] % settings["stages"]:
            continue
        saved = (today - pipeline(**settings, schedule=schedule).step_s) * 1e9
        yield Remedy(
            mitigation=f"{schedule.replace('-', '_')}_schedule",
            cause=problem.found.cause,
            action=action,
            price=price,
            risk="It shortens the pipeline bubble, but the heavy stage stays heavy. "
            "The gain is modelled, assuming that the job runs 1F1B.",
            modelled_ns=saved * len(problem.evidence.profile.steps),
        )


def absorb_slow_link(problem: Problem) -> Iterator[Remedy]:
    evidence, found, settings = problem.evidence, problem.found, _fitted(problem.evidence)
    if (
        found.cause != "network"
        or found.link is None
        or found.link.pair is None
        or settings is None
    ):
        return
    workers, transfers = evidence.profile.workers, evidence.model.transfers()
    stages = workers.stage[workers.rank.searchsorted(found.link.pair)]
    link = transfers.links.index(found.link)
    extra = median((transfers.actual - transfers.usual)[found.affected, link])
    if abs(int(stages[0] - stages[1])) != 1 or extra <= 0:
        return
    delay_ms = extra / (2 * settings["microbatches"]) / 1e6
    remedies = pipeline(**settings, slow_link=int(stages.min()), link_delay_ms=delay_ms).remedies
    plain, best = remedies[0], min(remedies, key=lambda remedy: remedy.step_s)
    yield Remedy(
        mitigation="adapt_warmup",
        cause=found.cause,
        action="Absorb the slow link with more warm-up forwards and host-side transfers, as "
        "PipeMorph does.",
        price=f"Activations of {best.peak_activations:g} microbatches at once, against "
        f"{plain.peak_activations:g}.",
        risk="The link stays slow. The gain is modelled, assuming that the job runs 1F1B.",
        modelled_ns=(plain.step_s - best.step_s) * 1e9 * int(found.affected.sum()),
    )


def _stage_work(evidence: Evidence) -> tuple[Part, Floats]:
    """Each stage's compute, less what slow ranks account for."""
    part = evidence.work_part
    spent = evidence.profile.parts[part]
    stages = evidence.profile.workers.stages.values()
    return part, np.array(
        [np.median([mean(spent[:, c]) for c in columns[:64]]) for columns in stages]
    )


def _whole_layers(fixed: Floats, per_layer: float, layers: int) -> Integers:
    """Each layer goes where it leaves the least work, which minimises the largest stage."""
    loads = fixed[:, None] + per_layer * np.arange(2, layers + 1)
    placed = np.argsort(loads, axis=None, kind="stable")[: layers - len(fixed)]
    return 1 + np.bincount(placed // loads.shape[1], minlength=len(fixed))


def _level_shares(fixed: Floats, per_layer: float, layers: float) -> Floats:
    ordered = np.sort(fixed)
    level = ((per_layer * layers + ordered.cumsum()) / np.arange(1, len(fixed) + 1)).min()
    return np.asarray(np.maximum(level - fixed, 0) / per_layer)


def _percentages(shares: Floats) -> Floats:
    """Whole numbers that add up to 100: those with the largest remainders are rounded up."""
    exact = 100 * shares / shares.sum()
    rounded = np.floor(exact)
    rounded[np.argsort(rounded - exact, kind="stable")[: 100 - int(rounded.sum())]] += 1
    return np.asarray(rounded)


def _listed(values: Floats, unit: str = "") -> str:
    return ", ".join(f"{value:.0f}{unit}" for value in values)


def _fitted(evidence: Evidence) -> dict[str, Any] | None:
    """The simulator's settings for this job; None unless its schedule is known and plain."""
    layout, stages = evidence.job.info.layout, len(evidence.profile.workers.stages)
    microbatches = layout.get("microbatches", 0)
    if stages < 2 or not 0 < microbatches * stages <= 10_000 or layout.get("chunks", 1) > 1:
        return None
    levels = _stage_work(evidence)[1]
    each_ms = float(levels.mean()) / microbatches / 1e6
    if each_ms < 0.01 or levels.min() < 0.01 * levels.mean():
        return None
    return {
        "stages": stages,
        "microbatches": microbatches,
        "forward_ms": each_ms * _FORWARD_SHARE,
        "backward_ms": each_ms * (1 - _FORWARD_SHARE),
        "stage_loads": (levels / levels.mean()).tolist(),
        "draws": 2,
    }
