"""Which ranks share a communicator, a replica or a stage."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from laggard.result import Result
from laggard.simulate.synthetic.spec import Job

# Rows of `Groups.channel`. LINK is the connection from a rank to the next stage.
WORLD, DATA, TENSOR, CONTEXT, EXPERT, EXPERT_DATA, PIPELINE, PIPELINE_BACK, LINK = range(9)
DIMENSION_ROWS = {
    "data": DATA,
    "tensor": TENSOR,
    "context": CONTEXT,
    "expert": EXPERT,
    "pipeline": LINK,
}
_LABELS = {
    WORLD: ("other", "default_pg"),
    DATA: ("data", "DATA_PARALLEL_GROUP"),
    TENSOR: ("tensor", "TENSOR_MODEL_PARALLEL_GROUP"),
    CONTEXT: ("context", "CONTEXT_PARALLEL_GROUP"),
    EXPERT: ("expert", "EXPERT_MODEL_PARALLEL_GROUP"),
    EXPERT_DATA: ("data", "EXPERT_DATA_PARALLEL_GROUP"),
    PIPELINE: ("pipeline", "PIPELINE_MODEL_PARALLEL_GROUP"),
    PIPELINE_BACK: ("pipeline", "PIPELINE_MODEL_PARALLEL_GROUP"),
}


@dataclass(frozen=True)
class Group(Result):
    """A communicator, named as in the trace."""

    name: str
    dimension: str
    description: str
    ranks: list[int]


@dataclass(frozen=True)
class Groups:
    """Channels number the communicators first, then the links between stages."""

    communicators: list[Group]
    # [row, rank]; -1 where the layout has no such group.
    channel: NDArray[np.int64]
    stage: NDArray[np.int64]
    replica: NDArray[np.int64]

    @property
    def channels(self) -> int:
        return int(self.channel.max()) + 1

    def has(self, row: int) -> bool:
        return bool(self.channel[row, 0] >= 0)


def make_groups(job: Job) -> Groups:
    ranks = np.arange(job.ranks)
    channel = np.full((LINK + 1, job.ranks), -1)
    communicators: list[Group] = []
    for row, members in _members(job).items():
        dimension, description = _LABELS[row]
        if row == DATA and members.shape[1] == job.ranks > 1:
            # Plain data parallelism runs on the default group.
            communicators[0] = Group("0", dimension, _LABELS[WORLD][1], ranks.tolist())
            channel[row] = 0
        elif members.shape[1] > 1 or row == WORLD:
            for group in members:
                channel[row, group] = len(communicators)
                name = str(len(communicators))
                communicators.append(Group(name, dimension, description, group.tolist()))
    if job.layout.pipeline > 1:
        channel[LINK] = len(communicators) + ranks
    replica = ranks // (job.layout.tensor * job.layout.context) % job.replicas
    return Groups(communicators, channel, ranks // job.stage_width, replica)


def _members(job: Job) -> dict[int, NDArray[np.int64]]:
    """For each kind of group, [group, member] ranks."""
    layout = job.layout
    shape = (layout.pipeline, -1, layout.expert, layout.context, layout.tensor)
    grid = np.arange(job.ranks).reshape(shape)

    def along(*axes: int) -> NDArray[np.int64]:
        size = int(np.prod([grid.shape[axis] for axis in axes]))
        return np.moveaxis(grid, axes, range(-len(axes), 0)).reshape(-1, size)

    members = {
        WORLD: grid.reshape(1, -1),
        DATA: along(1, 2, 3),
        TENSOR: along(4),
        CONTEXT: along(3),
        EXPERT: along(2),
        PIPELINE: along(0),
    }
    if layout.expert > 1:
        members[EXPERT_DATA] = along(1, 3)
    if layout.pipeline == 2 and layout.chunks > 1:
        # Activations and gradients pass the same way between the same two ranks, and would mix.
        members[PIPELINE_BACK] = along(0)
    return members
