"""The operations of all ranks together, and what each rank says about itself."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from laggard.readers.spans import Op
from laggard.timeline.columns import Integers, Mask, number_groups
from laggard.timeline.rank import Operations, Steps

# Members of these cannot finish until the last has arrived, and then finish together.
SYNCHRONISING = (Op.ALL_REDUCE, Op.ALL_GATHER, Op.REDUCE_SCATTER, Op.ALL_TO_ALL, Op.BARRIER)
# So do unnamed collectives and fused exchanges, as a rule; a match has to prove it by overlap.
ENDING_TOGETHER = (*SYNCHRONISING, Op.UNKNOWN, Op.SEND_RECV)
ONE_WAY = (Op.SEND, Op.RECV)
POINT_TO_POINT = (*ONE_WAY, Op.SEND_RECV)


@dataclass
class JobOperations(Operations):
    """Sorted by rank, then start. `group` indexes the job's list of communicators."""

    # Index into the job's ascending list of seen ranks.
    member: Integers

    @property
    def end_ns(self) -> Integers:
        return self.start_ns + self.duration_ns

    def is_any(self, ops: tuple[Op, ...]) -> Mask:
        wanted = np.zeros(len(Op), np.bool_)
        wanted[list(ops)] = True
        return wanted[self.op]


@dataclass
class JobSteps(Steps):
    """Sorted by rank, then step."""

    member: Integers

    def rows_of(self, ops: JobOperations) -> Integers:
        """For each operation, the row of its rank and step."""
        cell, cells = number_groups(
            np.append(self.member, ops.member), np.append(self.step, ops.step)
        )
        row = np.zeros(cells, np.int64)
        row[cell[: len(self)]] = np.arange(len(self))
        return row[cell[len(self) :]]


@dataclass(frozen=True)
class Members:
    """The seen ranks, ascending."""

    rank: NDArray[np.int32]
    # Equal for ranks that name the same host; -1 where none is named.
    host: Integers
    world_size: int

    def __len__(self) -> int:
        return len(self.rank)

    def index_of(self, ranks: NDArray[np.integer] | tuple[int, ...]) -> Integers:
        """Each rank's index, or -1 if it was not seen."""
        index = np.minimum(np.searchsorted(self.rank, ranks), len(self.rank) - 1)
        return np.where(self.rank[index] == ranks, index, -1)
