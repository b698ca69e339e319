"""Makes a repeated ingest restore the rows that damage or expiry took from the lake."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

from laggard.lake import DataFile, Lake, Writer, layout, manifest, repair
from laggard.lake.commit import as_lake_error, prepare
from laggard.lake.info import Source
from laggard.lake.manifest import DamagedError
from laggard.lake.stores.base import Store

T = TypeVar("T")

# A repeated ingest checks at least this much of the lake, and twice the size of its input.
_CHECKED_BYTES = 256 * 2**20
_NAMES_SHOWN = 5


def write_cluster(lake: Lake, write: Callable[[Writer], T], given: Sequence[Source] = ()) -> T:
    """Runs `write`, once the damaged files that it needs, or that `given` fed, are set aside."""
    suspects = _damaged_cluster_files(lake, given)
    while True:
        if suspects:
            _mend(lake.store, layout.CLUSTER, suspects, given)
        try:
            with lake.write_cluster() as writer:
                return write(writer)
        except DamagedError as error:
            if error.file is None or error.file in suspects or error.file.partition[:4] != "day=":
                raise
            suspects.append(error.file)


def revision_to_replace(lake: Lake, job: str, given: Sequence[Source]) -> str | None:
    """The job's revision, if it has lost rows and `given` is all that it was made from.

    If only some of its sources are given, whatever is damaged is set aside instead.
    """
    store, scope, digests = lake.store, layout.job_scope(job), {s.digest for s in given}
    with as_lake_error(store):
        prepare(store)
        try:
            listing = manifest.load(store, scope)[0]
        except DamagedError:
            _mend(store, scope, (), given)
            return None
        if not listing.revision and store.is_local and manifest.files_on_disk(store, scope):
            _mend(store, scope, (), given)
        if not (again := [source for source in listing.sources if source.digest in digests]):
            return None
        damaged = _damaged(store, listing.files, again)
    if len(again) == len(listing.sources):
        return listing.revision if damaged or listing.expired else None
    if damaged:
        _mend(store, scope, damaged, given)
    if lake.has_job(job) and (lost := lake.job(job).expired):
        logging.getLogger("laggard").warning(
            "Job %s still lacks its %s. To restore them, ingest all its files in one command, "
            "or first run `laggard lake remove` on it. It was made from %s.",
            *(job, " and ".join(lost), _names(listing.sources)),
        )
    return None


def _damaged_cluster_files(lake: Lake, given: Sequence[Source]) -> list[DataFile]:
    digests = {source.digest for source in given}
    # The writer rebuilds a damaged manifest, which forgets every source.
    with as_lake_error(lake.store), suppress(DamagedError):
        listing = manifest.load(lake.store, layout.CLUSTER)[0]
        if again := [source for source in listing.sources if source.digest in digests]:
            return _damaged(lake.store, manifest.files_fed_by(listing, again), again)
    return []


def _damaged(store: Store, files: Iterable[DataFile], again: Sequence[Source]) -> list[DataFile]:
    """Small files are checked against their digests, and the rest only by their size."""
    budget, suspects = max(_CHECKED_BYTES, 2 * sum(source.size for source in again)), []
    for file in sorted(files, key=lambda file: file.size):
        budget -= file.size
        if budget >= 0 or _size(store, file) != file.size:
            suspects.append(file)
    return list(repair.faults(store, suspects))


def _size(store: Store, file: DataFile) -> int | None:
    with suppress(FileNotFoundError), store.open(file.key) as content:
        return int(content.seek(0, 2))
    return None


def _mend(store: Store, scope: str, suspects: Iterable[DataFile], given: Sequence[Source]) -> None:
    with as_lake_error(store):
        mending = repair.repair(store, scope, suspects)
    repair.tell(store, mending)
    digests = {source.digest for source in given}
    if others := [source for source in mending.ingest_again if source.digest not in digests]:
        logging.getLogger("laggard").warning(
            "To restore the other lost rows, ingest these again too: %s.", _names(others)
        )


def _names(sources: Iterable[Source]) -> str:
    names = list(dict.fromkeys(source.name for source in sources))
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
