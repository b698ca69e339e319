"""One detector per cause. A new one is a module here and an entry in `DETECTORS`."""

from laggard.analysis.causes import (
    checkpoints,
    jitter,
    late_arrivals,
    late_ranks,
    network,
    pauses,
    sequences,
    slow_periods,
    stages,
    starved_input,
)
from laggard.analysis.causes.case import Detector

# Each claims the time it explains and leaves the rest to those after it. So the order is the order
# of blame: the network comes after everything that can look like it.
DETECTORS: tuple[Detector, ...] = (
    checkpoints.detect,
    late_ranks.detect,
    late_arrivals.detect,
    slow_periods.detect,
    pauses.detect,
    sequences.detect,
    stages.detect,
    starved_input.detect,
    network.detect,
    jitter.detect,
)
