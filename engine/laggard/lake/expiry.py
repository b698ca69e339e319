"""Deletes old raw data, or a whole job."""

from collections.abc import Collection

import msgspec

from laggard.lake import layout, manifest
from laggard.lake.commit import transaction
from laggard.lake.manifest import DamagedError, DataFile, Manifest
from laggard.lake.stores.base import Store
from laggard.lake.tables import TABLES
from laggard.lake.tables.job import OWN

# What a job is and what was concluded about it. Only removing the job deletes these.
_KEPT = ("ranks", "communicators", "steps", "redone_steps", "attempts", "stays", "told_hosts")
KEPT_TABLES = frozenset({"jobs", "findings", *_KEPT, *(OWN + name for name in _KEPT)}) & set(TABLES)


def plan(listing: Manifest, tables: Collection[str], before_ns: int) -> list[DataFile]:
    """The files of those tables whose job ended, or whose day ended, before that time."""
    files = [file for file in listing.files if file.table in tables]
    if listing.info is None:
        first_kept = layout.day_partition(before_ns // layout.DAY_NS)
        return [file for file in files if file.partition < first_kept]
    info = listing.info
    ended = (info.has_wall_clock and info.end_ns) or info.ingested_ns
    return files if ended < before_ns else []


def expire(store: Store, scope: str, tables: Collection[str], before_ns: int) -> list[DataFile]:
    """The revision stays, so that findings drawn from the raw data are not redone without it."""
    with transaction(store, scope) as change:
        old = plan(change.base, tables, before_ns)
        if old:
            gone = set(old)
            new = msgspec.structs.replace(
                change.base,
                files=tuple(file for file in change.base.files if file not in gone),
                expired=tuple(sorted({*change.base.expired, *(file.table for file in old)})),
            )
            change.commit(new, {}, retire=False)
        return old


def remove(store: Store, scope: str) -> None:
    """Commits an empty manifest, and so deletes every file, even if the manifest was damaged."""
    with transaction(store, scope, load=_whatever_is_there) as change:
        change.commit(Manifest(), {}, retire=False)
        for table in TABLES:
            for entry in store.entries(f"{layout.RETIRED}/{table}/{scope}"):
                store.delete(entry.key)
        # Where a stalled writer may still wake, the empty manifest is what stops its commit.
        if not store.locks_expire:
            store.delete(layout.manifest_key(scope))


def files_of(store: Store, scope: str) -> tuple[DataFile, ...]:
    return _whatever_is_there(store, scope)[0].files


def _whatever_is_there(store: Store, scope: str) -> tuple[Manifest, str | None]:
    try:
        return manifest.load(store, scope)
    except DamagedError:
        entries = [entry for table in TABLES for entry in store.entries(f"{table}/{scope}")]
        files = [DataFile(e.key, 0, e.size, "") for e in entries if e.key.endswith(".parquet")]
        found = store.get(layout.manifest_key(scope))
        return Manifest(files=tuple(files)), found.version if found else None
