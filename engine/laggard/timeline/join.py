"""Joins the ranks of a job: communicators, clocks, matches, and each member's wait."""

from dataclasses import dataclass

import numpy as np

from laggard.readers.spans import Op
from laggard.timeline import matching, messages
from laggard.timeline.clock_jumps import ClockJumps, find_clock_jumps
from laggard.timeline.clocks import Clocks, estimate_clocks
from laggard.timeline.columns import (
    Integers,
    Mask,
    components,
    group_max,
    group_min,
    number_groups,
    ordinals,
    split_rows,
)
from laggard.timeline.communicators import Communicators
from laggard.timeline.job import (
    ENDING_TOGETHER,
    ONE_WAY,
    POINT_TO_POINT,
    SYNCHRONISING,
    JobOperations,
    JobSteps,
    Members,
)
from laggard.timeline.matching import UNMATCHED
from laggard.timeline.topology import Topology, recover_topology

UNKNOWN_WAIT = -1
_OFTEN = 0.3


@dataclass(frozen=True)
class Joined:
    """Arrays have a row per operation."""

    match: Integers
    # The start on the reference clock, counted from the clocks' origin.
    arrival_ns: Integers
    wait_ns: Integers
    clocks: Clocks
    topology: Topology
    jumps: ClockJumps
    # For each rank's step: the index of its clock, and its start as `arrival_ns` counts.
    step_clock: Integers
    step_start_ns: Integers

    @property
    def step_aligned(self) -> Mask:
        return ~np.isnan(self.clocks.uncertainty_ns)[self.step_clock]


def join_ranks(
    ops: JobOperations,
    steps: JobSteps,
    members: Members,
    known: Communicators,
    named: Mask,
    origin_ns: int,
) -> Joined:
    """`ops` must have their communicators assigned; the trace itself gave the `named` ones."""
    messages.fill_peers(ops, members, known.groups)
    match, certain = matching.match_by_count(ops)
    pair = messages.pair_by_count(ops, members)
    together = ops.is_any(ENDING_TOGETHER)
    anchor = np.where(together, match, UNMATCHED)
    # NCCL's sends end with their receives, which ties stages that share no collective.
    linked = (pair >= 0) & ops.on_device
    anchor[linked] = match.max(initial=UNMATCHED) + 1 + pair[linked]
    row = steps.rows_of(ops)
    # Counting can mismatch the operations of a step that lost some.
    anchor[(steps.flaws != 0)[row] & ~certain] = UNMATCHED
    guessed = ~named & ops.on_device & together
    closing = _closing_matches(ops, match, guessed)
    beyond_doubt = np.where(guessed & ~closing, UNMATCHED, anchor)
    jumps = find_clock_jumps(ops, steps, beyond_doubt)
    anchor[jumps.spoiled[row]] = beyond_doubt[jumps.spoiled[row]] = UNMATCHED
    step_clock, host = _number_clocks(steps, members, jumps.epoch)
    clock = step_clock[row]
    clocks = estimate_clocks(ops, clock, host, anchor, origin_ns)
    if _ends_disagree(ops, match, closing & (anchor >= 0), clocks, clock):
        # Separate groups were mistaken for one, and the time between them for a clock offset. Fit
        # again, using only the matches that are certain.
        clocks = estimate_clocks(ops, clock, host, beyond_doubt, origin_ns)
    arrival, slack = clocks.aligned(clock, ops.start_ns), clocks.slack_ns()

    match = matching.match_by_time(ops, match, certain, guessed, arrival, slack)
    topology = recover_topology(ops, steps, members, known.groups)
    pair = messages.pair_by_time(ops, members, pair, topology.neighbours, arrival, slack)
    match = np.where(pair >= 0, match.max(initial=0) + 1 + pair, match)
    across_stages = np.array([*topology.dimension, "pipeline"]) == "pipeline"
    fused = np.flatnonzero((ops.op == Op.SEND_RECV) & ops.on_device & across_stages[ops.group])
    if topology.stage.any() and len(fused):
        exchange = messages.join_exchanges(ops, fused, topology.neighbours, arrival, slack)
        match[fused] = match.max() + 1 + exchange
    match = matching.drop_lone(np.where(jumps.spoiled[row], UNMATCHED, match))
    wait = _waits(ops, members, match, arrival, together, np.isnan(clocks.uncertainty_ns)[clock])
    step_start = clocks.aligned(step_clock, steps.start_ns)
    return Joined(match, arrival, wait, clocks, topology, jumps, step_clock, step_start)


def _number_clocks(steps: JobSteps, members: Members, epoch: Integers) -> tuple[Integers, Integers]:
    """The clock of each rank's step, and the host of each clock."""
    later = np.flatnonzero(epoch)
    further, count = number_groups(epoch[later], steps.member[later])
    clock = steps.member.copy()
    clock[later] = len(members) + further
    host = members.host[group_max(further, steps.member[later], count)]
    # The ranks of a host share each clock that it has, but not one clock with the next.
    host = np.where(host < 0, -1, host + len(members) * group_max(further, epoch[later], count))
    return clock, np.append(members.host, host)


def _closing_matches(ops: JobOperations, match: Integers, among: Mask) -> Mask:
    """Each step's last collective. It reduces gradients, and so links groups that ran apart."""
    rows = np.flatnonzero(among & ops.is_any(SYNCHRONISING))
    cell, cells = number_groups(ops.member[rows], ops.step[rows])
    closing = np.zeros(len(ops), np.bool_)
    closing[group_max(cell, rows, cells)] = True
    return closing & (match >= 0)


def _ends_disagree(
    ops: JobOperations, match: Integers, chosen: Mask, clocks: Clocks, clock: Integers
) -> bool:
    """Whether a good part of the chosen matches end apart on these clocks."""
    own, count = number_groups(match[chosen])
    end = clocks.aligned(clock[chosen], ops.end_ns[chosen])
    apart = matching.ends_apart(own, count, end, ops.duration_ns[chosen], clocks.slack_ns())
    return bool(count and apart.mean() >= _OFTEN)


def sequence_numbers(ops: JobOperations, joined: Joined, comm: Integers) -> Integers:
    """The trace's own numbers where they identify every match of `comm`, else order in time."""
    rows = np.flatnonzero(joined.match >= 0)
    match, count = joined.match[rows], int(joined.match.max(initial=UNMATCHED)) + 1
    order = np.argsort(group_min(match, joined.arrival_ns[rows], count), kind="stable")
    of_match = group_max(match, comm[rows], count)
    number = np.empty(count, np.int64)
    number[order] = ordinals(of_match[order])
    given = group_min(match, ops.seq[rows], count)
    by_given = np.lexsort((given, of_match))
    repeats = (np.diff(given[by_given]) == 0) & (np.diff(of_match[by_given]) == 0)
    unusable = (given < 0) | (given != group_max(match, ops.seq[rows], count))
    renumbered = np.union1d(of_match[unusable], of_match[by_given[1:][repeats]])
    return np.append(np.where(np.isin(of_match, renumbered), number, given), -1)[joined.match]


def ranks_never_meet(ops: JobOperations, members: Members, match: Integers) -> bool:
    """Whether collectives leave the ranks in separate sets, as the files of two jobs would."""
    rows = np.flatnonzero(ops.is_any(ENDING_TOGETHER) & (ops.group >= 0))
    if ops.is_any(POINT_TO_POINT).any() or not len(rows):
        return False
    group, groups = number_groups(ops.group[rows])
    size = np.bincount(match + 1)[match[rows] + 1] * (match[rows] >= 0)
    meeting = []
    for own in split_rows(group, groups):
        present, member = np.unique(ops.member[rows[own]], return_inverse=True)
        # Unrelated jobs overlap by chance now and then; ranks of one job mostly meet most others.
        step, _ = number_groups(ops.step[rows[own]])
        cell, cells = number_groups(step, member)
        there = np.bincount(group_max(cell, step, cells))[step]
        with_most = np.bincount(member, size[own] > 0.8 * there) / np.bincount(member)
        meeting += [present[with_most >= _OFTEN]] if (with_most >= _OFTEN).any() else []
    active = np.unique(ops.member[rows])
    return len(np.unique(components(len(members), meeting)[active])) > 1


def _waits(
    ops: JobOperations,
    members: Members,
    match: Integers,
    arrival: Integers,
    together: Mask,
    unaligned: Mask,
) -> Integers:
    slot, slots = match + 1, int(match.max(initial=UNMATCHED)) + 2
    duration = ops.duration_ns
    by_duration = duration - group_min(slot, duration, slots)[slot]
    latest = group_max(slot, arrival, slots)[slot]
    by_arrival = np.clip(latest - arrival, 0, duration)
    left_before = latest >= arrival + duration
    # A send that ends before its receive is posted went into a buffer and waited for nobody.
    by_arrival[left_before & (ops.op == Op.SEND)] = 0
    host = members.host[ops.member]
    one_host = (group_min(slot, host, slots) == group_max(slot, host, slots))[slot] & (host >= 0)
    comparable = one_host | (np.bincount(slot, unaligned, slots) == 0)[slot]
    # In a rooted collective, a member that left before the last one arrived waited for an unknown
    # peer.
    comparable &= ops.is_any(ONE_WAY) | ~left_before
    wait = np.where(together, by_duration, np.where(comparable, by_arrival, UNKNOWN_WAIT))
    return np.where(match >= 0, wait, UNKNOWN_WAIT)
