"""Checks a lake's files against its manifests."""

from collections.abc import Iterator
from typing import NamedTuple

from laggard.lake import layout, manifest
from laggard.lake.encoding import digest_of
from laggard.lake.manifest import DamagedError, DataFile
from laggard.lake.stores.base import Store
from laggard.lake.tables import TABLES

ALTERED = "not as it was written"


class Problem(NamedTuple):
    job: str | None
    file: str
    problem: str


def verify(store: Store, scopes: list[str], *, whole_lake: bool) -> tuple[int, list[Problem]]:
    """How many files were checked, and what is wrong. Safe beside writers, and takes no lock."""
    checked, problems, listed = 0, [], set()
    for scope in scopes:
        job = layout.job_of(scope)
        try:
            files = manifest.load(store, scope)[0].files
        except DamagedError:
            problems.append(Problem(job, store.url(layout.manifest_key(scope)), "damaged manifest"))
            continue
        faults = store.map(lambda file: fault_of(store, file), files)
        checked += len(files)
        listed |= {file.key for file in files}
        found = {file: fault for file, fault in zip(files, faults, strict=True) if fault}
        # A file that a commit has dropped in the meantime is not missing.
        for file in manifest.load(store, scope)[0].files if found else ():
            if file in found:
                problems.append(Problem(job, store.url(file.key), found[file]))
    if whole_lake:
        problems += _strays(store, listed)
    return checked, problems


def fault_of(store: Store, file: DataFile) -> str | None:
    try:
        with store.open(file.key) as content:
            return ALTERED if file.digest and digest_of(content) != file.digest else None
    except FileNotFoundError:
        return "missing"


def _strays(store: Store, listed: set[str]) -> Iterator[Problem]:
    """Files that Laggard ignores, but that other tools would read as part of a table."""
    for table in TABLES:
        for entry in store.entries(table):
            if entry.key in listed or not entry.key.endswith(".parquet"):
                continue
            scope = layout.scope_of(entry.key)
            if not _accounted_for(store, scope, entry.key) and store.exists(entry.key):
                yield Problem(layout.job_of(scope), store.url(entry.key), "in no manifest")


def _accounted_for(store: Store, scope: str, key: str) -> bool:
    # In this order: a commit that ends between the two looks has its files in the manifest.
    if store.entries(f"{layout.PENDING}/{scope}"):
        return True
    try:
        return any(file.key == key for file in manifest.load(store, scope)[0].files)
    except DamagedError:
        return True
