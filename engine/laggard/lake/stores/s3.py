"""A lake in an S3 bucket. Commits and locks rest on conditional writes, never on renaming."""

import datetime
import io
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from laggard.lake import layout
from laggard.lake.stores.base import ConflictError, Entry, Store, T, Versioned
from laggard.lake.stores.bucket import REQUESTS_AT_ONCE, Bucket, PreconditionError, split_url
from laggard.lake.stores.lease import lease, put_if

_SQL_PROTOCOL = "lake"


class S3Store(Store):
    locks_expire = True
    is_local = False

    def __init__(self, url: str) -> None:
        name, path = split_url(url)
        self._bucket = Bucket(name)
        self._prefix = "".join(f"{part}/" for part in path.split("/") if part)
        self.location = f"s3://{name}/{self._prefix}".removesuffix("/")

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        pool = ThreadPoolExecutor(REQUESTS_AT_ONCE)
        try:
            return list(pool.map(function, items))
        finally:
            pool.shutdown(cancel_futures=True)

    def get(self, key: str) -> Versioned | None:
        try:
            reply = self._bucket.call("get_object", Key=self._prefix + key)
        except FileNotFoundError:
            return None
        return Versioned(reply["Body"], reply["ETag"])

    def put(self, key: str, content: bytes, replacing: str | None) -> None:
        try:
            put_if(self._bucket, self._prefix + key, content, replacing)
        except PreconditionError:
            raise ConflictError(
                f"another writer changed {self.url(key)} first, so nothing was written; "
                "run the command again"
            ) from None

    def entries(self, folder: str) -> list[Entry]:
        found = self._bucket.entries(f"{self._prefix}{folder}/")
        return [entry._replace(key=entry.key.removeprefix(self._prefix)) for entry in found]

    def exists(self, key: str) -> bool:
        try:
            self._bucket.call("head_object", Key=self._prefix + key)
        except FileNotFoundError:
            return False
        return True

    def open(self, key: str) -> Any:
        return _Object(self._bucket, self._prefix + key, self._prefix + layout.retired_key(key))

    def publish(self, files: dict[str, Path]) -> None:
        def upload(key: str) -> None:
            with files[key].open("rb") as content:
                self._bucket.call("put_object", Key=self._prefix + key, Body=content)

        self.map(upload, files)

    def move(self, key: str, to: str) -> None:
        if self.exists(key):
            source = {"Bucket": self._bucket.name, "Key": self._prefix + key}
            self._bucket.call("copy_object", Key=self._prefix + to, CopySource=source)
            self.delete(key)

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._bucket.call("delete_object", Key=self._prefix + key)

    @contextmanager
    def lock(self, scope: str, *, wait: bool) -> Iterator[Path]:
        with (
            lease(self._bucket, f"{self._prefix}{layout.LOCKS}/{scope}.lock", wait=wait),
            tempfile.TemporaryDirectory(prefix="laggard-") as folder,
        ):
            yield Path(folder)

    def working_scopes(self) -> set[str]:
        return set()

    def attach(self, connection: Any) -> None:
        """DuckDB's own S3 support is an extension that it would have to download."""
        from fsspec import AbstractFileSystem

        store = self

        class LakeFiles(AbstractFileSystem):  # type: ignore[misc]
            protocol = _SQL_PROTOCOL
            cachable = False

            def _open(self, path: str, mode: str = "rb", **_: Any) -> Any:
                return store.open(self._strip_protocol(path))

            def info(self, path: str, **_: Any) -> dict[str, Any]:
                return {"name": path, "size": self._open(path).size, "type": "file"}

            def modified(self, path: str) -> datetime.datetime:
                # A key is never reused, so any fixed time will do.
                return datetime.datetime(2000, 1, 1, tzinfo=datetime.UTC)

            def glob(self, path: str, **_: Any) -> list[str]:
                return [self._strip_protocol(path)]

        connection.register_filesystem(LakeFiles())

    def sql_path(self, key: str) -> str:
        return f"{_SQL_PROTOCOL}://{key}"


class _Object(io.RawIOBase):
    """Reads by ranges. Like an open local file, it outlasts the retirement of its key."""

    def __init__(self, bucket: Bucket, key: str, retired_key: str) -> None:
        self._bucket = bucket
        self._keys = (key, retired_key)
        self._position = 0
        self.size: int = bucket.call("head_object", Key=key)["ContentLength"]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        end = self.size if size < 0 else min(self.size, self._position + size)
        if end <= self._position:
            return b""
        span = f"bytes={self._position}-{end - 1}"
        try:
            reply = self._bucket.call("get_object", Key=self._keys[0], Range=span)
        except FileNotFoundError:
            reply = self._bucket.call("get_object", Key=self._keys[1], Range=span)
        self._position = end
        return bytes(reply["Body"])
