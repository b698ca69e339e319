"""Where devices sit idle."""

from collections.abc import Sequence

import polars as pl
import pyarrow as pa

from laggard.analysis.series import bubbles as analysis
from laggard.api.streams import as_stream
from laggard.api.targets import Location, Target, resolve
from laggard.lake import Lake


def bubbles(
    target: Target,
    *,
    by: str | Sequence[str] = (),
    steps: tuple[int, int] | None = None,
    lake: Lake | Location | None = None,
    device: str = "auto",
) -> pl.DataFrame:
    """The share of step time without compute, by any of stage, rank, step, phase and label.

    `unavoidable_fraction` is the pipeline schedule's own share, where the layout is known.
    """
    keys = [by] if isinstance(by, str) else by
    return analysis.idle_time(resolve(target, lake=lake), keys, steps=steps, device=device)


def bubble_gaps(
    target: Target,
    *,
    steps: tuple[int, int] | None = None,
    shortest_ns: int = 0,
    lake: Lake | Location | None = None,
    device: str = "auto",
) -> pa.RecordBatchReader:
    """Streams every idle gap, on its rank's own clock. `pl.DataFrame(reader)` collects them."""
    job = resolve(target, lake=lake)
    frames = analysis.gaps(job, steps=steps, shortest_ns=shortest_ns, device=device)
    return as_stream(frames, analysis.GAP_SCHEMA)
