"""Mitigations that remove a cause and leave the job's structure alone."""

from collections.abc import Iterator

from laggard.analysis.diagnosis.causes import cause_named
from laggard.simulate.advice.remedy import Problem, Remedy


def repair(problem: Problem) -> Iterator[Remedy]:
    """The finding's own action, for causes whose finding already says what to do."""
    found = problem.found
    if offered := cause_named(found.cause).repair:
        yield Remedy(
            mitigation=offered.mitigation,
            cause=found.cause,
            action=found.action,
            price=offered.price,
            risk=offered.risk,
            saving=found.saving,
            ranks=found.ranks,
        )


def plan_gc(problem: Problem) -> Iterator[Remedy]:
    found = problem.found
    if found.cause != "gc_pause":
        return
    # Each rank still collects for as long as it did, but all at the same time.
    pausing = len(found.ranks) or len(problem.evidence.profile.workers.rank)
    yield Remedy(
        mitigation="plan_gc",
        cause=found.cause,
        action=found.action,
        price="A few lines of code, and more host memory between collections.",
        risk="Collecting too seldom can run a host out of memory.",
        saving=found.saving,
        added_ns=0.0 if found.ranks else float(found.saving.sum()) / pausing,
    )


def pack_sequences(problem: Problem) -> Iterator[Remedy]:
    found, packing = problem.found, problem.facts.packing
    if found.cause != "sequence_imbalance":
        return
    action, share = found.action, 1.0
    price = "A change to the data loader, and memory for the microbatches with the most tokens."
    risk = "Low: each step keeps its samples. Without --lengths the gain assumes perfect packing."
    if packing is not None and not found.ranks:
        share = packing.share_removed
        action = (
            "Pack sequences by the plan: the costliest microbatch goes from "
            f"{packing.excess_before:.0%} "
            f"above the mean to {packing.excess_after:.0%}."
        )
        price = (
            f"A change to the data loader; a microbatch holds up to {packing.token_peak:.2f} "
            "times the mean tokens."
        )
        risk = "Low: each step keeps its samples. Weight the loss by tokens."
    yield Remedy(
        mitigation="pack_sequences",
        cause=found.cause,
        action=action,
        price=price,
        risk=risk,
        saving=found.saving * share,
        ranks=found.ranks,
    )


def cap_outliers(problem: Problem) -> Iterator[Remedy]:
    found = problem.found
    if found.cause == "outlier_input":
        yield Remedy(
            mitigation="cap_outliers",
            cause=found.cause,
            action=found.action,
            price="A filter in the data pipeline.",
            risk="Dropping or cutting samples changes what the model sees.",
            saving=found.saving,
        )
