"""Ways to interrupt a command.

A commit lasts a millisecond, which a timer would rarely hit. So half the faults strike just before
the nth change that the command makes to the lake's files, found through Python's audit hook.
"""

import errno
import os
import random
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.soaking.checks import run
from benchmarks.soaking.forking import Outcome

KINDS = ("kill", "ctrl-c", "full-disk")
_CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir"}
_INTERRUPTED = 128 + signal.SIGINT


@dataclass(frozen=True)
class Profile:
    """What an uninterrupted run takes."""

    seconds: float
    file_operations: int
    largest_file: int


@dataclass(frozen=True)
class Fault:
    kind: str
    file_operation: int | None = None
    seconds: float | None = None
    # No file may grow past this, which fails the writes of C libraries too.
    file_limit: int | None = None

    def check(self, outcome: Outcome) -> bool:
        """Whether the command said that all went well."""
        if self.kind == "kill" and outcome.status == -signal.SIGKILL:
            return False
        status, said = outcome.result()
        expected = {"kill": 0, "ctrl-c": _INTERRUPTED, "full-disk": 1}[self.kind]
        assert status in (0, expected), f"exit status {status}: {said}"
        assert "Traceback" not in said, said
        if status == 1:
            assert any(os.strerror(code) in said for code in (errno.ENOSPC, errno.EFBIG)), said
        return status == 0 and "were not stored" not in said


def choose(kind: str, run: Profile, chance: random.Random, *, at_file_operation: bool) -> Fault:
    if at_file_operation:
        return Fault(kind, file_operation=chance.randrange(run.file_operations))
    if kind == "full-disk":
        return Fault(kind, file_limit=int(run.largest_file ** chance.random()))
    return Fault(kind, seconds=chance.uniform(0, run.seconds))


def profile(command: list[str], lake: Path) -> Profile:
    operations: list[str] = []
    on_file_operation(lake, lambda event, _: operations.append(event))
    started = time.monotonic()
    status, said = run(command)
    assert status == 0, said
    largest = max(path.stat().st_size for path in lake.rglob("*") if path.is_file())
    return Profile(time.monotonic() - started, len(operations), largest)


def suffer(fault: Fault, command: list[str], lake: Path) -> tuple[int, str]:
    """Runs the command under the fault, and gives its exit status and messages."""
    running, seen, freed = True, -1, False

    def strike() -> None:
        os.kill(os.getpid(), signal.SIGKILL if fault.kind == "kill" else signal.SIGINT)

    def on_ctrl_c(*_: Any) -> None:
        if running:
            raise KeyboardInterrupt

    def count(event: str, path: str) -> None:
        nonlocal seen, freed
        seen += 1
        if fault.kind != "full-disk":
            if seen == fault.file_operation:
                strike()
        elif seen >= (fault.file_operation or 0) and not freed:
            # The disk stays full until the command deletes some data.
            freed = event == "os.remove" and path.endswith(".parquet") and Path(path).exists()
            if event not in ("os.remove", "os.rmdir"):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    signal.signal(signal.SIGINT, on_ctrl_c)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if fault.file_limit is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (fault.file_limit, limits[1]))
    if fault.file_operation is not None:
        on_file_operation(lake, count)
    outcome = (_INTERRUPTED, "")
    # The signal may come just before or after the command.
    with suppress(KeyboardInterrupt):
        if fault.seconds is not None:
            threading.Timer(fault.seconds, strike).start()
        outcome = run(command)
        running = False
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return outcome


def on_file_operation(lake: Path, callback: Callable[[str, str], None]) -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        changes = event in _CHANGES or (event == "open" and arguments[2] & os.O_CREAT)
        if changes and str(arguments[0]).startswith(str(lake)):
            callback(event, str(arguments[0]))

    sys.addaudithook(hook)
