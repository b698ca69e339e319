"""Kills a server while its jobs slow down, and checks the lake and the alerts after a restart."""

import http.client
import json
import os
import shutil
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from benchmarks.soaking import checks, faults
from benchmarks.soaking.forking import in_child, load_kernels_of, start
from benchmarks.soaking.inputs import HEADER, RANKS, SLOW_RANK, timed_rows
from laggard.lake import Lake
from laggard.server.run import serve

_JOBS = ("a", "b")
# The steps that each job has run when it slows down, by the kill, and by the restart.
_HEALTHY, _KILLED, _RESTARTED = 50, 90, 100
_PATIENCE_S = 180


class ServerSoak:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._root, self._lake, self._posts = folder / "root", folder / "lake", folder / "posts"
        with self._afresh() as webhook:
            load_kernels_of(self._first_life, webhook, None)
        with self._afresh() as webhook:
            self.profile: faults.Profile = in_child(self._first_life, webhook, None)

    def interrupt(self, fault: faults.Fault) -> str:
        with self._afresh() as webhook:
            outcome = start(self._first_life, webhook, fault).finish()
            killed = outcome.status == -signal.SIGKILL
            assert killed or outcome.result()
            sent = len(self._alerts())
            self._run_jobs(_KILLED, _RESTARTED)
            in_child(self._second_life, webhook)
        for job in _JOBS:
            count = sum(f"{job} is straggling: rank {SLOW_RANK}" in text for text in self._alerts())
            assert count, f"the alert about job {job} was lost"
            assert count <= 2, f"the alert about job {job} was sent {count} times"
        return f"killed with {sent} of {len(_JOBS)} alerts sent" if killed else "got through"

    def _first_life(self, webhook: str, fault: faults.Fault | None) -> faults.Profile:
        operations = 0

        def kill() -> None:
            os.kill(os.getpid(), signal.SIGKILL)

        def count(*_: str) -> None:
            nonlocal operations
            if fault and operations == fault.file_operation:
                kill()
            operations += 1

        with self._server(webhook) as port:
            _wait_until(lambda: _has_caught_up(port, _HEALTHY))
            self._run_jobs(_HEALTHY, _KILLED)
            faults.on_file_operation(self._lake, count)
            if fault and fault.seconds is not None:
                threading.Timer(fault.seconds, kill).start()
            started = time.monotonic()
            _wait_until(lambda: _has_caught_up(port, _KILLED))
            return faults.Profile(time.monotonic() - started, operations, largest_file=0)

    def _second_life(self, webhook: str) -> None:
        with self._server(webhook) as port:
            _wait_until(lambda: _has_caught_up(port, _RESTARTED))
        lake, expected = Lake(self._lake), [(s, r) for s in range(_RESTARTED) for r in range(RANKS)]
        assert lake.job_ids() == list(_JOBS), f"the lake holds the jobs {lake.job_ids()}"
        for job in lake.stored_jobs():
            assert job.read("steps", ["step", "rank"]).rows() == expected, "rows lost or doubled"
            assert not job.files("redone_steps"), "rows were counted twice"
        checks.assert_tidy(self._lake)

    @contextmanager
    def _server(self, webhook: str) -> Iterator[int]:
        # On a loaded machine, the jobs must not look hung.
        with serve(
            self._root, port=0, lake=self._lake, webhook=webhook, interval_s=0.05, hang_after_s=3600
        ) as server:
            yield server.port

    @contextmanager
    def _afresh(self) -> Iterator[str]:
        """Healthy jobs, no lake, and the URL of a webhook that has had no posts."""
        shutil.rmtree(self._folder, ignore_errors=True)
        for job in _JOBS:
            (self._root / job).mkdir(parents=True)
            (self._root / job / "steps.csv").write_text(HEADER)
        self._posts.touch()
        self._began_s = time.time() - 2 * _RESTARTED
        self._run_jobs(0, _HEALTHY)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            child = start(_take_posts, listener, self._posts)
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
            finally:
                os.kill(child.pid, signal.SIGKILL)
                child.finish()

    def _run_jobs(self, first: int, end: int) -> None:
        for job in _JOBS:
            rows = timed_rows(range(first, end), self._began_s, slow=first >= _HEALTHY, host=job)
            with (self._root / job / "steps.csv").open("a") as table:
                table.write(rows)

    def _alerts(self) -> list[str]:
        return self._posts.read_text().splitlines()


def _take_posts(listener: socket.socket, posts: Path) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            with posts.open("ab") as file:
                file.write(body + b"\n")
            self.send_response(200)
            self.end_headers()

    server = HTTPServer(listener.getsockname(), Handler, bind_and_activate=False)
    server.socket = listener
    server.serve_forever()


def _has_caught_up(port: int, steps: int) -> bool:
    """Whether the server says that it has ingested every step and has no alert left to send."""
    jobs = json.loads(_get(port, "/api/jobs"))
    done = [job["steps"] == steps and (steps == _HEALTHY or bool(job["alert"])) for job in jobs]
    return done == [True] * len(_JOBS) and "\nlaggard_server_unsent_alerts 0" in _get(
        port, "/metrics"
    )


def _get(port: int, path: str) -> str:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=_PATIENCE_S)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def _wait_until(is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while not is_done():
        assert time.monotonic() < deadline, "the server never caught up with its jobs"
        time.sleep(0.05)
