"""A job as a series of models, each small enough to hold in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from laggard.analysis.diagnosis.checks import Checked, check_steps, columns_to_read
from laggard.analysis.replay.barrier import BarrierModel
from laggard.analysis.replay.graph import GraphModel
from laggard.analysis.replay.model import Model
from laggard.analysis.replay.op_log_graph import op_log_model
from laggard.analysis.replay.profile import Profile, Workers
from laggard.analysis.replay.trace_graph import trace_model
from laggard.analysis.step_matrix import StepMatrix, read_steps
from laggard.kernels.graph.replay import CycleError
from laggard.lake import StoredJob

# Window sizes follow from the job alone, so no setting can change an answer.
_CELLS = 2**21
_FEWEST_STEPS = 32
_MOST_STEPS = 2**16
# Windows overlap by this many steps, so that a fault on a boundary lies wholly inside one of them.
_OVERLAP = 16


@dataclass(frozen=True)
class Window:
    model: Model
    checked: Checked
    # The steps at its start that the window before has already accounted for.
    repeated: int = 0


def windows(job: StoredJob) -> Iterator[Window]:
    return (build() for build in window_builders(job))


def window_builders(job: StoredJob, *, overlap: bool = False) -> Iterator[Callable[[], Window]]:
    """A function for each window, so that they can be built on several threads."""
    model = graph_model(job)
    if model is None:
        return _step_builders(job, overlap)
    return iter([partial(Window, model, Checked(model.profile, "comm_ns" in job.info.measured))])


def step_models(job: StoredJob) -> Iterator[Window]:
    """Barrier models of the `steps` table, which every kind of job has."""
    return (build() for build in _step_builders(job, overlap=False))


def _step_builders(job: StoredJob, overlap: bool) -> Iterator[Callable[[], Window]]:
    workers = Workers.of(job)
    longest = min(max(_CELLS // len(workers.rank), _FEWEST_STEPS), _MOST_STEPS)
    # Equal windows leave no short one at the end, where a new fault would be.
    size = max(1, -(-job.info.steps // max(1, -(-job.info.steps // longest))))
    tail: StepMatrix | None = None
    for chunk in read_steps(job, columns_to_read(job), steps_per_chunk=size):
        yield partial(_step_window, job, workers, tail, chunk)
        tail = chunk.rows(-_OVERLAP, None) if overlap else None


def _step_window(
    job: StoredJob, workers: Workers, tail: StepMatrix | None, chunk: StepMatrix
) -> Window:
    checked = check_steps(job, chunk if tail is None else _joined(tail, chunk), workers)
    # A wait for a missing rank, or in a collective that was not matched, would pass for a transfer.
    all_seen = not job.info.missing_ranks and not job.files("collectives")
    barrier = BarrierModel(
        checked.profile,
        sees_transfers=all_seen and checked.tells_waiting,
        microbatches=job.info.layout.get("microbatches"),
    )
    return Window(barrier, checked, int(checked.profile.steps.searchsorted(chunk.steps[0])))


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
    matrix = next(read_steps(job, columns_to_read(job), steps_per_chunk=size, steps=steps))
    return check_steps(job, matrix, Workers.of(job)).profile


def _joined(first: StepMatrix, second: StepMatrix) -> StepMatrix:
    values = {name: np.concatenate((first.values[name], v)) for name, v in second.values.items()}
    return StepMatrix(np.append(first.steps, second.steps), second.ranks, values)
