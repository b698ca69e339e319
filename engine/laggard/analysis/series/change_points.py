"""Finds where a series moves to a new level and stays there.

Jumps between block medians, at several block sizes, propose places. A place is kept if the values
on its two sides fall on opposite sides of the midway level far more often than chance allows, which
spikes and heavy tails cannot fake, and if a jump fits them better than a steady drift does.
"""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray

# A shorter excursion is a spike.
MIN_STEPS = 5
# A smaller shift, as a share of the level, is of no practical interest however certain it is.
MIN_SHIFT = 0.02
_BLOCK_SIZES = tuple(MIN_STEPS * 3**power for power in range(6))
_PROPOSALS_PER_SIZE = 400
# A narrow window sees a jump on top of a drift, and a wide one a small jump in much noise.
_WINDOWS = (200, 30, 1500)

Series = NDArray[np.float64]
Sides = NDArray[np.bool_]


def find_change_points(series: Series) -> list[int]:
    """The index of the first value of each new level, ascending. NaN is a missing sample.

    Of a series that changes many hundreds of times, only the largest changes are found.
    """
    present = np.flatnonzero(np.isfinite(series))
    values = np.asarray(series, np.float64)[present]
    if len(values) < 2 * MIN_STEPS:
        return []
    # Compiling and warming caches make the first few steps slow.
    warm = int(np.argmax(values[:MIN_STEPS] <= 2 * _median(values[: 2 * MIN_STEPS])))
    present, values = present[warm:], values[warm:]
    # A longer series has more places at which noise could pass for a change.
    needed = 2 * math.log(len(values)) + 12
    places = _confirmed(values, _proposals(values, needed - 6), needed)
    return [int(present[place]) for place in _confirmed(values, _refined(values, places), needed)]


def _proposals(values: Series, needed: float) -> list[int]:
    found = [
        _locate_change(values, edge, size, before, after)
        for size in _BLOCK_SIZES
        for edge, before, after in _block_jumps(values, size)
    ]
    places: list[int] = []
    for evidence, place in sorted(found, reverse=True):
        if evidence > needed and all(abs(place - other) >= MIN_STEPS for other in places):
            places.append(place)
    return sorted(places)


def _block_jumps(values: Series, size: int) -> Iterator[tuple[int, float, float]]:
    """The largest jumps between neighbouring blocks: where, from which level and to which."""
    count, spare = divmod(len(values), size)
    if count < 2:
        return
    blocks = np.vstack([values[:size], values[spare:].reshape(count, size)])
    medians = np.sort(blocks)[:, size // 2]
    jumps = np.abs(np.diff(medians))
    # A change inside a block may be shared between two jumps.
    large = np.flatnonzero(jumps > MIN_SHIFT / 2 * np.abs(medians[1:]))
    for index in large[np.argsort(-jumps[large], kind="stable")[:_PROPOSALS_PER_SIZE]]:
        yield spare + int(index) * size, medians[index], medians[index + 1]


def _locate_change(
    values: Series, edge: int, size: int, before: float, after: float
) -> tuple[float, int]:
    """The evidence for a change near `edge`, and the place that fits it best."""
    reach = max(_WINDOWS[0], 4 * size)
    start = max(0, edge - reach)
    moved = _nearer_to_after(values[start : edge + reach], before, after)
    votes = _running_vote(moved)
    low = max(1, edge - size - start)
    place = low + int(votes[low : min(edge + size - start + 1, len(moved))].argmin())
    first, last = int(votes[:place].argmax()), place + 1 + int(votes[place + 1 :].argmax())
    if min(place - first, last - place) < MIN_STEPS:
        return 0.0, start + place
    return _g_statistic(moved[first:place], moved[place:last]), start + place


def _refined(values: Series, places: list[int]) -> list[int]:
    """Moves each place to where it best separates the levels now known on its two sides."""
    bounds = [0, *places, len(values)]
    for index, place in enumerate(places, 1):
        start = max(bounds[index - 1], place - _WINDOWS[0])
        stop = min(bounds[index + 1], place + _WINDOWS[0])
        before, after = _median(values[start:place]), _median(values[place:stop])
        if before != after:
            towards = np.clip((values[start:stop] - before) / (after - before), 0, 1) - 0.5
            bounds[index] = start + 1 + int(np.cumsum(towards)[:-1].argmin())
    return bounds[1:-1]


def _confirmed(values: Series, places: list[int], needed: float) -> list[int]:
    """Drops the weakest places first, so that their neighbours are judged on longer stretches."""

    @cache
    def strength(start: int, place: int, stop: int) -> float:
        best = 0.0
        for window in _WINDOWS:
            before = values[max(start, place - window) : place]
            best = max(best, _jump_evidence(before, values[place : min(stop, place + window)]))
            if best > needed:
                break
        return best

    while True:
        bounds = [0, *places, len(values)]
        scores = [math.inf, *map(strength, bounds, bounds[1:], bounds[2:]), math.inf]
        kept = [
            place
            for i, place in enumerate(places, 1)
            if scores[i] > needed or scores[i] >= scores[i - 1] or scores[i] > scores[i + 1]
        ]
        if kept == places:
            return places
        places = kept


def _jump_evidence(before: Series, after: Series) -> float:
    if min(len(before), len(after)) < MIN_STEPS:
        return 0.0
    old, new = _median(before), _median(after)
    shift = abs(new - old)
    if shift <= MIN_SHIFT * min(abs(old), abs(new)):
        return 0.0
    residuals = np.concatenate([before - old, after - new])
    noise = max(1.4826 * _median(np.abs(residuals)), shift * 1e-6)
    residuals = np.clip(residuals / noise, -2.5, 2.5)
    moved, jump = np.repeat([0.0, 1.0], [len(before), len(after)]), (new - old) / noise
    if not _is_abrupt(moved * jump + residuals, moved, jump):
        return 0.0
    evidence = _g_statistic(_nearer_to_after(before, old, new), _nearer_to_after(after, old, new))
    if shift > 6 * noise:
        return evidence
    # Correlated values carry less evidence than as many independent ones.
    correlation = max(
        0.0, float(residuals[1:] @ residuals[:-1] / max(residuals @ residuals, 1e-9)) - 0.1
    )
    return evidence * (1 - correlation) / (1 + correlation)


def _is_abrupt(values: Series, moved: Series, shift: float) -> bool:
    """Whether a jump fits better than a line, and still carries the shift beside a smooth curve."""
    curve = np.vander(np.linspace(-1, 1, len(values)), 4, increasing=True)
    _, line_misfit = _fit(curve[:, :2], values)
    _, jump_misfit = _fit(np.column_stack([curve[:, 0], moved]), values)
    jump, _ = _fit(np.column_stack([curve, moved]), values)
    return jump_misfit + 6 < line_misfit and jump / shift > 0.6


def _fit(terms: Series, values: Series) -> tuple[float, float]:
    """By least squares, the weight of the last term and the sum of squares left."""
    weights = np.linalg.lstsq(terms, values)[0]
    return float(weights[-1]), float(np.square(values - terms @ weights).sum())


def _g_statistic(before: Sides, after: Sides) -> float:
    """The G statistic for the two sides having different shares of moved values."""
    moved_before, moved_after = int(before.sum()), int(after.sum())
    pooled = _negative_log_likelihood(moved_before + moved_after, len(before) + len(after))
    return 2 * (
        pooled
        - _negative_log_likelihood(moved_before, len(before))
        - _negative_log_likelihood(moved_after, len(after))
    )


def _negative_log_likelihood(hits: float, tries: int) -> float:
    return -sum(count * math.log(count / tries) for count in (hits, tries - hits) if count)


def _nearer_to_after(values: Series, before: float, after: float) -> Sides:
    middle = (before + after) / 2
    return values > middle if after > before else values < middle


def _running_vote(moved: Sides) -> NDArray[np.int64]:
    """Falls while the old level holds and rises while the new one does."""
    return np.concatenate([[0], np.cumsum(2 * moved.astype(np.int64) - 1)])


def _median(values: Series) -> float:
    return float(np.partition(values, len(values) // 2)[len(values) // 2])
