"""Flight recorder dumps, from files to the lake. A rank's newer dump replaces its older one."""

import itertools
import uuid
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

from laggard.errors import InputError
from laggard.ingestion.batches import read_in_batches
from laggard.ingestion.request import Input, Request
from laggard.lake import JobWriter, StoredJob
from laggard.lake.info import JobInfo
from laggard.lake.snapshot import frame_schema
from laggard.readers.base import Family
from laggard.readers.spans import ProcessGroup
from laggard.readers.traces.flight_recorder import FlightDump, read_flight_dumps
from laggard.timeline.topology import described_dimension

_TABLES = ("flight_records", "flight_status")
_FILES_PER_PROCESS = 1024
_DEFAULT_GROUP = "0"
_TWO_HANGS = "these seem to be dumps of two jobs; diagnose each job's dumps separately"


class _Communicators:
    """The job's groups by name. One name can stand for several groups after a split."""

    def __init__(self, previous: StoredJob | None) -> None:
        self.groups: dict[str, ProcessGroup] = {}
        self.dimensions: dict[str, str] = {}
        # For groups whose members no dump lists: the ranks seen to use them.
        self.users: dict[str, set[int]] = {}
        rows = previous.read("communicators").iter_rows() if previous else ()
        for name, dimension, size, ranks in rows:
            self.groups[name] = ProcessGroup(name, ranks=tuple(ranks) if size else ())
            self.dimensions[name] = dimension
            self.users[name] = set() if size else set(ranks)

    def add(self, group: ProcessGroup, rank: int, file: str) -> str:
        name = group.name
        known = self.groups.get(name)
        if known and known.ranks and group.ranks and known.ranks != group.ranks:
            if not set(known.ranks).isdisjoint(group.ranks):
                raise InputError(file, f"other dumps give group {name} other members; {_TWO_HANGS}")
            name = f"{name}@{group.ranks[0]}-{group.ranks[-1]}"
        if name not in self.groups or group.ranks:
            self.groups[name] = group
            self.dimensions[name] = described_dimension(group) or "other"
        self.users.setdefault(name, set()).add(rank)
        return name

    def frame(self, seen: list[int]) -> pl.DataFrame:
        rows = [
            (
                name,
                self.dimensions[name],
                len(group.ranks) or None,
                list(group.ranks) or (seen if name == _DEFAULT_GROUP else sorted(self.users[name])),
            )
            for name, group in sorted(self.groups.items())
        ]
        return pl.DataFrame(rows, frame_schema("communicators"), orient="row")


def ingest(request: Request, writer: JobWriter) -> None:
    previous = writer.previous
    warnings = list(previous.info.warnings) if previous else []
    communicators = _Communicators(previous)
    latest = _latest_entries(previous)
    # For each rank, the number of the dump that stands.
    added: dict[int, int] = {}
    numbers = itertools.count()

    def accept(item: Input, dump: FlightDump) -> bool:
        request.advance(item.source.size)
        newest = dump.newest_ns
        # A dump with no entry has no date, so only a later ingest shows it to be the newer.
        if dump.rank in added and (newest is None) != (latest[dump.rank] is None):
            raise InputError(item.file.name, f"rank {dump.rank} has another dump; {_TWO_HANGS}")
        if dump.rank in latest:
            warnings.append(f"rank {dump.rank} has several dumps; only its latest is used")
            if newest is not None and newest < (latest[dump.rank] or 0):
                return False
        latest[dump.rank] = newest
        return True

    spooled: dict[str, list[Path]] = {table: [] for table in _TABLES}
    for items, dumps in read_in_batches(_read, request.inputs, request.map, _FILES_PER_PROCESS):
        taken: dict[int, tuple[pl.DataFrame, ...]] = {}
        for item, dump in zip(items, dumps, strict=True):
            if accept(item, dump):
                added[dump.rank] = next(numbers)
                taken[added[dump.rank]] = _in_job_names(dump, communicators, item.file.name)
        for table, frames in zip(_TABLES, zip(*taken.values(), strict=True), strict=False):
            spooled[table].append(_spool(writer, list(taken), frames))
    stands = pl.col("dump").is_in(pl.Series(list(added.values()), dtype=pl.Int64).implode())
    for table, paths in spooled.items():
        _drop_ranks(writer, table, set(added))
        for path in paths:
            writer.append(table, pl.read_ipc(path.read_bytes()).filter(stands).drop("dump"))
    _describe_job(writer, communicators, latest, warnings)


def _read(items: list[Input]) -> list[FlightDump]:
    return read_flight_dumps([item.file for item in items])


def _in_job_names(
    dump: FlightDump, communicators: _Communicators, file: str
) -> tuple[pl.DataFrame, ...]:
    names = {group.name: communicators.add(group, dump.rank, file) for group in dump.groups}
    if all(own == name for own, name in names.items()):
        return dump.records, dump.status
    return tuple(
        rows.with_columns(rows["comm"].replace(names)) for rows in (dump.records, dump.status)
    )


def _spool(writer: JobWriter, numbers: list[int], frames: Sequence[pl.DataFrame]) -> Path:
    path = writer.scratch / f"{uuid.uuid4().hex}.arrow"
    dump = np.repeat(numbers, [rows.height for rows in frames])
    pl.concat(frames, rechunk=True).with_columns(dump=dump).write_ipc(path)
    return path


def _latest_entries(job: StoredJob | None) -> dict[int, int | None]:
    """For each rank that the job holds, when its last operation was queued."""
    if job is None:
        return {}
    query = (
        "SELECT rank, max(created_ns) FROM ranks LEFT JOIN flight_records USING (rank) GROUP BY 1"
    )
    return dict(job.sql(query).iter_rows())


def _drop_ranks(writer: JobWriter, table: str, ranks: set[int]) -> None:
    job = writer.previous
    if job and ranks.intersection(job.read("ranks")["rank"]):
        for file in job.files(table):
            with job.open(file) as parquet, job.reading(file):
                rows = pl.DataFrame(parquet.read())
            writer.append(table, rows.filter(~pl.col("rank").is_in(list(ranks))))
        writer.drop(table)


def _describe_job(
    writer: JobWriter,
    communicators: _Communicators,
    latest: dict[int, int | None],
    warnings: list[str],
) -> None:
    seen = sorted(latest)
    ranks = pl.DataFrame({"rank": seen}, {"rank": pl.Int32})
    if writer.previous:
        ranks = ranks.join(writer.previous.read("ranks"), on="rank", how="left").sort("rank")
    groups = communicators.frame(seen)
    for table, rows in (("ranks", ranks), ("communicators", groups)):
        writer.drop(table)
        writer.append(table, rows)
    world_size = 1 + max([*seen, *groups["ranks"].list.max().drop_nulls()])
    writer.info = JobInfo(
        source=Family.FLIGHT_RECORDER.value,
        world_size=world_size,
        ranks_seen=len(seen),
        steps=0,
        end_ns=max(filter(None, latest.values()), default=None),
        missing_ranks=tuple(rank for rank in range(world_size) if rank not in latest),
        warnings=tuple(dict.fromkeys(warnings)),
    )
