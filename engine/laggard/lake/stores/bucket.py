"""An S3 bucket, reached with the usual AWS settings. No failure ever shows a secret."""

import errno
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from laggard.errors import UsageError
from laggard.lake.stores.base import Entry, StoreError

REQUESTS_AT_ONCE = 16
_BODY_ATTEMPTS, _FIRST_PAUSE_S = 5, 0.1
_MISSING = {"NoSuchKey", "NotFound", "404"}
_LOST_RACE = {"PreconditionFailed", "ConditionalRequestConflict", "412"}


class PreconditionError(StoreError):
    """The object was not as a conditional request required."""


def split_url(url: str) -> tuple[str, str]:
    """The bucket and the key. A URL that is refused is not echoed, as it may hold a secret."""
    parts = re.fullmatch(r"(?is)s3://([\w.-]+)(?:/(.*))?", url)
    if parts is None or re.search(r"\?.*=", url):
        raise UsageError(
            "write an S3 URL as s3://BUCKET/PATH, with no keys or options in it; give those in "
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL, or in an AWS profile"
        )
    return parts[1], parts[2] or ""


def age_of(modified: Any, reply: dict[str, Any]) -> float:
    """Seconds since a time, by the server's clock, so that ours need not be right."""
    now = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"])
    return max(0.0, float((now - modified).total_seconds()))


class Bucket:
    """Raises FileNotFoundError for a missing object, and StoreError for all else."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        # Each process finds its own credentials; none travel to a worker.
        return Bucket, (self.name,)

    def call(self, operation: str, **arguments: Any) -> dict[str, Any]:
        """One request. The body of the reply, if any, comes back as bytes."""
        with self._translated():
            from botocore import exceptions
            from urllib3.exceptions import HTTPError

            # Botocore repeats a failed request, but not one whose reply breaks off in its body.
            for attempt in range(_BODY_ATTEMPTS):
                request = getattr(self._client, operation)
                reply: dict[str, Any] = request(Bucket=self.name, **arguments)
                try:
                    if "Body" in reply:
                        reply["Body"] = reply["Body"].read()
                    return reply
                except (exceptions.BotoCoreError, HTTPError, ConnectionError):
                    time.sleep(_FIRST_PAUSE_S * 2**attempt)
            raise StoreError(f"the reply of {self._server()} broke off {_BODY_ATTEMPTS} times")

    def download(self, key: str, path: Path) -> None:
        with self._translated():
            self._client.download_file(self.name, key, str(path))

    def entries(self, prefix: str) -> Iterator[Entry]:
        page: dict[str, Any] = {}
        while True:
            reply = self.call("list_objects_v2", Prefix=prefix, **page)
            for found in reply.get("Contents", ()):
                if not found["Key"].endswith("/"):
                    yield Entry(found["Key"], found["Size"], age_of(found["LastModified"], reply))
            if not reply.get("IsTruncated"):
                return
            page = {"ContinuationToken": reply["NextContinuationToken"]}

    @cached_property
    def _client(self) -> Any:
        import boto3
        from botocore.config import Config

        config = Config(
            connect_timeout=10,
            read_timeout=60,
            retries={"mode": "standard"},
            max_pool_connections=4 * REQUESTS_AT_ONCE,
        )
        try:
            return boto3.session.Session().client("s3", config=config)
        except ValueError:
            raise StoreError("AWS_ENDPOINT_URL is not a valid URL") from None

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            from boto3.exceptions import Boto3Error
            from botocore import exceptions
            from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError
        except ImportError:
            raise UsageError(
                "s3:// URLs need an extra package: pip install 'laggard[s3]'"
            ) from None
        try:
            yield
        except exceptions.ClientError as error:
            raise self._refusal(error.response.get("Error", {}).get("Code", "")) from None
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
            cause = "no S3 credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            raise StoreError(cause) from None
        except exceptions.ProfileNotFound as error:
            raise StoreError(str(error)) from None
        except (
            exceptions.BotoCoreError,
            Boto3Error,
            RetriesExceededError,
            S3DownloadFailedError,
        ) as error:
            # Their own text holds the whole URL of the request.
            raise StoreError(f"cannot reach {self._server()} ({type(error).__name__})") from None

    def _refusal(self, code: str) -> OSError:
        if code in _MISSING:
            return FileNotFoundError(errno.ENOENT, "no such object")
        if code in _LOST_RACE:
            return PreconditionError("the object has changed")
        if code == "NoSuchBucket":
            return StoreError(f"there is no bucket {self.name}")
        return StoreError(f"{self._server()} refused the request ({code})")

    def _server(self) -> str:
        if "_client" not in self.__dict__:
            return "the S3 server"
        return f"the S3 server {urlsplit(self._client.meta.endpoint_url).netloc.split('@')[-1]}"
