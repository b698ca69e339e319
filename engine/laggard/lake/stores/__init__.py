"""The places a lake can be kept."""

import os
import re

from laggard.errors import UsageError
from laggard.lake.stores.base import Store
from laggard.lake.stores.local import LocalStore


def open_store(location: str | os.PathLike[str]) -> Store:
    text = os.fspath(location)
    url = re.match(r"([A-Za-z][A-Za-z0-9+.-]+):/", text)
    if url is None:
        return LocalStore(text)
    if url[1].lower() == "s3":
        from laggard.lake.stores.s3 import S3Store

        return S3Store(text)
    # Only the scheme is shown: the rest may hold a password.
    raise UsageError(f"a lake is a folder or an s3:// URL, not a {url[1]}:// URL")
