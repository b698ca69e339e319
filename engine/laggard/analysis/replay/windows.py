"""A job as a series of models, each small enough to hold in memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from laggard.analysis.replay.barrier import BarrierModel
from laggard.analysis.replay.graph import GraphModel
from laggard.analysis.replay.model import Model
from laggard.analysis.replay.op_log_graph import op_log_model
from laggard.analysis.replay.profile import MEASURED_PARTS, Part, Profile, Workers
from laggard.analysis.replay.trace_graph import trace_model
from laggard.analysis.step_matrix import StepMatrix, read_steps
from laggard.kernels.graph.replay import CycleError
from laggard.lake import StoredJob

# Window sizes follow from the job alone, so no setting can change an answer.
_CELLS = 2**21
_FEWEST_STEPS = 32
_MOST_STEPS = 2**16
# Steps shared with the window before, so that a fault at the seam is seen whole in one of them.
_OVERLAP = 16


@dataclass(frozen=True)
class Window:
    model: Model
    # The steps at its start that the window before has already accounted for.
    repeated: int = 0


def windows(job: StoredJob, *, overlap: bool = False) -> Iterator[Window]:
    model = graph_model(job)
    return step_models(job, overlap=overlap) if model is None else iter([Window(model)])


def step_models(job: StoredJob, *, overlap: bool = False) -> Iterator[Window]:
    """Barrier models of the `steps` table, which every kind of job has."""
    workers = Workers.of(job)
    longest = min(max(_CELLS // len(workers.rank), _FEWEST_STEPS), _MOST_STEPS)
    # Equal windows leave no short one at the end, where a new fault would be.
    size = max(1, -(-job.info.steps // max(1, -(-job.info.steps // longest))))
    sees_work = {"comm_ns", "compute_ns"} & set(job.info.measured)
    sees_transfers = (
        job.info.source == "step_table" and bool(sees_work) and not job.info.missing_ranks
    )
    tail: StepMatrix | None = None
    for chunk in read_steps(job, _columns(job), steps_per_chunk=size):
        matrix = chunk if tail is None else _joined(tail, chunk)
        barrier = BarrierModel(_profile(matrix, workers), sees_transfers=sees_transfers)
        yield Window(barrier, len(matrix.steps) - len(chunk.steps))
        tail = chunk.rows(-_OVERLAP, None) if overlap else None


def graph_model(job: StoredJob, steps: tuple[int, int] | None = None) -> GraphModel | None:
    """None where there is no graph, or too much of it is unmatched or contradictory."""
    try:
        if job.files("logged_ops"):
            return op_log_model(job, steps)
        detailed = job.files("trace_segments") and job.files("trace_operations")
        if detailed and job.notes.get("matching") == "sound":
            return trace_model(job, steps)
    except CycleError:
        pass
    return None


def step_profile(job: StoredJob, steps: tuple[int, int]) -> Profile:
    """The profile of an inclusive range of step numbers, which must hold a recorded step."""
    size = steps[1] - steps[0] + 1
    matrix = next(read_steps(job, _columns(job), steps_per_chunk=size, steps=steps))
    return _profile(matrix, Workers.of(job))


def _columns(job: StoredJob) -> list[str]:
    optional = (*MEASURED_PARTS, "tokens", "blocked_ns")
    return ["step_ns", "work_ns", *(str(name) for name in optional if name in job.info.measured)]


def _joined(first: StepMatrix, second: StepMatrix) -> StepMatrix:
    values = {name: np.concatenate((first.values[name], v)) for name, v in second.values.items()}
    return StepMatrix(np.append(first.steps, second.steps), second.ranks, values)


def _profile(matrix: StepMatrix, workers: Workers) -> Profile:
    values = matrix.values
    own = values["step_ns"] - values["blocked_ns"] if "blocked_ns" in values else values["work_ns"]
    parts = {part: values[part] for part in MEASURED_PARTS if part in values}
    rest, blanks = own.copy() if parts else own, bool(np.isnan(own.sum()))
    for part, spent in parts.items():
        if part is not Part.COMPUTE:
            # A blank pause is no pause, and one that does not fit in the step was overlapped.
            spent = np.fmin(np.fmax(spent, 0), np.maximum(rest, 0))
        parts[part] = np.where(np.isnan(own), np.nan, spent) if blanks else spent
        rest -= parts[part]
    parts[Part.HOST if Part.COMPUTE in parts else Part.UNEXPLAINED] = rest
    return Profile(matrix.steps, workers, values["step_ns"], own, parts, values.get("tokens"))
