"""Starts servers on this machine, and asks them as a client does."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

from laggard.server.run import serve
from support.live_job import LiveJob

PATIENCE_S = 180


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    text: str

    def json(self):
        assert self.status == 200, self.text
        return json.loads(self.text)


@dataclass
class Client:
    port: int
    token: str | None = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def get(self, path, method="GET", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        bearer = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        try:
            connection.request(method, path, headers=bearer | headers)
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read().decode())
        finally:
            connection.close()

    def jobs(self):
        return {row["job"]: row for row in self.get("/api/jobs").json()}

    def wait_for(self, job, **fields):
        """The job's entry in /api/jobs, once it has these values."""
        return until(lambda: self.jobs().get(job, {}), lambda row: fields.items() <= row.items())


def until(get, done=bool):
    deadline = time.monotonic() + PATIENCE_S
    while not done(value := get()):
        assert time.monotonic() < deadline, f"still {value!r}"
        time.sleep(0.05)
    return value


def running_job(folder, **options):
    """Its files bear the present time, however many steps it has run."""
    job = LiveJob(folder, **options)
    write = job.write

    def write_now(*arguments):
        job.now = time.time()
        write(*arguments)

    job.write = write_now
    return job


@contextmanager
def server(root, **options):
    """In this process. A loaded machine must not make its jobs look hung."""
    options = {"interval_s": 0.2, "hang_after_s": 3600} | options
    with serve(root, port=0, **options) as running:
        yield Client(running.port)


@contextmanager
def server_process(log, *arguments, token=None):
    """The real command, and a client of it. What it prints goes to `log`."""
    command = [sys.executable, "-m", "laggard", "serve", *map(str, arguments), "--port=0"]
    environment = os.environ | ({"LAGGARD_TOKEN": token} if token else {})
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    try:
        text = until(log.read_text, lambda text: "serving at" in text or process.poll() is not None)
        found = re.search(r"serving at http://[^:]+:(\d+)/", text)
        assert found, text
        yield process, Client(int(found[1]), token)
    finally:
        process.kill()
        process.wait()
