"""Starts and stops a server."""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from laggard.api.targets import Location
from laggard.api.watch_state import sole_user
from laggard.errors import LaggardError, UsageError
from laggard.lake import Lake
from laggard.operations.watch.alerts import DEFAULT_SLOWDOWN, Alert, check_slowdown
from laggard.operations.watch.captures import CaptureBudget
from laggard.operations.watch.webhook import Webhook
from laggard.readers.base import ReadOptions
from laggard.report.pages.links import SiteLinks
from laggard.report.pages.page import compile_templates
from laggard.server.access import TOKEN_VARIABLE, Access
from laggard.server.catalog import Catalog
from laggard.server.folders import checked_root, state_folder
from laggard.server.follower import Follower
from laggard.server.following import Following
from laggard.server.routes import Routes

DEFAULT_PORT = 8517
# Schedulers wait 30 s or more before they kill.
_STOPPING_S = 8.0
# No route takes a body.
_MOST_BODY_BYTES = 2**16
_log = logging.getLogger("laggard")


def serve(
    root: Location,
    *,
    port: int = DEFAULT_PORT,
    host: str = "127.0.0.1",
    url: str | None = None,
    allow_hosts: Sequence[str] = (),
    interval_s: float = 5.0,
    slowdown: float = DEFAULT_SLOWDOWN,
    hang_after_s: float | None = None,
    webhook: str | None = None,
    capture: bool = False,
    captures_per_day: int = CaptureBudget.per_day,
    capture_bytes: int = CaptureBudget.disk_bytes,
    state: Location | None = None,
    lake: Lake | Location | None = None,
    options: ReadOptions | None = None,
    scheduler: str | None = None,
    on_alert: Callable[[Alert], None] | None = None,
) -> "Server":
    """Starts to follow every job folder under `root`, and to serve pages about them.

    It runs on threads of its own until `stop()`, or the end of a `with` block. `url` is the address
    by which readers reach it, for the links in alerts. Port 0 takes any that is free.
    """
    check_slowdown(slowdown)
    if interval_s <= 0:
        raise UsageError("the interval must be longer than zero seconds")
    public = checked_url(url) if url else None
    names = [*allow_hosts, *([urlsplit(public).netloc] if public else [])]
    access = Access.of(host, os.environ.get(TOKEN_VARIABLE), names)
    folder, lake = checked_root(root), Lake.at(lake)
    hook = Webhook(webhook) if webhook else None
    with ExitStack() as held:
        sockets = [held.enter_context(each) for each in _listen(host, port)]
        own = _own_url(host, sockets[0].getsockname()[1])
        place = Path(state) if state else state_folder(folder, lake)
        held.enter_context(sole_user(place / "root"))
        how = Following(
            catalog=Catalog(lake, scheduler),
            options=options or ReadOptions(),
            scheduler=scheduler,
            state=place,
            slowdown=slowdown,
            hang_after_s=hang_after_s,
            webhook=hook,
            capture=CaptureBudget(captures_per_day, capture_bytes) if capture else None,
            links=SiteLinks(public or own),
            on_alert=on_alert or (lambda alert: None),
        )
        follower = Follower(folder, how, interval_s)
        follower.start()
        return Server(public or own, follower, access, sockets, held.pop_all())


class Server:
    """A running server, which readers reach at `url`."""

    def __init__(
        self,
        url: str,
        follower: Follower,
        access: Access,
        sockets: list[socket.socket],
        held: ExitStack,
    ) -> None:
        self.url, self.port = url, int(sockets[0].getsockname()[1])
        self._follower, self._held = follower, held
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=(access, sockets), daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def stop(self) -> bool:
        """Says whether all work ended in time. What is cut off leaves the lake as it was."""
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stopping.set)
        with self._held:
            ended = self._follower.stop(_STOPPING_S)
            self._thread.join(1.0)
        return ended and not self._thread.is_alive()

    def _run(self, access: Access, sockets: list[socket.socket]) -> None:
        try:
            self._loop.run_until_complete(self._answer_requests(access, sockets))
        finally:
            self._loop.close()

    async def _answer_requests(self, access: Access, sockets: list[socket.socket]) -> None:
        from tornado.httpserver import HTTPServer

        from laggard.server.web import Pools, application

        prefix = urlsplit(self.url).path
        routes = Routes(self._follower, SiteLinks(prefix), SiteLinks(self.url))
        pools = [ThreadPoolExecutor(threads) for threads in (2, 3, 3)]
        server = HTTPServer(
            application(routes, access, prefix, Pools(*pools)),
            max_body_size=_MOST_BODY_BYTES,
            idle_connection_timeout=120,
            body_timeout=30,
        )
        server.add_sockets(sockets)
        pools[0].submit(compile_templates)
        await self._stopping.wait()
        server.stop()
        for pool in pools:
            await asyncio.to_thread(pool.shutdown, cancel_futures=True)
        await server.close_all_connections()


def serve_until_signalled(start: Callable[[ExitStack], Server]) -> None:
    """For a process of our own, which SIGTERM or Ctrl-C ends with status 0.

    `start` is given a stack for whatever must be cleaned up after the server has stopped.
    """
    signalled = threading.Event()

    def note_signal(*_: Any) -> None:
        signalled.set()

    with ExitStack() as held:
        for number in (signal.SIGTERM, signal.SIGINT):
            held.callback(signal.signal, number, signal.signal(number, note_signal))
        server = start(held)
        # A page makes many short calls into libraries, and waits this long for its turn after each.
        sys.setswitchinterval(0.0005)
        _log.info("serving at %s/", server.url)
        signalled.wait()
        ended = server.stop()
    if not ended:
        _log.info("an analysis was cut off, and will be made again at the next start")
        sys.stdout.flush()
        # Python cannot end while a library's code runs on another thread.
        os._exit(0)


def checked_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or any(mark in url for mark in "@?# ") or not url.isprintable():
        raise UsageError(
            "--url must be the address at which people reach the server, as in "
            "https://laggard.example"
        )
    return url.rstrip("/")


def require_tornado() -> None:
    try:
        import tornado.netutil  # noqa: F401
    except ImportError:
        raise LaggardError("the server needs Tornado: pip install 'laggard[serve]'") from None


def _listen(host: str, port: int) -> list[socket.socket]:
    require_tornado()
    from tornado.netutil import bind_sockets

    if not 0 <= port < 2**16:
        raise UsageError("a port is a number from 0 to 65535")
    try:
        return bind_sockets(port, host)
    except OSError as error:
        raise LaggardError(f"cannot listen on {host}, port {port}: {error.strerror}") from None


def _own_url(host: str, port: int) -> str:
    name = socket.gethostname() if host in ("", "0.0.0.0", "::") else host
    return f"http://{f'[{name}]' if ':' in name else name}:{port}"
