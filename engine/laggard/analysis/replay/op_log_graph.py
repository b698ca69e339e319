"""The dependency graph of an op log, as in "Understanding Stragglers" (OSDI 2025)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from laggard.analysis.replay.graph import Graph, GraphModel, Messages, Work
from laggard.analysis.replay.model import Link
from laggard.analysis.replay.profile import Part, Workers
from laggard.kernels.graph.replay import Taps, build_dag
from laggard.lake import StoredJob
from laggard.timeline import op_log
from laggard.timeline.columns import (
    Floats,
    Integers,
    Mask,
    group_max,
    group_min,
    number_groups,
    ordinals,
)

_TYPES = (*op_log.KNOWN, "other")
_CODE = {name: code for code, name in enumerate(_TYPES)}
# Sends and receives of one direction count as one type in the attribution.
_REPORTED = [f"{n.split('-')[0]}-pp-comm" if n in op_log.MESSAGES else n for n in _TYPES]
_PIECES_OF_A_TYPE = 2**32

Edges = tuple[Integers, Integers]


@dataclass(frozen=True)
class _Ops:
    """Work first, then communication; within each, by step, rank and start."""

    cell: Integers
    type: Integers
    seq: Integers
    chunk: Integers
    match: Integers
    start: Integers
    end: Integers
    cells: int

    def of(self, *names: str) -> Mask:
        wanted = np.zeros(len(_TYPES), np.bool_)
        wanted[[_CODE[name] for name in names]] = True
        return wanted[self.type]

    def rows(self, *names: str) -> Integers:
        return np.flatnonzero(self.of(*names))


class OpLogModel(GraphModel):
    """Launch gaps are in the graph so that they can be priced. The paper's figures omit them."""

    @cached_property
    def baseline(self) -> Floats:
        durations, parts = self.graph.duration.copy(), self.graph.work.parts
        durations[self._work] -= parts[Part.DATALOAD] + parts[Part.HOST]
        return durations

    @cached_property
    def ideal(self) -> Floats:
        ideal = self.baseline.copy()
        kind = np.append(self._kind_of(self.graph.work.piece), self.graph.messages.size_class)
        kind = kind % len(_TYPES)
        for code in np.flatnonzero(np.bincount(kind)):
            nodes = np.flatnonzero(kind == code)
            typical = np.median if _TYPES[code] in op_log.OPS else np.mean
            ideal[nodes] = typical(ideal[nodes])
        return ideal

    @cached_property
    def _microbatch(self) -> Integers:
        return self.graph.work.piece

    def _kind_of(self, piece: Integers) -> Integers:
        return piece // _PIECES_OF_A_TYPE


def op_log_model(job: StoredJob, steps: tuple[int, int] | None = None) -> OpLogModel:
    return model_of_ops(job.read("logged_ops", steps=steps), Workers.of(job))


def model_of_ops(rows: pl.DataFrame, workers: Workers) -> OpLogModel:
    code = rows["optype"].replace_strict(_CODE, default=_CODE["other"]).to_numpy()
    communicates = np.isin(np.arange(len(_TYPES)), [_CODE[name] for name in op_log.OPS])[code]
    steps, step = np.unique(rows["step"].to_numpy(), return_inverse=True)
    ranks = len(workers.rank)
    cell = step * ranks + np.searchsorted(workers.rank, rows["rank"].to_numpy())
    # The table is in time order within each step and rank.
    order = np.argsort(communicates * len(steps) * ranks + cell, kind="stable")
    seq, chunk, match, start, length = (
        rows[name].to_numpy().astype(np.int64)[order]
        for name in ("seq", "chunk", "match", "start_ns", "duration_ns")
    )
    ops = _Ops(
        cell[order], code[order], seq, chunk, match, start, start + length, len(steps) * ranks
    )
    work = slice(0, int(np.count_nonzero(~communicates)))
    count, matches = len(order), int(match.max(initial=-1)) + 1

    source, target = (
        np.concatenate(side) for side in zip(*_worker_edges(ops, workers), strict=True)
    )
    grouped, joins = np.flatnonzero(match >= 0), match[target] >= 0
    latest_start = group_max(match[grouped], start[grouped], matches)
    duration = length.astype(np.float64)
    duration[grouped] = np.maximum(ops.end[grouped] - latest_start[match[grouped]], 0)
    parts = _parts(ops, work, duration)
    duration[work] = sum(parts.values())

    first_sink = count + matches
    is_last = np.flatnonzero(np.bincount(source, minlength=count) == 0)
    sources = (source, count + match[grouped], is_last)
    into = np.where(joins, count + match[target], target)
    targets = (into, grouped, first_sink + ops.cell[is_last] // ranks)
    nodes = first_sink + len(steps)
    slot = np.append(np.full(first_sink, -1), np.arange(len(steps))).astype(np.int32)
    span = group_max(ops.cell // ranks, ops.end, len(steps))[:, None]
    seen = np.bincount(ops.cell, minlength=ops.cells).reshape(-1, ranks) > 0
    types = list(dict.fromkeys(_REPORTED))
    graph = Graph(
        steps=steps,
        workers=workers,
        dag=build_dag(nodes, np.concatenate(sources), np.concatenate(targets)),
        taps=Taps(slot, np.ones(nodes), len(steps)),
        duration=np.append(duration, np.zeros(nodes - count)),
        cell=ops.cell,
        type=np.array([types.index(name) for name in _REPORTED], np.int8)[ops.type],
        types=types,
        work=Work(
            parts,
            (ops.type * _PIECES_OF_A_TYPE + seq)[work],
            ops.of(op_log.FORWARD)[work],
            seq[work],
        ),
        messages=_messages(ops, slice(work.stop, count), workers),
        step_ns=np.where(seen, span, np.nan),
    )
    return OpLogModel(graph)


def _worker_edges(ops: _Ops, workers: Workers) -> list[Edges]:
    computes = ops.rows(op_log.FORWARD, op_log.BACKWARD, "other")
    edges = [_chain(ops, computes)]
    edges += [_chain(ops, ops.rows(name)) for name in (*op_log.MESSAGES, op_log.ALL_GATHER)]
    for direction in ("forward", "backward"):
        edges += _message_edges(ops, direction, workers)
    gathers, forwards = ops.rows(op_log.ALL_GATHER), ops.rows(op_log.FORWARD)
    edges.append(_meeting(gathers, forwards, ops.cell, np.maximum(ops.chunk, 0)))
    return edges + _closing_edges(ops, computes)


def _chain(ops: _Ops, rows: Integers) -> Edges:
    together = ops.cell[rows[:-1]] == ops.cell[rows[1:]]
    return rows[:-1][together], rows[1:][together]


def _meeting(sources: Integers, targets: Integers, cell: Integers, number: Integers) -> Edges:
    """Edges from each source to the first target with the same cell and number."""
    rows = np.append(sources, targets)
    key, keys = number_groups(cell[rows], number[rows])
    first = np.full(keys, -1)
    first[key[len(sources) :][::-1]] = targets[::-1]
    found = first[key[: len(sources)]]
    return sources[found >= 0], found[found >= 0]


def _message_edges(ops: _Ops, direction: str, workers: Workers) -> list[Edges]:
    computes = ops.rows(f"{direction}-compute")
    sends, receives = ops.rows(f"{direction}-send"), ops.rows(f"{direction}-recv")
    stages = int(workers.stage.max()) + 1
    place = ops.chunk[computes] * stages + workers.stage[ops.cell[computes] % len(workers.rank)]
    last = (int(ops.chunk[computes].max(initial=0)) + 1) * stages - 1
    entry, exit_ = (0, last) if direction == "forward" else (last, 0)

    def served(messages: Integers, unserved_place: int) -> tuple[Integers, Integers]:
        """The computes that have such a message, and the number that pairs them."""
        if len(messages) >= len(computes) or last < stages:
            return computes, ops.seq
        own, number = computes[place != unserved_place], ops.seq.copy()
        number[own] = ordinals(ops.cell[own])
        return own, number

    senders, send_number = served(sends, exit_)
    receivers, receive_number = served(receives, entry)
    receive, compute = _meeting(receives, receivers, ops.cell, receive_number)
    previous = np.full(len(ops.cell), -1)
    earlier, later = _chain(ops, computes)
    previous[later] = earlier
    posted = previous[compute] >= 0
    if last >= stages:
        # Interleaved schedules post a receive several computes ahead.
        posted &= ops.start[receive] >= ops.start[previous[compute]]
    return [
        _meeting(senders, sends, ops.cell, send_number),
        (receive, compute),
        (previous[compute][posted], receive[posted]),
    ]


def _closing_edges(ops: _Ops, computes: Integers) -> list[Edges]:
    last_compute = np.full(ops.cells, -1)
    last_compute[ops.cell[computes]] = computes
    rows = ops.rows(*op_log.CLOSING, op_log.OVERLAPPED_REDUCTION)
    ended = last_compute[ops.cell[rows]]
    reduces = ops.of("grads-reduce-scatter", op_log.OVERLAPPED_REDUCTION)[rows]
    middle = (ops.start[ended] + ops.end[ended]) // 2
    early = reduces & (ended >= 0) & (ops.start[rows] < middle)
    position = np.zeros(len(_TYPES), np.int64)
    position[[_CODE[name] for name in op_log.CLOSING]] = 1 + np.arange(len(op_log.CLOSING))
    position[_CODE[op_log.OVERLAPPED_REDUCTION]] = position[_CODE["grads-reduce-scatter"]]
    closing = np.append(last_compute[last_compute >= 0], rows[~early])
    closing = closing[
        np.lexsort((ops.start[closing], position[ops.type[closing]], ops.cell[closing]))
    ]
    edges = [_chain(ops, closing)]
    if early.any():
        # An overlapped reduction follows the compute that made its gradients, and precedes
        # clipping.
        overlapped = rows[early]
        before = _last_ended(ops, computes, overlapped)
        after = closing[position[ops.type[closing]] >= position[_CODE["grads-reduce-scatter"]]]
        edges += [
            _chain(ops, overlapped),
            (before[before >= 0], overlapped[before >= 0]),
            _meeting(overlapped, after, ops.cell, np.zeros_like(ops.cell)),
        ]
    return edges


def _last_ended(ops: _Ops, among: Integers, rows: Integers) -> Integers:
    """For each row, the operation of its step and rank that ended last before it began, or -1."""
    # Times are float32 seconds, so an end can seem to pass the start that follows it.
    width, rounding = int(ops.end.max()) * 2 + 2, ops.start[rows] >> 22
    ends = ops.cell[among] * width + ops.end[among]
    order = np.argsort(ends, kind="stable")
    found = np.searchsorted(
        ends[order], ops.cell[rows] * width + ops.start[rows] + rounding, "right"
    )
    before = among[order[np.maximum(found - 1, 0)]]
    return np.where((found > 0) & (ops.cell[before] == ops.cell[rows]), before, -1)


def _parts(ops: _Ops, work: slice, duration: Floats) -> dict[Part, np.ndarray]:
    width = int(ops.end.max()) + 1
    order = np.argsort(ops.cell * width + ops.start, kind="stable")
    covered = np.maximum.accumulate((ops.cell * width + ops.end)[order])
    idle_since = np.empty_like(covered)
    idle_since[order] = np.append(0, covered[:-1]) - ops.cell[order] * width
    gap = np.maximum(ops.start - np.maximum(idle_since, 0), 0)[work].astype(np.float64)
    is_gc = ops.of(op_log.GC)[work]
    first = np.append(True, ops.cell[work][1:] != ops.cell[work][:-1])
    return {
        Part.COMPUTE: duration[work] * ~is_gc,
        Part.DATALOAD: gap * first,
        Part.GC: duration[work] * is_gc,
        Part.HOST: gap * ~first,
    }


def _messages(ops: _Ops, rows: slice, workers: Workers) -> Messages:
    member, match = ops.cell[rows] % len(workers.rank), ops.match[rows]
    slot, slots = match + 1, int(match.max(initial=-1)) + 2
    lowest, highest = group_min(slot, member, slots)[slot], group_max(slot, member, slots)[slot]
    paired = ops.of(*op_log.MESSAGES)[rows] & (match >= 0)
    shared = ops.of(op_log.ALL_GATHER, "grads-reduce-scatter", op_log.OVERLAPPED_REDUCTION)[rows]
    linked = np.flatnonzero(paired | (shared & (match >= 0)))
    ends = np.where(paired, lowest, -1 - workers.stage[member]), np.where(paired, highest, 0)
    link = np.full(len(member), -1)
    link[linked], count = number_groups(ends[0][linked], ends[1][linked])
    low, high = (group_max(link[linked], side[linked], count).tolist() for side in ends)
    links = [
        Link(f"data-{-1 - a}")
        if a < 0
        else Link(f"pipeline-{workers.replica[a]}", (int(workers.rank[a]), int(workers.rank[b])))
        for a, b in zip(low, high, strict=True)
    ]
    # The log has no sizes, and stages differ in theirs and in how they are wired.
    size_class = workers.stage[lowest] * len(_TYPES) + ops.type[rows]
    return Messages(link, links, size_class, match)
