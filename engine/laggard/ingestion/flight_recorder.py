"""Flight recorder dumps, from files to the lake. A rank's newer dump replaces its older one."""

from pathlib import Path

import polars as pl

from laggard.errors import InputError
from laggard.ingestion.request import Input, Request
from laggard.lake import JobWriter, StoredJob
from laggard.lake.info import JobInfo
from laggard.lake.snapshot import frame_schema
from laggard.readers.base import Family, ReadContext
from laggard.readers.spans import ProcessGroup
from laggard.readers.traces.flight_recorder import FlightDump
from laggard.timeline.topology import described_dimension

_TABLES = ("flight_records", "flight_status")
_DEFAULT_GROUP = "0"
_TWO_HANGS = "these seem to be dumps of two jobs, so diagnose each one's dumps apart"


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
    added: set[int] = set()
    for item, dump in zip(request.inputs, request.map(_read, request.inputs), strict=True):
        request.advance(item.source.size)
        newest = dump.records.select(pl.col("created_ns").max()).item()
        # A dump with no entry has no date, so only a later ingest shows it to be the newer.
        if dump.rank in added and (newest is None) != (latest[dump.rank] is None):
            raise InputError(item.file.name, f"rank {dump.rank} has another dump; {_TWO_HANGS}")
        if dump.rank in latest:
            warnings.append(f"rank {dump.rank} has several dumps; only its latest is used")
            if newest is not None and newest < (latest[dump.rank] or 0):
                continue
        latest[dump.rank] = newest
        added.add(dump.rank)
        names = {
            group.name: communicators.add(group, dump.rank, item.file.name) for group in dump.groups
        }
        for table, rows in zip(_TABLES, (dump.records, dump.status), strict=True):
            rows = rows.with_columns(pl.col("comm").replace(names), rank=dump.rank)
            rows.write_ipc(_spool(writer, table, dump.rank))
    for table in _TABLES:
        _drop_ranks(writer, table, added)
        for rank in sorted(added):
            writer.append(table, pl.read_ipc(_spool(writer, table, rank).read_bytes()))
    _describe_job(writer, communicators, latest, warnings)


def _read(item: Input) -> FlightDump:
    [dump] = item.reader.read(item.file, ReadContext())
    assert isinstance(dump, FlightDump)
    return dump


def _spool(writer: JobWriter, table: str, rank: int) -> Path:
    return writer.scratch / f"{table}-{rank}.arrow"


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
