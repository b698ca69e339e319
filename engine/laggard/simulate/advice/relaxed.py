"""Mitigations that stop waiting for everyone, and so change how the model converges.

They are priced by running their rule over the job's own recorded work.
"""

from collections.abc import Iterator

import numpy as np

from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.replay.graph import GraphModel
from laggard.analysis.replay.profile import mean, median
from laggard.simulate.advice.remedy import Problem, Remedy
from laggard.timeline.columns import Floats, split_rows

_FEWEST_REPLICAS = 4
_GROUP_PERIOD = 2
# K-sync goes on without this share of the replicas.
_LEFT_BEHIND = 1 / 8


def hierarchical(problem: Problem) -> Iterator[Remedy]:
    work = _replica_work(problem)
    if work is None:
        return
    evidence, replicas = problem.evidence, work.shape[1]
    group = next((size for size in (8, 4, 2) if replicas % size == 0 and size < replicas), 1)
    period = 4 if replicas <= 16 else 8
    cycles = len(work) // period
    if not cycles:
        return
    meetings = period // _GROUP_PERIOD
    grouped = work[: cycles * period].reshape(cycles, meetings, _GROUP_PERIOD, -1, group)
    # Averaging follows the step, so unlike gradient reduction none of it is hidden.
    cycle = grouped.sum(axis=2).max(axis=3).sum(axis=1).max(axis=1) + meetings * _whole_transfer(
        evidence
    )
    today = evidence.model.replayed
    yield Remedy(
        mitigation="hierarchical_sgd",
        cause=problem.found.cause,
        action=f"Average models in groups of {group} every {_GROUP_PERIOD} steps, and over all "
        f"replicas every {period}.",
        price="Hierarchical model averaging in place of gradient all-reduce, and a warm-up.",
        risk="Changes convergence: replicas drift apart between averagings. Compare the loss "
        "first.",
        modelled_ns=float(today.sum() * (1 - cycle.sum() / today[: cycles * period].sum())),
        changes_convergence=True,
    )


def k_sync(problem: Problem) -> Iterator[Remedy]:
    work = _replica_work(problem)
    if work is None:
        return
    replicas, today = work.shape[1], problem.evidence.model.replayed
    kept = replicas - max(1, int(_LEFT_BEHIND * replicas))
    ordered = np.sort(work, axis=1)
    # A step learns from fewer samples, so it takes more of them to do the same work.
    then = (today - (ordered[:, -1] - ordered[:, kept - 1])) * replicas / kept
    yield Remedy(
        mitigation="async_sgd",
        cause=problem.found.cause,
        action=f"Go on once {kept} of the {replicas} replicas have finished (K-sync SGD).",
        price=f"{1 - kept / replicas:.0%} of the work is discarded, which the gain allows for.",
        risk="Changes convergence: slow samples are dropped more often, which biases the gradient.",
        modelled_ns=float((today - then).sum()),
        changes_convergence=True,
    )


def nonuniform_tensor(problem: Problem) -> Iterator[Remedy]:
    evidence, found = problem.evidence, problem.found
    info = evidence.job.info
    tensor, replicas = info.layout.get("tensor", 1), info.layout.get("data", 1)
    if found.cause != "slow_worker" or len(found.ranks) != 1 or min(tensor, replicas) < 2:
        return
    repaired = evidence.model.step_times(found.saving).sum()
    # To keep pace on one GPU fewer, that replica takes a smaller batch.
    batch_lost = 1 / (tensor * replicas)
    yield Remedy(
        mitigation="nonuniform_tensor_parallelism",
        cause=found.cause,
        action="Until it is replaced, drop the slow GPU and run its group at tensor degree "
        f"{tensor - 1}.",
        price=f"Framework support for resharding; the batch shrinks by {batch_lost:.1%}, which "
        "the gain allows for.",
        risk="Changes convergence a little, because the batch shrinks. Helps only if "
        "one GPU of the group is slow.",
        modelled_ns=float(evidence.model.replayed.sum() - repaired / (1 - batch_lost)),
        changes_convergence=True,
        ranks=found.ranks,
    )


def _replica_work(problem: Problem) -> Floats | None:
    """[step, replica]; None unless lateness moves between the replicas of a job without stages."""
    profile, found = problem.evidence.profile, problem.found
    if not (found.rotating or found.cause == "outlier_input") or len(profile.workers.stages) > 1:
        return None
    work = np.where(np.isnan(profile.own), median(profile.own), profile.own)
    if (profile.workers.replica >= 0).all():
        numbers, replica = np.unique(profile.workers.replica, return_inverse=True)
        work = np.stack(
            [work[:, own].max(axis=1) for own in split_rows(replica, len(numbers))], axis=1
        )
    return work if work.shape[1] >= _FEWEST_REPLICAS else None


def _whole_transfer(evidence: Evidence) -> float:
    actual = evidence.model.transfers().actual
    links = np.count_nonzero(~np.isnan(actual), axis=1)
    if isinstance(evidence.model, GraphModel) and links.any():
        return mean(np.nanmax(actual[links > 0], axis=1))
    return median(evidence.model.replayed - np.fmax.reduce(evidence.profile.own, axis=1))
