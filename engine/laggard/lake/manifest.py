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
    # The key of the part that it belongs to; empty for the tables of the job as a whole.
    part: str = ""

    @property
    def table(self) -> str:
        return self.key.partition("/")[0]

    @property
    def partition(self) -> str:
        """The folder below the table, such as `job=run-17` or `day=2026-01-31`."""
        return self.key.split("/")[1]


class ViewFile(DataFile, frozen=True):
    """A file as a view of a job shows it. No stored manifest lists one."""

    shown_as: str = ""
    # Whether it also has rows outside `first_step` to `last_step`, which readers must leave out.
    cut: bool = False
    # The content, or the local path, of a file that is not in the lake.
    local: bytes | str | None = None

    @property
    def table(self) -> str:
        return self.shown_as

    @classmethod
    def of(cls, file: DataFile, table: str, **changes: Any) -> "ViewFile":
        return cls(**(msgspec.structs.asdict(file) | {"shown_as": table} | changes))


def local_content(file: DataFile) -> bytes | str | None:
    return file.local if isinstance(file, ViewFile) else None


def cut_to(file: DataFile) -> tuple[int, int] | None:
    """The steps that are to be read, if the file has others too."""
    is_cut = isinstance(file, ViewFile) and file.cut
    return (file.first_step or 0, file.last_step or 0) if is_cut else None


class Part(msgspec.Struct, frozen=True):
    """One recording of a job, or a profile of one of its attempts."""

    kind: str
    info: JobInfo
    notes: dict[str, Any] = {}
    # The attempts of the job that it covers.
    attempts: tuple[int, ...] = ()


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
    parts: dict[str, Part] = {}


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
