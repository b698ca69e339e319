"""Input at `s3://` URLs, copied to a local folder so that readers need not know."""

import re
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from laggard.errors import InputError, UsageError
from laggard.lake.layout import FORMAT_KEY
from laggard.lake.stores.bucket import Bucket, split_url
from laggard.readers.files import InputFile

_DOWNLOADS_AT_ONCE = 4
_MAX_NAME_BYTES = 200


def is_remote(location: object) -> bool:
    """Whether this is a URL. `fetch` refuses other schemes than s3 without showing the rest."""
    return isinstance(location, str) and bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", location))


def fetch(url: str, into: Path) -> list[InputFile]:
    """Copies an object, or all the objects below a prefix, keeping their folders and names."""
    scheme = url.partition("://")[0].lower()
    if scheme != "s3":
        raise UsageError(f"input is a path or an s3:// URL, not a {scheme}:// URL")
    name, path = split_url(url)
    bucket = Bucket(name)
    with _as_input_error(url):
        keys = _keys(bucket, path)
    if not keys:
        raise InputError(url, "no such object, and none below it")
    copies = _local_copies(name, keys, into / uuid.uuid4().hex)

    def download(key: str) -> None:
        with _as_input_error(copies[key].name):
            copies[key].path.parent.mkdir(parents=True, exist_ok=True)
            bucket.download(key, copies[key].path)

    pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
    try:
        list(pool.map(download, keys))
    finally:
        pool.shutdown(cancel_futures=True)
    return list(copies.values())


@contextmanager
def _as_input_error(url: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(url, error.strerror or str(error)) from None


def _keys(bucket: Bucket, path: str) -> list[str]:
    if path and not path.endswith("/"):
        try:
            # Some servers answer for a folder as if it were an empty object.
            if bucket.call("head_object", Key=path)["ContentLength"]:
                return [path]
        except FileNotFoundError:
            pass
        path += "/"
    keys = [entry.key for entry in bucket.entries(path)]
    # As in a local folder: no hidden files, no lakes, and rank 9 before rank 10.
    lakes = tuple(key.removesuffix(FORMAT_KEY) for key in keys if key.endswith(f"/{FORMAT_KEY}"))
    shown = (k for k in keys if not k.startswith(lakes) and "/." not in f"/{k[len(path) :]}")
    return sorted(shown, key=lambda key: re.sub(r"[0-9]+", lambda n: n[0].zfill(24), key))


def _local_copies(bucket: str, keys: list[str], root: Path) -> dict[str, InputFile]:
    """A key is any text: it may climb with `..`, be too long, or name both a file and a folder."""
    folders: dict[str, int] = {}
    copies = {}
    for index, key in enumerate(keys):
        folder, _, name = f"{bucket}/{key}".rpartition("/")
        number = folders.setdefault(folder, len(folders))
        path = root / str(number) / _safe(folder.rpartition("/")[2], number) / _safe(name, index)
        copies[key] = InputFile(path, origin=f"s3://{bucket}/{key}")
    return copies


def _safe(name: str, number: int) -> str:
    if name.strip(".") and name.isprintable() and len(name.encode()) <= _MAX_NAME_BYTES:
        return name
    return f"object-{number}"
