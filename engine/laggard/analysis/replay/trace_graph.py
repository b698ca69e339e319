"""The dependency graph of profiler traces.

Each rank is a chain of segments of its own work. A communication starts from the segment that
made it ready, and the segment that had to wait for it follows its end.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from laggard.analysis.replay.graph import Graph, GraphModel, Messages, Work
from laggard.analysis.replay.model import Link
from laggard.analysis.replay.profile import MEASURED_PARTS, Part, Workers
from laggard.kernels.replay import Taps, build_dag
from laggard.lake import StoredJob
from laggard.readers.spans import NO_TIME, Op
from laggard.timeline.columns import (
    Floats,
    Integers,
    Mask,
    group_max,
    group_min,
    number_groups,
    split_rows,
)
from laggard.timeline.job import ENDING_TOGETHER, ONE_WAY

_TYPES = ["work", *(op.name.lower() for op in Op)]
_OPERATION_COLUMNS = (
    *("rank", "step", "start_ns", "duration_ns", "op", "bytes", "on_device", "exposed_ns"),
    *("ready_ns", "resumed_ns", "queued_behind", "match", "arrival_ns", "comm"),
)
# A rank that waited for an operation goes on within this long of its end.
_AT_ONCE_NS = 50_000

Edges = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class _Spans:
    """Rows sorted by rank. Times are on one axis, on which each rank has a stretch to itself."""

    cell: Integers
    member: Integers
    start: Integers
    end: Integers


def trace_model(job: StoredJob, steps: tuple[int, int] | None = None) -> GraphModel:
    workers = Workers.of(job)
    segments = _by_rank(job.read("trace_segments", steps=steps))
    operations = _by_rank(job.read("trace_operations", list(_OPERATION_COLUMNS), steps=steps))
    numbers = segments["step"].unique().sort().to_numpy()
    origin = _origins(segments, operations, workers)
    work, messages = (_spans(rows, numbers, workers, origin) for rows in (segments, operations))
    opening = np.flatnonzero(np.diff(work.cell, prepend=-1))
    closing = np.append(opening[1:] - 1, len(work.cell) - 1)
    continues = np.append(False, np.diff(work.cell[opening]) == len(workers.rank))
    continues[1:] &= np.diff(numbers[work.cell[opening] // len(workers.rank)]) == 1

    match = operations["match"].to_numpy()
    match = np.where(match >= 0, number_groups(match)[0], -1)
    transfer, held = _transfers(operations, match)
    first_op, first_join = len(work.cell), len(work.cell) + len(match)
    nodes = first_join + int(match.max(initial=-1)) + 1
    duration = np.zeros(nodes)
    duration[:first_op], duration[first_op:first_join] = work.end - work.start, transfer
    parts = _parts(segments, duration[:first_op])
    blind = _blind_cells(job, steps, numbers, workers)
    _forget_lost_waits(parts, duration, blind[work.cell])
    duration[opening[~continues]] = _release_times(job, segments[opening[~continues]], workers)

    starts = _start_edges(work, messages, operations, origin)
    joined = match[starts[1] - first_op] >= 0
    edges = [
        _chain_edges(work, opening[~continues]),
        starts,
        _escort_edges(work, closing, blind, workers),
        (starts[0][joined], first_join + match[starts[1][joined] - first_op], starts[2][joined]),
        (first_join + match[held], first_op + np.flatnonzero(held), np.zeros(held.sum())),
        _end_edges(work, messages, operations, origin, closing),
    ]
    source, target = (np.concatenate([e[i] for e in edges], dtype=np.int32) for i in (0, 1))
    lag = np.concatenate([e[2] for e in edges], dtype=np.float64)
    del edges, starts

    step_ns = np.full(len(numbers) * len(workers.rank), np.nan)
    step_ns[work.cell[opening]] = work.end[closing] - work.start[opening]
    graph = Graph(
        steps=numbers,
        workers=workers,
        dag=build_dag(nodes, source, target, lag),
        taps=_taps(work.cell // len(workers.rank), opening, closing, nodes),
        duration=duration,
        cell=np.append(work.cell, messages.cell),
        type=np.append(np.zeros(first_op), 1 + operations["op"].to_numpy()).astype(np.int8),
        types=_TYPES,
        work=_work(segments, work, parts, workers),
        messages=_messages(job, operations, messages.member, match, held, workers),
        step_ns=step_ns.reshape(len(numbers), -1),
        blind=blind.reshape(len(numbers), -1),
    )
    return GraphModel(graph)


def _by_rank(rows: pl.DataFrame) -> pl.DataFrame:
    """Files arrive in any order, but each holds its own rows in time order."""
    rank, start = rows["rank"].to_numpy(), rows["start_ns"].to_numpy()
    ascending = np.where(np.diff(rank) == 0, np.diff(start) >= 0, np.diff(rank) > 0)
    return rows if ascending.all() else rows.sort("rank", "start_ns", maintain_order=True)


def _origins(segments: pl.DataFrame, operations: pl.DataFrame, workers: Workers) -> Integers:
    """What to subtract from each rank's times to put the ranks one after another."""
    end = (pl.col("start_ns") + pl.col("duration_ns")).max().alias("end")
    ends = [rows.group_by("rank").agg(pl.min("start_ns"), end) for rows in (segments, operations)]
    spans = pl.concat(ends).group_by("rank").agg(pl.min("start_ns"), pl.max("end")).sort("rank")
    start = spans["start_ns"].to_numpy()
    length = spans["end"].to_numpy() - start + 1
    origin = np.zeros(len(workers.rank), np.int64)
    origin[np.searchsorted(workers.rank, spans["rank"].to_numpy())] = (
        start - length.cumsum() + length
    )
    return origin


def _spans(rows: pl.DataFrame, steps: Integers, workers: Workers, origin: Integers) -> _Spans:
    member = np.searchsorted(workers.rank, rows["rank"].to_numpy())
    cell = np.searchsorted(steps, rows["step"].to_numpy()) * len(workers.rank) + member
    start = rows["start_ns"].to_numpy() - origin[member]
    return _Spans(cell, member, start, start + rows["duration_ns"].to_numpy())


def _parts(segments: pl.DataFrame, duration: Floats) -> dict[Part, np.ndarray]:
    spent = {part: segments[part.value].to_numpy() for part in MEASURED_PARTS}
    kept = {part: ns for part, ns in spent.items() if part is Part.COMPUTE or ns.any()}
    rest = Part.HOST if spent[Part.COMPUTE].any() else Part.UNEXPLAINED
    kept[rest] = duration - sum(kept.values())
    return {part: ns.astype(np.float32) for part, ns in kept.items()}


def _blind_cells(
    job: StoredJob, steps: tuple[int, int] | None, numbers: Integers, workers: Workers
) -> Mask:
    """The steps of a rank that lost a communication."""
    rows = job.read("steps", ["step", "rank", "work_ns"], steps=steps).filter(
        pl.col("work_ns").is_null()
    )
    blind = np.zeros((len(numbers), len(workers.rank)), np.bool_)
    blind[numbers.searchsorted(rows["step"]), workers.rank.searchsorted(rows["rank"])] = True
    return blind.ravel()


def _forget_lost_waits(parts: dict[Part, np.ndarray], duration: Floats, blind: Mask) -> None:
    """Idle time there is the lost wait, which must not hold a faster job back."""
    idle = parts[Part.HOST if Part.HOST in parts else Part.UNEXPLAINED]
    rows = np.flatnonzero(blind)
    duration[rows], idle[rows] = np.maximum(duration[rows] - idle[rows], 0), 0


def _escort_edges(work: _Spans, closing: Integers, blind: Mask, workers: Workers) -> Edges:
    """In place of the lost wait, such a step ends no sooner than a peer's does."""
    cell = work.cell[closing]
    peers, groups = number_groups(cell // len(workers.rank), workers.stage[work.member[closing]])
    escort = np.full(groups, -1)
    escort[peers[~blind[cell]]] = closing[~blind[cell]]
    led = blind[cell] & (escort[peers] >= 0)
    return escort[peers[led]], closing[led], np.zeros(led.sum())


def _release_times(job: StoredJob, first: pl.DataFrame, workers: Workers) -> Floats:
    """A rank cannot take part before its recording begins, on the common clock."""
    clocks = job.read("ranks", ["rank", "clock_offset_ns", "clock_drift_ppm"]).sort("rank")
    member = np.searchsorted(workers.rank, first["rank"].to_numpy())
    offset, drift = (clocks[name].to_numpy()[member] for name in clocks.columns[1:])
    elapsed = first["start_ns"].to_numpy() - offset - job.notes["clock_origin_ns"]
    aligned = elapsed / (1 + drift * 1e-6)
    return np.asarray(aligned - aligned.min())


def _transfers(operations: pl.DataFrame, match: Integers) -> tuple[Floats, Mask]:
    """Each member's time after the last had arrived, and whether it had to wait for that."""
    arrival, length, op = (operations[n].to_numpy() for n in ("arrival_ns", "duration_ns", "op"))
    slot, slots = match + 1, int(match.max(initial=-1)) + 2
    transfer = arrival + length - group_max(slot, arrival, slots)[slot]
    together = np.isin(op, ENDING_TOGETHER) & (match >= 0)
    # Where the clocks cannot make the members overlap, durations alone still tell.
    adrift = together & (group_min(slot, transfer, slots)[slot] < 0)
    transfer = np.where(adrift, group_min(slot, length, slots)[slot], transfer)
    held = (match >= 0) & (transfer >= 0)
    transfer = np.where(held, transfer, length)
    # A host's send or receive stays open until it is waited for, long after the data has moved.
    lingering = np.isin(op, ONE_WAY) & ~operations["on_device"].to_numpy()
    transfer = np.where(
        lingering, np.minimum(transfer, operations["exposed_ns"].to_numpy()), transfer
    )
    received = group_max(slot, np.where(op == Op.RECV, transfer, 0), slots)[slot]
    transfer = np.where(lingering & (match >= 0), np.minimum(transfer, received), transfer)
    return transfer.astype(np.float64), held


def _chain_edges(work: _Spans, restarts: Integers) -> Edges:
    later = np.delete(np.arange(len(work.cell)), restarts)
    between_steps = work.cell[later] != work.cell[later - 1]
    return later - 1, later, np.where(between_steps, work.start[later] - work.end[later - 1], 0)


def _start_edges(work: _Spans, ops: _Spans, operations: pl.DataFrame, origin: Integers) -> Edges:
    rows, first_op = np.arange(len(ops.cell)), len(work.cell)
    ready = operations["ready_ns"].to_numpy() - origin[ops.member]
    behind = operations["queued_behind"].to_numpy()
    behind = np.where(
        (behind <= rows) & (ops.member[np.maximum(rows - behind, 0)] == ops.member), behind, 0
    )
    segment = np.maximum(np.searchsorted(work.end, ready, side="right") - 1, 0)
    on_own_rank = work.member[segment] == ops.member
    # One that starts while its rank is blocked follows whichever ended last, on any lane.
    blocked = np.flatnonzero((behind == 0) & (ready > work.end[segment]))
    by_end = np.argsort(ops.end, kind="stable")
    ended = by_end[
        np.maximum(np.searchsorted(ops.end[by_end], ready[blocked], side="right") - 1, 0)
    ]
    follows = (ops.end[ended] > work.end[segment[blocked]]) & (ops.end[ended] <= ready[blocked])
    follows &= ended < blocked
    behind[blocked[follows]] = (blocked - ended)[follows]
    queued = np.flatnonzero(behind)
    before = queued - behind[queued]
    lag = np.where(behind == 0, ready - work.end[segment], 0)
    return (
        np.append(segment[on_own_rank], first_op + before),
        first_op + np.append(rows[on_own_rank], queued),
        np.append(lag[on_own_rank], ops.start[queued] - ops.end[before]),
    )


def _end_edges(
    work: _Spans, ops: _Spans, operations: pl.DataFrame, origin: Integers, closing: Integers
) -> Edges:
    resumed = operations["resumed_ns"].to_numpy()
    waited = resumed != NO_TIME
    # One that ended while its rank went on waiting for another was not what held it up.
    following = np.minimum(
        np.searchsorted(work.start, resumed - origin[ops.member] * waited), len(work.start) - 1
    )
    waited &= work.start[following] - ops.end <= _AT_ONCE_NS
    # Nor was a send that ended along with a receive: the rank needed only the data.
    op = operations["op"].to_numpy()
    waited &= (op != Op.SEND) | ~np.isin(following, following[waited & (op == Op.RECV)])
    moment = np.where(waited, resumed - origin[ops.member], ops.end)
    last = np.zeros(len(origin), np.int64)
    last[work.member[closing]] = closing
    final = last[ops.member]
    # A hidden operation must be over when the step that it ended in is.
    hidden = closing[np.minimum(np.searchsorted(work.end[closing], moment), len(closing) - 1)]
    segment = np.minimum(np.where(waited, np.searchsorted(work.start, moment), hidden), final)
    kept = np.flatnonzero(
        (waited | (work.end[segment] >= moment)) & (work.start[segment] > ops.start)
    )
    lag = np.minimum(moment, work.start[segment]) - ops.end
    return len(work.cell) + kept, segment[kept], lag[kept]


def _taps(step: Integers, opening: Integers, closing: Integers, nodes: int) -> Taps:
    """A step lasts the mean, over its ranks, of its end less its start."""
    ranks = np.bincount(step[opening])
    slot, weight = np.full(nodes, -1, np.int32), np.zeros(nodes)
    for ends, sign in ((opening, -1), (closing, 1)):
        slot[ends], weight[ends] = step[ends], sign / ranks[step[ends]]
    return Taps(slot, weight, len(ranks))


def _work(
    segments: pl.DataFrame, work: _Spans, parts: dict[Part, np.ndarray], workers: Workers
) -> Work:
    phase = segments["phase"].to_numpy()
    forward = np.zeros(len(phase), np.bool_)
    stages, stage = np.unique(workers.stage, return_inverse=True)
    for rows in split_rows(stage[work.member], len(stages)):
        # The forward pass is about the first third of a step's compute.
        done = np.cumsum(np.bincount(phase[rows], parts[Part.COMPUTE][rows], minlength=1))
        distance = np.where(done > 0, np.abs(done - done[-1] / 3), np.inf)
        forward[rows] = phase[rows] <= np.argmin(distance)
    return Work(parts, phase, forward, np.broadcast_to(np.int64(0), len(phase)))


def _messages(
    job: StoredJob,
    operations: pl.DataFrame,
    member: Integers,
    match: Integers,
    held: Mask,
    workers: Workers,
) -> Messages:
    groups = job.read("communicators", ["comm", "dimension", "size"])
    names = groups["comm"].to_list()
    comm = (
        operations["comm"]
        .replace_strict(names, range(len(names)), default=-1, return_dtype=pl.Int64)
        .to_numpy()
    )
    size = np.append(groups["size"].to_numpy(), 2)[comm]
    dimension = np.append(groups["dimension"].rank("dense").to_numpy(), 0)[comm]
    op, moved = operations["op"].to_numpy(), operations["bytes"].to_numpy()
    slot, slots = match + 1, int(match.max(initial=-1)) + 2
    members = np.bincount(slot, minlength=slots)[slot]
    paired = np.isin(op, (*ONE_WAY, Op.SEND_RECV)) & (members == 2)
    whole = (np.isin(op, ENDING_TOGETHER) & (members == size)) | paired
    linked = np.flatnonzero(whole & (np.bincount(slot, ~held, slots)[slot] == 0))
    low, high = (
        np.where(paired, pick(slot, member, slots)[slot], -1) for pick in (group_min, group_max)
    )
    link = np.full(len(match), -1)
    link[linked], count = number_groups(comm[linked], low[linked], high[linked])
    keys = (group_max(link[linked], key[linked], count).tolist() for key in (comm, low, high))
    links = [
        Link(
            names[c] if c >= 0 else None,
            (int(workers.rank[a]), int(workers.rank[b])) if a >= 0 else None,
        )
        for c, a, b in zip(*keys, strict=True)
    ]
    # Links inside a host are faster than those between hosts, and are not compared with them.
    host = pl.Series(workers.host, dtype=pl.String).rank("dense").fill_null(0).to_numpy()[member]
    local = group_min(slot, host, slots)[slot] == group_max(slot, host, slots)[slot]
    moved = np.where(match >= 0, group_max(slot, moved, slots)[slot], moved)
    # Sizes within a fifth of each other are one class, as ragged input never repeats a size.
    magnitude = np.where(moved > 0, np.log2(np.maximum(moved, 1)) * 4 + 1, 0).astype(np.int64)
    stage = np.where(moved < 0, group_min(slot, workers.stage[member], slots)[slot], -1)
    kind = np.where(paired, Op.SEND, op)
    size_class, _ = number_groups(
        dimension, np.where(paired, 2, size), kind, magnitude, local, stage
    )
    return Messages(link, links, size_class, match)
