"""Hive-partitioned Parquet tables, with atomic writes and SQL views."""

from laggard.lake.lake import Lake
from laggard.lake.manifest import DataFile
from laggard.lake.snapshot import Snapshot, StoredJob
from laggard.lake.writer import JobWriter, Writer

__all__ = ["DataFile", "JobWriter", "Lake", "Snapshot", "StoredJob", "Writer"]
