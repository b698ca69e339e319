"""Recovers pipeline stages, replicas and what each communicator is for."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from laggard.readers.spans import Op, ProcessGroup
from laggard.timeline.columns import (
    Floats,
    Integers,
    Mask,
    components,
    group_max,
    group_median,
    group_min,
    group_mode,
    number_groups,
    ordinals,
    split_rows,
)
from laggard.timeline.job import POINT_TO_POINT, JobOperations, JobSteps, Members

# As Megatron, DeepSpeed and device meshes name their groups. The first that fits decides.
_DESCRIPTIONS = (
    ("other", r"embedding|_and_"),
    ("data", r"data|fsdp|ddp|(^|[^a-z])dp|replicate|shard"),
    ("pipeline", r"pipe|(^|[^a-z])pp($|[^a-z])"),
    ("context", r"context|(^|[^a-z])cp($|[^a-z])"),
    ("tensor", r"tensor|(^|[^a-z])tp($|[^a-z])"),
    ("expert", r"expert|(^|[^a-z])ep($|[^a-z])"),
)
# Losses, norms and flags are smaller than this; gradients and activations are not.
_SCALAR_BYTES = 256
# Two layers of a tensor-parallel model make this many all-reduces in a step.
_FEWEST_FOR_TENSOR = 8


@dataclass(frozen=True)
class Topology:
    # By member; all zero without a pipeline.
    stage: Integers
    # By member; -1 outside any data-parallel group.
    replica: Integers
    # By communicator: its known members, as global ranks, and its dimension.
    ranks: list[tuple[int, ...]]
    dimension: list[str]
    # By member, the ones before and after it in its pipeline; -1 at the ends.
    neighbours: Integers
    layout: dict[str, int]


def recover_topology(
    ops: JobOperations, steps: JobSteps, members: Members, groups: list[ProcessGroup]
) -> Topology:
    rows = split_rows(ops.group.astype(np.int64) + 1, len(groups) + 1)[1:]
    ranks = [
        group.ranks or tuple(members.rank[np.unique(ops.member[own])].tolist())
        for group, own in zip(groups, rows, strict=True)
    ]
    seen = [index[index >= 0] for index in map(members.index_of, ranks)]
    described = [described_dimension(group) for group in groups]
    pipelines = [r for r, kind in zip(ranks, described, strict=True) if kind == "pipeline"]
    stage = _declared_stages(members, pipelines)
    if stage is None:
        stage = _observed_stages(ops, members, rows, seen, described)
    began = steps.rows_of(ops)
    progress = (ops.start_ns - steps.start_ns[began]) / np.maximum(steps.step_ns[began], 1)
    for group, own in enumerate(rows):
        one_stage = len(np.unique(stage[seen[group]])) == 1
        if described[group] is None and one_stage and _reduces_activations(ops, own, progress):
            described[group] = "tensor"
    dimension = _dimensions(ops, rows, ranks, seen, described, stage)
    replica = np.full(len(members), -1)
    data = [r for r, kind in zip(ranks, dimension, strict=True) if kind == "data"]
    for group_ranks in sorted(data, key=len):
        index = members.index_of(group_ranks)
        replica[index[index >= 0]] = np.flatnonzero(index >= 0)
    layout = _layout(ops, ranks, dimension, stage)
    return Topology(stage, replica, ranks, dimension, _neighbours(members, stage), layout)


def described_dimension(group: ProcessGroup) -> str | None:
    text = group.description.lower()
    return next((kind for kind, pattern in _DESCRIPTIONS if re.search(pattern, text)), None)


def _reduces_activations(ops: JobOperations, rows: Integers, progress: Floats) -> bool:
    """Many all-reduces that overlap no compute, and begin before there are any gradients."""
    large = (ops.bytes[rows] < 0) | (ops.bytes[rows] > _SCALAR_BYTES)
    reduces = ops.op[rows] == Op.ALL_REDUCE
    if not len(rows) or (large & ~reduces & (ops.op[rows] != Op.BROADCAST)).any():
        return False
    rows = rows[reduces & large]
    _, cells = number_groups(ops.member[rows], ops.step[rows])
    if not cells or len(rows) < _FEWEST_FOR_TENSOR * cells:
        return False
    exposed = ops.exposed_ns[rows] >= 0.95 * ops.duration_ns[rows]
    # The forward pass is about the first third of a step.
    return bool(exposed.mean() > 0.95 and np.mean(progress[rows] < 1 / 3) > 0.2)


def _declared_stages(members: Members, pipelines: list[tuple[int, ...]]) -> Integers | None:
    stage = np.full(len(members), -1)
    longest = max(map(len, pipelines), default=0)
    for ranks in pipelines:
        index = members.index_of(ranks)
        if len(ranks) == longest:
            if np.any((stage[index] >= 0) & (stage[index] != np.arange(longest)) & (index >= 0)):
                return None
            stage[index[index >= 0]] = np.flatnonzero(index >= 0)
    return stage if (stage >= 0).all() else None


def _observed_stages(
    ops: JobOperations,
    members: Members,
    rows: list[Integers],
    seen: list[Integers],
    described: list[str | None],
) -> Integers:
    """A stage is the ranks that share collectives and send and receive in the same pattern."""
    in_ring = np.array([*(kind in ("context", "expert") for kind in described), False])
    messages = ops.is_any(POINT_TO_POINT) & ~in_ring[ops.group]
    pattern = _message_patterns(ops.take(messages), len(members))
    if (pattern == pattern[0]).all():
        return _mirrored_stages(members, messages, rows, seen)
    pipeline = _pipelines(ops, members, messages)

    def one_stage(index: Integers) -> bool:
        apart = pipeline is not None and len(np.unique(pipeline[index])) == len(index)
        return apart or bool((pattern[index] == pattern[index[0]]).all())

    alike = [
        index
        for index, own, kind in zip(seen, rows, described, strict=True)
        if len(index) > 1
        and not messages[own].all()
        and (kind in ("data", "tensor", "context") or one_stage(index))
    ]
    found = components(len(members), alike)
    # Failing that, stages are usually blocks of ranks, of which the first shows the size.
    width = int(members.rank[np.argmax(pattern != pattern[0])])
    block = members.rank.astype(np.int64) // width
    blocks = members.world_size // width
    in_blocks = members.world_size % width == 0 and len(np.unique(block)) == blocks
    in_blocks = in_blocks and (pattern == pattern[np.searchsorted(block, block)]).all()
    return block if in_blocks and (found.max() >= blocks or not found.any()) else found


def _mirrored_stages(
    members: Members, messages: Mask, rows: list[Integers], seen: list[Integers]
) -> Integers:
    """Tells two stages apart by their gradient reductions, if sends and receives look alike."""
    reducing = [i for i, own in zip(seen, rows, strict=True) if len(i) and not messages[own].all()]
    found = components(len(members), reducing)
    halves = members.rank.astype(np.int64) * 2 // members.world_size
    mirrored = messages.any() and reducing and np.array_equal(found, halves)
    return found if mirrored else np.zeros(len(members), np.int64)


def _pipelines(ops: JobOperations, members: Members, messages: Mask) -> Integers | None:
    """A number for each set of ranks that messages connect; None unless peers are recorded."""
    if (ops.peer[messages] < 0).any():
        return None
    own, peer = ops.member[messages], members.index_of(ops.peer[messages])
    pairs = np.unique(own[peer >= 0] * len(members) + peer[peer >= 0])
    return components(len(members), list(np.column_stack(np.divmod(pairs, len(members)))))


def _message_patterns(messages: JobOperations, members: int) -> Integers:
    """A number for the order in which each rank usually sends and receives in a step."""
    cell, cells = number_groups(messages.member, messages.step)
    position = ordinals(cell) + 1
    checksum = np.bincount(cell, (messages.op * position**2) % 1_000_003, cells).astype(np.int64)
    return group_mode(group_max(cell, messages.member, cells), checksum, members)


def _dimensions(
    ops: JobOperations,
    rows: list[Integers],
    ranks: list[tuple[int, ...]],
    seen: list[Integers],
    described: list[str | None],
    stage: Integers,
) -> list[str]:
    dimension = [
        kind or _by_operations(ops.op[own], ops.bytes[own], stage[index])
        for kind, own, index in zip(described, rows, seen, strict=True)
    ]
    # What is left carries tensors inside a stage. Gradients are the last thing a step reduces,
    # and tensor parallelism takes the closest ranks.
    lateness = _last_position_in_step(ops, len(rows))
    by_member: dict[int, list[int]] = {}
    for group, index in enumerate(seen):
        if dimension[group] in (None, "data", "tensor", "expert"):
            for member in index.tolist():
                by_member.setdefault(member, []).append(group)
    for own in by_member.values():
        if any(dimension[group] is None for group in own):
            _name_by_shape(own, dimension, ranks, lateness)
    return [kind or "other" for kind in dimension]


def _name_by_shape(
    own: list[int], dimension: list[str | None], ranks: list[tuple[int, ...]], lateness: Floats
) -> None:
    """Names the unnamed among one rank's communicators."""

    def of(kind: str | None) -> list[int]:
        return [group for group in own if dimension[group] == kind]

    if not of("data"):
        dimension[max(of(None), key=lambda group: (lateness[group], len(ranks[group])))] = "data"
    data = set(ranks[of("data")[0]])
    experts = len(ranks[of("expert")[0]]) if of("expert") else 0
    for group in sorted(of(None), key=lambda g: (ranks[g][1] - ranks[g][0], len(ranks[g]))):
        members = set(ranks[group])
        # Experts' gradients are reduced over a part of the ranks that reduce all the others.
        if members >= data or (members < data and len(members) * experts == len(data)):
            dimension[group] = "data"
        elif ranks[group][1] - ranks[group][0] == 1 and not of("tensor"):
            dimension[group] = "tensor"
        else:
            dimension[group] = "context"


def _by_operations(op: np.ndarray, size: Integers, stages: Integers) -> str | None:
    counts = np.bincount(op[(size < 0) | (size > _SCALAR_BYTES)], minlength=len(Op))
    messages = counts[[Op.SEND, Op.RECV, Op.SEND_RECV]].sum()
    reductions = counts[[Op.ALL_REDUCE, Op.ALL_GATHER, Op.REDUCE_SCATTER, Op.UNKNOWN]].sum()
    if len(stages) < 2:
        return "other"
    if stages.min() != stages.max():
        return "pipeline" if messages else "other"
    if reductions:
        return None
    if counts[Op.ALL_TO_ALL]:
        return "expert"
    return "context" if messages else "other"


def _last_position_in_step(ops: JobOperations, groups: int) -> np.ndarray:
    """How many operations a rank usually starts in a step after its last on each communicator."""
    step, steps = number_groups(ops.member, ops.step)
    following = np.bincount(step, minlength=steps)[step] - ordinals(step)
    cell, cells = number_groups(step, ops.group)
    group = group_max(cell, ops.group.astype(np.int64), cells) + 1
    return -group_median(group, group_min(cell, following, cells), groups + 1)[1:]


def _neighbours(members: Members, stage: Integers) -> Integers:
    """Ranks at the same place in consecutive stages form a pipeline."""
    stages = int(stage.max()) + 1
    neighbours = np.full((len(members), 2), -1)
    if stages == 1:
        return neighbours
    sizes = np.bincount(stage)
    if len(members) == members.world_size and (sizes == sizes[0]).all():
        grid = np.argsort(stage, kind="stable").reshape(stages, -1)
        neighbours[grid[1:], 0], neighbours[grid[:-1], 1] = grid[:-1], grid[1:]
    else:
        stride = members.world_size // stages
        neighbours[:, 0] = members.index_of(members.rank - stride)
        neighbours[:, 1] = members.index_of(members.rank + stride)
    return neighbours


def _layout(
    ops: JobOperations, ranks: list[tuple[int, ...]], dimension: list[str], stage: Integers
) -> dict[str, int]:
    layout = {}
    for kind in ("data", "tensor", "context", "expert"):
        sizes = Counter(len(r) for r, found in zip(ranks, dimension, strict=True) if found == kind)
        if sizes:
            layout[kind] = sizes.most_common(1)[0][0]
    exchanges = ops.group[(ops.op == Op.ALL_TO_ALL) & (ops.group >= 0)]
    if len(exchanges):
        # Experts may be spread over the very group that also reduces the gradients.
        layout.setdefault("expert", len(ranks[exchanges[0]]))
    if stage.max() > 0:
        layout["pipeline"] = int(stage.max()) + 1
        layout |= _schedule(ops, np.array([*dimension, "pipeline"]) == "pipeline", stage)
    return layout


def _schedule(ops: JobOperations, across_stages: np.ndarray, stage: Integers) -> dict[str, int]:
    """Infers microbatches (m) and chunks (v) from how often each stage sends in a step.

    The first stage sends m(2v - 1) times, and a middle stage 2mv times.
    """
    sends = (ops.op == Op.SEND) & across_stages[ops.group]
    cell, cells = number_groups(ops.member[sends], ops.step[sends])
    of_cell = group_max(cell, stage[ops.member[sends]], cells)
    usual = group_mode(of_cell, np.bincount(cell, minlength=cells), int(stage.max()) + 1)
    if not usual[0]:
        return {}
    microbatches = int(usual[1] - usual[0]) if len(usual) > 2 else int(usual[0])
    if microbatches <= 0 or (len(usual) > 2 and usual[1] % (2 * microbatches)):
        return {}
    chunks = int(usual[1]) // (2 * microbatches) if len(usual) > 2 else 1
    return {"microbatches": microbatches, "chunks": chunks}
