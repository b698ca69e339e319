"""Whether late ranks lie along the lines of a parallel layout that the input does not declare.

Work is dealt out along those lines, and faults are not.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.excess.shapes import Excess
from laggard.analysis.replay.profile import median
from laggard.timeline.columns import Integers

if TYPE_CHECKING:
    from laggard.analysis.diagnosis.evidence import Evidence


def follows_the_layout(excess: Excess, evidence: "Evidence") -> bool:
    """Whether more work, as a pipeline's heavy stage has, fits as well as slow machines do."""
    slow, sound = excess.slow, excess.sound
    declared = len(evidence.profile.workers.stages) > 1 or evidence.job.files("collectives")
    # A layout holds from the first step to the last.
    throughout = slow.rows[:2].any() and slow.rows.mean() >= thresholds.NEARLY_ALWAYS
    if declared or not throughout or len(slow.columns) < 2:
        return False
    in_a_bubble = _bubble(excess, evidence) > thresholds.HEAVY_STAGE_WAITS
    # Any two ranks may lie regularly by chance.
    several_machines = len(slow.columns) > 2 and _on_several_machines(slow.columns, evidence)
    ranks = evidence.profile.workers.rank.astype(np.int64)
    world = len(ranks) + len(evidence.job.info.missing_ranks)
    for places, heavy, light in _divisions(ranks[slow.columns], ranks[sound.columns], world):
        # The stages that differ are usually those that hold the embedding or the loss.
        ends = {0, places - 1}
        at_the_ends = heavy <= ends or light <= ends
        if (several_machines and len(heavy) == 1) or (in_a_bubble and at_the_ends):
            return True
    return False


def share_saved_by_evening(excess: Excess, evidence: "Evidence") -> float:
    """How much of a heavy stage's extra time goes if its work is shared among all the stages."""
    heavy = len(excess.slow.columns) / len(evidence.every_rank)
    # The others take their share of it, and the bubble grows with their work.
    return max(1 - heavy * (1 + _bubble(excess, evidence)), 0)


def _bubble(excess: Excess, evidence: "Evidence") -> float:
    """The wait that even the latest rank has, over the work that fills and drains a pipeline."""
    return median(evidence.least_wait[excess.slow.rows]) / max(excess.usual_ns, 1)


def _on_several_machines(columns: Integers, evidence: "Evidence") -> bool:
    if hosts := evidence.hosts(columns):
        return len(hosts) > 1
    ranks = evidence.ranks(columns)
    return ranks[-1] - ranks[0] >= thresholds.LARGEST_TENSOR_GROUP


def _divisions(
    slow: Integers, sound: Integers, world: int
) -> Iterator[tuple[int, set[int], set[int]]]:
    """Each dimension of a layout that parts the two: its size, and their places along it.

    A rank's place is `rank // stride % places`, which gives blocks, strides, and strides of blocks.
    """
    divisors = (np.flatnonzero(world % np.arange(1, world // 2 + 1) == 0) + 1).tolist()
    for places in divisors[1:]:
        for stride in (stride for stride in divisors if world % (stride * places) == 0):
            heavy = np.bincount(slow // stride % places, minlength=places) > 0
            if not heavy[light := sound // stride % places].any():
                yield places, set(np.flatnonzero(heavy).tolist()), set(light.tolist())
