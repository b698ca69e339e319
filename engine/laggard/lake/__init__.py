"""Hive-partitioned Parquet tables, with atomic writes and SQL views."""

from laggard.lake.job import StoredJob
from laggard.lake.job_writer import JobWriter
from laggard.lake.lake import Lake
from laggard.lake.manifest import DataFile
from laggard.lake.snapshot import Snapshot
from laggard.lake.writer import Writer

__all__ = ["DataFile", "JobWriter", "Lake", "Snapshot", "StoredJob", "Writer"]
