"""Fingerprints of the cluster data that could be about a job, to tell when more has arrived."""

import hashlib
from bisect import bisect_left, bisect_right
from collections import defaultdict
from functools import cached_property
from operator import itemgetter

import polars as pl

from laggard.lake import Snapshot, StoredJob, layout

_TABLES = ("telemetry", "cluster_events", "placements", "gpus")
# Clues are sought as far to either side of a finding as it is long, and at least this far.
_LEAST_MARGIN_NS = 3600 * 10**9


class TelemetryMarks:
    def __init__(self, cluster: Snapshot) -> None:
        self._cluster = cluster

    def near(self, job: StoredJob) -> dict[str, str]:
        """A mark for each table and day around the job, and for logs ingested under its name."""
        marks = self.logs_of(job)
        start, end = job.info.start_ns, job.info.end_ns
        if end is None:
            return marks
        start = end if start is None else start
        margin = max(end - start, _LEAST_MARGIN_NS)
        first, last = (
            layout.day_partition(max(time, 0) // layout.DAY_NS)
            for time in (start - margin, end + margin)
        )
        days, day_of = self._by_day, itemgetter(0)
        near = days[bisect_left(days, first, key=day_of) : bisect_right(days, last, key=day_of)]
        return marks | {f"{table}/{day}": mark for day, table, mark in near}

    def logs_of(self, job: StoredJob) -> dict[str, str]:
        """Such logs count whatever their date, and may be all that names the job's hosts."""
        return {table: str(rows[job.id]) for table, rows in self._by_job.items() if job.id in rows}

    @cached_property
    def _by_day(self) -> list[tuple[str, str, str]]:
        keys = defaultdict(list)
        for table in _TABLES:
            # A file that is restored has its old digest, but a new key.
            for file in self._cluster.files(table):
                keys[table, file.partition].append(file.key)
        return sorted(
            (day, table, hashlib.sha256("".join(sorted(parts)).encode()).hexdigest()[:16])
            for (table, day), parts in keys.items()
        )

    @cached_property
    def _by_job(self) -> dict[str, dict[str, int]]:
        return {
            table: dict(self._cluster.read(table, ["job"]).group_by("job").agg(pl.len()).rows())
            for table in ("placements", "cluster_events")
            if self._cluster.files(table)
        }
