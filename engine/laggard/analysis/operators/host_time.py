"""Shares a rank's own time out among the spans of its host."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from laggard.kernels.graph import span_nesting
from laggard.kernels.graph.coverage import paint, time_between
from laggard.lake import StoredJob
from laggard.readers.traces.python_frames import user_frame
from laggard.timeline.columns import Integers

# The key of the own time that no name accounts for.
REST = ""
_HOST_WORK = ("operator", "launch", "annotation", "dataload", "gc", "checkpoint", "optimizer")
# Where labels overlap the higher one gets the time, so _OWN is left with the idle part.
_OWN, _BUSY = 1, 2
_END = pl.col("start_ns") + pl.col("duration_ns")


@dataclass(frozen=True)
class RankSteps:
    """Some steps of one rank."""

    # The spans that overlap the steps, with the columns of `events`.
    spans: pl.DataFrame
    # The stretches of the steps in which no communication held the rank up.
    own: pl.DataFrame

    @classmethod
    def read(cls, job: StoredJob, rank: int, steps: Integers) -> "RankSteps":
        own = job.read("trace_segments", ["step", "start_ns", "duration_ns"], ranks=[rank])
        own = own.filter(pl.col("step").is_in(steps.tolist()))
        windows = own.group_by("step").agg(pl.col("start_ns").min(), end=_END.max())
        # A function that runs the whole training loop belongs to no step, so choose by time.
        overlaps = [
            (start <= _END) & (pl.col("start_ns") <= end) for _, start, end in windows.rows()
        ]
        columns = ["kind", "name", "start_ns", "duration_ns", "on_device", "lane"]
        spans = job.read("events", columns, ranks=[rank])
        return cls(spans.filter(pl.any_horizontal(False, *overlaps)), own)


def by_host_operator(steps: RankSteps) -> dict[str, float]:
    """The time in which the device idled, by the innermost operator that the host was in."""
    host = _training_threads(steps.spans).filter(pl.col("kind").is_in(_HOST_WORK))
    busy = steps.spans.filter(pl.col("kind").is_in(("compute", "memory")))
    return _by_innermost(host, steps.own, busy)


def by_user_frame(steps: RankSteps) -> dict[str, float]:
    """The time in which the host held the rank back, by the innermost function of the user's."""
    host = _training_threads(steps.spans).filter(kind="python")
    users = [name for name in host["name"].unique() if user_frame(name)]
    busy = steps.spans.filter("on_device", pl.col("kind").is_in(("compute", "memory")))
    return _by_innermost(host.filter(pl.col("name").is_in(users)), steps.own, busy)


def _training_threads(spans: pl.DataFrame) -> pl.DataFrame:
    """Other threads, such as a logger's, are always in some call and hold nothing up."""
    host = spans.filter(~pl.col("on_device"))
    launches = (pl.col("kind") == "launch") & pl.col("name").str.contains("Launch", literal=True)
    lanes = host.filter(launches | pl.col("kind").is_in(("step", "compute")))["lane"].unique()
    return host.filter(pl.col("lane").is_in(lanes.to_list()))


def _by_innermost(host: pl.DataFrame, own: pl.DataFrame, busy: pl.DataFrame) -> dict[str, float]:
    """Gives each moment of `own` outside `busy` to the open span of `host` that began last.

    Threads are taken together, since the main one only waits while another runs the backward pass.
    """
    if host.is_empty():
        return {}
    start, duration = _times(host)
    cuts = np.unique(np.append(start, start + duration))
    spans, pieces = len(start), len(cuts) - 1
    owner = span_nesting.enclosing(
        np.arange(spans),
        spans + np.arange(pieces),
        np.zeros(spans + pieces, np.int32),
        np.append(start, cuts[:-1]),
        np.append(duration, np.diff(cuts)),
    )
    since, length = _times(pl.concat([part["start_ns", "duration_ns"] for part in (own, busy)]))
    label = np.repeat(np.array([_OWN, _BUSY], np.int8), [own.height, busy.height])
    edges, labels = paint(since, since + length, label, _BUSY + 1)
    counted = time_between(edges, labels, _BUSY + 1, cuts[:-1], cuts[1:])[:, _OWN]
    spent = np.bincount(owner[owner >= 0], counted[owner >= 0], spans)
    named = host.select("name", ns=spent).group_by("name").sum().filter(pl.col("ns") > 0)
    return dict(named.rows()) | {REST: float(own["duration_ns"].sum() - spent.sum())}


def _times(spans: pl.DataFrame) -> tuple[Integers, Integers]:
    return spans["start_ns"].to_numpy(writable=True), spans["duration_ns"].to_numpy(writable=True)
