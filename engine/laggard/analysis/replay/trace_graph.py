"""The dependency graph of profiler traces.

Each rank is a chain of segments of its own work. A communication starts from the segment that
made it ready, and the segment that had to wait for it follows its end.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from laggard.analysis.aligned import on_one_clock
from laggard.analysis.replay.contention import measured_contention
from laggard.analysis.replay.graph import Graph, GraphModel, Work
from laggard.analysis.replay.model import Variation
from laggard.analysis.replay.profile import MEASURED_PARTS, Part, Workers
from laggard.analysis.replay.trace_checks import StepChecks
from laggard.analysis.replay.trace_messages import describe_messages, stand_ins, transfer_times
from laggard.kernels.graph.replay import Taps, build_dag
from laggard.lake import StoredJob
from laggard.readers.spans import NO_TIME, Op
from laggard.timeline.columns import (
    Floats,
    Integers,
    Mask,
    group_median,
    number_groups,
    split_rows,
)
from laggard.timeline.matching import drop_lone

_TYPES = ["work", *(op.name.lower() for op in Op)]
_OPERATION_COLUMNS = (
    *("rank", "step", "start_ns", "duration_ns", "op", "bytes", "on_device", "exposed_ns"),
    *("ready_ns", "resumed_ns", "queued_behind", "match", "arrival_ns", "comm"),
)
# A rank that was waiting for an operation resumes within this long of the operation's end.
_AT_ONCE_NS = 50_000
# Below this share of the compute, what follows the forward pass is only the optimizer.
_LITTLE = 0.2
# How many ranks and steps are sampled to see how kernel times vary.
_SAMPLE = 32

Edges = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class _Spans:
    """Rows sorted by rank. Times are shifted so that the ranks follow one another on one axis."""

    cell: Integers
    member: Integers
    start: Integers
    end: Integers


def trace_model(job: StoredJob, steps: tuple[int, int] | None = None) -> GraphModel:
    workers = Workers.of(job)
    segments = _by_rank(job.read("trace_segments", steps=steps))
    operations = _by_rank(job.read("trace_operations", list(_OPERATION_COLUMNS), steps=steps))
    numbers = segments["step"].unique().sort().to_numpy()
    checks = StepChecks.read(job, numbers, workers)
    segments, operations = checks.without_garbled(segments, operations)
    origin = _origins(segments, operations, workers)
    work, messages = (_spans(rows, numbers, workers, origin) for rows in (segments, operations))
    opening = np.flatnonzero(np.diff(work.cell, prepend=-1))
    closing = np.append(opening[1:] - 1, len(work.cell) - 1)
    continues = np.append(False, np.diff(work.cell[opening]) == len(workers.rank))
    continues[1:] &= np.diff(numbers[work.cell[opening] // len(workers.rank)]) == 1

    match = drop_lone(operations["match"].to_numpy())
    transfer, held = transfer_times(operations, match)
    described = describe_messages(job, operations, messages.member, match, held, workers)
    partial, model, later = stand_ins(operations, messages.cell, workers, described, transfer)
    transfer[partial] = transfer[model]
    first_op, first_join = len(work.cell), len(work.cell) + len(match)
    nodes = first_join + int(match.max(initial=-1)) + 1
    duration = np.zeros(nodes)
    duration[:first_op], duration[first_op:first_join] = work.end - work.start, transfer
    parts = _parts(segments, duration[:first_op])
    _forget_lost_waits(parts, duration, checks.unmeasured[work.cell])
    recorded = checks.step_ns[work.cell[opening]]
    began = _aligned_starts(job, segments[opening], work.cell[opening], checks)
    guide = _guides(work.cell[opening], continues, workers)
    # A rank cannot take part before its recording begins: with a peer's step, or on the clock.
    released, joining = ~continues & (guide < 0), guide >= 0
    duration[opening[released]] = began[released]

    starts = _start_edges(work, messages, operations, origin)
    joined = match[starts[1] - first_op] >= 0
    edges = [
        _chain_edges(work, opening[~continues], checks.garbled[work.cell]),
        _issue_edges(job, segments[opening], opening, closing, recorded),
        starts,
        (opening[guide[joining]], opening[joining], began[joining] - began[guide[joining]]),
        (first_join + match[model], first_op + partial, later),
        _escort_edges(work, opening, closing, checks, recorded, workers),
        (starts[0][joined], first_join + match[starts[1][joined] - first_op], starts[2][joined]),
        (first_join + match[held], first_op + np.flatnonzero(held), np.zeros(held.sum())),
        _end_edges(work, messages, operations, origin, closing),
    ]
    source, target = (np.concatenate([e[i] for e in edges], dtype=np.int32) for i in (0, 1))
    lag = np.concatenate([e[2] for e in edges], dtype=np.float64)
    del edges, starts

    step_ns = np.full(len(numbers) * len(workers.rank), np.nan)
    step_ns[work.cell[opening]] = recorded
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
        messages=described,
        step_ns=step_ns.reshape(len(numbers), -1),
        blind=checks.unmeasured.reshape(len(numbers), -1),
    )
    return _TraceModel(graph, job)


class _TraceModel(GraphModel):
    def __init__(self, graph: Graph, job: StoredJob) -> None:
        super().__init__(graph, measured_contention(job, graph))
        self._job = job

    def variation(self, compute: Floats) -> Variation | None:
        """Falls back on kernels if no communication separates the forward and backward passes."""
        found, work = super().variation(compute), self.graph.work
        if found is None or work.parts[Part.COMPUTE][~work.forward].sum() > _LITTLE * np.nansum(
            compute
        ):
            return found
        ranks, steps = self.graph.workers.rank, self.graph.steps
        kernels = self._job.read(
            "kernels",
            steps=(int(steps[-_SAMPLE:][0]), int(steps[-1])),
            ranks=ranks[:: -(-len(ranks) // _SAMPLE)].tolist(),
        )
        return Variation(found.spread, max(found.correlation, _halves_correlation(kernels)))


def _halves_correlation(kernels: pl.DataFrame) -> float:
    """The correlation over steps between two halves of a worker's kernels.

    Kernels with a recorded shape are left out, since the shape already shows their input's size.
    """
    time = pl.col("total_ns")
    halves = (
        kernels.filter(pl.col("shape").is_null())
        .with_columns(half=time.sum().over("name").rank("dense") % 2)
        .group_by("rank", "step")
        .agg(time.filter(pl.col("half") == half).sum().alias(str(half)) for half in (0, 1))
        .select(pl.col("0", "1") - pl.col("0", "1").median().over("rank"))
    )
    if halves.height < 2:
        return 0.0
    return float(np.nan_to_num(halves.select(pl.corr("0", "1", method="spearman")).item() or 0.0))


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


def _forget_lost_waits(parts: dict[Part, np.ndarray], duration: Floats, blind: Mask) -> None:
    """Removes idle time from unmeasured steps. It is a lost wait, which a fix would shorten."""
    idle = parts[Part.HOST if Part.HOST in parts else Part.UNEXPLAINED]
    rows = np.flatnonzero(blind)
    duration[rows], idle[rows] = np.maximum(duration[rows] - idle[rows], 0), 0


def _escort_edges(
    work: _Spans,
    opening: Integers,
    closing: Integers,
    checks: StepChecks,
    recorded: Integers,
    workers: Workers,
) -> Edges:
    """Edges that end an unmeasured step no sooner than a peer's, or else keep its length."""
    cell = work.cell[closing]
    blind = checks.unmeasured[cell]
    escort = _guides(cell, ~blind, workers)
    led, alone = blind & (escort >= 0), blind & (escort < 0) & checks.garbled[cell]
    return (
        np.append(closing[escort[led]], opening[alone]),
        np.append(closing[led], closing[alone]),
        np.append(np.zeros(led.sum()), recorded[alone]),
    )


def _issue_edges(
    job: StoredJob, first: pl.DataFrame, opening: Integers, closing: Integers, recorded: Integers
) -> Edges:
    """A host that runs ahead hides its own time, yet no step can become shorter than that."""
    windows = job.read("trace_windows", ["rank", "first_step", "issue_ns"]).drop_nulls("first_step")
    if not windows["issue_ns"].count():
        return opening[:0], closing[:0], np.zeros(0)
    cells = first.select("rank", "step").with_row_index().sort("step")
    cells = cells.join_asof(
        windows.sort("first_step"),
        left_on="step",
        right_on="first_step",
        by="rank",
        check_sortedness=False,
    ).drop_nulls("issue_ns")
    rows = cells["index"].to_numpy()
    return opening[rows], closing[rows], np.minimum(cells["issue_ns"].to_numpy(), recorded[rows])


def _guides(cell: Integers, leads: Mask, workers: Workers) -> Integers:
    """For each cell not in `leads`, one that is, from the same step and if possible stage."""
    step, member = np.divmod(cell, len(workers.rank))
    guide = np.full(len(cell), -1)
    for peers, groups in (number_groups(step), number_groups(step, workers.stage[member])):
        leader = np.full(groups, -1)
        leader[peers[leads]] = np.flatnonzero(leads)
        guide = np.where(leader[peers] >= 0, leader[peers], guide)
    return np.where(leads, -1, guide)


def _aligned_starts(
    job: StoredJob, first: pl.DataFrame, cell: Integers, checks: StepChecks
) -> Floats:
    """Step starts on the common clock, from the earliest. A garbled step starts with its peers."""
    start = on_one_clock(job, first)["start_ns"].to_numpy() + checks.moved_ns[cell]
    sound, step = ~checks.garbled[cell], cell // len(checks.workers.rank)
    began = (start - start[sound].min(initial=start.max())).astype(np.float64)
    with_others = group_median(step[sound], began[sound], len(checks.steps))[step]
    return np.where(sound, began, np.nan_to_num(with_others))


def _chain_edges(work: _Spans, restarts: Integers, garbled: Mask) -> Edges:
    later = np.delete(np.arange(len(work.cell)), restarts)
    between_steps = (work.cell[later] != work.cell[later - 1]) & ~garbled[later - 1]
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
    # An operation that starts while its rank is blocked follows the one that ended last, on any
    # lane.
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
    # An operation did not hold its rank up if the rank went on waiting after it ended.
    following = np.minimum(
        np.searchsorted(work.start, resumed - origin[ops.member] * waited), len(work.start) - 1
    )
    waited &= work.start[following] - ops.end <= _AT_ONCE_NS
    # Nor did one that was still running when another operation's end let the rank resume.
    ran_on = ops.end - work.start[following] > _AT_ONCE_NS
    waited &= ~(ran_on & np.isin(following, following[waited & ~ran_on]))
    # Nor did a send that ended along with a receive: the rank needed only the incoming data.
    op = operations["op"].to_numpy()
    waited &= (op != Op.SEND) | ~np.isin(following, following[waited & (op == Op.RECV)])
    moment = np.where(waited, resumed - origin[ops.member], ops.end)
    last = np.zeros(len(origin), np.int64)
    last[work.member[closing]] = closing
    final = last[ops.member]
    # An operation that nothing waited for must still finish by the end of the step it ended in.
    hidden = closing[np.minimum(np.searchsorted(work.end[closing], moment), len(closing) - 1)]
    segment = np.minimum(np.where(waited, np.searchsorted(work.start, moment), hidden), final)
    kept = np.flatnonzero(
        (waited | (work.end[segment] >= moment)) & (work.start[segment] > ops.start)
    )
    lag = np.minimum(moment, work.start[segment]) - ops.end
    return len(work.cell) + kept, segment[kept], lag[kept]


def _taps(step: Integers, opening: Integers, closing: Integers, nodes: int) -> Taps:
    """Defines a step's length as the mean, over its ranks, of end minus start."""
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
