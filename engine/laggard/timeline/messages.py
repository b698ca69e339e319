"""Pairs each send with its receive."""

import numpy as np

from laggard.kernels.graph.pairing import pair_receives
from laggard.readers.spans import Op, ProcessGroup
from laggard.timeline.columns import Integers, number_groups, ordinals
from laggard.timeline.job import ONE_WAY, JobOperations, Members
from laggard.timeline.matching import UNMATCHED


def fill_peers(ops: JobOperations, members: Members, groups: list[ProcessGroup]) -> None:
    """In a communicator of two, the peer is the other one."""
    total = np.array([*(sum(g.ranks) if len(g.ranks) == 2 else -1 for g in groups), -1])
    if members.world_size == 2:
        total[-1] = 1
    rows = np.flatnonzero(ops.is_any(ONE_WAY) & (ops.peer < 0) & (total[ops.group] >= 0))
    ops.peer[rows] = total[ops.group[rows]] - members.rank[ops.member[rows]]


def pair_by_count(ops: JobOperations, members: Members) -> Integers:
    """The nth send of a step to a peer meets that peer's nth receive, if their counts agree."""
    rows = np.flatnonzero(ops.is_any(ONE_WAY) & (ops.peer >= 0))
    own, peer, sends = members.rank[ops.member[rows]], ops.peer[rows], ops.op[rows] == Op.SEND
    ends = (np.where(sends, own, peer), np.where(sends, peer, own))
    route, routes = number_groups(*ends, ops.step[rows])
    balanced = (np.bincount(route, np.where(sends, 1, -1), routes) == 0)[route]
    nth = ordinals(2 * route + sends)
    pair = np.full(len(ops), UNMATCHED)
    pair[rows[balanced]], _ = number_groups(route[balanced], nth[balanced])
    return pair


def pair_by_time(
    ops: JobOperations,
    members: Members,
    pair: Integers,
    neighbours: Integers,
    start: Integers,
    slack_ns: int,
) -> Integers:
    """Pair what counting left, among `neighbours[member]` where the peer is not recorded."""
    left = pair == UNMATCHED
    sends = np.flatnonzero(left & (ops.op == Op.SEND))
    receives = np.flatnonzero(left & (ops.op == Op.RECV))
    if not len(sends) or not len(receives):
        return pair
    end = start + ops.duration_ns
    receives = receives[np.argsort(end[receives], kind="stable")]
    senders = neighbours[ops.member[receives]]
    addressed = np.zeros(senders.shape, np.int64)
    told = ops.peer[receives] >= 0
    senders[told, 0], senders[told, 1] = members.index_of(ops.peer[receives[told]]), -1
    if (ops.peer[sends] >= 0).all():
        addressed += ops.member[receives, None] + 1
        recipient = members.index_of(ops.peer[sends]) + 1
    else:
        recipient = np.zeros(len(sends), np.int64)
    # One sorted key of route and time lets a binary search find each receive's candidates.
    steps = np.broadcast_to(ops.step[receives, None], senders.shape)
    route, _ = number_groups(
        np.append(ops.member[sends], senders),
        np.append(recipient, addressed),
        np.append(ops.step[sends], steps),
    )
    deadline = np.broadcast_to(end[receives, None] + slack_ns, senders.shape)
    moment, moments = number_groups(np.append(start[sends], deadline))
    key = route * moments + moment
    order = np.argsort(key[: len(sends)], kind="stable")
    sends, sorted_key, wanted = sends[order], key[order], key[len(order) :].reshape(senders.shape)
    partner = pair_receives(
        end[receives],
        np.searchsorted(sorted_key, wanted - wanted % moments),
        np.searchsorted(sorted_key, wanted, side="right") - 1,
        start[sends],
        end[sends],
        bool(ops.on_device[receives].all()),
    )
    receives, sends = receives[partner >= 0], sends[partner[partner >= 0]]
    pair = pair.copy()
    pair[receives] = pair[sends] = pair.max() + 1 + np.arange(len(sends))
    ops.peer[receives] = members.rank[ops.member[sends]]
    ops.peer[sends] = members.rank[ops.member[receives]]
    return pair


def join_exchanges(
    ops: JobOperations, rows: Integers, neighbours: Integers, start: Integers, slack_ns: int
) -> Integers:
    """Numbers fused sends and receives: each goes with the neighbour's that ended nearest."""
    member, start = ops.member[rows], start[rows]
    end = start + ops.duration_ns[rows]
    moment, moments = number_groups(end)
    key = member * moments + moment
    order = np.argsort(key, kind="stable")
    partner, nearest = np.arange(len(rows)), np.full(len(rows), np.iinfo(np.int64).max)
    for neighbour in neighbours[member].T:
        after = np.searchsorted(key[order], neighbour * moments + moment)
        for other in (order[np.maximum(after - 1, 0)], order[np.minimum(after, len(rows) - 1)]):
            gap = np.abs(end[other] - end)
            overlap = np.maximum(start[other], start) < np.minimum(end[other], end) + slack_ns
            better = (member[other] == neighbour) & overlap & (gap < nearest)
            partner[better], nearest[better] = other[better], gap[better]
    # One kernel can serve both neighbours; it and its nearer partner then lead the other.
    mutual = partner[partner] == np.arange(len(rows))
    leader = np.where(mutual, np.minimum(partner, np.arange(len(rows))), partner)
    for _ in range(len(neighbours).bit_length()):
        leader = leader[leader]
    return leader
