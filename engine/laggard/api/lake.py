"""Upkeep of the lake. Each function is safe to run beside readers and writers."""

import dataclasses
import difflib
import shlex
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import polars as pl

from laggard.api.targets import Location
from laggard.errors import LakeError, UsageError
from laggard.lake import DataFile, Lake, Snapshot, compaction, expiry, layout, manifest, repair
from laggard.lake.commit import RETIRED_FOR_S, as_lake_error, prepare, sweep_retired
from laggard.lake.tables import TABLES
from laggard.lake.verify import verify
from laggard.readers.durations import parse_duration
from laggard.result import Result


@dataclasses.dataclass(frozen=True)
class Verification(Result):
    files_checked: int
    # job, file and problem; no rows for a sound lake.
    problems: pl.DataFrame


@dataclasses.dataclass(frozen=True)
class Upkeep(Result):
    dry_run: bool
    # What is merged or deleted: job (null for the cluster), table, files, rows and bytes.
    changes: pl.DataFrame
    # Why some jobs were passed over.
    errors: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Repair(Result):
    dry_run: bool
    # job (null for the cluster), file, problem and outcome; no rows for a sound lake.
    problems: pl.DataFrame
    # What restores the lost rows: job, file, and the options to ingest it with.
    ingest_again: pl.DataFrame


def verify_lake(*, job: str | None = None, lake: Lake | Location | None = None) -> Verification:
    """Reads every file, and names those that are damaged, missing or in no manifest."""
    opened = _existing(lake)
    with as_lake_error(opened.store):
        checked, problems = verify(opened.store, _scopes(opened, job), whole_lake=job is None)
    return Verification(checked, _text_rows(problems, "job", "file", "problem"))


def repair_lake(
    *, job: str | None = None, dry_run: bool = False, lake: Lake | Location | None = None
) -> Repair:
    """Moves what is broken to `_set_aside/`, and lists the files that restore the lost rows."""
    opened = Lake.at(lake)
    store = opened.store
    problems: list[tuple[str | None, str, str, str]] = []
    again: dict[tuple[str | None, str, str], None] = {}
    with as_lake_error(store):
        if repair.repair_format(store, dry_run=dry_run):
            url = store.url(layout.FORMAT_KEY)
            problems.append((None, url, "damaged or missing", "it is written again"))
        else:
            _existing(opened)
        for scope in repair.all_scopes(store) if job is None else _scopes(opened, job):
            mending, owner = repair.repair(store, scope, dry_run=dry_run), layout.job_of(scope)
            problems += [(owner, store.url(key), why, end) for key, why, end in mending.problems]
            for source in mending.ingest_again:
                flags = source.flags if owner is None else shlex.quote(f"--job={owner}")
                again[owner, source.name, flags] = None
    return Repair(
        dry_run,
        _text_rows(problems, "job", "file", "problem", "outcome"),
        _text_rows(list(again), "job", "file", "options"),
    )


def compact_lake(
    *, job: str | None = None, dry_run: bool = False, lake: Lake | Location | None = None
) -> Upkeep:
    """Merges small files. Rows do not change, so stored diagnoses stay valid."""
    opened = _existing(lake)

    def compact(scope: str) -> list[DataFile]:
        listing = manifest.load(opened.store, scope)[0]
        runs = compaction.plan(Snapshot(opened, scope, listing), listing.files)
        if runs and not dry_run:
            runs = compaction.compact(opened, scope)
        return [file for run in runs for file in run]

    return _for_each(opened, _scopes(opened, job), compact, dry_run)


def expire_lake(
    older_than: str,
    *,
    tables: Sequence[str] = ("events",),
    job: str | None = None,
    dry_run: bool = False,
    lake: Lake | Location | None = None,
) -> Upkeep:
    """Deletes the raw data of jobs that ended over `older_than` ago, such as "30d"."""
    before_ns = time.time_ns() - parse_duration(older_than)
    for table in tables:
        if _known_table(table) in expiry.KEPT_TABLES:
            raise UsageError(f"{table} never expires; `laggard lake remove` deletes a whole job")
    opened = _existing(lake)

    def expire(scope: str) -> list[DataFile]:
        old = expiry.plan(manifest.load(opened.store, scope)[0], tables, before_ns)
        return expiry.expire(opened.store, scope, tables, before_ns) if old and not dry_run else old

    return _for_each(opened, _scopes(opened, job), expire, dry_run)


def remove_job(job: str, *, dry_run: bool = False, lake: Lake | Location | None = None) -> Upkeep:
    """Deletes a job and all its files, damaged or not."""
    opened = _existing(lake)

    def remove(scope: str) -> Sequence[DataFile]:
        files = expiry.files_of(opened.store, scope)
        if not dry_run:
            expiry.remove(opened.store, scope)
        return files

    return _for_each(opened, _scopes(opened, job), remove, dry_run)


def lake_files(
    table: str, *, job: str | None = None, lake: Lake | Location | None = None
) -> pl.DataFrame:
    """The committed files of a table: path, rows and bytes. Other tools can read exactly these."""
    _known_table(table)
    opened = _existing(lake)
    if job is None:
        files = [f for listing in opened.manifests().values() for f in listing.files]
    elif TABLES[table].partition == "job":
        files = opened.job(job).files(table)
    else:
        raise UsageError(f"{table} belongs to the cluster, so its files are not kept by job")
    rows = [(opened.store.url(f.key), f.rows, f.size) for f in files if f.table == table]
    schema = {"path": pl.String, "rows": pl.Int64, "bytes": pl.Int64}
    return pl.DataFrame(rows, schema=schema, orient="row")


def _text_rows(rows: Sequence[Sequence[str | None]], *columns: str) -> pl.DataFrame:
    return pl.DataFrame(rows, schema=dict.fromkeys(columns, pl.String), orient="row")


def _existing(lake: Lake | Location | None) -> Lake:
    opened = Lake.at(lake)
    if not opened.exists():
        raise LakeError(f"there is no lake at {opened.location}")
    return opened


def _known_table(table: str) -> str:
    if table not in TABLES:
        [nearest] = difflib.get_close_matches(table, TABLES, n=1, cutoff=0)
        raise UsageError(f"no table named {table!r}; did you mean {nearest}?")
    return table


def _scopes(lake: Lake, job: str | None) -> list[str]:
    with as_lake_error(lake.store):
        prepare(lake.store)
        if job is None:
            return manifest.scopes(lake.store)
    scope = layout.job_scope(job)
    with as_lake_error(lake.store):
        # A job that has lost its manifest can still be checked, repaired and removed.
        if not expiry.files_of(lake.store, scope):
            with suppress(manifest.DamagedError):
                lake.job(job)
    return [scope]


def _for_each(
    lake: Lake, scopes: list[str], act: Callable[[str], Iterable[DataFile]], dry_run: bool
) -> Upkeep:
    """One damaged job does not stop the others."""
    rows, errors = [], []
    with as_lake_error(lake.store):
        for scope in scopes:
            try:
                rows += [(layout.job_of(scope), f.table, f.rows, f.size) for f in act(scope)]
            except manifest.DamagedError as error:
                errors.append(str(error))
        if not dry_run:
            sweep_retired(lake.store, RETIRED_FOR_S)
    schema = {"job": pl.String, "table": pl.String, "rows": pl.Int64, "bytes": pl.Int64}
    changes = (
        pl.DataFrame(rows, schema=schema, orient="row")
        .group_by("job", "table")
        .agg(pl.len().cast(pl.Int64).alias("files"), pl.sum("rows", "bytes"))
    )
    return Upkeep(dry_run, changes.sort("job", "table"), tuple(errors))
