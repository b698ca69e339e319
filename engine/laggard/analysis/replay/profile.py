"""Where each rank's own time went, step by step."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from laggard import kernels
from laggard.lake import StoredJob
from laggard.timeline.columns import Floats, Integers, split_rows


class Part(StrEnum):
    """A share of a rank's own time. The first five are columns of `steps`."""

    COMPUTE = "compute_ns"
    DATALOAD = "dataload_ns"
    GC = "gc_ns"
    CHECKPOINT = "checkpoint_ns"
    EVALUATION = "evaluation_ns"
    # The remainder if compute is measured: time in which the GPU is idle but not waiting for a
    # peer.
    HOST = "host"
    # The remainder if compute is not measured.
    UNEXPLAINED = "unexplained"


MEASURED_PARTS = (Part.COMPUTE, Part.DATALOAD, Part.GC, Part.CHECKPOINT)
# A trace cannot tell evaluation from other compute.
TABLE_PARTS = (*MEASURED_PARTS, Part.EVALUATION)


@dataclass(frozen=True)
class Workers:
    """The seen ranks, ascending."""

    rank: NDArray[np.int32]
    # Zero without a pipeline.
    stage: Integers
    replica: Integers
    host: list[str | None]

    @classmethod
    def of(cls, job: StoredJob) -> "Workers":
        ranks = job.read("ranks", ["rank", "stage", "replica", "host"]).sort("rank")
        stage, replica = (ranks[name].to_numpy() for name in ("stage", "replica"))
        return cls(
            ranks["rank"].to_numpy(),
            np.nan_to_num(stage, nan=0).astype(np.int64),
            np.nan_to_num(replica, nan=-1).astype(np.int64),
            ranks["host"].to_list(),
        )

    @cached_property
    def stages(self) -> dict[int, Integers]:
        """The columns of each stage's ranks, which are each other's peers."""
        numbers, index = np.unique(self.stage, return_inverse=True)
        return dict(zip(numbers.tolist(), split_rows(index, len(numbers)), strict=True))


@dataclass(frozen=True)
class Profile:
    """Matrices of [step, rank] in nanoseconds, NaN where a rank did not record the step."""

    steps: Integers
    workers: Workers
    step_ns: Floats
    # The step less the time in which peers or the network held the rank up.
    own: Floats
    # They sum to `own`.
    parts: dict[Part, Floats]
    tokens: Floats | None = None


def of_ranks(matrix: Floats, columns: Integers) -> Floats:
    """The given columns, without a copy if that is all of them."""
    return matrix if len(columns) == matrix.shape[1] else matrix[:, columns]


def row_medians(matrix: Floats) -> Floats:
    """The median of each row, skipping NaN."""
    return np.asarray(kernels.skew(np.ascontiguousarray(matrix), device="cpu").median, np.float64)


def lower_quartiles(matrix: Floats) -> Floats:
    """The value a quarter of the way up each row, skipping NaN."""
    seen = np.count_nonzero(matrix == matrix, axis=1, keepdims=True)
    return np.take_along_axis(np.sort(matrix, axis=1), seen // 4, axis=1)[:, 0]


def column_medians(matrix: Floats) -> Floats:
    return row_medians(matrix.T)


def median(values: Floats) -> float:
    """The median of all values, skipping NaN; zero if there is none."""
    known = values[values == values]
    if not len(known):
        return 0.0
    half = len(known) // 2
    # A part such as GC is zero in most steps, and NumPy partitions tied values ten times as slowly.
    guess = known[half]
    if 2 * np.count_nonzero(known == guess) > len(known):
        return float(guess)
    # Most calls are on few values, where a kernel's checks would cost more than its work saves.
    known.partition(half)
    below = known[half] if len(known) % 2 else known[:half].max()
    return (float(below) + float(known[half])) / 2


def weighted_quantile(values: Floats, weights: Floats, share: float) -> float:
    """The value at which that share of the weight is reached."""
    order = np.argsort(values)
    return float(values[order][np.searchsorted(np.cumsum(weights[order]), weights.sum() * share)])


def weighted_median(values: Floats, weights: Floats) -> float:
    return weighted_quantile(values, weights, 0.5)


def robust_sigma(values: Floats) -> float:
    """The standard deviation of normal noise, from the median distance to the median."""
    return 1.4826 * median(np.abs(values - median(values)))


def mean(values: Floats) -> float:
    """The mean of all values, skipping NaN; zero if there is none."""
    total = float(values.sum())
    if total == total:
        return total / max(values.size, 1)
    return float(np.nansum(values)) / max(int(np.count_nonzero(~np.isnan(values))), 1)


def sample(count: int, most: int) -> Integers:
    """A repeatable sample of ascending indices, spaced so that no periodic pattern biases it."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))
