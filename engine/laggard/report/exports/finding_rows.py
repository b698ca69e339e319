"""A diagnosis as a table, for CSV, Parquet and Arrow."""

import polars as pl

from laggard.analysis.diagnosis.results import Diagnosis
from laggard.lake.tables import TABLES


def finding_rows(diagnosis: Diagnosis) -> pl.DataFrame:
    """A row per finding. A job without one has a single row, so that its verdict still shows."""
    schema = pl.Schema(TABLES["findings"].schema)
    rows = pl.DataFrame(diagnosis.to_dict()["findings"] or [dict.fromkeys(schema)], schema)
    return rows.select(
        pl.lit(diagnosis.job).alias("job"),
        pl.lit(diagnosis.verdict).alias("verdict"),
        pl.all(),
        unmeasured_fraction=pl.lit(diagnosis.coverage.unmeasured_fraction, pl.Float64),
    )
