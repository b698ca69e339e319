"""Skew of every step: how far its slowest rank lies above the median of that rank's peers."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from laggard.analysis.series.metrics import as_index, metric_column, rank_places
from laggard.analysis.step_matrix import StepMatrix, map_steps, read_steps
from laggard.kernels.chunk import Chunk
from laggard.lake import StoredJob

SCHEMA = pl.Schema(
    {
        "step": pl.Int64,
        "stage": pl.Int32,
        # A median may lie halfway between two nanoseconds.
        "skew_ns": pl.Float64,
        "median_ns": pl.Float64,
        "max_ns": pl.Int64,
        "slowest_rank": pl.Int32,
    }
)
_GPU_CELLS = 2**24
_FRAME_ROWS = 2**16
_NO_STAGE = -1

Columns = list[NDArray[Any]]


def skew_by_step(
    job: StoredJob,
    *,
    metric: str = "work",
    ranks: Iterable[int] | None = None,
    steps: tuple[int, int] | None = None,
    device: str = "auto",
) -> Iterator[pl.DataFrame]:
    """Frames of `SCHEMA`, by step and stage. Peers are the ranks of one pipeline stage."""
    column, places = metric_column(job, metric), rank_places(job, ranks)
    listed = job.read("ranks", ["rank", "stage"]).unique("rank").sort("rank")
    stage_of = listed["stage"].fill_null(_NO_STAGE).to_numpy()[places]
    stages = np.unique(stage_of)
    peers = [as_index(places[stage_of == stage]) for stage in stages]
    # What `doctor` measured holds only for whole rows.
    passes = ["skew"] if len(stages) == 1 and len(places) == listed.height else []

    def of_chunk(chunk: StepMatrix) -> Columns:
        by_stage, times = [], Chunk(chunk.values[column], passes, device)
        for members in peers:
            *found, slowest = times.skew(members)
            by_stage.append((*found, chunk.ranks[members][slowest]))
        results = [np.column_stack(parts).ravel() for parts in zip(*by_stage, strict=True)]
        return [np.repeat(chunk.steps, len(stages)), np.tile(stages, len(chunk.steps)), *results]

    if device == "cuda":
        size = max(1, _GPU_CELLS // listed.height)
        return _frames(map(of_chunk, read_steps(job, [column], steps_per_chunk=size, steps=steps)))
    return _frames(map_steps(job, [column], of_chunk, steps=steps))


def worst(frames: Iterable[pl.DataFrame], count: int) -> pl.DataFrame:
    """The rows of greatest skew, the earliest first among equals."""
    kept = pl.DataFrame(schema=SCHEMA)
    for frame in frames:
        both = pl.concat([kept, frame])
        kept = both.sort("skew_ns", descending=True, maintain_order=True).head(count)
    return kept


def _frames(results: Iterator[Columns]) -> Iterator[pl.DataFrame]:
    held: list[Columns] = []
    rows = 0
    for columns in results:
        held.append(columns)
        rows += len(columns[0])
        if rows >= _FRAME_ROWS:
            yield _frame(held)
            held, rows = [], 0
    if held:
        yield _frame(held)


def _frame(parts: list[Columns]) -> pl.DataFrame:
    frame = pl.DataFrame(
        dict(zip(SCHEMA, map(np.concatenate, zip(*parts, strict=True)), strict=True))
    )
    frame = frame.filter(pl.col("max_ns").is_not_nan())
    return frame.with_columns(pl.col("stage").replace(_NO_STAGE, None)).cast(SCHEMA)
