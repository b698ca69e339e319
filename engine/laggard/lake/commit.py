"""How a change becomes visible, whole or not at all.

A writer records which files it will add and drop, publishes the new ones, replaces the manifest
(the commit point), takes the dropped ones away and deletes its record. Whoever finds a record left
behind takes away each file in it that the manifest does not list. That one rule rolls a crashed
commit back or forward, whichever side of the commit point it died on.
"""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from laggard.errors import LakeError
from laggard.lake import layout, manifest
from laggard.lake.manifest import DamagedError, DataKey, Manifest
from laggard.lake.stores.base import ConflictError, Store, is_out_of_space

# How long a replaced file stays readable for those who opened the job before.
RETIRED_FOR_S = 900
# By lake: when this process last deleted old retired files, which means listing them all.
_swept: dict[str, float] = {}


class _Record(msgspec.Struct):
    added: list[DataKey]
    dropped: list[DataKey]


@contextmanager
def as_lake_error(store: Store) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "; `laggard lake expire` and `laggard lake remove` free space"
        cause = f"{error.strerror or error}{remedy if is_out_of_space(error) else ''}"
        raise LakeError(f"the lake at {store.location}: {cause}") from None


def check_format(store: Store) -> bool:
    """Whether there is a lake here yet. Refuses one that this version cannot read."""
    found = store.get(layout.FORMAT_KEY)
    if found is None:
        return False
    try:
        version = int(msgspec.json.decode(found.content)["format_version"])
    except (ValueError, KeyError, TypeError, msgspec.DecodeError):
        raise DamagedError(
            f"{store.url(layout.FORMAT_KEY)}: damaged format file; run `laggard lake repair`"
        ) from None
    if version > layout.FORMAT_VERSION:
        raise LakeError(
            f"the lake at {store.location} has format {version}, from a newer version of Laggard; "
            f"this one reads format {layout.FORMAT_VERSION}. Upgrade Laggard to use it"
        )
    return True


def write_format(store: Store, replacing: str | None) -> None:
    content = msgspec.json.encode({"format_version": layout.FORMAT_VERSION})
    with suppress(ConflictError):
        store.put(layout.FORMAT_KEY, content + b"\n", replacing)


def prepare(store: Store) -> None:
    """Checks the format, and cleans up after dead writers if it can. Reading does not need that."""
    if not check_format(store):
        return
    pending = {entry.key.split("/")[1] for entry in store.entries(layout.PENDING)}
    for scope in pending | store.working_scopes():
        with suppress(OSError, LakeError), store.lock(scope, wait=False):
            recover(store, scope)


@dataclass(frozen=True)
class Transaction:
    """A locked scope, its manifest and a local folder that may be made to stage files in."""

    store: Store
    scope: str
    folder: Path
    base: Manifest
    version: str | None

    def commit(self, new: Manifest, staged: dict[str, Path], *, retire: bool = True) -> None:
        """Replaces the manifest. Without `retire`, dropped files are deleted at once."""
        store = self.store
        new = msgspec.structs.replace(new, commit=uuid.uuid4().hex)
        dropped = sorted(_keys(self.base) - _keys(new))
        record_key = f"{layout.PENDING}/{self.scope}/{new.commit}.json"
        try:
            store.put(record_key, msgspec.json.encode(_Record(list(staged), dropped)), None)
            store.publish(staged)
            store.put(layout.manifest_key(self.scope), manifest.encode(new), self.version)
        except BaseException:
            with suppress(OSError, LakeError):
                recover(store, self.scope)
            raise
        # The change stands. What cannot be tidied now is left to the next user of the lake.
        with suppress(OSError):
            if store.is_local:
                store.delete(layout.expiring_key(self.scope))
            _take_away(store, dropped, retire=retire)
            store.delete(record_key)
            if time.time() - _swept.get(store.location, 0) >= RETIRED_FOR_S / 10:
                _swept[store.location] = time.time()
                sweep_retired(store, RETIRED_FOR_S)


@contextmanager
def transaction(
    store: Store,
    scope: str,
    load: Callable[[Store, str], tuple[Manifest, str | None]] = manifest.load,
) -> Iterator[Transaction]:
    """Waits for the scope's lock, creating the lake if need be."""
    with as_lake_error(store):
        if not check_format(store):
            write_format(store, None)
        prepare(store)
        with store.lock(scope, wait=True) as folder:
            recover(store, scope)
            yield Transaction(store, scope, folder, *load(store, scope))


def recover(store: Store, scope: str) -> None:
    """Finishes or undoes the scope's interrupted commits. The caller holds its lock."""
    for entry in store.entries(f"{layout.PENDING}/{scope}"):
        found = store.get(entry.key)
        if found is None:
            continue
        try:
            record = msgspec.json.decode(found.content, type=_Record)
        except msgspec.DecodeError:
            raise DamagedError(
                f"{store.url(entry.key)}: damaged commit record; run `laggard lake repair`"
            ) from None
        try:
            live = _keys(_fenced_manifest(store, scope))
        except DamagedError:
            # Only the files can tell which side of the commit is still whole.
            whole = all(map(store.exists, record.dropped))
            live = set(record.dropped if whole else record.added)
        _take_away(store, set(record.added) - live, retire=False)
        _take_away(store, set(record.dropped) - live, retire=True)
        store.delete(entry.key)


def set_aside_damaged_records(store: Store, scope: str) -> list[str]:
    """Returns their keys. The files that they named are then strays, unless they were committed."""
    keys = []
    for entry in store.entries(f"{layout.PENDING}/{scope}"):
        try:
            if found := store.get(entry.key):
                msgspec.json.decode(found.content, type=_Record)
        except msgspec.DecodeError:
            store.move(entry.key, layout.set_aside_key(scope, entry.key))
            keys.append(entry.key)
    return keys


def sweep_retired(store: Store, older_than_s: float) -> None:
    old = [entry.key for entry in store.entries(layout.RETIRED) if entry.age >= older_than_s]
    store.map(store.delete, old)


def _fenced_manifest(store: Store, scope: str) -> Manifest:
    """The manifest, after making sure that a writer who only seemed dead can no longer commit."""
    current, version = manifest.load(store, scope)
    if store.locks_expire:
        same = msgspec.structs.replace(current, commit=uuid.uuid4().hex)
        store.put(layout.manifest_key(scope), manifest.encode(same), version)
    return current


def _take_away(store: Store, keys: Iterable[str], *, retire: bool) -> None:
    def retire_one(key: str) -> None:
        try:
            store.move(key, layout.retired_key(key))
        except OSError as error:
            if not is_out_of_space(error):
                raise
            store.delete(key)

    store.map(retire_one if retire else store.delete, keys)


def _keys(listing: Manifest) -> set[str]:
    return {file.key for file in listing.files}
