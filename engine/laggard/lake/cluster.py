"""The cluster's tables as analyses see them. Every job reads them, so damage must not stop it."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import polars as pl

from laggard.lake import commit, layout, manifest
from laggard.lake.manifest import DamagedError, DataFile, Manifest
from laggard.lake.snapshot import Bounds, Snapshot, Storage
from laggard.lake.sqltext import Params
from laggard.lake.stores.base import Store

# One command may meet the same file once for each job.
_WARN_AGAIN_S = 60
_warned: dict[str, float] = {}


class Cluster(Snapshot):
    """Leaves out, with a warning, each damaged file that a read needs."""

    def between(self, first_ns: int, last_ns: int) -> "Cluster":
        """Without the files that hold no row with a `time_ns` in this range."""
        files = tuple(file for file in self._manifest.files if file.may_hold(first_ns, last_ns))
        return Cluster(self.lake, self._scope, msgspec.structs.replace(self._manifest, files=files))

    def sql(self, query: str, params: Params = None) -> pl.DataFrame:
        while True:
            with self._leaving_out_damage():
                return super().sql(query, params)

    def _row_groups(
        self, file: DataFile, schema: pl.Schema, bounds: Bounds
    ) -> Iterator[pl.DataFrame]:
        with self._leaving_out_damage():
            yield from super()._row_groups(file, schema, bounds)

    @contextmanager
    def _leaving_out_damage(self) -> Iterator[None]:
        try:
            yield
        except DamagedError as error:
            if error.file not in self._manifest.files:
                raise
            _warn(f"Some cluster data is left out. {error}")
            files = tuple(file for file in self._manifest.files if file != error.file)
            self._manifest = msgspec.structs.replace(self._manifest, files=files)


def open_cluster(lake: Storage) -> Cluster:
    with commit.as_lake_error(lake.store):
        commit.prepare(lake.store)
        return Cluster(lake, layout.CLUSTER, cluster_manifest(lake.store))


def cluster_manifest(store: Store) -> Manifest:
    """The manifest or, if it is damaged, the files on disk: no commit can follow the damage."""
    try:
        return manifest.load(store, layout.CLUSTER)[0]
    except DamagedError as error:
        _warn(
            "The list of the cluster's files cannot be read, so every file in its folders "
            f"is used. {error}"
        )
        return Manifest(revision="damaged", files=manifest.files_on_disk(store, layout.CLUSTER))


def _warn(message: str) -> None:
    if time.time() - _warned.get(message, 0) >= _WARN_AGAIN_S:
        _warned[message] = time.time()
        logging.getLogger("laggard").warning("%s", message)
