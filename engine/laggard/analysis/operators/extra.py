"""Compares where the host's time went on slow ranks and on their peers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np
import polars as pl

from laggard.analysis.diagnosis.results import Frame, Operator
from laggard.analysis.operators.host_time import REST, RankSteps, by_host_operator, by_user_frame
from laggard.lake import StoredJob
from laggard.readers.traces.python_frames import user_frame
from laggard.timeline.columns import Integers

# Each side is sampled, so that the cost does not grow with the job.
_MOST_RANKS = 4
_MOST_STEPS = 32
_MOST_LISTED = 5
# A name is listed if its extra time is this share of a step, and of the largest extra time.
_SHARE_OF_STEP = 0.005
_SHARE_OF_LARGEST = 0.1

Measure = Callable[[RankSteps], dict[str, float]]


@dataclass(frozen=True)
class _Sample:
    # For each rank, the time a step under each name.
    ranks: list[dict[str, float]]
    step_ns: float


def extra_frames(
    job: StoredJob,
    slow_ranks: Iterable[int],
    peer_ranks: Iterable[int],
    steps: Integers,
    peer_steps: Integers,
) -> list[Frame]:
    """The user's functions that take longer on the slow ranks, most first.

    The list is empty without Python stacks, and without peers or steps to compare with.
    """
    slow = _sample(job, slow_ranks, steps, by_user_frame)
    peers = _sample(job, peer_ranks if any(slow.ranks) else (), peer_steps, by_user_frame)
    # A peer without stacks would make every function look extra.
    extra = _extra(slow, [rank for rank in peers.ranks if rank])
    return [
        Frame(function=frame.function, file=frame.file, line=frame.line, extra_ns=item.extra_ns)
        for item in extra
        if (frame := user_frame(item.name))
    ]


def extra_host_operators(
    job: StoredJob,
    slow_ranks: Iterable[int],
    peer_ranks: Iterable[int],
    steps: Integers,
    peer_steps: Integers,
) -> list[Operator]:
    """What the hosts of the slow ranks did for longer while their devices idled, most first."""
    slow = _sample(job, slow_ranks, steps, by_host_operator)
    peers = _sample(job, peer_ranks if any(slow.ranks) else (), peer_steps, by_host_operator)
    return _extra(slow, peers.ranks)


def _sample(job: StoredJob, ranks: Iterable[int], steps: Integers, measure: Measure) -> _Sample:
    ranks = [int(rank) for rank in ranks]
    if not ranks or not len(steps) or not job.files("events"):
        return _Sample([], 0.0)
    span = int(np.min(steps)), int(np.max(steps))
    traced = job.read("trace_segments", ["rank", "step"], steps=span, ranks=ranks).unique()
    cells = (
        job.read("steps", ["rank", "step", "step_ns", "work_ns"], steps=span, ranks=ranks)
        .filter(pl.col("step").is_in(np.asarray(steps).tolist()), pl.col("work_ns").is_not_null())
        .join(traced, on=["rank", "step"], how="semi")
    )
    found = []
    for rank in _evenly(cells["rank"].to_numpy(), _MOST_RANKS).tolist():
        chosen = _evenly(cells.filter(rank=rank)["step"].to_numpy(), _MOST_STEPS)
        spent = measure(RankSteps.read(job, rank, chosen))
        found.append({name: ns / len(chosen) for name, ns in spent.items()})
    return _Sample(found, float(np.median(cells["step_ns"].to_numpy())) if found else 0.0)


def _evenly(values: Integers, most: int) -> Integers:
    distinct = np.unique(values)
    count = min(most, len(distinct))
    return distinct[np.arange(count) * len(distinct) // max(count, 1)]


def _extra(slow: _Sample, peers: list[dict[str, float]]) -> list[Operator]:
    if not peers:
        return []
    found = []
    for name in sorted({name for rank in slow.ranks for name in rank}):
        here = fmean(rank.get(name, 0.0) for rank in slow.ranks)
        elsewhere = median(rank.get(name, 0.0) for rank in peers)
        ratio = here / elsewhere if elsewhere else None
        found.append(Operator(name=name, ratio=ratio, extra_ns=round(here - elsewhere)))
    found.sort(key=lambda operator: -operator.extra_ns)
    largest = found[0].extra_ns if found else 0
    least = max(_SHARE_OF_STEP * slow.step_ns, _SHARE_OF_LARGEST * largest)
    return [item for item in found if item.extra_ns > least and item.name != REST][:_MOST_LISTED]
