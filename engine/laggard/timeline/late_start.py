"""Takes the wait for a profiler that starts late out of the other ranks' step."""

from dataclasses import dataclass

import numpy as np

from laggard.timeline.columns import (
    Integers,
    Mask,
    group_max,
    group_median,
    group_min,
    number_groups,
)
from laggard.timeline.job import JobSteps

# Profilers that start within this share of a step of each other start together.
_TOGETHER = 0.1


@dataclass(frozen=True)
class LateStarts:
    """Arrays have a row for each rank's step."""

    # By how much the step's start moves, so that all ranks begin it together.
    moved_ns: Integers
    # How long after the others this rank's profiler started; zero unless it held them up.
    late_ns: Integers


def find_late_starts(
    steps: JobSteps, start_ns: Integers, wait_ns: Integers, comparable: Mask, pipelined: bool
) -> LateStarts:
    """`start_ns` is on the common clock, which only the `comparable` steps can be put on.

    Starting a profiler blocks its rank, and leaves no event. The other ranks wait for it in their
    first collective, and no fix to the job would shorten that wait.
    """
    moved, late = np.zeros((2, len(steps)), np.int64)
    opens = (np.diff(steps.member, prepend=-1) != 0) | (np.diff(steps.step, prepend=0) != 1)
    rows = np.flatnonzero(comparable)
    if not len(rows):
        return LateStarts(moved, late)
    step, count = number_groups(steps.step[rows])
    member, opens, start = steps.member[rows], opens[rows], start_ns[rows]
    offset = start - group_min(step, start, count)[step]
    # In some jobs, such as pipelines, ranks begin every step at different times.
    plain = (np.bincount(step, opens, count) == 0)[step]
    usual = group_median(member[plain], offset[plain], int(member.max()) + 1)[member]
    offset = offset - np.nan_to_num(usual).astype(np.int64)
    offset -= group_min(step, offset, count)[step]
    share = 1.0 if pipelined and not plain.any() else _TOGETHER
    least = share * group_min(step, steps.step_ns[rows], count)[step]
    latest = group_max(step, offset * opens, count)[step]
    early = latest - offset
    # A rank that did not wait had been held up itself, or the late one lacks part of the step.
    short = group_max(step, np.maximum(early - wait_ns[rows], 0), count)[step]
    held_up = (latest > least) & (group_max(step, early - short, count)[step] > least)
    moved[rows] = np.where(held_up, early - short, 0)
    late[rows] = np.where(held_up & opens & (offset > least), offset, 0)
    return LateStarts(moved, late)
