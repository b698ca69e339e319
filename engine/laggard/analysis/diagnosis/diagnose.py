"""The path from a stored job to its verdict.

recordings -> evidence -> checks -> excess -> causes -> price -> verdict
"""

from functools import reduce

from laggard.analysis.diagnosis.collectives import read_collectives
from laggard.analysis.diagnosis.drills import with_drills_marked
from laggard.analysis.diagnosis.extremes import read_extremes
from laggard.analysis.diagnosis.hang import examine
from laggard.analysis.diagnosis.joining import joined
from laggard.analysis.diagnosis.readings import Reading, read_steps_of
from laggard.analysis.diagnosis.results import DEFAULT_MIN_LOSS, Diagnosis
from laggard.analysis.diagnosis.verdict import conclude
from laggard.errors import UsageError
from laggard.lake import StoredJob


def diagnose(job: StoredJob, min_loss: float = DEFAULT_MIN_LOSS) -> Diagnosis:
    if not 0 <= min_loss < 1:
        raise UsageError(
            f"the least loss is a fraction from 0 up to 1, such as 0.03, not {min_loss}"
        )
    readings = [found for kind in job.recordings if (found := _read(job, kind, min_loss))]
    # The longest history sets the scale, and the others add what they know to it.
    readings.sort(key=lambda reading: -len(reading.pace.steps))
    reading = reduce(joined, readings) if readings else None
    step_ns = float(reading.pace.ns.mean()) if reading and len(reading.pace.ns) else None
    diagnosis = conclude(job, reading, examine(job), read_extremes(job, step_ns, min_loss))
    return with_drills_marked(job, diagnosis)


def _read(job: StoredJob, kind: str, min_loss: float) -> Reading | None:
    recording = job.recording(kind)
    assert recording is not None
    if recording.files("inspector_records"):
        return read_collectives(recording, min_loss)
    if recording.info.steps or recording.files("events"):
        return read_steps_of(recording, min_loss, job)
    return None
