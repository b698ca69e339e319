"""Puts raw input in the lake."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from laggard.errors import InputError, UsageError
from laggard.ingestion import pipeline, restoring
from laggard.ingestion.discovery import Discovery
from laggard.ingestion.naming import named_job, sources_of
from laggard.ingestion.pipeline import Progress
from laggard.ingestion.request import Mapper, Placement, Request
from laggard.ingestion.results import Ingested
from laggard.kernels.threads import map_on_threads
from laggard.lake import Lake
from laggard.lake.layout import job_scope
from laggard.readers.base import ReadOptions
from laggard.readers.tables.hosts import read_hosts

Location = str | os.PathLike[str]


def ingest(
    paths: Location | Sequence[Location],
    *,
    job: str | None = None,
    lake: Lake | Location | None = None,
    hosts: Location | None = None,
    options: ReadOptions | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Ingested:
    """Recognise files and folders by their content and add them to the lake.

    Without `job`, traces and step tables are named after their folder or file. A job appears whole
    or not at all, and ingesting the same files again changes nothing. Files that have grown add
    their new rows to the same job.
    """
    lake, options, locations = Lake.at(lake), options or ReadOptions(), as_locations(paths)
    if job is not None:
        job_scope(job)
    with _mapper(scheduler) as mapper:
        request = Request([], options, placements(hosts), mapper)

        def once(*, copy_live_files: bool) -> Ingested:
            with tempfile.TemporaryDirectory(prefix="laggard-") as scratch:
                files = Discovery(
                    locations, Path(scratch), options, hosts, copy_live_files=copy_live_files
                )
                return _ingest(lake, job, locations, files, request, progress)

        # If a file changes while it is read, everything that is still growing is read from a copy.
        for copy_live_files in (False, True, True):
            with suppress(pipeline.ChangedError):
                return once(copy_live_files=copy_live_files)
        return once(copy_live_files=True)


def _ingest(
    lake: Lake,
    job: str | None,
    locations: list[str],
    files: Discovery,
    request: Request,
    progress: Progress | None,
) -> Ingested:
    if job is None:
        name, found = named_job(lake, locations, files, request.options)
        job = name if found.job else None
    else:
        found = files.beside(sources_of(lake, job))
    new, warnings = 0, list(found.warnings)
    if job is not None and found.job:
        request = replace(request, inputs=found.job, gone=found.gone)
        new = pipeline.ingest_job(lake, job, request, found.warnings, progress)
    if found.telemetry:
        request = replace(request, inputs=found.telemetry)
        try:
            more, said = pipeline.ingest_telemetry(lake, job, request, progress)
        except InputError as error:
            # The job is stored, and must not fail for a log that happens to lie beside it.
            if not found.job or isinstance(error, pipeline.ChangedError):
                raise
            more, said = 0, [f"{error}; no telemetry was added"]
        new, warnings = new + more, warnings + said
    result = Ingested(
        job=job, files=len(found.job + found.telemetry), new_files=new, warnings=warnings
    )
    if job is None or not lake.has_job(job):
        return result
    info = lake.job(job).info
    warnings = list(dict.fromkeys([*info.warnings, *warnings])) if found.job else warnings
    return replace(result, ranks_seen=info.ranks_seen, steps=info.steps, warnings=warnings)


def ingest_prometheus(
    url: str,
    *,
    since: str,
    until: str | None = None,
    match: Sequence[str] = (),
    options: ReadOptions | None = None,
    lake: Lake | Location | None = None,
) -> Ingested:
    """Pull telemetry from a live Prometheus server. `since` is a time, or a length such as "2h"."""
    from laggard.ingestion.telemetry.pull import pull_prometheus

    warnings = restoring.write_cluster(
        Lake.at(lake),
        lambda writer: pull_prometheus(url, since, until, writer, options=options, match=match),
    )
    return Ingested(job=None, files=0, new_files=0, warnings=warnings)


def as_locations(paths: Location | Sequence[Location]) -> list[str]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not listed:
        raise UsageError("give at least one file or folder")
    return [os.fspath(path) for path in listed]


def placements(hosts: Location | None) -> dict[int, Placement]:
    told = read_hosts(Path(hosts)) if hosts is not None else {}
    return {rank: Placement(host, gpu) for rank, (host, gpu) in told.items()}


@contextmanager
def _mapper(scheduler: str | None) -> Iterator[Mapper]:
    if scheduler is None:
        yield map_on_threads
        return
    from laggard.ingestion.dask_mapper import dask_mapper

    with dask_mapper(scheduler) as mapper:
        yield mapper
