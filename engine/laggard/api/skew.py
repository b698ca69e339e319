"""How far each step's slowest rank lies above the median."""

from collections.abc import Iterable

import polars as pl
import pyarrow as pa

from laggard.analysis.series.metrics import with_metric
from laggard.analysis.series.skew import SCHEMA, skew_by_step, worst
from laggard.api.streams import as_stream
from laggard.api.targets import Location, Target, resolve
from laggard.errors import UsageError
from laggard.lake import Lake


def skew(
    target: Target,
    *,
    metric: str = "work",
    top: int | None = None,
    ranks: Iterable[int] | None = None,
    steps: tuple[int, int] | None = None,
    lake: Lake | Location | None = None,
    device: str = "auto",
) -> pl.DataFrame:
    """A row per step and pipeline stage, or only the `top` rows of greatest skew."""
    if top is not None and top < 1:
        raise UsageError("top must be at least 1")
    job = with_metric(resolve(target, lake=lake), metric)
    frames = skew_by_step(job, metric=metric, ranks=ranks, steps=steps, device=device)
    return worst(frames, top) if top else pl.concat([pl.DataFrame(schema=SCHEMA), *frames])


def skew_series(
    target: Target,
    *,
    metric: str = "work",
    ranks: Iterable[int] | None = None,
    steps: tuple[int, int] | None = None,
    lake: Lake | Location | None = None,
    device: str = "auto",
) -> pa.RecordBatchReader:
    """The rows of `skew` as a stream, for jobs of very many steps."""
    job = with_metric(resolve(target, lake=lake), metric)
    return as_stream(
        skew_by_step(job, metric=metric, ranks=ranks, steps=steps, device=device), SCHEMA
    )
