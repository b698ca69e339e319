"""Turns what a user points at into a stored job."""

import logging
import os
import time
from collections.abc import Callable, Iterable

from laggard.errors import InputError, LakeError, UsageError
from laggard.lake import Lake, StoredJob
from laggard.readers.base import ReadOptions

Location = str | os.PathLike[str]
# A job id, or files and folders of raw input.
Target = Location | Iterable[Location] | StoredJob


def resolve(
    target: Target,
    *,
    lake: Lake | Location | None = None,
    job: str | None = None,
    hosts: Location | None = None,
    options: ReadOptions | None = None,
    scheduler: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> StoredJob:
    """A path that exists is raw input, and is ingested first. Anything else is a job's id."""
    if isinstance(target, StoredJob):
        return target
    lake = Lake.at(lake)
    target = _locations(target)
    if isinstance(target, str) and "://" not in target and not os.path.lexists(target):
        return _stored(lake, target, hosts)

    from laggard.api.ingest import as_locations, ingest

    done = ingest(
        target,
        job=job,
        lake=lake,
        hosts=hosts,
        options=options,
        scheduler=scheduler,
        progress=progress,
    )
    stored = None if done.job is None or done.steps is None else lake.job(done.job)
    for warning in done.warnings:
        if stored is None or warning not in stored.info.warnings:
            logging.getLogger("laggard").warning(warning)
    if stored is None:
        raise InputError(
            ", ".join(as_locations(target)),
            "holds telemetry, which is now in the lake, but no trace, step table or log of a "
            "job to analyse; give the job's own files too",
        )
    return stored


def narrowed(job: StoredJob, steps: tuple[int, int] | None, since: str | None) -> StoredJob:
    """The part of a job that --steps and --since choose."""
    if since is not None:
        from laggard.operations.fleet.moments import moment_ns

        job = job.since(moment_ns(since, "--since", time.time_ns()))
    return job if steps is None else job.between(*steps)


def _locations(target: Location | Iterable[Location]) -> Location | list[Location]:
    if isinstance(target, str | os.PathLike):
        return target
    # A data frame iterates over its columns or their names, which are no paths.
    if isinstance(target, Iterable) and not hasattr(target, "columns"):
        listed = list(target)
        if all(isinstance(each, str | os.PathLike) for each in listed):
            return listed[0] if len(listed) == 1 else listed
    raise UsageError(f"a target is a job's id, a path or paths, not {type(target).__name__}")


def _stored(lake: Lake, name: str, hosts: Location | None) -> StoredJob:
    try:
        stored = lake.job(name)
    except LakeError as error:
        if lake.has_job(name):
            raise
        raise InputError(name, f"no such file or folder, and {error}") from None
    if hosts is None:
        return stored
    from laggard.api.ingest import placements
    from laggard.ingestion.pipeline import place_ranks

    place_ranks(lake, name, placements(hosts))
    return lake.job(name)
