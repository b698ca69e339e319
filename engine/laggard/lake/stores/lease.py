"""A lock on S3: an object that its holder keeps fresh, and that others may take once it is stale.

The lease only makes writers take turns. Safety rests on the conditional write of the manifest, so
a holder that stalls and loses its lease fails to commit and harms nothing.
"""

import logging
import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from laggard.lake.stores.base import BusyError, StoreError
from laggard.lake.stores.bucket import Bucket, PreconditionError, age_of

LEASE_S = 30.0
_QUIET_WAIT_S = 5


def put_if(bucket: Bucket, key: str, content: bytes, replacing: str | None) -> str:
    """Replaces the given ETag, or creates the object if that is None. Returns the new ETag."""
    condition = {"IfNoneMatch": "*"} if replacing is None else {"IfMatch": replacing}
    try:
        return str(bucket.call("put_object", Key=key, Body=content, **condition)["ETag"])
    except (PreconditionError, FileNotFoundError):
        # If a reply was lost, the client's retry collides with its own first attempt.
        with suppress(FileNotFoundError):
            current = bucket.call("get_object", Key=key)
            if current["Body"] == content:
                return str(current["ETag"])
        raise PreconditionError("the object has changed") from None


@contextmanager
def lease(bucket: Bucket, key: str, *, wait: bool) -> Iterator[None]:
    held = _Lease(bucket, key)
    held.acquire(wait)
    done = threading.Event()
    renewal = threading.Thread(target=held.renew_until, args=(done,), daemon=True)
    renewal.start()
    try:
        held.check_server()
        yield
    finally:
        done.set()
        renewal.join()
        with suppress(OSError):
            held.release()


class _Lease:
    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket = bucket
        self._key = key
        self._holder = uuid.uuid4().hex.encode()

    def acquire(self, wait: bool) -> None:
        warn_at = time.monotonic() + _QUIET_WAIT_S
        while not self._try_to_take():
            if not wait:
                raise BusyError(f"{self._key} is held")
            if time.monotonic() > warn_at:
                warn_at = float("inf")
                logging.getLogger("laggard").warning(
                    "waiting for another writer to finish; if it has died, the wait lasts up to "
                    "%d s",
                    LEASE_S,
                )
            time.sleep(random.uniform(0.05, 0.4))

    def check_server(self) -> None:
        """Some S3 look-alikes accept a condition and ignore it, which would lose commits."""
        with suppress(PreconditionError):
            self._bucket.call("put_object", Key=self._key, Body=self._content(), IfNoneMatch="*")
            raise StoreError("this S3 server ignores conditional writes, which a lake needs")

    def renew_until(self, done: threading.Event) -> None:
        while not done.wait(LEASE_S / 6):
            with suppress(OSError):
                if version := self._version_if_ours():
                    put_if(self._bucket, self._key, self._content(), version)

    def release(self) -> None:
        if self._version_if_ours():
            self._bucket.call("delete_object", Key=self._key)

    def _try_to_take(self) -> bool:
        stale = None
        with suppress(FileNotFoundError):
            current = self._bucket.call("head_object", Key=self._key)
            if age_of(current["LastModified"], current) <= LEASE_S:
                return False
            stale = current["ETag"]
        with suppress(PreconditionError):
            put_if(self._bucket, self._key, self._content(), stale)
            return True
        return False

    def _version_if_ours(self) -> str | None:
        current = self._bucket.call("get_object", Key=self._key)
        return current["ETag"] if current["Body"].startswith(self._holder) else None

    def _content(self) -> bytes:
        # An ETag is a hash of the content, so each renewal must differ.
        return self._holder + b" " + uuid.uuid4().hex.encode()
