"""The times in `steps` that a user can ask about, and the ranks to ask them of."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from laggard.analysis.step_matrix import seen_ranks
from laggard.analysis.views import measuring
from laggard.errors import InputError, UsageError
from laggard.lake import StoredJob

METRICS = ("step", "work", "wait", "comm", "compute", "dataload", "gc", "checkpoint")


def with_metric(job: StoredJob, metric: str) -> StoredJob:
    """The job, or its profile if only that measures the metric."""
    return measuring(job, f"{metric.removesuffix('_ns').removesuffix('_time')}_ns")


def metric_column(job: StoredJob, metric: str) -> str:
    name = metric.removesuffix("_ns").removesuffix("_time")
    if name not in METRICS:
        raise UsageError(f"the metric must be one of {', '.join(METRICS)}, not {metric!r}")
    if not job.files("steps"):
        raise InputError(job.id, "has no steps in the lake")
    known = [each for each in METRICS if f"{each}_ns" in ("step_ns", "work_ns", *job.info.measured)]
    if name not in known:
        raise InputError(job.id, f"its input did not measure {name}; it has {', '.join(known)}")
    return f"{name}_ns"


def rank_places(job: StoredJob, ranks: Iterable[int] | None) -> NDArray[np.intp]:
    """The columns of the job's step matrices that hold `ranks`, or all of them."""
    seen = seen_ranks(job)
    if ranks is None:
        return np.arange(len(seen))
    places = np.flatnonzero(np.isin(seen, list(ranks)))
    if not len(places):
        raise UsageError(f"job {job.id} has none of those ranks")
    return places


def as_index(places: NDArray[np.intp]) -> NDArray[np.intp] | slice:
    """A slice if the places are neighbours, which selects them without a copy."""
    return slice(places[0], places[-1] + 1) if places[-1] - places[0] < len(places) else places
