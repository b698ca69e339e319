"""Kernels run slower beside a collective, which holds part of the GPU even while it only waits.

A culprit's victims wait longest, so they seem to compute more slowly than they will once it is
fixed. The models take that time out of each rank's own, where the recording shows how much it is.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from laggard.analysis.replay.profile import Part, sample, weighted_median
from laggard.kernels.graph.overlap import covered_times, posted_times
from laggard.kernels.graph.replay import Dag, finish_times
from laggard.lake import StoredJob
from laggard.readers.spans import WHOLE_GRAPH
from laggard.timeline.columns import Floats, Integers, Mask

if TYPE_CHECKING:
    from laggard.analysis.replay.graph import Graph

_SAMPLE = 32
# Bounds on the share of overlapped time that is lost. A smaller loss is not worth extra replays.
_LEAST_LOSS, _MOST_LOSS = 0.01, 0.4
# A kernel that is this many times slower or faster beside a collective is taken to be different
# work under the same name.
_OTHER_WORK = 1.8
# Overlap and durations depend on each other. This many rounds are enough for both to settle.
_ROUNDS = 4


@dataclass(frozen=True)
class Overlaps:
    """Finds how long collectives run beside each node of work."""

    dag: Dag
    work_rank: Integers
    message_rank: Integers
    # Sends and receives hold too little of the GPU to count.
    collective: Mask

    def share_of_work(self, durations: Floats) -> Floats:
        work, joins = len(self.work_rank), len(self.work_rank) + len(self.message_rank)
        finish, chosen = finish_times(self.dag, durations), self.collective
        posted = posted_times(*self.dag, finish, work, joins)
        stretches = self.work_rank, finish[:work] - durations[:work], finish[:work]
        messages = self.message_rank[chosen], posted[chosen], finish[work:joins][chosen]
        return np.asarray(covered_times(*stretches, *messages) / np.maximum(durations[:work], 1))


@dataclass(frozen=True)
class Contention:
    overlaps: Overlaps
    # The share of the overlapped time that is lost.
    loss: float
    # For each node of work: the share of it that is compute, and the time that it lost.
    computing: Floats
    recorded: Floats

    def settled(self, durations: Floats) -> Floats:
        """Replaces the recorded loss to contention with the loss at these durations."""
        work = slice(0, len(self.recorded))
        clear, settled = np.maximum(durations[work] - self.recorded, 0), durations.copy()
        for _ in range(_ROUNDS):
            lost = self.loss * self.computing * self.overlaps.share_of_work(settled)
            settled[work] = clear / (1 - lost)
        return settled


def measured_contention(job: StoredJob, graph: "Graph") -> Contention | None:
    """Measured on kernels that a rank ran with and without a collective in the same step."""
    steps, workers, durations = graph.steps, graph.workers, graph.duration
    columns, first = sample(len(workers.rank), _SAMPLE), max(len(steps) - _SAMPLE, 0)
    kernels = job.read(
        "kernels", steps=(int(steps[first]), int(steps[-1])), ranks=workers.rank[columns].tolist()
    )
    slowed = _slowed_kernels(kernels)
    if slowed.is_empty():
        return None
    compute, member = graph.work.parts[Part.COMPUTE], graph.cell % len(workers.rank)
    work = len(compute)
    one_way = np.isin(graph.types, ("send", "recv"))[graph.type[work:]]
    overlaps = Overlaps(graph.dag, member[:work], member[work:], ~one_way)
    overlapped = overlaps.share_of_work(durations) * compute
    recent = graph.cell[:work] >= first * len(workers.rank)
    by_rank = np.bincount(overlaps.work_rank, overlapped * recent, len(workers.rank))
    # The kernels compared overlapped for at most this long, so the loss is never overstated.
    compared = workers.rank.searchsorted(slowed["rank"].to_numpy())
    time = np.minimum(by_rank[compared], slowed["beside_ns"].to_numpy())
    if not time.sum() > 0:
        return None
    loss = weighted_median(slowed["extra_ns"].to_numpy() / np.maximum(time, 1), time)
    if loss < _LEAST_LOSS:
        return None
    loss = min(loss, _MOST_LOSS)
    computing = np.minimum(compute / np.maximum(durations[:work], 1), 1)
    return Contention(overlaps, loss, computing, loss * overlapped)


def _slowed_kernels(kernels: pl.DataFrame) -> pl.DataFrame:
    """For each rank, the time of overlapped calls that can be compared, and how much is extra."""
    beside, expected = pl.col("beside_ns"), pl.col("expected_ns")
    compared = (beside / expected).is_between(1 / _OTHER_WORK, _OTHER_WORK)
    return (
        # A whole graph has no grid or shapes to show that two replays did the same work.
        kernels.filter(~pl.col("name").cast(pl.String).str.starts_with(WHOLE_GRAPH))
        .with_columns(
            beside_ns=pl.col("total_ns") - pl.col("clear_ns"),
            expected_ns=(pl.col("calls") / pl.col("clear_calls") - 1) * pl.col("clear_ns"),
        )
        .group_by("rank")
        .agg(
            extra_ns=(beside - expected).filter(compared).sum(),
            beside_ns=beside.filter(compared).sum(),
        )
        .filter(beside > 0)
        .sort("rank")
    )
