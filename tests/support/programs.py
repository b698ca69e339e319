"""Runs the outside programs that check our files."""

import re
import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest


def check(program, *arguments, **options):
    if not shutil.which(program):
        pytest.skip(f"needs {program} on the PATH")
    done = subprocess.run([program, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@contextmanager
def running_prometheus(folder, *flags):
    """Its URL. `folder` holds its config.yml."""
    if not shutil.which("prometheus"):
        pytest.skip("install Debian's prometheus package")
    flags = ["--config.file=config.yml", "--storage.tsdb.path=data", *flags]
    with (folder / "log").open("w") as log:
        command = ["prometheus", *flags, "--web.listen-address=127.0.0.1:0"]
        server = subprocess.Popen(command, cwd=folder, stderr=log)
    try:
        yield _when_ready(server, folder / "log")
    finally:
        server.terminate()
        server.wait()


def _when_ready(server, log):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        text = log.read_text()
        address = re.search(r"Listening on.*address=(127\.0\.0\.1:\d+)", text)
        if address and "ready to receive" in text:
            return f"http://{address[1]}"
        time.sleep(0.1)
    raise AssertionError(log.read_text())
