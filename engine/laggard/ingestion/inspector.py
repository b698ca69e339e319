"""NCCL Inspector logs, from files to the lake.

A later file can change every rank's number and every wait, so the job's tables are derived afresh
from all its records each time. DuckDB does that on disk if need be.
"""

import uuid
from functools import partial
from pathlib import Path

import duckdb
import polars as pl

from laggard.errors import InputError
from laggard.ingestion.batches import read_in_batches
from laggard.ingestion.request import Input, Request
from laggard.lake import JobWriter
from laggard.lake.database import connect
from laggard.lake.info import JobInfo
from laggard.lake.run import OWN_RANK_NUMBERS
from laggard.lake.sqltext import literal
from laggard.readers.base import Family, ReadContext, ReadOptions
from laggard.readers.spans import Op, ProcessGroup
from laggard.readers.traces.inspector import read_inspector_logs
from laggard.timeline.job import SYNCHRONISING
from laggard.timeline.topology import described_dimension

_PROCESS = ["host", "pid", "slot"]
_BATCH_ROWS = 2**17
_RENUMBERED = (
    "no recorded communicator holds every process, so ranks are numbered by host and process id "
    "and may not be the job's own; rely on the host names, not on the rank numbers"
)

# A log that has grown since the last ingest repeats its earlier lines.
_RECORDS = """
CREATE TABLE records AS
SELECT DISTINCT ON (comm, op, sn, comm_rank, host, pid) *
FROM read_parquet(?, union_by_name = true, hive_partitioning = false)
ORDER BY comm, op, sn, comm_rank, host, pid, written_ns
"""
# A process that drives several GPUs is in a communicator several times; `slot` tells them apart.
_MEMBERS = """
SELECT host, pid, comm, comm_rank::INTEGER AS comm_rank, max(comm_size) AS comm_size,
    max(comm_name) AS comm_name, count(*) AS records,
    row_number() OVER (PARTITION BY host, pid, comm ORDER BY comm_rank) AS slot
FROM records GROUP BY host, pid, comm, comm_rank
"""
_RANKED = """
SELECT rank, records.* FROM records JOIN members USING (host, pid, comm, comm_rank)
ORDER BY comm, op, sn, rank
"""
# Waits need every member with a log, timed in the same way and not by the host's callbacks.
_COLLECTIVES = f"""
WITH operations AS (
    SELECT comm, op, sn, count(*) AS members, min(duration_ns) AS transfer_ns
    FROM records WHERE op IN {literal([op.name.lower() for op in SYNCHRONISING])}
    GROUP BY comm, op, sn
    HAVING count(DISTINCT timing) <= 1 AND max(timing) IS DISTINCT FROM 'collective_cpu'
), complete AS (
    SELECT * FROM operations SEMI JOIN (SELECT comm, count(*) AS members FROM members GROUP BY comm)
    USING (comm, members) WHERE members > 1
)
SELECT own.rank, r.comm, r.op, r.bytes, r.start_ns, r.duration_ns, other.rank AS peer,
    CASE WHEN r.op NOT IN ('send', 'recv', 'unknown')
        THEN r.sn * 16 + list_position({literal([op.name.lower() for op in Op])}, r.op) - 1
    END AS seq,
    transfer_ns, r.duration_ns - transfer_ns AS wait_ns
FROM records r
JOIN members own USING (host, pid, comm, comm_rank)
LEFT JOIN members other ON other.comm = r.comm AND other.comm_rank = r.comm_peer
LEFT JOIN complete c ON c.comm = r.comm AND c.op = r.op AND c.sn = r.sn
ORDER BY r.comm, r.op, r.sn, own.rank
"""
_PERIOD = "SELECT min(coalesce(start_ns, written_ns)), max(written_ns) FROM records"


def ingest(request: Request, writer: JobWriter) -> None:
    warnings = list(writer.previous.info.warnings) if writer.previous else []
    parts = _spool_previous(writer)
    read = partial(_read, request.options)
    for items, (rows, messages) in read_in_batches(read, request.inputs, request.map):
        request.advance(sum(item.source.size for item in items))
        warnings += messages
        parts += [_spool(writer, rows)] if rows.height else []
    if not parts:
        raise InputError(request.inputs[0].file.name, "holds no usable Inspector record")
    with connect() as database:
        database.execute(_RECORDS, [[str(path) for path in parts]])
        found = database.sql(_MEMBERS).pl()
        _refuse_two_runs(request, found)
        members, numbered = _number_ranks(found)
        database.register("members", members)
        _replace(writer, "inspector_records", database.sql(_RANKED))
        _replace(writer, "collectives", database.sql(_COLLECTIVES))
        [(start_ns, end_ns)] = database.sql(_PERIOD).fetchall()
    _write_topology(writer, members)
    seen = set(members["rank"])
    world_size = max(len(seen), *members["comm_size"])
    warnings = [warning for warning in warnings if warning != _RENUMBERED]
    writer.notes[OWN_RANK_NUMBERS] = not numbered
    writer.info = JobInfo(
        source=Family.INSPECTOR.value,
        world_size=world_size,
        ranks_seen=len(seen),
        steps=0,
        start_ns=start_ns,
        end_ns=end_ns,
        missing_ranks=tuple(rank for rank in range(world_size) if rank not in seen),
        warnings=tuple(dict.fromkeys(warnings if numbered else [*warnings, _RENUMBERED])),
    )


def _read(options: ReadOptions, items: list[Input]) -> tuple[pl.DataFrame, list[str]]:
    files, contexts = [item.file for item in items], [ReadContext(options) for _ in items]
    frames = list(read_inspector_logs(files, contexts))
    rows = pl.concat(frames) if frames else pl.DataFrame({"file": []})
    for number in set(range(len(files))).difference(rows["file"].unique()):
        contexts[number].warn(files[number], "holds no operation")
    return rows.drop("file"), [text for context in contexts for text in context.warnings]


def _spool(writer: JobWriter, rows: pl.DataFrame) -> Path:
    path = writer.scratch / f"{uuid.uuid4().hex}.parquet"
    with path.open("wb") as file:
        rows.write_parquet(file, compression="lz4")
    return path


def _spool_previous(writer: JobWriter) -> list[Path]:
    job, paths = writer.previous, []
    if job:
        for file in job.files("inspector_records"):
            with job.open(file) as parquet, job.reading(file):
                paths.append(_spool(writer, pl.DataFrame(parquet.read()).drop("rank")))
    return paths


def _refuse_two_runs(request: Request, members: pl.DataFrame) -> None:
    twice = members.filter(pl.struct("comm", "comm_rank").is_duplicated())
    if twice.height:
        raise InputError(
            request.inputs[0].file.name,
            f"two processes claim rank {twice['comm_rank'][0]} of one communicator; "
            "give the logs of each run a job of their own",
        )


def _number_ranks(members: pl.DataFrame) -> tuple[pl.DataFrame, bool]:
    """Adds `rank`, and says whether it is the job's own: that in a communicator of everyone."""
    processes = members.select(_PROCESS).unique().sort(_PROCESS)
    worlds = (
        members.group_by("comm")
        .agg(pl.len(), pl.col("comm_size").max(), pl.col("records").sum())
        .filter(pl.col("len") == processes.height)
        .sort("comm_size", "records", "comm")
    )
    if worlds.height:
        world = members.filter(pl.col("comm") == worlds["comm"][-1])
        ranks = world.select(*_PROCESS, rank="comm_rank")
    else:
        ranks = processes.with_row_index("rank")
    return members.join(ranks.cast({"rank": pl.Int32}), on=_PROCESS), bool(worlds.height)


def _replace(writer: JobWriter, table: str, rows: duckdb.DuckDBPyRelation) -> None:
    writer.drop(table)
    for batch in rows.to_arrow_reader(_BATCH_ROWS):
        writer.append(table, batch)


def _write_topology(writer: JobWriter, members: pl.DataFrame) -> None:
    communicators = (
        members.group_by("comm")
        .agg(
            size=pl.col("comm_size").max(),
            ranks=pl.col("rank").sort_by("comm_rank"),
            dimension=pl.col("comm_name").max(),
        )
        .sort("comm")
    )
    dimensions = [
        described_dimension(ProcessGroup("", name or "")) or "other"
        for name in communicators["dimension"]
    ]
    for table, rows in (
        ("ranks", members.select("rank", "host").unique().sort("rank")),
        ("communicators", communicators.with_columns(dimension=pl.Series(dimensions))),
    ):
        writer.drop(table)
        writer.append(table, rows)
