"""What the lake holds."""

import polars as pl

from laggard.api.sql import lake_to_read
from laggard.api.targets import Location
from laggard.lake import Lake


def jobs(*, lake: Lake | Location | None = None) -> pl.DataFrame:
    """The `jobs` table, by id."""
    return lake_to_read(lake).jobs()
