"""Brings back what a stored job knows, so that further traces can be joined to it."""

import dataclasses

import numpy as np
import polars as pl

from laggard.errors import LakeError
from laggard.ingestion.trace.windows import Window, WindowFacts
from laggard.lake import JobWriter, StoredJob
from laggard.readers.spans import ProcessGroup
from laggard.timeline.communicators import Communicators
from laggard.timeline.rank import Operations, Steps

GROUPS_NOTE = "process_groups"
WARNINGS_NOTE = "file_warnings"


def stored_communicators(job: StoredJob | None) -> Communicators:
    known = Communicators()
    for name, description, ranks, size in job.notes.get(GROUPS_NOTE, []) if job else ():
        known.add(ProcessGroup(name, description, tuple(ranks), size))
    return known


def stored_windows(job: StoredJob | None) -> list[Window]:
    if job is None:
        return []
    if {"trace_operations", "trace_windows"} & set(job.expired):
        raise LakeError(f"job {job.id} has had its detail expired; ingest into a new job")
    all_steps = _recorded_steps(job)
    steps = all_steps.partition_by("rank", as_dict=True)
    operations = job.read("trace_operations").partition_by("rank", as_dict=True)
    no_steps, no_operations = all_steps.clear(), job.read("trace_operations", ranks=[])
    windows = []
    for row in job.read("trace_windows").iter_rows(named=True):
        facts = WindowFacts(**row)
        inside = _in_steps(facts)
        own = operations.get((facts.rank,), no_operations).filter(inside)
        own = own.with_columns(pl.col("op").cast(pl.Int8))
        own_steps = steps.get((facts.rank,), no_steps).filter(inside).fill_null(0)
        windows.append(
            Window(
                facts, Steps(**_columns(own_steps, Steps)), Operations(**_columns(own, Operations))
            )
        )
    return windows


def _recorded_steps(job: StoredJob) -> pl.DataFrame:
    if job.files("trace_steps"):
        return job.read("trace_steps").with_columns(pl.col("flaws").cast(pl.Int8))
    # Older lakes have only the public table.
    return job.read("steps").with_columns(flaws=pl.lit(0, pl.Int8))


def forget(writer: JobWriter, windows: list[Window]) -> None:
    """Remove the rows of stored windows that fuller copies replace."""
    job = writer.previous
    if job is None or not windows:
        return
    for table in ("events", "kernels", "copies", "trace_segments"):
        gone = pl.any_horizontal(_rows_of(window.facts, table) for window in windows)
        for file in job.files(table):
            with job.reading(file):
                rows = pl.DataFrame(job.open(file).read())
            kept = rows.filter(~gone.fill_null(False))
            if kept.height < rows.height:
                writer.drop(table, [file])
                writer.append(table, kept)


def _rows_of(facts: WindowFacts, table: str) -> pl.Expr:
    inside = _in_steps(facts)
    if table == "events":
        ends = pl.col("start_ns") + pl.col("duration_ns")
        inside |= (ends >= facts.start_ns) & (pl.col("start_ns") <= facts.end_ns)
    return (pl.col("rank") == facts.rank) & inside


def _in_steps(facts: WindowFacts) -> pl.Expr:
    if facts.first_step is None:
        return pl.lit(False)
    return pl.col("step").is_between(facts.first_step, facts.last_step)


def _columns(frame: pl.DataFrame, shape: type) -> dict[str, np.ndarray]:
    return {f.name: frame[f.name].to_numpy(writable=True) for f in dataclasses.fields(shape)}
