"""Replays the steps of a step table. Matrices are [step, rank], NaN where nothing was recorded."""

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.compiler import kernel

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

# What `stage_peaks` finds. A rank's own time is its work and its pauses.
MOST_OWN, MOST_WORK, PAUSE_THERE, MOST_PAUSE, WORK_THERE = range(5)
# Steps in one pass of `pipeline_lengths`. They are the inner, vectorised loop.
_LANES = 32


@kernel(interpret=True)
def late_endings(
    step_ns: Floats, usual: Floats, own: Floats, follows: NDArray[np.bool_], least_share: float
) -> Floats:
    """How long after its peers each rank ended each step, because of time that it spent itself."""
    late = np.zeros(own.shape)
    for step in range(own.shape[0]):
        least_own = np.inf
        for rank in range(own.shape[1]):
            if own[step, rank] < least_own:
                least_own = own[step, rank]
        for rank in range(own.shape[1]):
            behind = step_ns[step, rank] - usual[step]
            if follows[step]:
                behind += late[step - 1, rank]
            if behind > least_share * usual[step] and own[step, rank] > least_own:
                late[step, rank] = min(behind, own[step, rank] - least_own)
    return late


@kernel(interpret=True)
def stage_peaks(
    own: Floats,
    work: Floats,
    saved: Floats,
    late: Floats,
    follows: NDArray[np.bool_],
    by_stage: Integers,
    first: Integers,
) -> tuple[Floats, Floats]:
    """The slowest ranks of each stage as [peak, stage, step], and each step's latest ending.

    The ranks of stage s are `by_stage[first[s]:first[s + 1]]`. `saved[0]` is taken out of the work
    and `saved[1]` out of the pauses. Time by which a rank ends a step `late` counts as a pause at
    the start of the next. Either may be empty.
    """
    steps, ranks = own.shape
    peaks = np.empty((WORK_THERE + 1, len(first) - 1, steps))
    latest, carried = np.zeros(steps), np.zeros(ranks)
    for step in range(steps):
        for stage in range(len(first) - 1):
            most_own = most_work = pause_there = most_pause = work_there = -np.inf
            for index in range(first[stage], first[stage + 1]):
                rank = np.uint64(by_stage[index])
                busy, total = work[step, rank], own[step, rank]
                if busy != busy or total != total:
                    busy = total
                removed = 0.0
                if len(saved):
                    busy -= saved[0, step, rank]
                    removed = saved[0, step, rank] + saved[1, step, rank]
                total -= removed
                if len(late):
                    left = max(late[step, rank] - max(removed, 0.0), 0.0)
                    total += follows[step] * carried[rank] - left
                    carried[rank], latest[step] = left, max(latest[step], left)
                pause = total - busy
                if total > most_own:
                    most_own = total
                if busy > most_work:
                    most_work, pause_there = busy, pause
                if pause > most_pause:
                    most_pause, work_there = pause, busy
            for peak, value in enumerate(
                (most_own, most_work, pause_there, most_pause, work_there)
            ):
                peaks[peak, stage, step] = value
    return peaks, latest


@kernel(fastmath=True, interpret=True)
def pipeline_lengths(
    stage: Integers, source: Integers, share: Floats, work: Floats, pause: Floats, latency: float
) -> Floats:
    """When each step's last pass ends. `work` and `pause` are [stage, step].

    Pass i takes `share[i]` of its stage's work. It starts once the stage has paused and run its
    earlier passes, and `latency` after pass `source[i]` has ended, unless that is -1.
    """
    stages, steps = work.shape
    lengths = np.empty(steps)
    finish, free = np.empty((len(stage), _LANES)), np.empty((stages, _LANES))
    for first in range(0, steps, _LANES):
        lanes = min(_LANES, steps - first)
        for at in range(stages):
            for lane in range(lanes):
                free[at, lane] = pause[at, first + lane]
        for index in range(len(stage)):
            at, before = stage[index], source[index]
            if before >= 0:
                for lane in range(lanes):
                    free[at, lane] = max(free[at, lane], finish[before, lane] + latency)
            for lane in range(lanes):
                free[at, lane] += share[index] * work[at, first + lane]
                finish[index, lane] = free[at, lane]
        for lane in range(lanes):
            end = free[0, lane]
            for at in range(1, stages):
                end = max(end, free[at, lane])
            lengths[first + lane] = end
    return lengths
