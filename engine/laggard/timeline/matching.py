"""Finds which operations of different ranks are one collective."""

import numpy as np

from laggard.kernels.graph.pairing import group_by_end
from laggard.readers.spans import Op
from laggard.timeline.columns import (
    Integers,
    Mask,
    group_max,
    group_min,
    group_mode,
    number_groups,
    ordinals,
)
from laggard.timeline.job import ENDING_TOGETHER, ONE_WAY, JobOperations

UNMATCHED = -1


def match_by_count(ops: JobOperations) -> tuple[Integers, Mask]:
    """Match by sequence number, else by order within the step. Needs no clock.

    Returns each row's match, and whether a sequence number vouches for it. A rank that has another
    number of such operations in a step than its peers is left for `match_by_time`.
    """
    match = np.full(len(ops), UNMATCHED)
    collective = (ops.group >= 0) & ~ops.is_any(ONE_WAY)
    numbered = collective & (ops.seq >= 0) & (ops.op != Op.SEND_RECV)
    rows = np.flatnonzero(numbered)
    match[rows], matches = number_groups(ops.group[rows], ops.op[rows], ops.seq[rows])
    # One number on several kernels of a rank is a batch, which only order can take apart.
    twice, _ = number_groups(match[rows], ops.member[rows])
    repeated = np.isin(match[rows], match[rows][np.bincount(twice)[twice] > 1])
    numbered[rows[repeated]], match[rows[repeated]] = False, UNMATCHED

    rows = np.flatnonzero(collective & ~numbered)
    series, count = number_groups(ops.group[rows], ops.op[rows], ops.step[rows])
    cell, cells = number_groups(series, ops.member[rows])
    size, series_of_cell = np.bincount(cell, minlength=cells), group_max(cell, series, cells)
    regular = size == group_mode(series_of_cell, size, count)[series_of_cell]
    # Fused sends and receives involve the whole communicator only if every member has as many.
    uneven = np.isin(series_of_cell, series_of_cell[~regular])
    usable = regular[cell] & ~(uneven[cell] & (ops.op[rows] == Op.SEND_RECV))
    found, _ = number_groups(series[usable], ordinals(cell)[usable])
    match[rows[usable]] = matches + found
    return match, numbered


def match_by_time(
    ops: JobOperations,
    match: Integers,
    certain: Mask,
    guessed: Mask,
    start: Integers,
    slack_ns: int,
) -> Integers:
    """Keep the matches whose members overlap, and redo the rest by their aligned ends.

    Where the communicator was `guessed`, members must end together too.
    """
    end = start + ops.duration_ns
    rows = np.flatnonzero(ops.is_any(ENDING_TOGETHER) & (ops.group >= 0) & ~certain)
    matches = int(match.max(initial=UNMATCHED)) + 2
    own = match[rows] + 1
    apart = group_max(own, start[rows], matches) >= group_min(own, end[rows], matches) + slack_ns
    # With a slack of zero, operations of no length would never overlap themselves.
    apart &= np.bincount(own, minlength=matches) > 1
    apart |= (np.bincount(own, guessed[rows], matches) > 0) & ends_apart(
        own, matches, end[rows], ops.duration_ns[rows], slack_ns
    )
    apart[0] = True
    series, count = number_groups(ops.group[rows], ops.op[rows], ops.step[rows])
    redo = rows[np.bincount(series, apart[own], count)[series] > 0]
    family, _ = number_groups(ops.group[redo], ops.op[redo])
    order = np.lexsort((end[redo], family))
    redo, family = redo[order], family[order]
    share = np.where(ops.on_device[redo], 0.25, 1.0)
    reach = (share * ops.duration_ns[redo]).astype(np.int64) + 2 * slack_ns
    found = group_by_end(family, ops.member[redo], start[redo], end[redo], reach, slack_ns)
    match = match.copy()
    match[redo] = matches + found
    return match


def ends_apart(
    match: Integers, matches: int, end: Integers, duration: Integers, slack_ns: int
) -> Mask:
    """For each match, whether its ends lie further apart than its transfer could explain."""
    spread = group_max(match, end, matches) - group_min(match, end, matches)
    return np.asarray(spread > group_min(match, duration, matches) + 2 * slack_ns)


def drop_lone(match: Integers) -> Integers:
    """Renumber the matches that have at least two members; the others are no match."""
    paired = (match >= 0) & (np.bincount(match + 1)[match + 1] > 1)
    renumbered = np.full(len(match), UNMATCHED)
    renumbered[paired], _ = number_groups(match[paired])
    return renumbered
