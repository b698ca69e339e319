"""Connects the routes to Tornado, and turns away requests that may not be answered."""

import asyncio
import logging
import re
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any

import tornado.web

from laggard.errors import InputError, LaggardError, UsageError
from laggard.report.pages.links import name_in
from laggard.report.pages.served.job import NotFoundError
from laggard.server.access import TOKEN_VARIABLE, Access
from laggard.server.following import FAILURES, describe
from laggard.server.routes import TEXT, Query, Reply, Routes, json_reply

_NAME, _NUMBER = "([^/]+)", "([0-9]{1,18})"
_PATHS: dict[str, Callable[..., Reply]] = {
    "/": Routes.jobs,
    f"/jobs/{_NAME}": Routes.job,
    f"/jobs/{_NAME}/steps/{_NUMBER}": Routes.step,
    f"/jobs/{_NAME}/ranks/{_NUMBER}": Routes.rank,
    f"/jobs/{_NAME}/(step|rank)s": Routes.go_to,
    "/hosts": Routes.hosts,
    f"/hosts/{_NAME}": Routes.host,
    "/api/jobs": Routes.jobs_json,
    "/api/jobs/(.+)": Routes.job_json,
    "/metrics": Routes.metrics,
    "/healthz": Routes.health,
    f"/static/{_NAME}": Routes.asset,
}
# These answer from memory, and so never queue behind a page that reads the lake.
_FROM_MEMORY = (Routes.jobs, Routes.hosts, Routes.jobs_json, Routes.job_json, Routes.metrics)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
        "connect-src 'self'; img-src data: blob:; base-uri 'none'; form-action 'self'; "
        "frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "private, no-cache",
    "Server": "laggard",
}
_log = logging.getLogger("laggard")


@dataclass(frozen=True)
class Pools:
    lists: Executor
    pages: Executor
    parts: Executor


def application(
    routes: Routes, access: Access, prefix: str, pools: Pools
) -> tornado.web.Application:
    """A proxy may pass on the `prefix` under which it shows the server, or take it off."""
    settings = {"routes": routes, "access": access, "prefix": prefix, "pools": pools}
    return tornado.web.Application(
        [(r".*", _Handler, settings)], compress_response=True, log_function=lambda handler: None
    )


class _Handler(tornado.web.RequestHandler):
    def initialize(self, routes: Routes, access: Access, prefix: str, pools: Pools) -> None:
        self._routes, self._access, self._pools = routes, access, pools
        path = self.request.path
        self._path = path.removeprefix(prefix) if f"{path}/".startswith(f"{prefix}/") else path

    def set_default_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.set_header(name, value)

    def prepare(self) -> None:
        headers = self.request.headers
        if not self._access.knows_host(headers.get("Host", "")):
            self._refuse(400, "This server is not known by that name; start it with --allow-host.")
        elif not self._access.admits(headers.get("Authorization", "")):
            challenge = {"WWW-Authenticate": 'Basic realm="Laggard", charset="UTF-8"'}
            self._refuse(401, f"Give ${TOKEN_VARIABLE} as a bearer token or password.", challenge)
        elif self.request.method not in ("GET", "HEAD"):
            self._refuse(
                405,
                "This server only reads: it accepts no request that would change anything.",
                {"Allow": "GET, HEAD"},
            )

    async def get(self) -> None:
        arguments = self.request.query_arguments
        query = {name: values[-1].decode(errors="replace") for name, values in arguments.items()}
        route, names = _route(self._path)
        if route is Routes.asset:
            route = partial(
                route, compressed="gzip" in self.request.headers.get("Accept-Encoding", "")
            )
        answer = partial(self._answer, route, query, names)
        if route is Routes.health:
            self._send(answer())
            return
        pools = self._pools
        pool = pools.lists if route in _FROM_MEMORY else pools.pages
        pool = pools.parts if "part" in query else pool
        try:
            self._send(await asyncio.get_running_loop().run_in_executor(pool, answer))
        except asyncio.CancelledError:
            self._refuse(503, "The server is stopping.")

    head = get

    def write_error(self, status_code: int, **details: Any) -> None:
        self._refuse(status_code, HTTPStatus(status_code).phrase)

    def _answer(self, route: Callable[..., Reply] | None, query: Query, names: list[str]) -> Reply:
        try:
            if route is None:
                raise NotFoundError("There is no such page.")
            with self._routes.readers.being_served():
                return route(self._routes, query, *names)
        except FAILURES as error:
            status = _status_of(error)
            if not isinstance(error, LaggardError):
                _log.warning("%s failed: %s", self._path, describe(error))
            if self._path.startswith("/api/"):
                return json_reply({"error": describe(error)}, status)
            return Reply(self._routes.site.message(status.phrase, describe(error)), status=status)

    def _refuse(self, status: int, text: str, headers: dict[str, str] | None = None) -> None:
        self._send(Reply(f"{text}\n".encode(), TEXT, status, headers or {}))

    def _send(self, reply: Reply) -> None:
        self.set_status(reply.status)
        for name, value in {"Content-Type": reply.media_type, **reply.headers}.items():
            self.set_header(name, value)
        self.finish(reply.body)


def _route(path: str) -> tuple[Callable[..., Reply] | None, list[str]]:
    """Names are decoded after the match, so that one may hold a slash."""
    for pattern, route in _PATHS.items():
        if found := re.fullmatch(pattern, path.rstrip("/") or "/"):
            return route, [name_in(segment) for segment in found.groups()]
    return None, []


def _status_of(error: BaseException) -> HTTPStatus:
    if isinstance(error, NotFoundError):
        return HTTPStatus.NOT_FOUND
    if isinstance(error, UsageError):
        return HTTPStatus.BAD_REQUEST
    if isinstance(error, InputError):
        return HTTPStatus.UNPROCESSABLE_ENTITY
    return HTTPStatus.INTERNAL_SERVER_ERROR
