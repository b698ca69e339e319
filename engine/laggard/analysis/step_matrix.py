"""Streams a job's `steps` table as matrices of steps by ranks, in flat memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from laggard.errors import LakeError, UsageError
from laggard.kernels.threads import run_parallel, thread_count
from laggard.lake import DataFile, StoredJob
from laggard.lake.encoding import value_range
from laggard.lake.manifest import cut_to
from laggard.lake.step_files import FILE_ROWS, GROUP_ROWS
from laggard.lake.step_pages import read_floats, read_integers

# The most that all threads together decode ahead.
_AHEAD_BYTES = 2**28

Value = TypeVar("Value")


@dataclass(frozen=True)
class StepMatrix:
    """`values[column][i, j]` belongs to `steps[i]` and `ranks[j]`, and is NaN where missing."""

    steps: NDArray[np.int64]
    ranks: NDArray[np.int32]
    values: dict[str, NDArray[np.float64]]

    def rows(self, start: int, stop: int | None) -> "StepMatrix":
        values = {name: matrix[start:stop] for name, matrix in self.values.items()}
        return StepMatrix(self.steps[start:stop], self.ranks, values)


def read_steps(
    job: StoredJob,
    columns: Sequence[str],
    *,
    steps_per_chunk: int | None = None,
    steps: tuple[int, int] | None = None,
) -> Iterator[StepMatrix]:
    """The job's steps in order, or those in the inclusive range `steps`.

    Every chunk but the last has `steps_per_chunk` steps.
    """
    if steps_per_chunk is not None and steps_per_chunk < 1:
        raise UsageError("a chunk must have at least one step")
    decoder = _Decoder(job, columns, steps)
    ahead = min(_AHEAD_BYTES // (8 * FILE_ROWS * (len(columns) + 1)), 2 * thread_count())
    blocks = _in_waves(lambda task: list(decoder.decode(task)), decoder.tasks(), ahead)
    matrices = (matrix for block in blocks for matrix in block.matrices())
    return _rechunk(matrices, steps_per_chunk or _steps_in_a_group(decoder.ranks))


def map_steps(
    job: StoredJob,
    columns: Sequence[str],
    function: Callable[[StepMatrix], Value],
    *,
    steps: tuple[int, int] | None = None,
) -> Iterator[Value]:
    """`function` of each chunk, in step order; chunks have any size.

    Faster than `read_steps` for work that needs no other chunk: it runs on the decoding threads,
    while the chunk is still in the cache. Its results should be small, such as a row per step.
    """
    decoder = _Decoder(job, columns, steps)

    def work(task: _Task) -> list[Value]:
        return [function(matrix) for block in decoder.decode(task) for matrix in block.matrices()]

    # Longer waves leave threads idle less often, but with few ranks results are large.
    return _in_waves(work, decoder.tasks(), min(len(decoder.ranks) // 4, 8 * thread_count()))


def seen_ranks(job: StoredJob) -> NDArray[np.int32]:
    return np.unique(job.read("ranks", ["rank"])["rank"].to_numpy()).astype(np.int32)


@dataclass(frozen=True)
class _Span:
    """Neighbouring row groups that share no step with any other."""

    groups: list[int]
    rows: int
    first_step: int
    last_step: int


@dataclass(frozen=True)
class _Task:
    """One of the equal `parts` of a file."""

    file: DataFile
    part: int
    parts: int


@dataclass(frozen=True)
class _Block:
    """Decoded rows. They become matrices a few steps at a time, since most cells may be empty."""

    steps: NDArray[np.int64]
    ranks: NDArray[np.int32]
    values: dict[str, NDArray[np.float64]]
    # For each row its place in the flattened matrix, or None if the rows fill it.
    cells: NDArray[np.int64] | None

    def matrices(self) -> Iterator[StepMatrix]:
        width = len(self.ranks)
        size = len(self.steps) if self.cells is None else _steps_in_a_group(self.ranks)
        for start in range(0, len(self.steps), max(size, 1)):
            stop = min(start + size, len(self.steps))
            values = {
                name: self._cells(column, start * width, stop * width).reshape(-1, width)
                for name, column in self.values.items()
            }
            yield StepMatrix(self.steps[start:stop], self.ranks, values)

    def _cells(self, column: NDArray[np.float64], start: int, stop: int) -> NDArray[np.float64]:
        if self.cells is None:
            return column[start:stop]
        rows = slice(*self.cells.searchsorted([start, stop]))
        cells = np.full(stop - start, np.nan)
        cells[self.cells[rows] - start] = column[rows]
        return cells


class _Decoder:
    def __init__(
        self, job: StoredJob, columns: Sequence[str], steps: tuple[int, int] | None
    ) -> None:
        self.ranks = seen_ranks(job)
        self._job = job
        self._columns = list(dict.fromkeys(columns))
        self._first, self._last = steps or (-(2**63), 2**63 - 1)

    def tasks(self) -> Iterator[_Task]:
        for file in filter(self._overlaps, self._job.files("steps")):
            parts = -(-file.rows // FILE_ROWS)
            yield from (_Task(file, part, parts) for part in range(parts))

    def decode(self, task: _Task) -> Iterator[_Block]:
        job = self._job
        with job.open(task.file) as file, job.reading(task.file), job.source(task.file) as source:
            spans = _spans(file.metadata)
            start, stop = (len(spans) * end // task.parts for end in (task.part, task.part + 1))
            first, last = cut_to(task.file) or (self._first, self._last)
            first, last = max(first, self._first), min(last, self._last)
            for span in spans[start:stop]:
                if span.first_step <= last and span.last_step >= first:
                    yield self._block(file, source, span, (first, last))

    def _overlaps(self, part: Any) -> bool:
        return bool(part.first_step <= self._last and part.last_step >= self._first)

    def _block(self, file: Any, source: Any, span: _Span, within: tuple[int, int]) -> _Block:
        width, cells, rows = len(self.ranks), None, slice(None)
        # Steps that are cut off may have ranks that this view of the job lacks.
        whole = within[0] <= span.first_step and span.last_step <= within[1]
        if whole and span.rows == (span.last_step - span.first_step + 1) * width:
            steps = np.arange(span.first_step, span.last_step + 1)
        else:
            step = read_integers(file, span.groups, "step")
            rows = slice(step.searchsorted(within[0]), step.searchsorted(within[1], "right"))
            step = step[rows]
            starts = np.flatnonzero(np.concatenate([[True], step[1:] != step[:-1]])[: len(step)])
            steps = step[starts]
            if len(step) != len(steps) * width:
                cells = np.repeat(np.arange(len(steps)) * width, np.diff(starts, append=len(step)))
                cells += self._places(read_integers(file, span.groups, "rank")[rows])
        values = {n: read_floats(file, source, span.groups, n)[rows] for n in self._columns}
        return _Block(steps, self.ranks, values, cells)

    def _places(self, ranks: NDArray[np.int64]) -> NDArray[np.int32]:
        places = np.full(max(ranks.max(), self.ranks.max(initial=0)) + 1, -1, np.int32)
        places[self.ranks] = np.arange(len(self.ranks))
        found: NDArray[np.int32] = places[ranks]
        if found.min() < 0:
            raise LakeError(f"job {self._job.id} has steps of a rank that it does not list")
        return found


def _spans(metadata: Any) -> list[_Span]:
    spans: list[_Span] = []
    for index in range(metadata.num_row_groups):
        bounds = value_range(metadata, index, "step")
        if bounds is None:
            continue
        span = _Span([index], metadata.row_group(index).num_rows, *bounds)
        if spans and spans[-1].last_step == span.first_step:
            last = spans.pop()
            span = _Span([*last.groups, index], last.rows + span.rows, last.first_step, bounds[1])
        spans.append(span)
    return spans


def _steps_in_a_group(ranks: NDArray[np.int32]) -> int:
    return max(1, GROUP_ROWS // max(1, len(ranks)))


def _in_waves(
    work: Callable[[_Task], list[Value]], tasks: Iterator[_Task], size: int
) -> Iterator[Value]:
    while wave := list(itertools.islice(tasks, max(2, size))):
        for results in run_parallel(work, wave):
            yield from results


def _rechunk(matrices: Iterable[StepMatrix], size: int) -> Iterator[StepMatrix]:
    held: list[StepMatrix] = []
    missing = size
    for matrix in matrices:
        start = 0
        while len(matrix.steps) - start >= missing:
            yield _joined([*held, matrix.rows(start, start + missing)])
            start, held, missing = start + missing, [], size
        if start < len(matrix.steps):
            held.append(matrix.rows(start, None))
            missing -= len(matrix.steps) - start
    if held:
        yield _joined(held)


def _joined(parts: list[StepMatrix]) -> StepMatrix:
    if len(parts) == 1:
        return parts[0]
    values = {name: np.concatenate([p.values[name] for p in parts]) for name in parts[0].values}
    return StepMatrix(np.concatenate([part.steps for part in parts]), parts[0].ranks, values)
