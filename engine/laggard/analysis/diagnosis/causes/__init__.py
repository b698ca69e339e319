"""The causes of extra time. A new one is a file here and a line in `CAUSES`."""

from laggard.analysis.diagnosis.causes import (
    checkpoint,
    data_loading,
    extra_work,
    gc_pause,
    hang,
    host_stall,
    jitter,
    mixed_hardware,
    network,
    outlier_input,
    sequence_imbalance,
    slow_worker,
    stage_imbalance,
    unknown,
)
from laggard.analysis.diagnosis.causes.cause import Cause

# An excess goes to the first that explains it. So work comes before a machine is blamed.
CAUSES: tuple[Cause, ...] = (
    checkpoint.CAUSE,
    mixed_hardware.CAUSE,
    outlier_input.CAUSE,
    sequence_imbalance.CAUSE,
    stage_imbalance.CAUSE,
    extra_work.CAUSE,
    slow_worker.CAUSE,
    gc_pause.CAUSE,
    data_loading.CAUSE,
    host_stall.CAUSE,
    network.CAUSE,
    jitter.CAUSE,
    hang.CAUSE,
    unknown.CAUSE,
)


def cause_named(name: str) -> Cause:
    """A name that only a later version knows, in a stored diagnosis, counts as unknown."""
    return next((cause for cause in CAUSES if cause.name == name), unknown.CAUSE)
