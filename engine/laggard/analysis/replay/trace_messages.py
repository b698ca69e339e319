"""The communications of a traced job: how long each moved data, and over which link."""

import numpy as np
import polars as pl

from laggard.analysis.replay.graph import Messages
from laggard.analysis.replay.model import Link
from laggard.analysis.replay.profile import Workers
from laggard.lake import StoredJob
from laggard.readers.spans import Op
from laggard.timeline.columns import (
    Floats,
    Integers,
    Mask,
    group_max,
    group_min,
    number_groups,
    ordinals,
)
from laggard.timeline.job import ENDING_TOGETHER, ONE_WAY, POINT_TO_POINT

# An unrecorded member is taken to have arrived with the members of a similar, fully recorded
# collective if the two collectives ended within this share of the wait.
_ALONG_WITH = 0.25


def transfer_times(operations: pl.DataFrame, match: Integers) -> tuple[Floats, Mask]:
    """Each member's transfer time, and whether it first had to wait for the last to arrive."""
    arrival, length, op = (operations[n].to_numpy() for n in ("arrival_ns", "duration_ns", "op"))
    slot, slots = match + 1, int(match.max(initial=-1)) + 2
    transfer = arrival + length - group_max(slot, arrival, slots)[slot]
    together = np.isin(op, ENDING_TOGETHER) & (match >= 0)
    # If the aligned clocks do not make the members overlap, take the shortest duration instead.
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


def describe_messages(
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
    paired = np.isin(op, POINT_TO_POINT) & (members == 2)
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
    # Where sizes are not recorded, collectives are alike if they have the same place in the step.
    nth = ordinals(number_groups(member, operations["step"].to_numpy(), op)[0])
    nth = np.where(match >= 0, group_max(slot, nth, slots)[slot], nth)
    place = np.where((moved < 0) & ~np.isin(op, POINT_TO_POINT), nth, -1)
    size_class, _ = number_groups(
        dimension, np.where(paired, 2, size), kind, magnitude, local, stage, place
    )
    return Messages(link, links, size_class, match)


def stand_ins(
    operations: pl.DataFrame, cell: Integers, workers: Workers, messages: Messages, transfer: Floats
) -> tuple[Integers, Integers, Floats]:
    """Pairs collectives that lack a member with fully recorded ones that ended with them.

    The unrecorded member was then a victim too, as a culprit's tensor-parallel partner is, so a fix
    must also end the wait for it. Returns their rows, a row of the fully recorded collective for
    each, and how much later each ended.
    """
    op, whole = operations["op"].to_numpy(), messages.link >= 0
    partial = np.isin(op, ENDING_TOGETHER) & ~whole
    if not partial.any() or not whole.any():
        return np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0)
    step, member = np.divmod(cell, len(workers.rank))
    alike, kinds = number_groups(
        step, workers.stage[member], op, ordinals(number_groups(cell, op)[0])
    )
    end = (operations["arrival_ns"] + operations["duration_ns"]).to_numpy()
    by_end = np.flatnonzero(whole)[np.argsort(end[whole], kind="stable")]
    latest = np.full(kinds, -1)
    latest[alike[by_end]] = by_end
    rows = np.flatnonzero(partial & (latest[alike] >= 0))
    model = latest[alike[rows]]
    later = (end[rows] - end[model]).astype(np.float64)
    along = np.abs(later) < _ALONG_WITH * (transfer[rows] - transfer[model])
    return rows[along], model[along], later[along]
