"""A plan that gives every microbatch about the same sum of squared sequence lengths."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from laggard.errors import UsageError
from laggard.kernels.simulation.packing import deal_to_lightest


@dataclass(frozen=True)
class Packing:
    # sequence (its row in the file), length, step, replica, microbatch.
    plan: pl.DataFrame
    # By how much a step's costliest microbatch exceeds the mean, in file order and as planned.
    excess_before: float
    excess_after: float
    # The most tokens in a microbatch, over the mean.
    token_peak: float

    @property
    def share_removed(self) -> float:
        return max(1 - self.excess_after / self.excess_before, 0.0) if self.excess_before else 0.0


def pack(
    lengths: NDArray[np.int64], replicas: int, microbatches: int, per_step: int | None
) -> Packing:
    """Attention's cost grows with the square of a length. No sequence leaves its step."""
    bins, batch = replicas * microbatches, min(per_step or len(lengths), len(lengths))
    if batch < bins:
        raise UsageError(
            f"a step has {bins:,} microbatches, so it needs at least as many sequences, not "
            f"{batch:,}"
        )
    index, cost = np.arange(len(lengths)), lengths.astype(np.float64) ** 2
    step = index // batch
    order = np.lexsort((-cost, step))
    chosen = np.empty(len(lengths), np.int64)
    chosen[order] = deal_to_lightest(cost[order], bins, batch)
    plan = pl.DataFrame(
        {
            "sequence": index,
            "length": lengths,
            "step": step,
            "replica": chosen % replicas,
            "microbatch": chosen // replicas,
        }
    )
    whole = slice(0, len(lengths) // batch * batch)

    def peak(bin_of: NDArray[np.int64], weight: NDArray[np.number]) -> float:
        cells = (step * bins + bin_of)[whole]
        loads = np.bincount(cells, weight[whole], (step[whole][-1] + 1) * bins).reshape(-1, bins)
        return float(loads.max(axis=1).sum() / loads.mean(axis=1).sum())

    in_file_order = index % batch * bins // batch
    return Packing(
        plan, peak(in_file_order, cost) - 1, peak(chosen, cost) - 1, peak(chosen, lengths)
    )
