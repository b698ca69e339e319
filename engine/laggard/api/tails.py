"""Rolling percentiles of step times."""

from collections.abc import Iterable

import pyarrow as pa

from laggard.analysis.series.metrics import with_metric
from laggard.analysis.series.tails import SERIES_SCHEMA, Rolling, Tails
from laggard.api.streams import as_stream
from laggard.api.targets import Location, Target, resolve
from laggard.lake import Lake


def tails(
    target: Target,
    *,
    metric: str = "step",
    window: int = 100,
    ranks: Iterable[int] | None = None,
    steps: tuple[int, int] | None = None,
    lake: Lake | Location | None = None,
    device: str = "auto",
) -> Tails:
    """The job's p50, p95, p99 and variance, where they changed, and each rank's own windows."""
    job = with_metric(resolve(target, lake=lake), metric)
    return Rolling(
        job, metric=metric, window=window, ranks=ranks, steps=steps, device=device
    ).summary()


def tail_series(
    target: Target,
    *,
    metric: str = "step",
    window: int = 100,
    ranks: Iterable[int] | None = None,
    steps: tuple[int, int] | None = None,
    lake: Lake | Location | None = None,
    device: str = "auto",
) -> pa.RecordBatchReader:
    """Streams the window that ends at each rank and step. `pl.DataFrame(reader)` collects them."""
    job = with_metric(resolve(target, lake=lake), metric)
    rolling = Rolling(job, metric=metric, window=window, ranks=ranks, steps=steps, device=device)
    return as_stream(rolling.series(), SERIES_SCHEMA)
