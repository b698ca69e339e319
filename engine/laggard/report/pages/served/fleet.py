"""The lists of all jobs and of all hosts."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from laggard.operations.fleet.live import JOB_STATES, JobRow
from laggard.operations.fleet.results import Fleet
from laggard.operations.nodes.states import TO_REPLACE
from laggard.report import wording
from laggard.report.pages.served.frame import Site
from laggard.report.text import fleet as fleet_text

Row = TypeVar("Row")

ROWS_ON_A_PAGE = 300
_HOSTS_SHOWN = 5
# Each puts first what a reader who picks that column wants to see first.
ORDERS: dict[str, Callable[[JobRow], Any]] = {
    "attention": lambda row: (
        not row.alert,
        not row.needs_attention,
        row.state != "running",
        -(row.lost_fraction or 0),
    ),
    "job": lambda row: row.job.casefold(),
    "state": lambda row: JOB_STATES.index(row.state),
    "loss": lambda row: (row.lost_fraction is None, -(row.lost_fraction or 0)),
    "gpu-time": lambda row: (row.lost_gpu_hours is None, -(row.lost_gpu_hours or 0)),
    "ranks": lambda row: -(row.info.ranks_seen if row.info else 0),
    "steps": lambda row: -(row.info.steps if row.info else 0),
    "changed": lambda row: -row.changed_s,
}


@dataclass(frozen=True)
class Paged(Generic[Row]):
    rows: Sequence[Row]
    number: int
    pages: int
    total: int

    @classmethod
    def of(cls, rows: Sequence[Row], number: int) -> "Paged[Row]":
        pages = max(-(-len(rows) // ROWS_ON_A_PAGE), 1)
        number = min(max(number, 1), pages)
        start = (number - 1) * ROWS_ON_A_PAGE
        return cls(rows[start : start + ROWS_ON_A_PAGE], number, pages, len(rows))


def jobs_page(
    site: Site, rows: Sequence[JobRow], report: Fleet | None, search: str, order: str, page: int
) -> bytes:
    """`order` is a key of `ORDERS`, with a minus before it to turn it around."""
    words = search.casefold().split()
    found = [row for row in rows if _matches(_job_text(row), words)] if words else rows
    found = sorted(found, key=ORDERS[order.removeprefix("-")], reverse=order.startswith("-"))
    unfit = report.unhealthy_nodes.rows(named=True) if report else []
    to_replace = [host["host"] for host in unfit if host["state"] in TO_REPLACE]
    states = Counter(row.state for row in rows)
    return site.page(
        "jobs.html",
        shown=Paged.of(found, page),
        search=search,
        order=order,
        report=report,
        text=fleet_text,
        jobs=len(rows),
        states={state: states[state] for state in JOB_STATES},
        in_trouble=sum(row.needs_attention for row in rows),
        to_replace=to_replace,
        hosts_shown=_HOSTS_SHOWN,
    )


def hosts_page(site: Site, hosts: Sequence[Mapping[str, Any]], search: str, page: int) -> bytes:
    """`hosts` are the rows of `laggard nodes`."""
    words = search.casefold().split()
    found = [h for h in hosts if _matches(f"{h['host']} {_host_state(h)} {h['reason']}", words)]
    return site.page(
        "hosts.html",
        shown=Paged.of(found, page),
        search=search,
        tally=fleet_text.tally(Counter(map(_host_state, hosts))),
        to_replace=sum(host["state"] in TO_REPLACE for host in hosts),
        hosts=len(hosts),
    )


def _host_state(host: Mapping[str, Any]) -> str:
    return str(host["state"]).replace("_", " ")


def _job_text(row: JobRow) -> str:
    causes = map(wording.cause, row.diagnosis.findings if row.diagnosis else ())
    alert = row.alert.state if row.alert else ""
    return " ".join([row.job, row.state, row.verdict or "", alert, *causes, *row.hosts])


def _matches(text: str, words: list[str]) -> bool:
    text = text.casefold()
    return all(word in text for word in words)
