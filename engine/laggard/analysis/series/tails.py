"""Exact rolling percentiles of every rank, as a stream or as a summary."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from laggard import kernels
from laggard.analysis.series.changes import Change, changes_in
from laggard.analysis.series.metrics import as_index, metric_column, rank_places
from laggard.analysis.step_matrix import read_steps, seen_ranks
from laggard.errors import UsageError
from laggard.kernels.chunk import Chunk
from laggard.kernels.speeds import rolling_passes
from laggard.kernels.threads import run_parallel
from laggard.lake import StoredJob
from laggard.result import Result

QUANTILES = {"p50_ns": 0.5, "p95_ns": 0.95, "p99_ns": 0.99}
_LEVELS = tuple(QUANTILES.values())
SERIES_SCHEMA = pl.Schema(
    {"step": pl.Int64, "rank": pl.Int32, "value_ns": pl.Int64}
    | dict.fromkeys([*QUANTILES, "variance_ns2"], pl.Float64)
)
MAX_WINDOW = 1_000_000
# Values held at once. If a few windows of every rank exceed this, the job is read several times,
# each for one band of ranks.
_BAND_CELLS = 2**23
# Each chunk repeats the window before it, so it should be several windows long.
_WINDOWS_PER_CHUNK = 4
_CHUNK_CELLS = 2**21
# A longer job's whole-run figures come from evenly spaced steps.
_MAX_OVERALL_STEPS = 2**22

Matrix = NDArray[np.float64]


@dataclass(frozen=True)
class Tails(Result):
    """The tail of one metric.

    The percentiles, variance and changes are those of each step's slowest rank, over one step in
    `every`. `ranks` has, for each rank, the same of its last window, and its worst window's p99.
    """

    job: str
    metric: str
    window: int
    steps: int
    every: int
    p50_ns: float
    p95_ns: float
    p99_ns: float
    variance_ns2: float
    changes: list[Change]
    ranks: pl.DataFrame


@dataclass(frozen=True)
class _Chunk:
    """`values[rank, step]` holds the earlier steps that the windows reach back to, then `steps`."""

    ranks: NDArray[np.int32]
    steps: NDArray[np.int64]
    values: Matrix
    # How many steps of the selection come before the new ones.
    done: int
    window: int
    device: str

    @cached_property
    def for_kernels(self) -> Chunk:
        return Chunk(self.values, rolling_passes(self.window, 1), self.device)

    @property
    def overlap(self) -> int:
        return int(self.values.shape[1]) - len(self.steps)


class Rolling:
    """Rolling percentiles of one metric, over some ranks and steps of a job."""

    def __init__(
        self,
        job: StoredJob,
        *,
        metric: str,
        window: int,
        ranks: Iterable[int] | None,
        steps: tuple[int, int] | None,
        device: str,
    ) -> None:
        if not 1 <= window <= MAX_WINDOW:
            raise UsageError(f"the window must be from 1 to {MAX_WINDOW:,} steps")
        self._job, self._window, self._steps, self._device = job, window, steps, device
        self._column = metric_column(job, metric)
        places = rank_places(job, ranks)
        length = min(window * (1 + _WINDOWS_PER_CHUNK), max(job.info.steps, 1))
        width = max(1, _BAND_CELLS // length)
        self._bands = [places[start : start + width] for start in range(0, len(places), width)]

    def series(self) -> Iterator[pl.DataFrame]:
        """Frames of `SERIES_SCHEMA`, a row per rank and step. Each rank's come in step order."""
        for band in self._bands:
            for chunk in self._chunks(band):
                values, skip = chunk.values, chunk.overlap
                levels = kernels.rolling_quantiles(
                    values, self._window, _LEVELS, device=self._device
                )
                moments = kernels.rolling_moments(values, self._window, offset=chunk.done - skip)
                columns = [matrix[:, skip:] for matrix in (values, *levels, moments.variance)]
                size = max(1, _CHUNK_CELLS // 4 // len(band))
                for start in range(0, len(chunk.steps), size):
                    yield _series_frame(chunk, columns, slice(start, start + size))

    def summary(self) -> Tails:
        steps = self._steps or (0, 2**63)
        every = -(-max(1, min(self._job.info.steps, steps[1] - steps[0] + 1)) // _MAX_OVERALL_STEPS)
        tables, slowest = [], np.array(np.nan)
        for band in self._bands:
            table, numbers, peaks, count = self._summarise_band(band, every)
            tables.append(table)
            slowest = np.fmax(slowest, peaks)
        known = slowest[~np.isnan(slowest)]
        levels = np.quantile(known, _LEVELS).tolist() if len(known) else [np.nan] * len(_LEVELS)
        return Tails(
            job=self._job.id,
            metric=self._column.removesuffix("_ns"),
            window=self._window,
            steps=count,
            every=every,
            **dict(zip(QUANTILES, levels, strict=True)),
            variance_ns2=float(known.var(ddof=1)) if len(known) > 1 else np.nan,
            changes=changes_in(numbers, slowest),
            ranks=pl.concat(tables),
        )

    def _summarise_band(
        self, band: NDArray[np.intp], every: int
    ) -> tuple[pl.DataFrame, NDArray[np.int64], Matrix, int]:
        """The band's rows of `Tails.ranks`, its greatest value by step, and the count of steps."""
        worst, worst_step = np.full(len(band), -np.inf), np.zeros(len(band), np.int64)
        numbers, peaks, chunk = [], [], None
        for chunk in self._chunks(band):
            sampled = slice(-chunk.done % every, None, every)
            numbers.append(chunk.steps[sampled].copy())
            peaks.append(np.fmax.reduce(chunk.values[:, chunk.overlap :][:, sampled], axis=0))
            # Only whole windows count: the p99 of a few steps is just the slowest of them.
            first = max(chunk.overlap, self._window - 1)
            if first < chunk.values.shape[1]:
                peak, at = chunk.for_kernels.worst_quantile(self._window, 0.99, first)
                higher = np.flatnonzero(peak > worst)
                worst[higher] = peak[higher]
                worst_step[higher] = chunk.steps[at[higher] - chunk.overlap]
        if chunk is None:
            raise UsageError(f"job {self._job.id} has no steps in that range")
        seen = pl.lit(worst).is_finite()
        table = self._last_window(chunk).with_columns(
            worst_p99_ns=pl.when(seen).then(pl.lit(worst)).otherwise("p99_ns"),
            worst_step=pl.when(seen).then(pl.lit(worst_step)).otherwise(chunk.steps[-1]),
        )
        return table, np.concatenate(numbers), np.concatenate(peaks), chunk.done + len(chunk.steps)

    def _last_window(self, chunk: _Chunk) -> pl.DataFrame:
        last = np.ascontiguousarray(chunk.values[:, -self._window :])
        levels = chunk.for_kernels.last_quantiles(self._window, _LEVELS)
        columns = dict(zip(QUANTILES, levels, strict=True))
        variance = kernels.rolling_moments(last, self._window).variance[:, -1].copy()
        return pl.DataFrame({"rank": chunk.ranks, **columns, "variance_ns2": variance}).fill_nan(
            None
        )

    def _chunks(self, band: NDArray[np.intp]) -> Iterator[_Chunk]:
        size = max(self._window * _WINDOWS_PER_CHUNK, _CHUNK_CELLS // len(band))
        index, ranks = as_index(band), seen_ranks(self._job)[band]
        history, done = np.empty((len(band), 0)), 0
        for steps, parts in _read_batches(self._job, self._column, index, self._steps, size):
            values = _append_transposed(history, parts)
            chunk = _Chunk(ranks, steps, values, done, self._window, self._device)
            yield chunk
            history = chunk.values[:, max(0, chunk.values.shape[1] - self._window + 1) :].copy()
            done += len(steps)


def _read_batches(
    job: StoredJob, column: str, index: Any, steps: tuple[int, int] | None, size: int
) -> Iterator[tuple[NDArray[np.int64], list[Matrix]]]:
    """At least `size` steps at a time of the ranks in `index`, as matrices of steps by ranks."""
    numbers: list[NDArray[np.int64]] = []
    parts: list[Matrix] = []
    for matrix in read_steps(job, [column], steps=steps):
        numbers.append(matrix.steps)
        # A view would keep the whole matrix in memory.
        parts.append(np.ascontiguousarray(matrix.values[column][:, index]))
        if sum(map(len, numbers)) >= size:
            yield np.concatenate(numbers), parts
            numbers, parts = [], []
    if parts:
        yield np.concatenate(numbers), parts


def _append_transposed(history: Matrix, parts: list[Matrix]) -> Matrix:
    """`history` followed by the transposed parts."""
    starts = np.cumsum([history.shape[1], *map(len, parts)])
    values = np.empty((len(history), starts[-1]))
    values[:, : starts[0]] = history

    def transpose(number: int) -> None:
        # A few steps at a time, so that the lines being read stay in the cache.
        size = max(8, 2**15 // len(values))
        for offset in range(0, len(parts[number]), size):
            rows, at = parts[number][offset : offset + size], starts[number] + offset
            values[:, at : at + len(rows)] = rows.T

    run_parallel(transpose, range(len(parts)))
    return values


def _series_frame(chunk: _Chunk, columns: list[Matrix], part: slice) -> pl.DataFrame:
    steps = chunk.steps[part]
    keys = [np.repeat(steps, len(chunk.ranks)), np.tile(chunk.ranks, len(steps))]
    values = [column[:, part].T.ravel() for column in columns]
    frame = pl.DataFrame(dict(zip(SERIES_SCHEMA, keys + values, strict=True)), nan_to_null=True)
    return frame.drop_nulls("value_ns").cast(SERIES_SCHEMA)
