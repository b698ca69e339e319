"""The manifest: the one record of which files make up a job, or the cluster tables."""

from typing import Annotated, Any

import msgspec

from laggard.errors import LakeError
from laggard.lake import layout
from laggard.lake.info import JobInfo, Source
from laggard.lake.stores.base import Store

# Keys are checked on reading because upkeep deletes what they name.
DataKey = Annotated[str, msgspec.Meta(pattern=r"^[a-z]\w*/(job|day)=[\w.~%-]+/\w+\.parquet$")]


class DataFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """One immutable Parquet file."""

    key: DataKey
    rows: int
    size: int
    digest: str
    # Tables may gain columns, which are null for the files written before.
    columns: int = 0
    first_step: int | None = None
    last_step: int | None = None

    @property
    def table(self) -> str:
        return self.key.partition("/")[0]

    @property
    def partition(self) -> str:
        """The folder below the table, such as `job=run-17` or `day=2026-01-31`."""
        return self.key.split("/")[1]


class Manifest(msgspec.Struct, frozen=True):
    # New at every commit, so that a conditional write never mistakes one version for another.
    commit: str = ""
    # Empty for a scope that holds nothing: never written, or removed.
    revision: str = ""
    info: JobInfo | None = None
    files: tuple[DataFile, ...] = ()
    sources: tuple[Source, ...] = ()
    notes: dict[str, Any] = {}
    expired: tuple[str, ...] = ()


class DamagedError(LakeError):
    """A manifest or a data file is not as it was written. Other jobs are unaffected."""


_DECODER = msgspec.json.Decoder(Manifest)


def load(store: Store, scope: str) -> tuple[Manifest, str | None]:
    """A scope's manifest, and the version that a commit on top of it must replace."""
    key = layout.manifest_key(scope)
    found = store.get(key)
    if found is None:
        return Manifest(), None
    try:
        return _DECODER.decode(found.content), found.version
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedError(f"{store.url(key)}: damaged manifest ({error})") from None


def scopes(store: Store) -> list[str]:
    names = (entry.key.rpartition("/")[2] for entry in store.entries(layout.MANIFESTS))
    return sorted(name.removesuffix(".json") for name in names if name.endswith(".json"))


def encode(manifest: Manifest) -> bytes:
    return msgspec.json.encode(manifest, order="deterministic")
