"""A lake in a folder, on a local or shared file system."""

import glob
import logging
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from laggard.lake import layout
from laggard.lake.stores.base import BusyError, Entry, Store, Versioned

_QUIET_WAIT_S = 5


class LocalStore(Store):
    """File locks die with their process, so locks alone order commits and no version is needed."""

    locks_expire = False
    is_local = True

    def __init__(self, folder: str) -> None:
        self._root = Path(folder).expanduser().absolute()
        self.location = str(self._root)

    def get(self, key: str) -> Versioned | None:
        try:
            return Versioned((self._root / key).read_bytes(), "")
        except FileNotFoundError:
            return None

    def put(self, key: str, content: bytes, replacing: str | None) -> None:
        draft = self._root / layout.STAGING / _draft_name(key)
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            self.publish({key: draft})
        finally:
            draft.unlink(missing_ok=True)

    def mark(self, key: str) -> None:
        (self._root / key).touch()

    def entries(self, folder: str) -> list[Entry]:
        entries = []
        now = time.time()
        for child in self._children(folder):
            key = f"{folder}/{child.name}"
            with suppress(FileNotFoundError):
                if child.is_dir():
                    entries += self.entries(key)
                else:
                    status = child.stat()
                    entries.append(Entry(key, status.st_size, now - status.st_ctime))
        return entries

    def exists(self, key: str) -> bool:
        return (self._root / key).exists()

    def open(self, key: str) -> Any:
        return pa.OSFile(os.fsencode(self._root / key))

    def publish(self, files: dict[str, Path]) -> None:
        # All the slow work comes before or after the renames, which stock readers can see.
        for path in files.values():
            _sync(path)
        for key, path in files.items():
            self._rename(path, key)
        for folder in {folder for key in files for folder in Path(key).parents}:
            with suppress(OSError):  # Some file systems cannot sync a folder.
                _sync(self._root / folder)

    def move(self, key: str, to: str) -> None:
        if self.exists(key):
            self._rename(self._root / key, to)
            self._prune(key)

    def delete(self, key: str) -> None:
        (self._root / key).unlink(missing_ok=True)
        self._prune(key)

    @contextmanager
    def lock(self, scope: str, *, wait: bool) -> Iterator[Path]:
        import filelock  # Slow to import, and readers rarely need it.

        (self._root / layout.LOCKS).mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._root / layout.LOCKS / f"{scope}.lock")
        try:
            lock.acquire(timeout=_QUIET_WAIT_S if wait else 0, poll_interval=0.02)
        except filelock.Timeout:
            if not wait:
                raise BusyError(f"{scope} is being written") from None
            logging.getLogger("laggard").warning("waiting for another writer of %s", scope)
            lock.acquire()
        folder = self._root / layout.STAGING / scope
        try:
            shutil.rmtree(folder, ignore_errors=True)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            lock.release()

    def working_scopes(self) -> set[str]:
        return {child.name for child in self._children(layout.STAGING) if child.is_dir()}

    def attach(self, connection: Any) -> None:
        """DuckDB reads local files by itself."""

    def sql_path(self, key: str) -> str:
        return f"{glob.escape(self.location)}/{key}"

    def _children(self, folder: str) -> Iterator[os.DirEntry[str]]:
        with suppress(FileNotFoundError), os.scandir(self._root / folder) as children:
            yield from children

    def _rename(self, path: Path, key: str) -> None:
        target = self._root / key
        while True:
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)
                return
            except FileNotFoundError:
                # Another writer may prune the new folder while it is still empty.
                if not path.exists() or not self._root.exists():
                    raise

    def _prune(self, key: str) -> None:
        """Removes the folders that a file leaves empty."""
        with suppress(OSError):
            for folder in Path(key).parents[:-1]:
                (self._root / folder).rmdir()


def _draft_name(key: str) -> str:
    """A scope's drafts go in its working folder, which is cleared after a crash."""
    folder, _, name = key.partition("/")
    draft = f"{uuid.uuid4().hex}.draft"
    if key == layout.FORMAT_KEY:
        # No lock covers this draft, so it must stay out of the folders that a lock's holder clears.
        return draft
    scope = name.removesuffix(".json") if folder == layout.MANIFESTS else name.partition("/")[0]
    return f"{scope}/{draft}"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
