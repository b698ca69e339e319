"""What a lake needs from the place that keeps it."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from laggard.errors import LakeError

T = TypeVar("T")


class Versioned(NamedTuple):
    content: bytes
    version: str


class Entry(NamedTuple):
    key: str
    size: int
    # Seconds since it got this key.
    age: float


def is_out_of_space(error: BaseException) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class StoreError(OSError):
    """A remote store cannot be reached, or refuses."""


class ConflictError(LakeError):
    """A conditional write lost to another writer."""


class BusyError(LakeError):
    """Another writer holds the lock."""


class Store(ABC):
    """Failures are raised as OSError, and a missing file as FileNotFoundError."""

    location: str
    # Whether a writer can lose its lock and yet live on to attempt its commit.
    locks_expire: bool
    # Whether reading a file through is cheap.
    is_local: bool

    def url(self, key: str) -> str:
        """The name by which users and their tools know a file."""
        return f"{self.location}/{key}"

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Runs many small operations, at once where that pays."""
        return [function(item) for item in items]

    def mark(self, key: str) -> None:
        """Creates an empty file. In a folder, that needs no free space."""
        self.put(key, b"", None)

    @abstractmethod
    def get(self, key: str) -> Versioned | None: ...

    @abstractmethod
    def put(self, key: str, content: bytes, replacing: str | None) -> None:
        """Atomically replaces the given version, or creates the key if that is None."""

    @abstractmethod
    def entries(self, folder: str) -> list[Entry]:
        """Every file at any depth below a folder."""

    @abstractmethod
    def exists(self, key: str) -> bool: ...

    @abstractmethod
    def open(self, key: str) -> Any:
        """A seekable binary file that PyArrow can read."""

    @abstractmethod
    def publish(self, files: dict[str, Path]) -> None:
        """Gives finished local files their keys."""

    @abstractmethod
    def move(self, key: str, to: str) -> None:
        """Need not be atomic. Does nothing if the file has gone."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Does nothing if the file has gone."""

    @abstractmethod
    def lock(self, scope: str, *, wait: bool) -> AbstractContextManager[Path]:
        """Excludes other writers of a scope, and names a local folder that it may make and use."""

    @abstractmethod
    def working_scopes(self) -> set[str]:
        """Scopes that have a working folder in the lake, from a live writer or a dead one."""

    @abstractmethod
    def attach(self, connection: Any) -> None:
        """Lets a DuckDB connection read the paths that `sql_path` gives."""

    @abstractmethod
    def sql_path(self, key: str) -> str: ...
