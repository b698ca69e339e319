"""Finds the single steps in which a rank takes far longer than usual."""

from dataclasses import dataclass

import numpy as np

from laggard.analysis.causes import statistics
from laggard.analysis.causes.case import Case
from laggard.analysis.replay.profile import Part, median
from laggard.kernels.spread.runs import cells_above
from laggard.timeline.columns import Columns, Floats, Integers, Mask

_FAR_OUT = 6


@dataclass
class Spikes(Columns):
    """In step order."""

    row: Integers
    column: Integers
    excess: Floats
    # Beyond what the slowest of this many healthy ranks does now and then.
    large: Mask


def find_spikes(case: Case, part: Part) -> Spikes:
    found = []
    for peers in case.peers(part):
        # Against the usual level, not the step's, so that a pause of all ranks at once shows.
        usual = median(peers.typical)
        level, noise = np.full(len(peers.values), usual), statistics.noise_below(peers.values)
        if part is Part.COMPUTE and len(peers.columns) > 1:
            level, noise = peers.typical, statistics.noise_of_most(peers.values, peers.typical)
        # Uneven input has a long tail of its own, which an outlier must clear.
        far_out = _FAR_OUT * noise * (2 if noise > case.least_ns else 1)
        limit = np.where(case.warm | (part is Part.GC), level + max(far_out, case.least_ns), np.inf)
        row, column = cells_above(peers.values, limit)
        excess = peers.values[row, column] - level[row]
        ordinary = statistics.ordinary_excess(len(case.profile.workers.rank)) * case.step_ns
        found.append(
            Spikes(row, peers.columns[column], excess, excess > max(ordinary, 0.1 * case.step_ns))
        )
    spikes = Spikes.join(found)
    return spikes.take(np.argsort(spikes.row, kind="stable"))
