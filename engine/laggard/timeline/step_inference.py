"""Finds the steps of a trace that has no step markers."""

import re

import numpy as np

from laggard.readers.spans import NO_TIME, Kind, RankTrace
from laggard.timeline.columns import Integers, Mask, number_groups

# The share of distinct operations that must repeat with the period. The layers of one step repeat
# too, but its embedding, loss and optimizer do not.
_AGREEMENT = 0.9
# No step is this many times shorter than the usual one; a stray repeat is.
_UNEVEN = 10
_FEW = 3
# A first step with fewer than this share of the others' operations began before the recording.
_WHOLE = 0.95
_UPDATES_WEIGHTS = re.compile(r"multi_tensor_apply|_foreach_|adam|sgd|optimizer", re.IGNORECASE)


def infer_boundaries(trace: RankTrace, issued: Integers) -> Integers:
    """Edges of whole steps, on the clock of `issued`; the trace's two ends if nothing repeats."""
    spans = trace.spans
    if not len(issued):
        return np.zeros(1, np.int64)
    ends = spans.start_ns + spans.duration_ns
    active = _in_order_of_issue(trace)
    # The profiler's own span covers its set-up as well, so it does not count.
    timed = active | (spans.kind == Kind.DATALOAD) if active.any() else np.ones_like(active)
    first, last = int(issued[timed].min()), int(ends[timed].max())
    whole = np.array([min(first, issued[spans.kind == Kind.COMPUTE].min(initial=first)), last])
    edges = _after_optimizer(trace, issued, first)
    if edges is not None:
        return edges
    if active.any():
        edges = _by_repetition(trace, issued, np.flatnonzero(timed))
    if edges is None and active.any() and (timed != active).any():
        edges = _by_repetition(trace, issued, np.flatnonzero(active))
    # Where most kernels were launched before the recording, what repeats in the rest is layers.
    if 2 * active.sum() < np.isin(spans.kind, (Kind.COMPUTE, Kind.COMMUNICATION)).sum():
        return whole
    # The first step lacks whatever came before its first span, so it may well be short.
    lengths = np.diff(edges) if edges is not None else np.empty(0)
    if edges is None or len(lengths) < 2:
        return whole
    shortest = lengths[1:].min() if len(lengths) > _FEW else lengths.min()
    return edges if shortest * _UNEVEN >= np.median(lengths) else whole


def _after_optimizer(trace: RankTrace, issued: Integers, first: int) -> Integers | None:
    spans = trace.spans
    rows = np.flatnonzero((spans.kind == Kind.OPTIMIZER) & ~spans.on_device)
    if not len(rows):
        return None
    rows = rows[np.argsort(spans.start_ns[rows] + spans.duration_ns[rows], kind="stable")]
    # With several optimizers, the one that finishes last closes the step.
    rows = rows[spans.name[rows] == spans.name[rows[-1]]]
    starts, ends = spans.start_ns[rows], spans.start_ns[rows] + spans.duration_ns[rows]
    asked = np.sort(
        np.append(issued[_in_order_of_issue(trace)], spans.start_ns[trace.lost_launches])
    )
    # They may have one name, and then hardly any work lies between them.
    between = np.searchsorted(asked, starts[1:]) - np.searchsorted(asked, ends[:-1])
    usual = np.quantile(between, 0.75, method="higher") if len(between) else 0
    ends = np.unique(ends[np.append(between * _UNEVEN >= usual, True)])
    if len(ends) < 2:
        return None
    counts = np.diff(np.searchsorted(asked, np.append(first, ends)))
    began_with_a_step = counts[0] >= _WHOLE * counts[1:].min() and first < ends[0]
    return np.append(first, ends) if began_with_a_step else ends


def _in_order_of_issue(trace: RankTrace) -> Mask:
    """Compute and communication, less the kernels that were launched before the recording."""
    spans = trace.spans
    active = np.isin(spans.kind, (Kind.COMPUTE, Kind.COMMUNICATION))
    launched = active & spans.on_device & (spans.launch_ns != NO_TIME)
    if not launched.any():
        return active
    left_over = spans.on_device & ~launched & (spans.start_ns < spans.start_ns[launched].min())
    return np.asarray(active & ~left_over)


def _by_repetition(trace: RankTrace, issued: Integers, rows: Integers) -> Integers | None:
    spans = trace.spans
    rows = rows[np.argsort(issued[rows], kind="stable")]
    size = np.full(len(issued), -1)
    size[trace.communications.span] = trace.communications.bytes
    # Sizes and shapes tell layers from steps, but change from step to step with ragged input.
    for keys in ((spans.name[rows], spans.shape[rows], size[rows]), (spans.name[rows],)):
        token, _ = number_groups(*keys)
        periods = _period_count(np.bincount(token))
        if periods > 1:
            skipped = _lead_in(trace, rows, token, periods)
            cuts = (
                _cuts_from(token, skipped) if skipped else _cuts(token, np.bincount(token), periods)
            )
            edges = _cut_times(trace, issued, rows, cuts)
            return edges[1:] if skipped else edges
    return None


def _lead_in(trace: RankTrace, rows: Integers, token: Integers, periods: int) -> int:
    """How many spans precede the first whole step, in a recording that began in mid-step.

    Every rank must cut at the same place, wherever its recording began: at the loader, else after
    the optimizer's kernels, else at the operation of each step that comes first by name.
    """
    spans, counts = trace.spans, np.bincount(token)
    once = np.flatnonzero(np.abs(counts[token] - periods) <= 1)
    once = once[np.sort(np.unique(token[once], return_index=True)[1])]
    period = _period_length(token, once)
    if len(loads := once[spans.kind[rows[once]] == Kind.DATALOAD]) == 1:
        return int(loads[0])
    updating = np.array([bool(_UPDATES_WEIGHTS.search(text)) for text in trace.strings])
    if len(updates := np.flatnonzero(updating[spans.name[rows[:period]]])):
        last = updates[np.argmax(np.diff(updates, append=updates[0] + period))]
        return int(last + 1) % period if len(token) % period else 0
    if not len(once) or periods <= _FEW or not (counts[counts >= periods - 1] % periods).any():
        return 0
    return min(once.tolist(), key=lambda place: trace.strings[spans.name[rows[place]]])


def _period_length(token: Integers, once: Integers) -> int:
    """In spans; zero if no operation comes once in each step."""
    marks = np.flatnonzero(token == token[once[0]]) if len(once) else once
    return int(np.median(np.diff(marks))) if len(marks) > 1 else 0


def _cuts_from(token: Integers, skipped: int) -> Integers:
    """As `_cuts`, with the first `skipped` spans taken as a step of their own."""
    rest, _ = number_groups(token[skipped:])
    counts = np.bincount(rest)
    periods = _period_count(counts)
    return np.append(
        0, skipped + (_cuts(rest, counts, periods) if periods > 1 else np.zeros(1, int))
    )


def _period_count(counts: Integers) -> int:
    """The largest number of steps of which nearly every operation's count is a multiple."""
    for periods in np.unique(counts)[::-1]:
        per_step = np.maximum(np.round(counts / periods), 1)
        # A trace may start and stop in mid-step, and lose an event.
        allowed = per_step if periods > 3 else 0
        fits = (np.abs(counts - per_step * periods) <= allowed) & (counts >= periods - 1)
        if fits.mean() >= _AGREEMENT and periods > 1:
            exact = [(counts % n == 0).sum() for n in (periods, periods - 1)]
            return int(periods - 1 if periods > 2 and exact[1] > exact[0] else periods)
    return 1


def _cuts(token: Integers, counts: Integers, periods: int) -> Integers:
    """Positions at which a step begins, and one past the last whole step."""
    regular = np.flatnonzero(counts[token] % periods == 0)
    once = regular[counts[token[regular]] == periods]
    anchor = (once if len(once) else regular)[0]
    marks = np.flatnonzero(token == token[anchor])[:: counts[token[anchor]] // periods]
    # Recording usually starts with a step, so cut where the pattern stood at its start.
    lead = int(marks[0])
    cuts = [0]
    for mark in marks[1:]:
        low = max(cuts[-1] + 1, mark - lead - 4)
        near = low + np.flatnonzero(token[low : mark + 1] == token[0])
        cuts.append(int(near[np.argmin(np.abs(near - (mark - lead)))]) if len(near) else mark)
    period = float(np.median(np.diff(cuts)))
    left = len(token) - cuts[-1]
    if left > 1.1 * period + 1:
        cuts.append(cuts[-1] + round(period))
    elif left >= 0.9 * period - 1:
        cuts.append(len(token))
    return np.array(cuts)


def _cut_times(trace: RankTrace, issued: Integers, rows: Integers, cuts: Integers) -> Integers:
    """Starts each step when the one before ends, so that a step includes the wait for its input."""
    spans = trace.spans
    done = np.maximum.accumulate(spans.start_ns[rows] + spans.duration_ns[rows])
    following = np.append(issued[rows], done[-1])[cuts[1:]]
    edges = np.minimum(done[cuts[1:] - 1], following)
    loads = spans.start_ns[spans.kind == Kind.DATALOAD]
    return np.append(min(issued[rows[0]], loads.min(initial=issued[rows[0]])), edges)
