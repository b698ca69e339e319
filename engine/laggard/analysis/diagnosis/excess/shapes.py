"""Extra time, and how it is spread over ranks and steps."""

from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from laggard.analysis.replay.model import Link, Transfers
from laggard.analysis.replay.profile import Part
from laggard.timeline.columns import Floats, Integers, Mask


class Shape(Enum):
    # Some ranks exceed the others, step after step.
    LASTING = auto()
    # Some ranks have far more spikes than the others.
    RECURRING = auto()
    # Some ranks pause at exact intervals.
    PERIODIC = auto()
    # Ranks are slow for a stretch each, one after another.
    TURNS = auto()
    # Most ranks exceed their own earlier level for a while.
    PERIOD = auto()
    # Spikes that visit most ranks, each at regular intervals.
    ROUNDS = auto()
    # Spikes on a few ranks at a time, at random.
    SCATTERED = auto()
    # Spikes on most ranks at once.
    TOGETHER = auto()
    # Compute varies with the input.
    UNEVEN = auto()
    # Noise well above the ordinary.
    NOISE = auto()
    # One pipeline stage exceeds the others.
    STAGE = auto()
    # One model of GPU takes longer than another.
    GPU_MODEL = auto()
    # Time that all ranks lose alike.
    SHARED = auto()
    # Transfers take too long after every member has arrived.
    TRANSFER = auto()


class Doubt(Enum):
    """Why extra time that is large enough is still only suspected."""

    FEW_STEPS = auto()
    ONE_RANK = auto()
    MISSING_RANKS = auto()
    # All other ranks seem slow beside them, but they may have less to do.
    FEW_FAST_RANKS = auto()
    # All ranks compute for longer from some step on, which a larger batch would do too.
    MAY_BE_MORE_WORK = auto()
    HAPPENED_ONCE = auto()
    # The devices may have been busy with earlier work meanwhile.
    MAY_OVERLAP = auto()
    # All ranks idle before their first work, and nothing says that they were loading.
    UNMARKED_GAP = auto()


OF_RANKS = (Shape.LASTING, Shape.RECURRING, Shape.PERIODIC)
SPIKES = (Shape.RECURRING, Shape.PERIODIC, Shape.ROUNDS, Shape.SCATTERED, Shape.TOGETHER)
ROTATING = (Shape.TURNS, Shape.ROUNDS, Shape.SCATTERED, Shape.UNEVEN, Shape.NOISE)


@dataclass(frozen=True)
class Cells:
    """Nanoseconds at some places of a [step, rank] matrix."""

    row: Integers
    column: Integers
    ns: Floats

    @classmethod
    def block(cls, rows: Mask, columns: Integers, ns: Floats) -> "Cells":
        """`ns` has a row for each chosen row and a column for each of `columns`."""
        row, column = np.meshgrid(np.flatnonzero(rows), columns, indexing="ij")
        return cls(
            row.ravel(), column.ravel(), np.nan_to_num(np.broadcast_to(ns, row.shape)).ravel()
        )

    @classmethod
    def of(cls, matrix: Floats) -> "Cells":
        """Every value that is neither zero nor NaN."""
        row, column = np.nonzero(np.abs(matrix) > 0)
        return cls(row, column, matrix[row, column])

    @classmethod
    def join(cls, parts: list["Cells"]) -> "Cells":
        return cls(
            *map(np.concatenate, zip(*((c.row, c.column, c.ns) for c in parts), strict=True))
        )

    def __len__(self) -> int:
        return len(self.row)

    def take(self, chosen: Mask | Integers) -> "Cells":
        return Cells(self.row[chosen], self.column[chosen], self.ns[chosen])

    def rows(self, steps: int) -> Mask:
        return np.bincount(self.row, minlength=steps) > 0

    def matrix(self, shape: tuple[int, ...]) -> Floats:
        flat = np.bincount(self.row * shape[1] + self.column, self.ns, shape[0] * shape[1])
        return np.asarray(flat, np.float64).reshape(shape)


@dataclass(frozen=True)
class Sample:
    """Some ranks in some steps."""

    columns: Integers
    rows: Mask

    def of(self, matrix: Floats) -> Floats:
        return np.asarray(matrix[np.ix_(np.flatnonzero(self.rows), self.columns)])


@dataclass(frozen=True)
class SlowLinks:
    # The slowest first.
    links: list[Link]
    # [step, link] of `transfers`.
    slow: Mask
    transfers: Transfers


@dataclass(frozen=True, kw_only=True)
class Excess:
    shape: Shape
    # None for transfers, which are no rank's own time.
    part: Part | None
    # The extra time itself; negative where work would move to.
    cells: Cells
    # Where it is, and what it was measured against.
    slow: Sample
    sound: Sample
    # A step's time in that part, there and where it is sound.
    level_ns: float
    usual_ns: float
    # The share by which the extra time may be off, since the sound level is only estimated.
    error: float = 0.0
    doubt: Doubt | None = None
    stage: int | None = None
    # The steps from one pause to the next, if they keep a beat.
    interval: int | None = None
    links: SlowLinks | None = None
    # For uneven compute, all that is to be shared evenly: [step, rank].
    to_share: Floats | None = None

    @property
    def extra_ns(self) -> float:
        return self.level_ns - self.usual_ns

    @property
    def keeps_to_its_ranks(self) -> bool:
        on_one_rank = self.shape is Shape.SCATTERED and len(self.slow.columns) == 1
        return self.shape in OF_RANKS or on_one_rank

    @property
    def comes_and_goes(self) -> bool:
        if self.shape is Shape.TRANSFER:
            rows = np.flatnonzero(self.slow.rows)
            return 2 * int(np.count_nonzero(np.diff(rows) > 1)) > len(rows)
        return self.shape in SPIKES

    def joined(self, other: "Excess") -> "Excess":
        """The same ranks' extra time at other moments. The larger describes both."""
        larger = max(self, other, key=lambda excess: excess.cells.ns.sum())
        rows = self.slow.rows | other.slow.rows
        return replace(
            larger,
            shape=Shape.LASTING if Shape.LASTING in (self.shape, other.shape) else larger.shape,
            cells=Cells.join([self.cells, other.cells]),
            slow=Sample(larger.slow.columns, rows),
            doubt=self.doubt and other.doubt,
        )
