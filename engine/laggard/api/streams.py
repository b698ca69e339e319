"""Hands over results that may not fit in memory."""

from collections.abc import Iterable

import polars as pl
import pyarrow as pa


def as_stream(frames: Iterable[pl.DataFrame], schema: pl.Schema) -> pa.RecordBatchReader:
    batches = (batch for frame in frames for batch in frame.to_arrow().to_batches())
    return pa.RecordBatchReader.from_batches(pl.DataFrame(schema=schema).to_arrow().schema, batches)
