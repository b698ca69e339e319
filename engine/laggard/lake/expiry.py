"""Deletes old raw data, or a whole job, even on a full disk."""

from collections.abc import Collection, Iterable
from contextlib import suppress

from laggard.lake import layout, manifest
from laggard.lake.commit import Transaction, sweep_retired, transaction
from laggard.lake.manifest import DamagedError, DataFile, Manifest
from laggard.lake.stores.base import Store, is_out_of_space
from laggard.lake.tables import TABLES
from laggard.lake.tables.job import OWN

# The tables that identify a job and hold its findings. Only removing the job deletes these.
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
        if old and not _committed(change, manifest.without(change.base, old)):
            _expire_without_space(change, old)
        return old


def _expire_without_space(change: Transaction, old: list[DataFile]) -> None:
    """Deletes first and commits after. In between, a mark says that the files are not lost."""
    store, marked = change.store, False
    sweep_retired(store, 0)
    for file in old:
        # If even an empty file cannot be made, deleting a file makes room for one.
        marked = marked or _marked(change)
        store.delete(file.key)
    new = manifest.without(change.base, old)
    if marked or _marked(change):
        # Whatever filled the disk may take the space again. The next commit will record the change.
        _committed(change, new)
    else:
        change.commit(new, {}, retire=False)


def _marked(change: Transaction) -> bool:
    with suppress(OSError):
        change.store.mark(layout.expiring_key(change.scope))
        return True
    return False


def _committed(change: Transaction, new: Manifest) -> bool:
    """False if the disk has no room for the commit."""
    try:
        change.commit(new, {}, retire=False)
    except OSError as error:
        if not (change.store.is_local and is_out_of_space(error)):
            raise
        return False
    return True


def remove(store: Store, scope: str) -> None:
    """Commits an empty manifest, and so deletes every file, even if the manifest was damaged."""
    with transaction(store, scope, load=whatever_is_there) as change:
        if not _committed(change, Manifest()):
            sweep_retired(store, 0)
        # Where a stalled writer may still wake, the empty manifest is what stops its commit.
        # Elsewhere, deleting the manifest is a commit that needs no space.
        if not store.locks_expire:
            store.delete(layout.manifest_key(scope))
            store.delete(layout.expiring_key(scope))
        store.map(store.delete, list(_left_behind(store, scope)))


def _left_behind(store: Store, scope: str) -> Iterable[str]:
    yield from (file.key for file in manifest.files_on_disk(store, scope))
    retired = (f"{layout.RETIRED}/{table}/{scope}" for table in TABLES)
    for folder in (*retired, f"{layout.SET_ASIDE}/{scope}"):
        yield from (entry.key for entry in store.entries(folder))


def files_of(store: Store, scope: str) -> tuple[DataFile, ...]:
    return whatever_is_there(store, scope)[0].files


def whatever_is_there(store: Store, scope: str) -> tuple[Manifest, str | None]:
    """As `manifest.load`. Without a sound manifest, it lists the files and has no revision."""
    with suppress(DamagedError):
        listing, version = manifest.load(store, scope)
        if listing.revision:
            return listing, version
    found = store.get(layout.manifest_key(scope))
    return Manifest(files=manifest.files_on_disk(store, scope)), found.version if found else None
