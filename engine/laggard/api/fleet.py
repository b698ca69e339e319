"""What stragglers cost across all the jobs in the lake."""

import logging
import time
from pathlib import Path
from urllib.parse import quote

from laggard.api.sql import lake_to_read
from laggard.api.targets import Location
from laggard.errors import LaggardError, UsageError
from laggard.lake import Lake, layout
from laggard.operations.fleet.moments import moment_ns
from laggard.operations.fleet.results import Fleet
from laggard.operations.fleet.summary import summarise
from laggard.operations.fleet.survey import survey
from laggard.operations.nodes.health import node_health
from laggard.report.exports.files import write_whole
from laggard.report.exports.fleet_metrics import fleet_metrics


def fleet(
    *,
    since: str = "7d",
    until: str | None = None,
    lake: Lake | Location | None = None,
    scheduler: str | None = None,
) -> Fleet:
    """Analyses whatever is new in the lake, and reports on a period.

    `until` is a time or how long ago, such as "1d". `since` is a time, "all", or a length counted
    back from `until`.
    """
    lake, now_ns = lake_to_read(lake), time.time_ns()
    until_ns = now_ns if until is None else moment_ns(until, "--until", now_ns)
    since_ns = None if since == "all" else moment_ns(since, "--since", until_ns)
    if since_ns is not None and since_ns >= until_ns:
        raise UsageError("--since must be before --until, which defaults to now")
    found = survey(lake, scheduler)
    health = node_health(found.diagnosed, lake.cluster(), None if until is None else until_ns)
    return summarise(found, health, since_ns, until_ns)


def write_fleet_metrics(report: Fleet, out: Location) -> Path:
    """Writes Prometheus metrics, as node_exporter's textfile collector reads them."""
    return write_whole(out, fleet_metrics(report, time.time()).encode())


def write_fleet_page(
    report: Fleet, out: Location, *, top: int = 10, lake: Lake | Location | None = None
) -> Path:
    """Writes the fleet's page, and in a folder beside it the pages of the `top` worst jobs."""
    from laggard.api.report import write_report
    from laggard.report.pages.fleet_page import fleet_page

    if Path(out).is_dir():
        raise UsageError(f"{out} is a folder; name the page's file, such as fleet.html")
    lake, folder = Lake.at(lake), Path(out).parent / f"{Path(out).stem}-jobs"
    links = {}
    for job in report.worst_jobs(top)["job"]:
        page = folder / f"{layout.job_scope(job)}.html"
        try:
            write_report(lake.job(job), page)
        except LaggardError as error:
            logging.getLogger("laggard").warning("no page was written for job %s: %s", job, error)
        else:
            links[job] = quote(f"{folder.name}/{page.name}", errors="surrogateescape")
    return write_whole(out, fleet_page(report, top, links))
