"""Where things live in a lake. A key is a path below its root, with forward slashes.

A scope is what one manifest covers and one lock guards: a job, or the cluster tables.
"""

import datetime
from urllib.parse import quote, unquote

from laggard.errors import UsageError

FORMAT_VERSION = 1
FORMAT_KEY = "_format.json"
MANIFESTS = "_manifests"
LOCKS = "_locks"
STAGING = "_staging"
PENDING = "_pending"
RETIRED = "_retired"
SET_ASIDE = "_set_aside"
CLUSTER = "cluster"
DAY_NS = 86_400 * 10**9

_JOB_PREFIX = "job="
# Leaves room for a prefix and a suffix in a file name of 255 bytes.
_MAX_ENCODED_ID = 240
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def job_scope(job: str) -> str:
    """The scope of a job, which is also its partition folder."""
    if not job or job == _HIVE_NULL or not job.isprintable():
        raise UsageError(f"{job!r} cannot be a job id; use printable text")
    encoded = quote(job, safe="")
    if len(encoded) > _MAX_ENCODED_ID:
        raise UsageError(
            f"the job id {job[:24]!r}... is too long: {len(encoded)} characters once "
            f"percent-encoded, and the limit is {_MAX_ENCODED_ID}"
        )
    if encoded.upper() == "NULL":
        # DuckDB takes the bare word for a missing value.
        encoded = f"%{ord(job[0]):02X}{job[1:]}"
    return _JOB_PREFIX + encoded


def job_of(scope: str) -> str | None:
    return unquote(scope.removeprefix(_JOB_PREFIX)) if scope.startswith(_JOB_PREFIX) else None


def scope_of(data_key: str) -> str:
    partition = data_key.split("/")[1]
    return partition if partition.startswith(_JOB_PREFIX) else CLUSTER


def day_partition(days_since_epoch: int) -> str:
    return f"day={datetime.date(1970, 1, 1) + datetime.timedelta(days=int(days_since_epoch))}"


def manifest_key(scope: str) -> str:
    return f"{MANIFESTS}/{scope}.json"


def expiring_key(scope: str) -> str:
    """An empty file, which says that expiry has deleted files and had no room to record it."""
    return f"{MANIFESTS}/{scope}.gone"


def set_aside_key(scope: str, key: str) -> str:
    return f"{SET_ASIDE}/{scope}/{key}.old"


def retired_key(key: str) -> str:
    """Where a replaced file waits for its last readers, out of reach of *.parquet globs."""
    return f"{RETIRED}/{key}.old"
