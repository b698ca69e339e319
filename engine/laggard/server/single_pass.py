"""One pass over every job folder, as cron asks for it."""

import time
from contextlib import nullcontext
from pathlib import Path

import polars as pl

from laggard.api.targets import Location
from laggard.api.watch_state import sole_user
from laggard.lake import Lake
from laggard.operations.watch.alerts import DEFAULT_SLOWDOWN, check_slowdown
from laggard.operations.watch.traces import SETTLE_S
from laggard.operations.watch.webhook import Webhook
from laggard.readers.base import ReadOptions
from laggard.report.pages.links import SiteLinks
from laggard.server.catalog import Catalog
from laggard.server.folders import checked_root, state_folder
from laggard.server.follower import Follower
from laggard.server.following import Following
from laggard.server.job_folder import JobFolder

_COLUMNS = pl.Schema(
    {"job": pl.String, "new_files": pl.Int64, "ranks_seen": pl.Int64, "steps": pl.Int64}
    | {"verdict": pl.String, "lost_fraction": pl.Float64, "error": pl.String}
)


def ingest_each(
    root: Location,
    *,
    webhook: str | None = None,
    url: str | None = None,
    slowdown: float = DEFAULT_SLOWDOWN,
    hang_after_s: float | None = None,
    state: Location | None = None,
    lake: Lake | Location | None = None,
    options: ReadOptions | None = None,
    scheduler: str | None = None,
) -> pl.DataFrame:
    """Ingests and diagnoses each subfolder of `root` as a job, and gives a row for each.

    A folder that fails has an `error`, and the others go on. With a `webhook`, each job is also
    watched once, and its alerts link to the server at `url`.
    """
    check_slowdown(slowdown)
    folder, lake = checked_root(root), Lake.at(lake)
    place = Path(state or state_folder(folder, lake)) if webhook else None
    how = Following(
        catalog=Catalog(lake, scheduler),
        options=options or ReadOptions(),
        scheduler=scheduler,
        state=place,
        slowdown=slowdown,
        hang_after_s=hang_after_s,
        webhook=Webhook(webhook) if webhook else None,
        links=SiteLinks(url.rstrip("/")) if url else None,
    )
    with sole_user(place / "root") if place else nullcontext():
        follower = Follower(folder, how)
        follower.warn_of_loose_files()
        follower.catalog.look()
        follower.find_folders()
        jobs, reachable = list(follower.folders.values()), True
        for job in jobs:
            _bring_up_to_date(follower, job)
            reachable = reachable and job.watch.deliver()
            job.watch.rest()
    rows = (_row(follower, job) for job in jobs)
    return pl.DataFrame([row for row in rows if row], _COLUMNS, orient="row")


def _bring_up_to_date(follower: Follower, job: JobFolder) -> None:
    job.look(with_traces=True)
    if job.watch.awaits_traces:
        time.sleep(SETTLE_S)
        job.look(with_traces=True)
    if job.may_update:
        job.update()
    elif not job.error and job.name in follower.catalog.entries:
        # New telemetry, or a new version of Laggard, may change what an unchanged job gets.
        follower.catalog.analyse([job.name])


def _row(follower: Follower, job: JobFolder) -> tuple[object, ...] | None:
    row = follower.row(job.name)
    if row is None:
        return None
    seen = (row.info.ranks_seen, row.info.steps) if row.info else (None, None)
    return (row.job, job.ingest.new_files, *seen, row.verdict, row.lost_fraction, row.error)
