"""Small lakes made from literal rows."""

import hashlib
from pathlib import Path

import polars as pl

from laggard.lake.info import JobInfo

INFO = JobInfo(source="trace", world_size=2, ranks_seen=2, steps=1)


def rows(columns, *values):
    """`rows("rank step", (0, 1), (1, 1))`."""
    return pl.DataFrame(
        list(values), schema=columns.split(), orient="row", infer_schema_length=None
    )


def put(lake, job, info=INFO, **tables):
    """Adds rows to a job's tables in one commit."""
    with lake.write(job) as writer:
        writer.info = info
        for table, frame in tables.items():
            writer.append(table, frame)
    return lake.job(job)


def one_step(step, work_ns=10):
    return rows("rank step work_ns", (0, step, work_ns), (1, step, work_ns))


def replace_all(lake, job, value):
    """Makes both `steps` and `events` hold this value, so that a torn state would show."""
    with lake.write(job) as writer:
        writer.info = INFO
        for table in ("steps", "events"):
            writer.drop(table)
            writer.append(table, rows("rank step", (0, value), (1, value)))


def add_one(lake, job):
    """Read, change and write: two writers that overlap would lose a step."""
    with lake.write(job) as writer:
        writer.info = INFO
        taken = writer.previous.read("steps")["step"].max() + 1 if writer.previous else 0
        writer.append("steps", one_step(taken))


def contents(folder):
    """The digest of every file below a folder."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): hashlib.sha256(p.read_bytes()).hexdigest() for p in files}


def path_of(job, table):
    return Path(job.lake.store.url(job.files(table)[0].key))
