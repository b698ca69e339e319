"""Gives every collective a communicator, inferring one where the trace names none."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from laggard.readers.spans import Op, ProcessGroup
from laggard.timeline import streams
from laggard.timeline.columns import (
    Floats,
    Integers,
    group_max,
    group_mode,
    lower_medians,
    number_groups,
    ordinals,
)
from laggard.timeline.job import ENDING_TOGETHER, ONE_WAY, JobOperations, Members

# Members of one NCCL collective end within about this of each other.
_TIGHT_NS = 8_000.0
# Ranks outside a group follow its ends at least this many times less closely than those inside.
_SEPARATION = 2.5
_MOST_INSTANCES = 33
_OVERLAPPING = 0.9
_DRIFT = 2e-4

INFERRED = "inferred-"


class Communicators:
    """The job's communicators. A name can stand for different members on different ranks."""

    def __init__(self) -> None:
        self.groups: list[ProcessGroup] = []
        self._known: dict[tuple[str, tuple[int, ...]], int] = {}

    def add(self, group: ProcessGroup) -> int:
        index = self._known.setdefault((group.name, group.ranks), len(self.groups))
        if index == len(self.groups):
            self.groups.append(group)
        elif group.description and not self.groups[index].description:
            self.groups[index] = group
        return index

    def names(self) -> list[str]:
        """A distinct name for each."""
        seen: dict[str, int] = defaultdict(int)
        for group in self.groups:
            seen[group.name] += 1
        return [
            group.name if seen[group.name] == 1 else f"{group.name}#{index}"
            for index, group in enumerate(self.groups)
        ]


def assign_communicators(ops: JobOperations, members: Members, known: Communicators) -> None:
    """Fill in `ops.group` for collectives. Sends and receives are matched by their ends instead."""
    _merge_partial_declarations(ops, known)
    rows = np.flatnonzero((ops.group < 0) & ~ops.is_any(ONE_WAY))
    if not len(rows):
        return
    declared = {group.ranks: index for index, group in reversed(list(enumerate(known.groups)))}
    declared = {ranks: index for ranks, index in declared.items() if len(ranks) > 1}
    everyone = tuple(range(members.world_size))
    if set(declared) == {everyone}:
        ops.group[rows] = declared[everyone]
        return
    candidates = [seen[seen >= 0] for seen in map(members.index_of, declared)]
    index_by_members = {tuple(c): i for c, i in zip(candidates, declared.values(), strict=True)}
    for stream, parts in _partitioned(ops, rows, candidates):
        for found in parts:
            key = tuple(found)
            if key not in index_by_members:
                whole = len(found) == len(members)
                ranks = everyone if whole else tuple(members.rank[found].tolist())
                name = "world" if whole else f"{INFERRED}{len(index_by_members)}"
                index_by_members[key] = known.add(ProcessGroup(name, ranks=ranks))
            low, high = np.searchsorted(ops.member[stream], (found[0], found[-1] + 1))
            near = stream[low:high]
            ops.group[near[np.isin(ops.member[near], found)]] = index_by_members[key]


def _partitioned(
    ops: JobOperations, rows: Integers, candidates: list[Integers]
) -> Iterator[tuple[Integers, list[Integers]]]:
    """Sets of operations, each with the sets of ranks that run them together."""
    for stream in streams.by_lane_and_size(ops, rows):
        everyone = [np.unique(ops.member[stream])]
        if ops.op[stream[0]] == Op.SEND_RECV and streams.usual_counts_differ(ops, stream):
            yield stream, everyone
        elif parts := _partition(ops, stream, candidates):
            yield stream, parts
        else:
            for finer in streams.by_transfer_time(ops, stream):
                yield finer, _partition(ops, finer, candidates) or [np.unique(ops.member[finer])]


def _merge_partial_declarations(ops: JobOperations, known: Communicators) -> None:
    """Long member lists are cut short in some places and whole in others."""
    complete: dict[str, list[int]] = defaultdict(list)
    for index, group in enumerate(known.groups):
        if group.ranks:
            complete[group.name].append(index)
    target = [
        complete[group.name][0] if not group.ranks and len(complete[group.name]) == 1 else index
        for index, group in enumerate(known.groups)
    ]
    ops.group[:] = np.array([*target, -1], np.int32)[ops.group]


def _partition(ops: JobOperations, rows: Integers, candidates: list[Integers]) -> list[Integers]:
    """Split the ranks of one stream into those that take part in the same operations.

    Gives nothing if no split makes the members of each overlap.
    """
    part = ops.take(rows)
    present, member = np.unique(part.member, return_inverse=True)
    if len(present) < 3 and not candidates:
        return [present]
    cell, cells = number_groups(member, part.step)
    count = np.bincount(cell)
    usual = group_mode(group_max(cell, member, cells), count, len(present))
    instance, instances = number_groups(part.step, ordinals(cell))
    start, end = np.full((2, len(present), instances), np.nan)
    whole = count[cell] == usual[member]
    # Each rank's own zero keeps nanoseconds exact in floating point.
    zero = part.start_ns[np.searchsorted(member, np.arange(len(present)))]
    start[member[whole], instance[whole]] = (part.start_ns - zero[member])[whole]
    end[member[whole], instance[whole]] = (part.end_ns - zero[member])[whole]
    if not part.is_any(ENDING_TOGETHER).all() or instances < streams.FEWEST_INSTANCES:
        return _declared_exactly(present, candidates)
    shift = (zero - zero.min())[:, None]
    if not part.on_device.all() and (
        declared := _largest_overlapping(start + shift, end + shift, present, candidates)
    ):
        return declared
    clusters = _cluster_by_ends(start, end, {len(found) for found in candidates})
    shares = [_overlap_share(start[found], end[found], True) for found in clusters]
    return [present[found] for found in clusters] if np.mean(shares) >= _OVERLAPPING else []


def _declared_exactly(present: Integers, candidates: list[Integers]) -> list[Integers]:
    return [next((found for found in candidates if np.array_equal(found, present)), present)]


def _cluster_by_ends(start: Floats, end: Floats, sizes: set[int]) -> list[Integers]:
    """Ranks of one communicator see the same intervals between ends, whatever their clocks."""
    start, end = start[:, :_MOST_INSTANCES], end[:, :_MOST_INSTANCES]
    left, clusters = np.arange(len(end)), []
    while len(left):
        scatter = np.maximum(_scatter(end[left], end[left[0]]), _TIGHT_NS)
        order = np.argsort(scatter, kind="stable")
        left, scatter, size = left[order], scatter[order], np.arange(1, len(left))
        likely = np.isin(size, list(sizes)) if sizes else (size > 1) & (len(end) % size == 0)
        cuts = size[likely & (scatter[1:] >= _SEPARATION * scatter[:-1])]
        apart = (cut for cut in cuts if _end_apart(start, end, left[:cut], left[cut : 2 * cut]))
        cut = next(apart, len(left))
        clusters.append(np.sort(left[:cut]))
        left = np.sort(left[cut:])
    return clusters


def _scatter(times: Floats, reference: Floats) -> Floats:
    """For each row, the median difference between its intervals and the reference's."""
    return np.nan_to_num(lower_medians(np.abs(np.diff(times - reference, axis=1))))


def _end_apart(start: Floats, end: Floats, one: Integers, other: Integers) -> bool:
    """Whether two sets of ranks end too far apart, given their arrivals, to be one group."""
    shortest = [np.fmin.reduce((end - start)[side], axis=0) for side in (one, other)]
    arrivals = _scatter((end[other[:1]] - shortest[1]), end[one[0]] - shortest[0])
    return bool(_scatter(end[other[:1]], end[one[0]])[0] >= arrivals[0] / 2)


def _largest_overlapping(
    start: Floats, end: Floats, present: Integers, candidates: list[Integers]
) -> list[Integers]:
    """Host-side ends are too noisy to cluster, so try the declared groups, largest first."""
    inside = [found for found in candidates if len(found) > 1 and np.isin(found, present).all()]
    tried = [present, *sorted(inside, key=len, reverse=True)]
    for align in (False, True):
        left, chosen = np.ones(len(present), np.bool_), []
        for found in tried:
            at = np.searchsorted(present, found)
            if left[at].all() and _overlap_share(start[at], end[at], align) >= _OVERLAPPING:
                left[at] = False
                chosen.append(found)
        if not left.any():
            return chosen
    return []


def _overlap_share(start: Floats, end: Floats, align: bool) -> float:
    """The share of operations whose members all overlap; `align` sets clocks by their ends."""
    guide = end[np.argmin(np.isnan(end).sum(axis=1))]
    if align:
        offset = lower_medians(end - guide)[:, None]
        start, end = start - offset, end - offset
    seen = ~np.isnan(guide)
    slack = _TIGHT_NS + _DRIFT * np.abs(guide - np.nanmedian(guide)) if align and seen.any() else 0
    overlaps = np.fmax.reduce(start, axis=0) < np.fmin.reduce(end, axis=0) + slack
    return float(overlaps[seen].mean()) if seen.any() else 0.0
