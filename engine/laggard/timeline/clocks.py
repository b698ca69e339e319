"""Estimates each rank's clock from operations that end together."""

from dataclasses import dataclass

import numpy as np

from laggard.timeline.columns import (
    Floats,
    Integers,
    Mask,
    group_max,
    group_median,
    group_min,
    ordinals,
)
from laggard.timeline.job import JobOperations

_MAD_TO_SIGMA = 1.4826
# A fit is believed if this share of its operations then overlap their partners.
_BELIEVABLE = 0.7
_FEWEST_FOR_DRIFT = 6
# No real clock drifts this fast. A larger drift suggests that the steps are of another job.
_MOST_DRIFT = 0.015
_MOST_ANCHORS = 512


@dataclass
class Clocks:
    """Local time = reference time + offset + drift * (reference time - origin).

    Each rank has a clock, at its own index. One that jumps goes on as a further clock.
    """

    origin_ns: int
    offset_ns: Integers
    drift: Floats
    # NaN for a rank that shares no operation with another; its clock is used uncorrected.
    uncertainty_ns: Floats

    def aligned(self, member: Integers, local_ns: Integers) -> Integers:
        """Time on the reference clock, counted from the origin."""
        elapsed = local_ns - self.offset_ns[member] - self.origin_ns
        drift = self.drift[member]
        return elapsed - np.round(elapsed * (drift / (1 + drift))).astype(np.int64)

    def slack_ns(self) -> int:
        """By how much aligned times may disagree."""
        known = self.uncertainty_ns[~np.isnan(self.uncertainty_ns)]
        return int(3 * np.quantile(known, 0.9)) if len(known) else 0


def estimate_clocks(
    ops: JobOperations, clock: Integers, host: Integers, anchor: Integers, origin_ns: int
) -> Clocks:
    """Spread outwards from the lowest rank. Rows with the same `anchor` >= 0 ended together.

    `clock` says which clock timed each operation, and `host` where each clock runs, or -1.
    """
    count = len(host)
    clocks = Clocks(origin_ns, np.zeros(count, np.int64), np.zeros(count), np.full(count, np.nan))
    rows = np.flatnonzero(anchor >= 0)
    anchors = int(anchor.max(initial=-1)) + 1
    rows = rows[np.bincount(anchor[rows], minlength=anchors)[anchor[rows]] > 1]
    links = _Links(anchor[rows], clock[rows], ops.start_ns[rows], ops.end_ns[rows], anchors)
    known = np.zeros(count, np.bool_)
    pending = np.bincount(links.member, minlength=count) > 0
    while pending.any():
        # A part of the job that shares no operation with the rest keeps its own lowest clock.
        seed = int(np.argmax(pending))
        known[seed], pending[seed] = True, False
        frontier = np.arange(count) == seed
        while len(fitted := _fit_neighbours(clocks, links, frontier, known, pending)):
            if np.isnan(clocks.uncertainty_ns[seed]):
                clocks.uncertainty_ns[seed] = 0.0
            known[fitted], pending[fitted] = True, False
            frontier = np.isin(np.arange(count), fitted)
    _share_within_hosts(clocks, host)
    return clocks


@dataclass(frozen=True)
class _Links:
    anchor: Integers
    member: Integers
    start_ns: Integers
    end_ns: Integers
    anchors: int


def _fit_neighbours(
    clocks: Clocks, links: _Links, frontier: Mask, known: Mask, pending: Mask
) -> Integers:
    """Fit the pending ranks that share operations with the frontier; returns those believed."""
    touched = np.zeros(links.anchors, np.bool_)
    touched[links.anchor[frontier[links.member]]] = True
    near = np.flatnonzero(touched[links.anchor])
    guide, rows = near[known[links.member[near]]], near[pending[links.member[near]]]
    if not len(rows):
        return rows
    rows = rows[_thinned(links.member[rows])]
    row_of = group_min(links.anchor[guide], guide, links.anchors)[links.anchor[rows]]
    reference_end = clocks.aligned(links.member[row_of], links.end_ns[row_of])
    reference_length = (links.end_ns - links.start_ns)[row_of]
    ranks, index = np.unique(links.member[rows], return_inverse=True)
    difference = links.end_ns[rows] - clocks.origin_ns - reference_end
    # Offsets can be years when clocks count from boot; take that out before floating point.
    coarse = group_min(index, difference, len(ranks))
    fine = (difference - coarse[index]).astype(np.float64)
    offset, drift, scatter = _robust_lines(index, reference_end.astype(np.float64), fine)
    residual = fine - offset[index] - drift[index] * reference_end
    length = (links.end_ns - links.start_ns)[rows]
    overlaps = (residual <= length) & (-residual <= reference_length)
    believed = np.bincount(index, overlaps) >= _BELIEVABLE * np.bincount(index)
    # Long operations overlap almost wherever they are put, so their ends must agree as well.
    believed &= scatter <= group_median(index, np.minimum(length, reference_length), len(ranks))
    inherited = np.nan_to_num(clocks.uncertainty_ns[links.member[row_of]])
    scatter = np.hypot(scatter, group_max(index, inherited, len(ranks)))
    fitted = ranks[believed]
    clocks.offset_ns[fitted] = (coarse + np.round(offset).astype(np.int64))[believed]
    clocks.drift[fitted], clocks.uncertainty_ns[fitted] = drift[believed], scatter[believed]
    return fitted


def _thinned(member: Integers) -> Mask:
    stride = np.maximum(np.bincount(member) // _MOST_ANCHORS, 1)
    return np.asarray(ordinals(member) % stride[member] == 0)


def _robust_lines(index: Integers, time: Floats, value: Floats) -> tuple[Floats, Floats, Floats]:
    """Median fits of value = offset + drift * time for each index, whose rows are consecutive."""
    sizes = np.bincount(index)
    count = len(sizes)
    half = (sizes // 2)[index]
    early = np.flatnonzero(ordinals(index) < half)
    late = early + half[early]
    apart = time[late] != time[early]
    early, late = early[apart], late[apart]
    slopes = (value[late] - value[early]) / (time[late] - time[early])
    drift = np.nan_to_num(group_median(index[early], slopes, count))

    def level_and_scatter(slope: Floats) -> tuple[Floats, Floats]:
        flat = value - slope[index] * time
        level = group_median(index, flat, count)
        return level, _MAD_TO_SIGMA * group_median(index, np.abs(flat - level[index]), count)

    span = group_max(index, time, count) - group_min(index, time, count)
    error = level_and_scatter(drift)[1] * np.sqrt(24 / sizes)
    real = (np.abs(drift) * span > 4 * error) & (np.abs(drift) <= _MOST_DRIFT)
    drift = np.where((sizes >= _FEWEST_FOR_DRIFT) & real, drift, 0.0)
    level, scatter = level_and_scatter(drift)
    return level, drift, scatter


def _share_within_hosts(clocks: Clocks, host: Integers) -> None:
    """Ranks of one host have one clock, unless their ends clearly say otherwise."""
    named = np.flatnonzero(host >= 0)
    if not len(named):
        return
    unaligned = np.isnan(clocks.uncertainty_ns)
    # Each host follows its lowest aligned rank, which keeps the reference host at zero.
    priority = named + len(host) * unaligned[named]
    leader = group_min(host[named], priority, int(host.max()) + 1)[host[named]] % len(host)
    gap = np.abs(clocks.offset_ns[named] - clocks.offset_ns[leader])
    noise = np.hypot(clocks.uncertainty_ns[named], clocks.uncertainty_ns[leader])
    same = unaligned[named] | (gap <= 4 * noise)
    follower, leader = named[same], leader[same]
    clocks.offset_ns[follower] = clocks.offset_ns[leader]
    clocks.drift[follower] = clocks.drift[leader]
