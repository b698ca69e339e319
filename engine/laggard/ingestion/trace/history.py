"""Brings back what a stored job knows, so that further traces can be joined to it."""

import dataclasses
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import numpy as np
import polars as pl

from laggard.ingestion.trace.windows import Window, WindowFacts
from laggard.lake import JobWriter, Snapshot
from laggard.lake.tables import TABLES
from laggard.readers.spans import ProcessGroup
from laggard.timeline.rank import Operations, Steps

GROUPS_NOTE = "process_groups"
WARNINGS_NOTE = "file_warnings"
# Whether the step table has numbered every window of the part.
ALIGNED_NOTE = "aligned_with_table"
# These are written afresh from all of an attempt's windows. The rest go in as each file is read.
_JOINED_TABLES = ("steps", "trace_steps", "collectives", "trace_operations")


def stored_windows(
    part: str, job: Snapshot, groups: list[list[Any]], *, with_operations: bool
) -> list[Window]:
    declared = tuple(
        ProcessGroup(name, description, tuple(ranks), size)
        for name, description, ranks, size in groups
    )
    all_steps = _recorded_steps(job)
    steps = all_steps.partition_by("rank", as_dict=True)
    no_steps, no_operations = all_steps.clear(), job.read("trace_operations", ranks=[])
    operations = job.read("trace_operations") if with_operations else no_operations
    by_rank = operations.partition_by("rank", as_dict=True)
    windows = []
    for row in job.read("trace_windows").iter_rows(named=True):
        facts = WindowFacts(**row)
        inside = _in_steps(facts)
        own = by_rank.get((facts.rank,), no_operations).filter(inside)
        own = own.with_columns(pl.col("op").cast(pl.Int8))
        own_steps = steps.get((facts.rank,), no_steps).filter(inside).fill_null(0)
        tables = Steps(**_columns(own_steps, Steps)), Operations(**_columns(own, Operations))
        windows.append(Window(facts, *tables, declared, part))
    return windows


def _recorded_steps(job: Snapshot) -> pl.DataFrame:
    if job.files("trace_steps"):
        return job.read("trace_steps").with_columns(pl.col("flaws").cast(pl.Int8))
    # Older lakes have only the public table.
    return job.read("steps").with_columns(flaws=pl.lit(0, pl.Int8))


def move_rows(source: JobWriter, moves: Mapping[Window, tuple[JobWriter | None, int]]) -> None:
    """Takes the rows of stored windows to another writer, or to none, adding to their steps."""
    job = source.previous
    assert job is not None
    targets = list(dict.fromkeys(target for target, _ in moves.values() if target))
    span = attrgetter("rank", "first_step", "last_step", "start_ns", "end_ns")
    plan = pl.DataFrame(
        [
            (*span(window.facts), offset, targets.index(target) if target else -1)
            for window, (target, offset) in moves.items()
        ],
        {"rank": pl.Int32} | dict.fromkeys(("low", "high", "from", "to", "by", "target"), pl.Int64),
        orient="row",
    )
    # With one window of each rank at a time, a join by rank multiplies no row.
    turns = plan.with_columns(turn=pl.int_range(pl.len()).over("rank")).partition_by("turn")
    for name, table in TABLES.items():
        if name in _JOINED_TABLES or not {"rank", "step"} <= set(table.schema.names):
            continue
        for file in job.files(name) if table.partition == "job" else ():
            source.drop(name, [file])
            with job.open(file) as parquet, job.reading(file):
                for group in range(parquet.num_row_groups):
                    rows = pl.DataFrame(parquet.read_row_group(group))
                    for turn in turns:
                        rows = _move(name, rows, turn, targets)
                    source.append(name, rows)


def _move(
    table: str, rows: pl.DataFrame, plan: pl.DataFrame, targets: list[JobWriter]
) -> pl.DataFrame:
    """Returns the rows that stay."""
    step, columns = pl.col("step"), rows.columns
    inside = step.is_between("low", "high")
    if table == "events":
        ends = pl.col("start_ns") + pl.col("duration_ns")
        inside |= step.is_null() & (ends >= pl.col("from")) & (pl.col("start_ns") <= pl.col("to"))
    rows = rows.join(plan, on="rank", how="left", maintain_order="left")
    rows = rows.with_columns(moves=inside.fill_null(False))
    for index, target in enumerate(targets):
        moved = rows.filter("moves", target=index).with_columns(step + pl.col("by"))
        target.append(table, moved.select(columns))
    return rows.filter(~pl.col("moves")).select(columns)


def _in_steps(facts: WindowFacts) -> pl.Expr:
    if facts.first_step is None:
        return pl.lit(False)
    return pl.col("step").is_between(facts.first_step, facts.last_step)


def _columns(frame: pl.DataFrame, shape: type) -> dict[str, np.ndarray]:
    return {f.name: frame[f.name].to_numpy(writable=True) for f in dataclasses.fields(shape)}
