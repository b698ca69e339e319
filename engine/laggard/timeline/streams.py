"""Sorts operations that name no communicator into sets that each use one on any rank."""

import numpy as np

from laggard.readers.spans import Op
from laggard.timeline.columns import (
    Integers,
    group_max,
    group_median,
    group_min,
    number_groups,
    ordinals,
    split_rows,
)
from laggard.timeline.job import JobOperations

# It takes this many operations to see who ends together.
FEWEST_INSTANCES = 4


def by_lane_and_size(ops: JobOperations, rows: Integers) -> list[Integers]:
    part = ops.take(rows)
    sized = ~part.is_any((Op.ALL_TO_ALL, Op.SEND_RECV))
    sized &= ~part.on_device | (len(np.unique(part.step)) >= FEWEST_INSTANCES)
    lane = np.where(part.op == Op.SEND_RECV, -1, _nth_lane(part))
    stream, streams = number_groups(lane, part.op, np.where(sized, part.bytes, -1))
    return [rows[found] for found in split_rows(stream, streams)]


def by_transfer_time(ops: JobOperations, rows: Integers) -> list[Integers]:
    """Groups operations by their shortest duration, which stands in for an unrecorded size."""
    cell, _ = number_groups(ops.member[rows], ops.step[rows])
    place, places = number_groups(ordinals(cell))
    shortest = group_min(place, ops.duration_ns[rows], places)
    order = np.argsort(shortest)
    size = np.empty(places, np.int64)
    size[order] = np.cumsum(np.append(0, shortest[order][1:] > 3 * shortest[order][:-1]))
    return [rows[found] for found in split_rows(size[place], int(size.max()) + 1)]


def usual_counts_differ(ops: JobOperations, rows: Integers) -> bool:
    """Whether some ranks regularly have more of these in a step, as a pipeline's middle does."""
    cell, cells = number_groups(ops.member[rows], ops.step[rows])
    member, members = number_groups(group_max(cell, ops.member[rows], cells))
    usual = group_median(member, np.bincount(cell), members)
    return bool(usual.max() >= 1.5 * usual.min())


def _nth_lane(part: JobOperations) -> Integers:
    """NCCL gives each communicator a stream, and like ranks first use theirs in the same order."""
    lane, lanes = number_groups(part.member, np.where(part.on_device, part.lane, -1), part.op)
    position = ordinals(number_groups(part.member, part.step)[0])
    cell, cells = number_groups(lane, part.step)
    first_use = group_median(group_max(cell, lane, cells), group_min(cell, position, cells), lanes)
    owner, _ = number_groups(group_max(lane, part.member, lanes), group_max(lane, part.op, lanes))
    order = np.lexsort((first_use, owner))
    nth = np.empty(lanes, np.int64)
    nth[order] = ordinals(owner[order])
    return nth[lane]
