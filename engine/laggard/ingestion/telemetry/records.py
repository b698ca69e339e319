"""Merges events, allocations, placements and GPUs into the lake, one row for each thing.

A scheduler reports the same job or event again as it goes on, so a later report updates the row.
"""

from collections import defaultdict

import polars as pl

from laggard.ingestion.telemetry.gathering import Gathering
from laggard.lake import Writer, layout
from laggard.lake.snapshot import frame_schema
from laggard.readers.telemetry.batch import DAY_NS

_SMALL_FILE_ROWS = 10_000
_stand_in = pl.col("time_assumed") & (pl.col("source") != "fault_trace")
# For each table, what makes two rows the same thing, and what grows as that thing goes on.
_IDENTITY: dict[str, tuple[list[str | pl.Expr], str]] = {
    "cluster_events": (
        [pl.when(~_stand_in).then("time_ns"), "host", "device", "source", "kind", "message"],
        "repeats",
    ),
    "allocations": (
        [
            "scheduler",
            "scheduler_job",
            "start_ns",
            pl.when(pl.col("scheduler") == "kubernetes").then("name"),
        ],
        "end_ns",
    ),
    "placements": (["host", "pid", "gpu", "job"], "world_size"),
    "gpus": ([pl.col("time_ns") // DAY_NS, "host", "gpu", "pci", "uuid"], "time_ns"),
}


class Records:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._new: dict[str, list[pl.DataFrame]] = defaultdict(list)
        self._gathered: dict[str, Gathering] = {}

    def add(self, table: str, rows: pl.DataFrame) -> None:
        if table not in self._gathered:
            self._gathered[table] = Gathering(frame_schema(table), self._new[table].append)
        self._gathered[table].add(rows)

    def finish(self) -> None:
        for table, frames in self._new.items():
            self._gathered[table].flush()
            new = pl.concat(frames)
            rows = pl.concat([*self._take_stored(table, new), new])
            self._writer.append(table, _merged(table, rows))

    def _take_stored(self, table: str, new: pl.DataFrame) -> list[pl.DataFrame]:
        """The rows of the files that the new rows are merged into. Those files are dropped.

        They are the files that mention any of the same things, and small files of the same days.
        """
        previous = self._writer.previous
        if previous is None:
            return []
        days = {layout.day_partition(day) for day in (new["time_ns"] // DAY_NS).unique()}
        any_day = not _identity_fixes_day(table, new)
        keys, taken = new.select(_key(table)), []
        for file in previous.files(table):
            if not (any_day or file.partition in days):
                continue
            with previous.open(file) as parquet, previous.reading(file):
                rows = pl.DataFrame(parquet.read())
            stored = rows.select(_key(table))
            small = file.partition in days and file.rows < _SMALL_FILE_ROWS
            if small or stored.join(keys, on=keys.columns, how="semi", nulls_equal=True).height:
                self._writer.drop(table, [file])
                taken.append(rows)
        return taken


def _identity_fixes_day(table: str, rows: pl.DataFrame) -> bool:
    if table == "cluster_events":
        return not rows.select(_stand_in.fill_null(True).any()).item()
    return table == "gpus"


def _key(table: str) -> list[pl.Expr]:
    parts = (pl.col(part) if isinstance(part, str) else part for part in _IDENTITY[table][0])
    return [part.alias(f"key{place}") for place, part in enumerate(parts)]


def _merged(table: str, rows: pl.DataFrame) -> pl.DataFrame:
    """The furthest report of each thing, with its blanks filled from the others."""
    return (
        rows.sort(_IDENTITY[table][1], maintain_order=True)
        .group_by(_key(table), maintain_order=True)
        .agg(pl.col(rows.columns).drop_nulls().last())
        .select(rows.columns)
        .sort("time_ns", maintain_order=True)
    )
