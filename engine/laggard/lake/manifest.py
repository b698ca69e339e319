"""The manifest: the one record of which files make up a job, or the cluster tables."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Annotated, Any

import msgspec

from laggard.errors import LakeError
from laggard.lake import layout, rank_runs
from laggard.lake.info import JobInfo, Source
from laggard.lake.stores.base import Store
from laggard.lake.tables import TABLES

# Keys are validated on reading, because compaction and expiry delete the files that they name.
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
    first_ns: int | None = None
    last_ns: int | None = None

    @property
    def table(self) -> str:
        return self.key.partition("/")[0]

    @property
    def partition(self) -> str:
        """The folder below the table, such as `job=run-17` or `day=2026-01-31`."""
        return self.key.split("/")[1]

    def may_hold(self, first_ns: int, last_ns: int) -> bool:
        """Whether it could have rows with a `time_ns` in this inclusive range."""
        if self.first_ns is not None and self.last_ns is not None:
            return self.first_ns <= last_ns and first_ns <= self.last_ns
        if not self.partition.startswith("day="):
            return True
        first, last = (layout.day_partition(t // layout.DAY_NS) for t in (first_ns, last_ns))
        return first <= self.partition <= last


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
        fields: dict[str, Any] = {**msgspec.structs.asdict(file), "shown_as": table, **changes}
        return cls(**fields)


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

    # None for a manifest.
    file: DataFile | None = None


_DECODER = msgspec.json.Decoder(Manifest)


def load(store: Store, scope: str) -> tuple[Manifest, str | None]:
    """A scope's manifest, and the version that a commit on top of it must replace."""
    key = layout.manifest_key(scope)
    found = store.get(key)
    if found is None:
        return Manifest(), None
    try:
        decode = _decode_cluster if scope == layout.CLUSTER else _DECODER.decode
        listing = decode(rank_runs.unpack(found.content))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        remedy = "run `laggard lake repair`"
        raise DamagedError(f"{store.url(key)}: damaged manifest ({error}); {remedy}") from None
    if store.is_local and store.exists(layout.expiring_key(scope)):
        listing = without(listing, [file for file in listing.files if not store.exists(file.key)])
    return listing, found.version


# The analysis of each job asks for it several times.
@lru_cache(maxsize=1)
def _decode_cluster(content: bytes) -> Manifest:
    return _DECODER.decode(content)


def without(listing: Manifest, files: Collection[DataFile]) -> Manifest:
    """The manifest once these files are lost, such that ingesting their sources restores them."""
    gone = set(files)
    forgotten = set() if listing.info else set(sources_of(listing, gone))
    return msgspec.structs.replace(
        listing,
        files=tuple(file for file in listing.files if file not in gone),
        sources=tuple(source for source in listing.sources if source not in forgotten),
        expired=tuple(sorted({*listing.expired, *(file.table for file in gone)})),
    )


def sources_of(listing: Manifest, files: Iterable[DataFile]) -> list[Source]:
    """The ingested files whose rows these files may hold."""
    by_table = defaultdict(list)
    for file in files:
        by_table[file.table].append(file)
    # Operators' records come from no file.
    by_table.pop("node_actions", None)
    return [
        source
        for source in (listing.sources if by_table else ())
        if source.spans is None
        or any(f.may_hold(*span) for table, *span in source.spans for f in by_table[table])
    ]


def files_fed_by(listing: Manifest, sources: Iterable[Source]) -> list[DataFile]:
    """The cluster's files that may hold rows of these sources, and perhaps those between them."""
    times: dict[str, list[int]] = defaultdict(list)
    for source in sources:
        if source.spans is None:
            return list(listing.files)
        for table, *span in source.spans:
            times[table] += span
    spans = {table: (min(own), max(own)) for table, own in times.items()}
    return [f for f in listing.files if f.table in spans and f.may_hold(*spans[f.table])]


def files_on_disk(store: Store, scope: str) -> tuple[DataFile, ...]:
    """What lies in a scope's folders, whatever its manifest says. Rows and digests are unknown."""
    if scope == layout.CLUSTER:
        folders = [name for name, table in TABLES.items() if table.partition == "day"]
    else:
        folders = [f"{name}/{scope}" for name in TABLES]
    entries = (entry for folder in folders for entry in store.entries(folder))
    return tuple(
        DataFile(entry.key, 0, entry.size, "")
        for entry in sorted(entries, key=lambda entry: -entry.age)
        if entry.key.endswith(".parquet") and entry.key.count("/") >= 2
    )


def scopes(store: Store) -> list[str]:
    names = (entry.key.rpartition("/")[2] for entry in store.entries(layout.MANIFESTS))
    return sorted(name.removesuffix(".json") for name in names if name.endswith(".json"))


def encode(manifest: Manifest) -> bytes:
    return rank_runs.pack(msgspec.json.encode(manifest, order="deterministic"))
