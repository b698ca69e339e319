"""Sets aside what is broken, so that the rest works and the sources can be ingested again.

Nothing is deleted. Files are moved before the manifest is replaced, so a repair that is interrupted
leaves only missing files, and the next one finishes the work.
"""

import logging
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from laggard.lake import commit, encoding, layout, manifest
from laggard.lake.commit import Transaction, transaction
from laggard.lake.expiry import KEPT_TABLES, whatever_is_there
from laggard.lake.info import Source
from laggard.lake.manifest import DamagedError, DataFile, Manifest
from laggard.lake.snapshot import jobs_frame
from laggard.lake.stores.base import Store, StoreError
from laggard.lake.tables import TABLES
from laggard.lake.verify import fault_of

# These are made from what the lake already holds.
_DERIVED_TABLES = frozenset({"jobs", "findings"})


@dataclass
class Mending:
    """What is wrong with one scope, and what becomes of it."""

    # The manifest that it is left with.
    sound: Manifest
    # Each broken file's key, its problem, and what that costs.
    problems: list[tuple[str, str, str]] = field(default_factory=list)
    set_aside: list[str] = field(default_factory=list)
    ingest_again: list[Source] = field(default_factory=list)


def repair(
    store: Store, scope: str, suspects: Iterable[DataFile] | None = None, *, dry_run: bool = False
) -> Mending:
    """Checks and mends one scope. With `suspects`, its other listed files are taken to be sound."""
    # Reading every file takes long, and writers need not wait for it.
    base = whatever_is_there(store, scope)[0]
    broken = faults(store, base.files if suspects is None else suspects)
    if dry_run:
        return _plan(store, scope, base, broken, writing=_is_being_written(store, scope))
    records = commit.set_aside_damaged_records(store, scope)
    with transaction(store, scope, load=whatever_is_there) as change:
        broken = faults(store, broken.keys() & set(change.base.files))
        mending = _plan(store, scope, change.base, broken, writing=False)
        if mending.problems:
            _carry_out(change, mending)
    mending.problems += [(key, "damaged commit record", "nothing is lost") for key in records]
    return mending


def rebuild_cluster_manifest(store: Store) -> None:
    """Does nothing unless it is damaged or lost. A write without it would orphan every file."""
    with commit.as_lake_error(store):
        with suppress(DamagedError):
            listed = manifest.load(store, layout.CLUSTER)[0].revision
            if listed or not manifest.files_on_disk(store, layout.CLUSTER):
                return
        tell(store, repair(store, layout.CLUSTER, ()))


def repair_format(store: Store, *, dry_run: bool) -> bool:
    """Whether the format file was damaged or lost. There has been only one format."""
    with suppress(DamagedError):
        if commit.check_format(store) or not manifest.scopes(store):
            return False
    if not dry_run:
        found = store.get(layout.FORMAT_KEY)
        commit.write_format(store, found.version if found else None)
    return True


def all_scopes(store: Store) -> list[str]:
    """Those that have a manifest, a file or a commit record."""
    keys = (entry.key for table in TABLES for entry in store.entries(table))
    with_files = {layout.scope_of(key) for key in keys if key.count("/") >= 2}
    pending = {entry.key.split("/")[1] for entry in store.entries(layout.PENDING)}
    return sorted({*manifest.scopes(store), *with_files, *pending})


def faults(store: Store, files: Iterable[DataFile]) -> dict[DataFile, str]:
    files = list(files)
    found = store.map(lambda file: fault_of(store, file), files)
    return {file: fault for file, fault in zip(files, found, strict=True) if fault}


def tell(store: Store, mending: Mending) -> None:
    """Warns of a repair that the user did not ask for."""
    for key, problem, outcome in mending.problems:
        logging.getLogger("laggard").warning("%s: %s; %s", store.url(key), problem, outcome)


def _is_being_written(store: Store, scope: str) -> bool:
    return bool(store.entries(f"{layout.PENDING}/{scope}"))


def _plan(
    store: Store, scope: str, base: Manifest, broken: dict[DataFile, str], *, writing: bool
) -> Mending:
    if not base.revision:
        return Mending(base) if writing else _plan_without_manifest(store, scope, base.files)
    mending = _plan_cluster(base, broken) if base.info is None else _plan_job(base, broken)
    listed = {file.key for file in base.files}
    for file in () if writing else manifest.files_on_disk(store, scope):
        if file.key not in listed:
            mending.problems.append((file.key, "in no manifest", "it is set aside"))
            mending.set_aside.append(file.key)
    return mending


def _plan_cluster(base: Manifest, broken: dict[DataFile, str]) -> Mending:
    problems = [(file.key, fault, _cluster_loss(file)) for file, fault in broken.items()]
    sound = msgspec.structs.replace(manifest.without(base, broken), expired=base.expired)
    return Mending(sound, problems, _keys(broken), manifest.sources_of(base, broken))


def _cluster_loss(file: DataFile) -> str:
    day = file.partition.removeprefix("day=")
    if file.table == "node_actions":
        return f"record the repairs, quarantines and releases of {day} again"
    return f"some {file.table} rows of {day} are lost until they are ingested or pulled again"


def _plan_job(base: Manifest, broken: dict[DataFile, str]) -> Mending:
    tables = {file.table for file in broken}
    if tables & KEPT_TABLES - _DERIVED_TABLES:
        outcome = "the whole job is set aside"
        if any(file.table == "told_hosts" for file in base.files):
            outcome += "; give its --hosts again when you ingest it"
        problems = [(file.key, fault, outcome) for file, fault in broken.items()]
        return Mending(Manifest(), problems, _keys(base.files), list(base.sources))
    # An analysis could take part of a table for all of it, so the rest of the table goes too.
    gone, lost = [file for file in base.files if file.table in tables], tables - _DERIVED_TABLES
    notes = dict(base.notes)
    if "findings" in tables and not (lost or base.expired):
        notes.pop("diagnosis", None)
    sound = msgspec.structs.replace(
        manifest.without(base, gone), expired=tuple(sorted({*base.expired, *lost})), notes=notes
    )
    outcomes = {table: f"the job stays, without its {table}" for table in lost}
    problems = [
        (file.key, fault, outcomes.get(file.table, "it is made again from the job's other data"))
        for file, fault in broken.items()
    ]
    return Mending(sound, problems, _keys(gone), list(base.sources) if lost else [])


def _plan_without_manifest(store: Store, scope: str, found: tuple[DataFile, ...]) -> Mending:
    key = layout.manifest_key(scope)
    problem = "damaged manifest" if store.exists(key) else "missing manifest"
    with suppress(DamagedError):
        # A removed job may leave an empty manifest.
        if not manifest.load(store, scope)[0].revision and not found:
            return Mending(Manifest())
    if scope != layout.CLUSTER:
        outcome = "the whole job is set aside; ingest its files again"
        return Mending(Manifest(), [(key, problem, outcome)], _keys(found))
    described = store.map(lambda file: _described(store, file), found)
    unreadable = [file for file, entry in zip(found, described, strict=True) if entry is None]
    return Mending(
        Manifest(revision=uuid.uuid4().hex, files=tuple(filter(None, described))),
        [
            (key, problem, "it is rebuilt from the files that are there"),
            *((file.key, "unreadable", _cluster_loss(file)) for file in unreadable),
        ],
        _keys(unreadable),
    )


def _described(store: Store, file: DataFile) -> DataFile | None:
    """Its manifest entry, if it is one of the table's files and every page of it is sound."""
    try:
        msgspec.convert(file.key, manifest.DataKey)
        with store.open(file.key) as content:
            parquet = pq.ParquetFile(content, page_checksum_verification=True)
            for group in range(parquet.num_row_groups):
                parquet.read_row_group(group)
            content.seek(0)
            return encoding.describe_content(content, file.key, len(parquet.schema_arrow))
    except (OSError, ValueError, pa.ArrowException, msgspec.ValidationError) as error:
        if isinstance(error, StoreError | MemoryError) or getattr(error, "errno", None):
            raise
        return None


def _carry_out(change: Transaction, mending: Mending) -> None:
    store, scope, new = change.store, change.scope, mending.sound
    if old := store.get(layout.manifest_key(scope)):
        # It is the only list of the job's sources.
        store.put(layout.set_aside_key(scope, f"manifest-{uuid.uuid4().hex}"), old.content, None)
    store.map(lambda key: store.move(key, layout.set_aside_key(scope, key)), mending.set_aside)
    staged: dict[str, Path] = {}
    if new.info and not any(file.table == "jobs" for file in new.files):
        change.folder.mkdir(parents=True, exist_ok=True)
        series = encoding.FileSeries(TABLES["jobs"], change.folder)
        row = jobs_frame({layout.job_of(scope) or "": new.info})
        series.write(encoding.conform(TABLES["jobs"], row))
        series.close()
        file = encoding.describe(series.paths[0], TABLES["jobs"], scope)
        new = msgspec.structs.replace(new, files=(*new.files, file))
        staged[file.key] = series.paths[0]
    # The files that it drops have been moved already, and strays' names may be anything.
    replace(change, base=new).commit(new, staged)
    if not new.revision and not store.locks_expire:
        store.delete(layout.manifest_key(scope))


def _keys(files: Iterable[DataFile]) -> list[str]:
    return [file.key for file in files]
