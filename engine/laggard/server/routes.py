"""What each address gives. No route changes anything, takes SQL or names a file."""

import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from laggard.analysis.correlate.hosts import host_key, match_hosts
from laggard.analysis.overview.summary import Zoom
from laggard.errors import UsageError
from laggard.limits import MAX_RANK, MAX_STEP
from laggard.operations.fleet.live import JobRow
from laggard.operations.nodes.states import Node
from laggard.report.exports import server_metrics
from laggard.report.exports.documents import json_document
from laggard.report.exports.fleet_metrics import fleet_metrics
from laggard.report.pages.links import SiteLinks
from laggard.report.pages.served import fleet, host
from laggard.report.pages.served.assets import assets
from laggard.report.pages.served.frame import Site
from laggard.report.pages.served.job import JobPages, NotFoundError, undiagnosed_page
from laggard.server.follower import Follower

Query = Mapping[str, str]

HTML = "text/html; charset=utf-8"
JSON = "application/json"
TEXT = "text/plain; charset=utf-8"
_METRICS = "text/plain; version=0.0.4; charset=utf-8"
_CACHE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Reply:
    body: bytes
    media_type: str = HTML
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)


class Routes:
    """Each method takes the query, then the names in the path."""

    def __init__(self, follower: Follower, links: SiteLinks, full_links: SiteLinks) -> None:
        """Pages use `links`, which are paths. Metrics leave the site, and use `full_links`."""
        self._follower, self._catalog = follower, follower.catalog
        self._links, self._full_links = links, full_links
        self._parts, self.readers = _PartCache(), follower.readers

    @property
    def site(self) -> Site:
        return Site(self._links, self._follower.problems())

    def jobs(self, query: Query) -> Reply:
        order, report = query.get("sort") or "attention", self._catalog.report
        if order.removeprefix("-") not in fleet.ORDERS:
            raise UsageError(f"Jobs can be sorted by {', '.join(fleet.ORDERS)}.")
        rows, search, page = self._follower.rows(), query.get("q", ""), _number(query, "page") or 1
        return Reply(
            fleet.jobs_page(self.site, rows, report.shown if report else None, search, order, page)
        )

    def job(self, query: Query, name: str) -> Reply:
        row = self._row(name)
        if row.diagnosis is None:
            return Reply(undiagnosed_page(self.site, row))
        pages = self._pages(row)
        zoom = Zoom(_range(query, "steps", MAX_STEP), _range(query, "ranks", MAX_RANK))
        parts = {"charts": lambda: pages.charts(zoom), "costs": pages.costs}
        return self._page_or_part(query, pages.page, parts, (name, pages.version, zoom))

    def step(self, query: Query, name: str, number: str) -> Reply:
        pages, step, rank = self._pages(self._row(name)), int(number), _number(query, "rank")
        rank = None if rank is None or rank > MAX_RANK else rank
        parts = {"story": lambda: pages.step_story(step, rank)}
        key = (name, pages.version, step, rank)
        return self._page_or_part(query, lambda: pages.step_page(step, rank), parts, key)

    def rank(self, query: Query, name: str, number: str) -> Reply:
        pages, rank = self._pages(self._row(name)), int(number)
        if rank > MAX_RANK:
            raise NotFoundError(f"Job {name} has no rank {rank}.")
        parts = {
            "history": lambda: pages.rank_history(rank),
            "operators": lambda: pages.rank_operators(rank),
        }
        key = (name, pages.version, rank)
        return self._page_or_part(query, lambda: pages.rank_page(rank), parts, key)

    def go_to(self, query: Query, name: str, kind: str) -> Reply:
        """Where the forms that ask for a step or a rank lead."""
        number = _number(query, "number")
        if number is None:
            raise UsageError(f"Give the number of a {kind}.")
        link = self._links.step if kind == "step" else self._links.rank
        return Reply(b"", status=303, headers={"Location": link(self._row(name).job, number)})

    def hosts(self, query: Query) -> Reply:
        rows = list(report.hosts.values()) if (report := self._catalog.report) else []
        page = _number(query, "page") or 1
        return Reply(fleet.hosts_page(self.site, rows, query.get("q", ""), page))

    def host(self, query: Query, name: str) -> Reply:
        node, tested, jobs = self._host(name)
        cluster = self._catalog.lake.cluster()
        parts = {
            "telemetry": lambda: host.host_telemetry(
                self.site, cluster, node.host, jobs, time.time_ns()
            )
        }
        return self._page_or_part(
            query,
            lambda: host.host_page(self.site, node, tested, jobs, cluster.revision),
            parts,
            (node.host, cluster.revision, len(jobs), time.time() // 3600),
        )

    def jobs_json(self, query: Query) -> Reply:
        return json_reply([row.to_dict() for row in self._follower.rows()])

    def job_json(self, query: Query, name: str) -> Reply:
        row = self._row(name)
        if row.diagnosis is not None:
            return Reply(json_document(row.diagnosis.to_dict()), JSON)
        if row.error:
            return json_reply({"job": name, "error": row.error}, 422)
        waiting = json_reply({"job": name, "error": "it has not been diagnosed yet"}, 503)
        return Reply(waiting.body, JSON, waiting.status, {"Retry-After": "5"})

    def metrics(self, query: Query) -> Reply:
        follower, report = self._follower, self._catalog.report
        rows, unsent = follower.rows(), sum(job.watch.unsent for job in follower.folders.values())
        recent = server_metrics.recent_jobs(rows, time.time())
        text = server_metrics.server_metrics(rows, not follower.problems(), follower.lag_s, unsent)
        text += server_metrics.job_metrics(recent, self._full_links)
        if report:
            text += server_metrics.host_metrics(report.hosts.values(), recent, self._full_links)
            text += fleet_metrics(report.week, report.made_s)
        return Reply(text.encode(errors="backslashreplace"), _METRICS)

    def health(self, query: Query) -> Reply:
        problems = self._follower.problems()
        text = "\n".join([*(problems or ["ok"]), ""])
        return Reply(text.encode(errors="backslashreplace"), TEXT, 503 if problems else 200)

    def asset(self, query: Query, name: str, *, compressed: bool) -> Reply:
        found = next((asset for asset in assets().values() if asset.name == name), None)
        if found is None:
            raise NotFoundError("There is no such page.")
        headers = {"Cache-Control": "private, max-age=31536000, immutable"}
        if not compressed:
            return Reply(found.content, found.media_type, headers=headers)
        return Reply(
            found.compressed, found.media_type, 200, headers | {"Content-Encoding": "gzip"}
        )

    def _row(self, name: str) -> JobRow:
        if row := self._follower.row(name):
            return row
        raise NotFoundError(f"There is no job {name}.")

    def _pages(self, row: JobRow) -> JobPages:
        if row.diagnosis is None:
            raise NotFoundError(row.error or f"Job {row.job} has not been diagnosed yet.")
        job = self._catalog.lake.job(row.job)
        entry = self._catalog.entries.get(row.job)
        diagnosed = entry.job_evidence.job.revision if entry and entry.job_evidence else ""
        version = f"{job.revision[:8]}{diagnosed[:8]}{self._catalog.cluster_revision[:8]}"
        return JobPages(self.site, row, job, row.diagnosis, version)

    def _host(self, name: str) -> tuple[Node, bool, list[JobRow]]:
        """Its state, whether a job could have shown it slow, and its jobs."""
        report = self._catalog.report
        nodes = report.health.nodes if report else {}
        known = name if name in nodes else match_hosts(nodes, [name]).get(name)
        if report is None or known is None:
            raise NotFoundError(f"No diagnosed job or log names a host {name}.")
        rows = filter(None, map(self._follower.row, report.jobs_on.get(host_key(known), [])))
        own = [row for row in rows if known in row.hosts or match_hosts([known], row.hosts)]
        return nodes[known], bool(report.health.ran.get(known)), own

    def _page_or_part(
        self,
        query: Query,
        page: Callable[[], bytes],
        parts: Mapping[str, Callable[[], bytes]],
        key: Hashable,
    ) -> Reply:
        if (name := query.get("part")) is None:
            return Reply(page())
        if name not in parts:
            raise NotFoundError("This page has no such part.")
        return Reply(self._parts.get((name, key), parts[name]))


class _PartCache:
    """The parts that were last asked for. Many readers of one alert share one making of each."""

    def __init__(self) -> None:
        self._held: OrderedDict[Hashable, bytes] = OrderedDict()
        self._making: dict[Hashable, threading.Lock] = {}
        self._lock, self._bytes = threading.Lock(), 0

    def get(self, key: Hashable, make: Callable[[], bytes]) -> bytes:
        with self._lock:
            turn = self._making.setdefault(key, threading.Lock())
        try:
            with turn:
                content = self._held.get(key) or make()
                self._keep(key, content)
        finally:
            with self._lock:
                self._making.pop(key, None)
        return content

    def _keep(self, key: Hashable, content: bytes) -> None:
        with self._lock:
            self._bytes += len(content) - len(self._held.pop(key, b""))
            self._held[key] = content
            while self._bytes > _CACHE_BYTES:
                self._bytes -= len(self._held.popitem(last=False)[1])


def json_reply(value: object, status: int = 200) -> Reply:
    return Reply(json_document(value, one_line=True), JSON, status)


def _number(query: Query, name: str) -> int | None:
    text = query.get(name, "").strip()
    if text and not re.fullmatch("[0-9]{1,18}", text):
        raise UsageError(f"{name.capitalize()} must be a whole number.")
    return int(text) if text else None


def _range(query: Query, name: str, most: int) -> tuple[int, int] | None:
    if not (text := query.get(name)):
        return None
    found = re.fullmatch("([0-9]{1,18})(?:-([0-9]{1,18}))?", text)
    if not found:
        raise UsageError(f"Write the {name} as a range, such as 120-130.")
    first, last = sorted(min(int(end), most) for end in (found[1], found[2] or found[1]))
    return first, last
