"""Puts telemetry, scheduler records and cluster logs in the lake."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from typing import cast

import polars as pl

from laggard.errors import InputError
from laggard.ingestion.request import Input, Request
from laggard.ingestion.telemetry.reading import contents
from laggard.ingestion.telemetry.records import Records
from laggard.ingestion.telemetry.samples import Samples
from laggard.lake import StoredJob, Writer
from laggard.lake.snapshot import frame_schema
from laggard.readers.base import ReadContext, ReadOptions
from laggard.readers.files import InputFile
from laggard.readers.telemetry.batch import LAST_SECOND, SECOND_NS, Batch
from laggard.readers.telemetry.moments import parse_moment

# A recording that starts before 2001 counts from some zero other than the epoch.
_WALL_CLOCK_NS = 10**18
_LAST_NS = LAST_SECOND * SECOND_NS


def ingest(
    request: Request, writer: Writer, job: str | None = None, stored: StoredJob | None = None
) -> list[str]:
    """Returns the warnings. `stored` is the job named by `job`, if the lake holds it."""
    store = ClusterStore(writer)
    files_by_warning: dict[str, list[str]] = defaultdict(list)
    refusals, read, flags = [], {}, _flags(job, request.options)
    for one, context, batches in contents(request.inputs, request.options):
        try:
            spans = _store(one, batches, _Origin(one.file, context, job, stored), context, store)
            read[one.source.digest] = replace(one.source, spans=spans, flags=flags)
        except InputError as error:
            # One unusable file must not cost the user the rest, nor count as ingested.
            refusals.append(error)
            context.warnings = [f"{error}; the file was passed over"]
            writer.sources = [source for source in writer.sources if source != one.source]
        for warning in dict.fromkeys(context.warnings):
            files_by_warning[warning.removeprefix(f"{one.file.name}: ")].append(one.file.name)
        request.advance(one.source.size)
    if refusals and len(refusals) == len(request.inputs):
        raise refusals[0]
    writer.sources = [read.get(source.digest, source) for source in writer.sources]
    return [_once(warning, files) for warning, files in files_by_warning.items()] + store.finish()


def _store(
    one: Input,
    batches: Iterable[Batch],
    origin: "_Origin",
    context: ReadContext,
    store: "ClusterStore",
) -> tuple[tuple[str, int, int], ...]:
    """Returns each table that the file gave rows to, with their first and last time."""
    times: dict[str, list[int]] = defaultdict(list)
    for batch in batches:
        if batch.rows.height and (dated := origin.completed(batch)).rows.height:
            store.add(dated)
            times[batch.table] += _span(dated.rows)
    if not times:
        context.warn(one.file, f"nothing to store was found in this {one.reader.name}")
    return tuple((table, min(own), max(own)) for table, own in times.items())


def _span(rows: pl.DataFrame) -> tuple[int, int]:
    return cast(int, rows["time_ns"].min()), cast(int, rows["time_ns"].max())


def _flags(job: str | None, options: ReadOptions) -> str:
    """The command-line options that read the files in the same way again."""
    given = {"job": job, **vars(options), "columns": ",".join(options.columns)}
    return shlex.join(f"--{k.replace('_', '-')}={value}" for k, value in given.items() if value)


class ClusterStore:
    """Takes dated batches, and writes what the lake does not hold yet."""

    def __init__(self, writer: Writer) -> None:
        self._samples = Samples(writer)
        self._records = Records(writer)

    def add(self, batch: Batch) -> None:
        if batch.table == "telemetry":
            self._samples.add(batch.rows)
        else:
            self._records.add(batch.table, batch.rows)

    def finish(self) -> list[str]:
        self._records.finish()
        return self._samples.finish()


class _Origin:
    """Supplies the time, host and job that a file does not give, and says what it assumed."""

    def __init__(
        self, file: InputFile, context: ReadContext, job: str | None, stored: StoredJob | None
    ) -> None:
        self._file, self._context, self._job, self._stored = file, context, job, stored

    def completed(self, batch: Batch) -> Batch:
        rows = batch.rows
        if "time_ns" not in rows or rows["time_ns"].has_nulls():
            rows = self._dated(batch)
        if rows["time_ns"].dtype != pl.Int64:
            rows = rows.cast({"time_ns": pl.Int64})
        if (span := _span(rows))[0] < 0 or span[1] > _LAST_NS:
            self._warn("rows dated before 1970 or after 2200 were skipped")
            rows = rows.filter(pl.col("time_ns").is_between(0, _LAST_NS))
        if rows.height and ("host" not in rows or rows["host"].has_nulls()) and _needs_host(batch):
            host = pl.col("host").cast(pl.String) if "host" in rows else pl.lit(None, pl.String)
            rows = rows.with_columns(host=host.fill_null(pl.lit(self._host, pl.String)))
        if "job" in frame_schema(batch.table):
            rows = rows.with_columns(job=pl.lit(self._job, pl.String))
        if "time_assumed" in frame_schema(batch.table) and "time_assumed" not in rows:
            rows = rows.with_columns(time_assumed=False)
        return Batch(batch.table, rows)

    def _dated(self, batch: Batch) -> pl.DataFrame:
        rows, (moment, origin) = batch.rows, self._moment
        if origin and batch.table in ("telemetry", "cluster_events"):
            self._warn(
                f"records that carry no time were dated {_text(moment)}, {origin}; see --at "
                "to give another time"
            )
        time_ns = (pl.col("time_ns") if "time_ns" in rows else pl.lit(None)).cast(pl.Int64)
        guess = pl.lit(max(moment, 0), pl.Int64)
        if "age_ns" in rows:
            guess = (moment - pl.col("age_ns").cast(pl.Int64).fill_null(0)).clip(0)
        columns = {"time_ns": time_ns.fill_null(guess)}
        if "time_assumed" in frame_schema(batch.table):
            before = pl.col("time_assumed") if "time_assumed" in rows else pl.lit(False)
            columns["time_assumed"] = before | (time_ns.is_null() & bool(origin))
        return rows.with_columns(**columns)

    @cached_property
    def _moment(self) -> tuple[int, str | None]:
        """When the file's last reading was taken, and where that came from if it is a guess."""
        options = self._context.options
        if options.at is not None:
            moment, notes = parse_moment(options.at, "--at", options)
            for note in notes:
                self._warn(note)
            return moment, None
        name = self._file.name.rpartition("/")[2]
        if in_name := re.search(r"(?<![0-9a-zA-Z])(1[5-9]|2[01])[0-9]{8}(?![0-9a-zA-Z])", name):
            return int(in_name[0]) * SECOND_NS, None
        saved = self._file.path.stat().st_mtime_ns
        info = self._stored.info if self._stored else None
        if info and info.start_ns and info.end_ns and info.start_ns > _WALL_CLOCK_NS:  # noqa: SIM102
            if not info.start_ns <= saved <= info.end_ns:
                return info.end_ns, f"the end of job {self._job}"
        return saved, "when the file was saved"

    @cached_property
    def _host(self) -> str | None:
        if self._context.options.host:
            return self._context.options.host
        if self._stored and not self._stored.info.missing_ranks:
            hosts = self._stored.read("ranks", ["host"])["host"].unique()
            if len(hosts) == 1 and hosts[0] is not None:
                self._warn(
                    f"names no host, and was put on {hosts[0]}, where job {self._job} ran; "
                    "use --host if it is from another"
                )
                return str(hosts[0])
        self._warn("names no host, so it cannot explain a finding; ingest it with --host")
        return None

    def _warn(self, message: str) -> None:
        self._context.warn(self._file, message)


def _needs_host(batch: Batch) -> bool:
    """Allocations have several hosts, and many Kubernetes events concern none."""
    if batch.table == "cluster_events":
        return bool(batch.rows["source"][0] != "kubernetes")
    return batch.table != "allocations"


def _text(time_ns: int) -> str:
    return datetime.fromtimestamp(time_ns // SECOND_NS, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _once(warning: str, files: list[str]) -> str:
    others = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
    return f"{files[0]}{others}: {warning}"
