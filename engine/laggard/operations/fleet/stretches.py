"""When a job's steps ran. One that was resumed weeks later used nothing in between."""

import numpy as np

from laggard.analysis.diagnosis.results import Diagnosis
from laggard.analysis.replay.profile import row_medians
from laggard.analysis.step_matrix import StepMatrix, map_steps
from laggard.lake import StoredJob
from laggard.operations.nodes.job_evidence import Stretch
from laggard.timeline.columns import Floats, Integers

_BREAK_NS = 600e9
_MOST_BREAKS = 255


def stretches_of(job: StoredJob, diagnosis: Diagnosis) -> list[Stretch]:
    """The runs of steps between restarts and the longest breaks; none if it had neither."""
    info, attempts = job.info, job.attempts()
    recorded_ns = (diagnosis.step_s or 0) * 1e9 * diagnosis.steps
    if info.start_ns is None or info.end_ns is None or not job.files("steps"):
        return []
    if len(attempts) == 1 and info.end_ns - info.start_ns - recorded_ns < _BREAK_NS:
        return []
    parts = [_between_breaks(attempt) for attempt in attempts if attempt.info.steps]
    return [stretch for part in parts for stretch in part] if all(parts) else []


def _between_breaks(job: StoredJob) -> list[Stretch]:
    chunks = map_steps(job, ["start_ns", "step_ns"], _times)
    steps, starts, lengths = map(np.concatenate, zip(*chunks, strict=True))
    ends = starts + lengths
    if np.isnan(ends).any():
        return []
    gaps = np.abs(starts[1:] - ends[:-1])
    longest = np.argsort(gaps)[-_MOST_BREAKS:]
    firsts = np.sort(np.append(longest[gaps[longest] >= _BREAK_NS] + 1, 0))
    columns = (
        np.minimum.reduceat(starts, firsts),
        np.maximum.reduceat(ends, firsts),
        steps[firsts],
        np.maximum.reduceat(steps, firsts),
        np.add.reduceat(lengths, firsts),
    )
    rows = ([*map(int, row), job.info.world_size] for row in zip(*columns, strict=True))
    return [Stretch(*row) for row in rows]


def _times(chunk: StepMatrix) -> tuple[Integers, Floats, Floats]:
    return chunk.steps, row_medians(chunk.values["start_ns"]), row_medians(chunk.values["step_ns"])
