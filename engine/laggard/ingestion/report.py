"""Reports of other tools, from files to the lake. They are small, and are rewritten whole."""

import dataclasses
from pathlib import PurePosixPath

import polars as pl

from laggard import limits
from laggard.errors import InputError
from laggard.ingestion.request import Request
from laggard.lake import JobWriter
from laggard.lake.info import JobInfo
from laggard.lake.run import OWN_RANK_NUMBERS
from laggard.lake.snapshot import frame_schema
from laggard.readers.base import Family, ReadContext
from laggard.readers.reports.report import MOST_ROWS

_TABLES = ("ras_reports", "stack_dumps", "rank_extremes")
_MOST_WARNINGS = 20
_NUMBERED = (
    "The py-spy dumps do not give each process a rank of its own, so processes are numbered in "
    "order of file and process id. Go by the file and process in the evidence, or save each dump "
    "under a name such as rank-3.txt."
)


def ingest(request: Request, writer: JobWriter) -> None:
    previous, context = writer.previous, ReadContext(request.options)
    frames = {table: [pl.DataFrame(schema=frame_schema(table))] for table in _TABLES}
    errors = []
    for item in request.inputs:
        file = dataclasses.replace(item.file)
        request.advance(item.source.size)
        try:
            [(table, rows)] = item.reader.read(file, context)
        except InputError as error:
            errors.append(error)
            continue
        origin = {
            "source": pl.lit(file.name),
            "saved_ns": pl.lit(file.path.stat().st_mtime_ns, pl.Int64),
        }
        frames[table].append(pl.DataFrame(rows, frame_schema(table)).with_columns(**origin))
        if sum(map(len, frames[table])) > 10 * MOST_ROWS:
            raise InputError(file.name, "there are too many reports; give the last two")
    if len(errors) == len(request.inputs):
        raise errors[0]
    tables = {name: pl.concat(parts) for name, parts in frames.items()}
    if previous:
        tables = {name: _after(previous.read(name), new) for name, new in tables.items()}
    tables["stack_dumps"], numbered = _with_ranks(tables["stack_dumps"])
    tables["ranks"], size = _ranks(tables, request.inputs[0].file.name)
    for name, rows in tables.items():
        writer.drop(name)
        writer.append(name, rows)
    earlier = [text for text in (previous.info.warnings if previous else ()) if text != _NUMBERED]
    told = [*earlier, *(f"{error}; it is left out" for error in errors), *context.warnings]
    if (more := len(told) - _MOST_WARNINGS) > 0:
        told[_MOST_WARNINGS:] = [f"There are {more:,} more warnings about the reports."]
    warnings = tuple(dict.fromkeys(told + [_NUMBERED] * numbered))
    writer.notes[OWN_RANK_NUMBERS] = numbered
    seen = set(tables["ranks"]["rank"])
    missing = tuple(rank for rank in range(size) if rank not in seen)
    writer.info = JobInfo(
        Family.REPORT.value, size, len(seen), 0, missing_ranks=missing, warnings=warnings
    )


def _after(stored: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """A file that has grown replaces its earlier self. One that was overwritten adds to it."""
    before, now = (rows.group_by("source").agg(pl.max("place")) for rows in (stored, new))
    grown = before.join(now, on="source").filter(pl.col("place_right") > pl.col("place"))
    return pl.concat([stored.join(grown, on="source", how="anti", maintain_order="left"), new])


def _with_ranks(dumps: pl.DataFrame) -> tuple[pl.DataFrame, bool]:
    """Also says whether the processes had to be numbered."""
    named = dumps.select("named_rank", "host", "pid").unique()
    if not named["named_rank"].has_nulls() and named["named_rank"].is_unique().all():
        return dumps.with_columns(rank="named_rank"), False
    # Process ids repeat between hosts, so only the same name in another folder is a repeat.
    names = {source: PurePosixPath(source).name for source in dumps["source"].unique()}
    process = pl.struct("named_rank", "host", pl.col("source").replace(names), "pid")
    return dumps.with_columns(rank=process.rank("dense").cast(pl.Int32) - 1), True


def _ranks(tables: dict[str, pl.DataFrame], file_name: str) -> tuple[pl.DataFrame, int]:
    """The ranks that the reports speak of, and the size of the job."""
    ras, extremes = tables["ras_reports"], tables["rank_extremes"]
    seen = pl.concat(
        [
            tables["stack_dumps"].select("rank", "host"),
            # Its addresses would pass for further machines beside their names.
            ras.select("rank", "gpu"),
            extremes.select(rank="least_rank"),
            extremes.select(rank="most_rank"),
        ],
        how="diagonal",
    )
    ranks = seen.drop_nulls("rank").group_by("rank").agg(pl.all().drop_nulls().first()).sort("rank")
    sizes = pl.concat([ras["world_size"], extremes["world_size"]]).drop_nulls().unique()
    size = max([1, *sizes, *(ranks["rank"].tail(1) + 1)])
    limits.check_world_size(file_name, size)
    if ras.height or extremes.height or ranks.is_empty():
        # These tools hear from every rank, and name only some.
        everyone = pl.DataFrame({"rank": pl.int_range(size, dtype=pl.Int32, eager=True)})
        ranks = everyone.join(ranks, on="rank", how="left", maintain_order="left")
    return ranks, size
