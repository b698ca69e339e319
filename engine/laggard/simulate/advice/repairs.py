"""Mitigations that remove a cause and leave the job's structure alone."""

from collections.abc import Iterator

from laggard.simulate.advice.remedy import Problem, Remedy

_RESTART = "One restart from a checkpoint."
# The mitigation, its price and its risk, for causes whose finding already says what to do.
_REPAIRS = {
    "slow_worker": (
        "replace_node",
        f"A spare for each slow node. {_RESTART}",
        "Low. Test the node before it returns.",
    ),
    "data_loading": (
        "fix_loader",
        "More CPU, host memory or storage bandwidth.",
        "Low. The gain needs the whole wait to go.",
    ),
    "host_stall": (
        "fix_host",
        "Time to find the host's extra work.",
        "Low. The trace does not say what it is.",
    ),
    "checkpoint": (
        "save_asynchronously",
        "Host memory for a copy of the state.",
        "The copy itself still stalls, so the gain is an upper bound.",
    ),
    "network": (
        "repair_network",
        f"A fabric repair, or other nodes. {_RESTART}",
        "Congestion may be another job's.",
    ),
    "unknown": (
        "investigate",
        "An engineer's time.",
        "The cause is not known, so the gain is an upper bound.",
    ),
}


def is_repair(remedy: Remedy) -> bool:
    return remedy.cause in _REPAIRS and remedy.mitigation == _REPAIRS[remedy.cause][0]


def repair(problem: Problem) -> Iterator[Remedy]:
    found = problem.found
    if found.cause in _REPAIRS:
        mitigation, price, risk = _REPAIRS[found.cause]
        yield Remedy(
            mitigation=mitigation,
            cause=found.cause,
            action=found.action,
            price=price,
            risk=risk,
            saving=found.saving,
            ranks=found.ranks,
        )


def plan_gc(problem: Problem) -> Iterator[Remedy]:
    found = problem.found
    if found.cause != "gc_pause":
        return
    # Each rank still collects for as long as it did, but all at the same time.
    pausing = len(found.ranks) or len(problem.case.profile.workers.rank)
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
