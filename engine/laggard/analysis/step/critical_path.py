"""One step of a job as the replay sees it: recorded, ideal, and the chain that set its length."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from laggard.analysis.replay.barrier import BarrierModel
from laggard.analysis.replay.graph import GraphModel
from laggard.analysis.replay.profile import Part, Workers, mean
from laggard.analysis.replay.windows import graph_model, step_profile
from laggard.analysis.unmeasured import as_measured
from laggard.errors import UsageError
from laggard.kernels.graph.replay import critical_nodes, finish_times
from laggard.lake import StoredJob
from laggard.timeline.columns import Floats, Integers

SCHEMA = pl.Schema(
    {"rank": pl.Int32, "activity": pl.String, "start_ns": pl.Int64, "duration_ns": pl.Int64}
)
_ACTIVITY = {
    Part.DATALOAD: "dataload",
    Part.HOST: "host",
    Part.GC: "gc",
    Part.COMPUTE: "compute",
    Part.EVALUATION: "compute",
    Part.UNEXPLAINED: "work",
    Part.CHECKPOINT: "checkpoint",
}
# The ideal step is taken from the steps around it, so that one slow step is not its own ideal.
_NEIGHBOURS = 8


def recorded_timeline(job: StoredJob, step: int) -> pl.DataFrame:
    """What each rank did: a part of its own time, wait, unmeasured, or a communication."""
    return _timeline(job, step, ideal=False)


def ideal_timeline(job: StoredJob, step: int) -> pl.DataFrame:
    """The same step with average work and typical transfers everywhere."""
    return _timeline(job, step, ideal=True)


def critical_path(job: StoredJob, step: int) -> pl.DataFrame:
    """The activities, in time order, of which none could be longer without delaying the step."""
    model, row = _model(job, step)
    if isinstance(model, BarrierModel):
        slowest = model.profile.workers.rank[np.nanargmax(model.profile.own[row])]
        return _believed(job, step, _barrier_rows(model, row, ideal=False).filter(rank=slowest))
    graph = model.graph
    finish, nodes = finish_times(graph.dag, graph.duration), _nodes_of(model, row)
    work = nodes[nodes < len(graph.work.piece)]
    chain = critical_nodes(graph.dag, finish, int(work[np.argmax(finish[work])]))
    rows = _graph_rows(
        _Replayed(model, graph.duration, finish, nodes),
        chain[np.isin(chain, nodes)].astype(np.int64),
    )
    return _join_neighbours(rows.sort("start_ns", maintain_order=True))


def _timeline(job: StoredJob, step: int, *, ideal: bool) -> pl.DataFrame:
    model, row = _model(job, step)
    if isinstance(model, BarrierModel):
        return _believed(job, step, _barrier_rows(model, row, ideal=ideal))
    durations, nodes = model.ideal if ideal else model.graph.duration, _nodes_of(model, row)
    replayed = _Replayed(model, durations, finish_times(model.graph.dag, durations), nodes)
    rows = pl.concat([_graph_rows(replayed, nodes), _waits(replayed)])
    return _join_neighbours(rows.sort("rank", "start_ns", maintain_order=True))


def _model(job: StoredJob, step: int) -> tuple[GraphModel | BarrierModel, int]:
    if job.read("steps", ["step"], steps=(step, step)).is_empty():
        info = job.info
        held = (
            f"its steps run from {info.first_step} to {info.last_step}"
            if info.steps
            else "it has none"
        )
        raise UsageError(f"job {job.id} has no step {step}; {held}")
    around = (step - _NEIGHBOURS, step + _NEIGHBOURS)
    model = graph_model(job, around) or BarrierModel(step_profile(job, around), sees_transfers=True)
    row = int(np.searchsorted(model.profile.steps, step))
    if isinstance(model, BarrierModel) and step not in model.profile.steps:
        # No rank timed this step, so the checks left it out.
        return BarrierModel(step_profile(job, (step, step)), sees_transfers=True), 0
    return model, row


@dataclass(frozen=True)
class _Replayed:
    model: GraphModel
    durations: Floats
    finish: Floats
    # The step's work and messages.
    nodes: Integers

    @property
    def origin(self) -> float:
        """When the first rank began the step. An op log's steps each begin at zero."""
        taps = self.model.graph.taps
        opening = self.nodes[taps.weight[self.nodes] < 0]
        return float(self.finish[opening].min()) if len(opening) else 0.0

    def rows(
        self, nodes: Integers, activity: object, start: Floats, length: Floats
    ) -> pl.DataFrame:
        workers: Workers = self.model.graph.workers
        rank = workers.rank[self.model.graph.cell[nodes] % len(workers.rank)]
        columns = (rank, activity, np.round(start - self.origin), np.round(length))
        frame = pl.DataFrame(dict(zip(SCHEMA, columns, strict=True))).cast(SCHEMA)
        return frame.filter(pl.col("duration_ns") > 0)


def _nodes_of(model: GraphModel, row: int) -> Integers:
    return np.flatnonzero(model.graph.cell // len(model.graph.workers.rank) == row)


def _graph_rows(replayed: _Replayed, nodes: Integers) -> pl.DataFrame:
    graph, length = replayed.model.graph, replayed.durations
    start = replayed.finish - length
    work, messages = nodes[nodes < len(graph.work.piece)], nodes[nodes >= len(graph.work.piece)]
    frames = [
        replayed.rows(
            messages, np.array(graph.types)[graph.type[messages]], start[messages], length[messages]
        )
    ]
    parts = {part: graph.work.parts[part][work] for part in _ACTIVITY if part in graph.work.parts}
    if length is not graph.duration:
        parts = {Part.COMPUTE: parts[Part.COMPUTE] + 1e-9}
    total, at = sum(parts.values()), start[work]
    # The order inside a stretch is not kept, so its parts are laid out in their usual order.
    for part, spent in parts.items():
        share = length[work] * np.divide(spent, total, out=np.zeros(len(work)), where=total > 0)
        frames.append(replayed.rows(work, np.full(len(work), _ACTIVITY[part]), at, share))
        at = at + share
    return pl.concat(frames)


def _waits(replayed: _Replayed) -> pl.DataFrame:
    """The time in which a rank does no work and moves no data, up to its last activity."""
    model, nodes = replayed.model, replayed.nodes
    cell, end = model.graph.cell[nodes], replayed.finish[nodes]
    opens = model.graph.taps.weight[nodes] < 0
    start = np.where(opens, end, end - replayed.durations[nodes])
    order = np.lexsort((start, cell))
    nodes, cell, start, end = nodes[order], cell[order], start[order], end[order]
    apart = (cell - cell[0]) * (end.max() - start.min() + 1)
    busy_until = np.maximum.accumulate(end + apart) - apart
    first = np.append(True, cell[1:] != cell[:-1])
    since = np.where(first, start if opens.any() else 0.0, np.roll(busy_until, 1))
    return replayed.rows(nodes, np.full(len(nodes), "wait"), since, start - since)


def _barrier_rows(model: BarrierModel, row: int, *, ideal: bool) -> pl.DataFrame:
    profile = model.profile
    seen = ~np.isnan(profile.own[row])
    parts = {part: profile.parts[part] for part in _ACTIVITY if part in profile.parts}
    spent = {
        _ACTIVITY[part]: np.maximum(
            np.full(seen.sum(), mean(ns)) if ideal else np.nan_to_num(ns[row, seen]), 0
        )
        for part, ns in parts.items()
    }
    own = np.asarray(sum(spent.values()))
    length = (model.ideal_times() if ideal else model.replayed)[row]
    spent |= {"wait": own.max() - own, "transfer": np.full(len(own), length - own.max())}
    lengths = np.round(np.array(list(spent.values())).T)
    columns = (
        np.repeat(profile.workers.rank[seen], len(spent)),
        np.tile(list(spent), len(own)),
        (lengths.cumsum(axis=1) - lengths).ravel(),
        lengths.ravel(),
    )
    frame = pl.DataFrame(dict(zip(SCHEMA, columns, strict=True))).cast(SCHEMA)
    return frame.filter(pl.col("duration_ns") > 0)


def _believed(job: StoredJob, step: int, rows: pl.DataFrame) -> pl.DataFrame:
    """Where no rank's own time can be told from its waiting, neither is claimed."""
    if as_measured(job, job.read("steps", steps=(step, step)))["work_ns"].count():
        return rows
    guessed = dict.fromkeys(("work", "host", "wait", "transfer"), "unmeasured")
    return _join_neighbours(rows.with_columns(pl.col("activity").replace(guessed)))


def _join_neighbours(rows: pl.DataFrame) -> pl.DataFrame:
    """One row for an activity that goes straight on."""
    end = pl.col("start_ns") + pl.col("duration_ns")
    same = (pl.col("rank") == pl.col("rank").shift()) & (
        pl.col("activity") == pl.col("activity").shift()
    )
    goes_on = same & ((pl.col("start_ns") - end.shift()).abs() <= 2)
    return (
        rows.group_by((~goes_on).fill_null(True).cum_sum().alias("run"), maintain_order=True)
        .agg(pl.first("rank", "activity", "start_ns"), pl.sum("duration_ns"))
        .drop("run")
    )
