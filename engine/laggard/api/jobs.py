"""What the lake holds."""

import polars as pl

from laggard.analysis.diagnosis.stored import stored_assessment
from laggard.api.sql import lake_to_read
from laggard.api.targets import Location
from laggard.lake import Lake
from laggard.lake.snapshot import jobs_frame


def jobs(*, lake: Lake | Location | None = None) -> pl.DataFrame:
    """The `jobs` table by id, with each job's `verdict`.

    It analyses nothing, so the verdict is null until the job's present data has been diagnosed.
    """
    stored = lake_to_read(lake).stored_jobs()
    verdicts = [found and found.result.verdict for found in map(stored_assessment, stored)]
    rows = jobs_frame({job.id: job.info for job in stored})
    return rows.with_columns(verdict=pl.Series(verdicts, dtype=pl.String))
