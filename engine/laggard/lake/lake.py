"""The lake: its jobs, its writers and SQL over all of it."""

import difflib
import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import msgspec
import polars as pl
import pyarrow as pa

from laggard import queries
from laggard.errors import LakeError, UsageError
from laggard.lake import commit, layout, manifest
from laggard.lake.cluster import Cluster, cluster_manifest, open_cluster
from laggard.lake.commit import as_lake_error, transaction
from laggard.lake.job import StoredJob
from laggard.lake.job_writer import JobWriter
from laggard.lake.manifest import DamagedError, Manifest
from laggard.lake.repair import rebuild_cluster_manifest
from laggard.lake.snapshot import Snapshot, jobs_frame
from laggard.lake.sqltext import Params
from laggard.lake.stores import open_store
from laggard.lake.tables import TABLES
from laggard.lake.verify import fault_of
from laggard.lake.writer import Writer

DEFAULT_FOLDER = ".laggard"


class Lake:
    """A folder or `s3://` URL of Parquet tables: by default $LAGGARD_LAKE, else `.laggard`.

    Nothing is created until something is written.
    """

    def __init__(self, location: str | os.PathLike[str] | None = None) -> None:
        self.store = open_store(location or os.environ.get("LAGGARD_LAKE") or DEFAULT_FOLDER)

    @classmethod
    def at(cls, lake: "Lake | str | os.PathLike[str] | None") -> "Lake":
        return lake if isinstance(lake, Lake) else cls(lake)

    @property
    def location(self) -> str:
        return self.store.location

    def __repr__(self) -> str:
        return f"Lake({self.location!r})"

    def exists(self) -> bool:
        """Whether anything was ever written here."""
        with as_lake_error(self.store):
            return commit.check_format(self.store)

    def sql(self, query: str, params: Params = None) -> pl.DataFrame:
        """Runs DuckDB SQL, with every table as a view."""
        from laggard.lake import engine

        return engine.frame(self.store, self._visible, query, params)

    def stream(self, query: str, params: Params = None) -> pa.RecordBatchReader:
        """As `sql`, for results that need not fit in memory."""
        from laggard.lake import engine

        return engine.stream(self.store, self._visible, query, params)

    def query(self, name: str, /, **params: Any) -> pl.DataFrame:
        """Runs a query from the library by name."""
        query = queries.find(name)
        values = query.bind(params)
        if values.get("job") is not None:
            return self.job(values["job"]).sql(query.sql, values)
        return self.sql(query.sql, values)

    def jobs(self) -> pl.DataFrame:
        """The `jobs` table."""
        return jobs_frame({job.id: job.info for job in self.stored_jobs()})

    def job_ids(self) -> list[str]:
        return [job.id for job in self.stored_jobs()]

    def stored_jobs(self) -> list[StoredJob]:
        """A snapshot of every job, by id."""
        listings = {layout.job_of(s): m for s, m in self.manifests(cluster=False).items()}
        jobs = [StoredJob(self, job, listing) for job, listing in listings.items() if job]
        return sorted(jobs, key=lambda job: job.id)

    def has_job(self, job: str) -> bool:
        try:
            scope = layout.job_scope(job)
        except UsageError:
            return False
        return self._manifest(scope).info is not None

    def job(self, job: str) -> StoredJob:
        listing = self._manifest(layout.job_scope(job))
        if listing.info is not None:
            return StoredJob(self, job, listing)
        if not self.exists():
            raise LakeError(f"no job {job!r}: there is no lake at {self.location}")
        nearest = difflib.get_close_matches(job, self.job_ids(), n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else "`laggard jobs` lists them"
        raise LakeError(f"no job {job!r} in the lake at {self.location}; {hint}")

    def cluster(self) -> Cluster:
        """The tables that belong to no job, such as `telemetry`, less any damaged files."""
        return open_cluster(self)

    @contextmanager
    def write(self, job: str, *, replacing: str | None = None) -> Iterator[JobWriter]:
        """A change to one job, committed on a clean exit. Writers of a job take turns.

        If the job is still at the revision `replacing`, what is written replaces its recordings.
        """
        with transaction(self.store, layout.job_scope(job)) as change:
            base = change.base
            if base.revision == replacing:
                # No ingested file says what --hosts did.
                told = (file for file in base.files if file.table == "told_hosts")
                base = Manifest(files=tuple(f for f in told if not fault_of(self.store, f)))
            previous = StoredJob(self, job, base) if base.info else None
            with closing(JobWriter(job, base, change.folder, previous)) as writer:
                yield writer
                if outcome := writer.finish():
                    change.commit(*outcome)

    @contextmanager
    def write_cluster(self) -> Iterator[Writer]:
        """As `write`, for the cluster's tables."""
        rebuild_cluster_manifest(self.store)
        with transaction(self.store, layout.CLUSTER) as change:
            previous = Snapshot(self, layout.CLUSTER, change.base) if change.base.revision else None
            with closing(Writer(layout.CLUSTER, change.base, change.folder, previous)) as writer:
                yield writer
                if outcome := writer.finish():
                    change.commit(*outcome)

    def manifests(self, cluster: bool = True) -> dict[str, Manifest]:
        """Every scope that holds something. A damaged one is left out, with a warning."""
        with as_lake_error(self.store):
            commit.prepare(self.store)
            scopes = [s for s in manifest.scopes(self.store) if cluster or s != layout.CLUSTER]
            listings = self.store.map(self._manifest_or_empty, scopes)
        return {s: m for s, m in zip(scopes, listings, strict=True) if m.revision}

    def _visible(self, tables: list[str]) -> dict[str, Manifest]:
        listings = self.manifests(any(TABLES[table].partition == "day" for table in tables))
        for scope, listing in listings.items() if "attempts" in tables else ():
            if (job := layout.job_of(scope)) and listing.info and not listing.parts:
                derived = StoredJob(self, job, listing).files("attempts")
                listings[scope] = msgspec.structs.replace(listing, files=(*listing.files, *derived))
        return listings

    def _manifest(self, scope: str) -> Manifest:
        with as_lake_error(self.store):
            commit.prepare(self.store)
            return manifest.load(self.store, scope)[0]

    def _manifest_or_empty(self, scope: str) -> Manifest:
        if scope == layout.CLUSTER:
            return cluster_manifest(self.store)
        try:
            return manifest.load(self.store, scope)[0]
        except DamagedError as error:
            logging.getLogger("laggard").warning("%s; its data is left out", error)
            return Manifest()
