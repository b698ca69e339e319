"""Shares a rank's own time out among the spans of its host."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from laggard.kernels.graph import span_nesting
from laggard.kernels.graph.coverage import paint, time_between
from laggard.lake import StoredJob
from laggard.readers.traces.python_frames import user_frame
from laggard.timeline.columns import Floats, Integers

# The key of the own time that no name accounts for.
REST = ""
_HOST_WORK = ("operator", "launch", "annotation", "dataload", "gc", "checkpoint", "optimizer")
# Where labels overlap the higher one gets the time, so _OWN is left with the idle part.
_OWN, _BUSY = 1, 2
_WORK = pl.col("kind").is_in(("compute", "memory"))
_END = pl.col("start_ns") + pl.col("duration_ns")


@dataclass(frozen=True)
class RankSteps:
    """Some steps of one rank."""

    # The spans that overlap the steps, with the columns of `events`.
    spans: pl.DataFrame
    # The stretches of the steps in which no communication held the rank up.
    own: pl.DataFrame
    # Their rows of `trace_launches`.
    launches: pl.DataFrame

    @classmethod
    def read(cls, job: StoredJob, rank: int, steps: Integers) -> "RankSteps":
        own, launches = (
            job.read(table, ranks=[rank]).filter(pl.col("step").is_in(steps.tolist()))
            for table in ("trace_segments", "trace_launches")
        )
        # A host that runs ahead launches a step's kernels before the device begins it.
        asked = launches.select("step", start_ns="launch_ns", duration_ns=pl.lit(0, pl.Int64))
        covered = pl.concat([own.select(asked.columns), asked])
        windows = covered.group_by("step").agg(pl.col("start_ns").min(), end=_END.max())
        # A function that runs the whole training loop belongs to no step, so choose by time.
        overlaps = [
            _END.ge(first) & pl.col("start_ns").le(last) for _, first, last in windows.rows()
        ]
        columns = ["kind", "name", "start_ns", "duration_ns", "on_device", "lane"]
        spans = job.read("events", columns, ranks=[rank])
        return cls(spans.filter(pl.any_horizontal(False, *overlaps)), own, launches)


def by_host_operator(steps: RankSteps) -> dict[str, float]:
    """The time in which the device idled, by the innermost operator that the host was in."""
    host = _training_threads(steps.spans).filter(pl.col("kind").is_in(_HOST_WORK))
    if host.is_empty():
        return {}
    return _by_name(host, _idle_time(host, steps.own, steps.spans.filter(_WORK)), steps.own)


def by_user_frame(steps: RankSteps) -> dict[str, float]:
    """The rank's own time, by the innermost function of the user's that is behind it.

    That is the one that launched the running kernel, or else the one that the host was in.
    """
    host = _training_threads(steps.spans).filter(kind="python")
    users = [name for name in host["name"].unique() if user_frame(name)]
    host = host.filter(pl.col("name").is_in(users))
    if host.is_empty():
        return {}
    idle = _idle_time(host, steps.own, steps.spans.filter(_WORK, "on_device"))
    launch, length = (steps.launches[name].to_numpy() for name in ("launch_ns", "duration_ns"))
    return _by_name(host, idle + _to_innermost(host, launch, length), steps.own)


def _training_threads(spans: pl.DataFrame) -> pl.DataFrame:
    """Other threads, such as a logger's, are always in some call and hold nothing up."""
    host = spans.filter(~pl.col("on_device"))
    launches = (pl.col("kind") == "launch") & pl.col("name").str.contains("Launch", literal=True)
    lanes = host.filter(launches | pl.col("kind").is_in(("step", "compute")))["lane"].unique()
    return host.filter(pl.col("lane").is_in(lanes.to_list()))


def _idle_time(host: pl.DataFrame, own: pl.DataFrame, busy: pl.DataFrame) -> Floats:
    """Each span's share of the time in `own` that `busy` does not cover."""
    start, duration = _times(host)
    cuts = np.unique(np.append(start, start + duration))
    since, length = _times(pl.concat([part["start_ns", "duration_ns"] for part in (own, busy)]))
    label = np.repeat(np.array([_OWN, _BUSY], np.int8), [own.height, busy.height])
    edges, labels = paint(since, since + length, label, _BUSY + 1)
    idle = time_between(edges, labels, _BUSY + 1, cuts[:-1], cuts[1:])[:, _OWN]
    return _to_innermost(host, cuts[:-1] + np.diff(cuts) // 2, idle)


def _to_innermost(host: pl.DataFrame, moment: Integers, ns: Integers) -> Floats:
    """Gives each of `ns` to the span that was open at its moment and began last.

    Threads are taken together, since the main one only waits while another runs the backward pass.
    """
    (start, duration), spans = _times(host), host.height
    owner = span_nesting.enclosing(
        np.arange(spans),
        spans + np.arange(len(moment)),
        np.zeros(spans + len(moment), np.int32),
        np.append(start, moment),
        np.append(duration, np.zeros_like(moment)),
    )
    return np.asarray(np.bincount(owner[owner >= 0], ns[owner >= 0], spans), np.float64)


def _by_name(host: pl.DataFrame, spent: Floats, own: pl.DataFrame) -> dict[str, float]:
    named = host.select("name", ns=spent).group_by("name").sum().filter(pl.col("ns") > 0)
    return dict(named.rows()) | {REST: float(own["duration_ns"].sum() - spent.sum())}


def _times(spans: pl.DataFrame) -> tuple[Integers, Integers]:
    return spans["start_ns"].to_numpy(writable=True), spans["duration_ns"].to_numpy(writable=True)
