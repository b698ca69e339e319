"""Your own SQL over the lake."""

import logging

import polars as pl
import pyarrow as pa

from laggard.api.targets import Location
from laggard.lake import Lake
from laggard.lake.sqltext import Params


def sql(query: str, params: Params = None, *, lake: Lake | Location | None = None) -> pl.DataFrame:
    """Runs DuckDB SQL, with every table of the lake as a view."""
    return lake_to_read(lake).sql(query, params)


def sql_stream(
    query: str, params: Params = None, *, lake: Lake | Location | None = None
) -> pa.RecordBatchReader:
    """As `sql`, for results that need not fit in memory."""
    return lake_to_read(lake).stream(query, params)


def lake_to_read(lake: Lake | Location | None) -> Lake:
    """A mistyped location must not pass for a lake with nothing in it."""
    opened = Lake.at(lake)
    if not opened.exists():
        logging.getLogger("laggard").warning("there is no lake at %s yet", opened.location)
    return opened
