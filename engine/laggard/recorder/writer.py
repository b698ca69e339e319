"""The thread that touches the job's folder, so that a slow or full disk never holds up training."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from . import settings
from .clocks import Step
from .files import RankFiles

# While the disk refuses them, this many of the latest steps are kept: about 40 MB.
_BACKLOG_STEPS = 50_000
_BATCH_STEPS = 1_000
_CLOSE_TIMEOUT_S = 5.0
_log = logging.getLogger("laggard")


class Writer:
    """Every `interval_s`, writes the finished steps, runs `chores`, and updates the status."""

    def __init__(
        self,
        files: RankFiles,
        status: Callable[[], dict[str, Any]],
        chores: Callable[[RankFiles], None],
        interval_s: float,
    ) -> None:
        self.done: deque[Step] = deque(maxlen=_BACKLOG_STEPS)
        self._files, self._status, self._chores = files, status, chores
        self._interval_s = interval_s
        self._unwritten: list[Step] = []
        self._written: dict[str, Any] | None = None
        self._written_at = 0.0
        self._begun = self._failing = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="laggard-writer", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(_CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        self._turn()
        while not self._closing.wait(self._interval_s):
            self._turn()
        self._turn()

    def _turn(self) -> None:
        try:
            if not self._begun:
                self._files.set_aside_earlier_process()
                self._begun = True
            stepped = self._write_steps()
            self._chores(self._files)
            self._write_status(stepped)
        except Exception as error:
            if not self._failing:
                _log.warning("the step recorder cannot write, and will keep trying: %s", error)
            self._failing = True
        else:
            self._failing = False

    def _write_steps(self) -> bool:
        wrote = bool(self._unwritten or self.done)
        # Steps that finish meanwhile wait for the next turn.
        left = len(self.done)
        while self._unwritten or left:
            if not self._unwritten:
                self._unwritten = [self.done.popleft() for _ in range(min(left, _BATCH_STEPS))]
                left -= len(self._unwritten)
            self._files.append(self._unwritten)
            self._unwritten = []
        return wrote

    def _write_status(self, stepped: bool) -> None:
        """While steps finish, the rows say where the rank is, so the status can wait."""
        status, before = self._status(), self._written or {}
        quiet_s = time.monotonic() + self._interval_s / 2 - self._written_at
        urgent = any(status[key] != before.get(key) for key in ("state", "capture", "stall"))
        moved = not stepped and status != before
        if urgent or moved or quiet_s >= settings.heartbeat_s(self._interval_s):
            self._files.write_status({**status, "time_ns": time.time_ns()})
            self._written, self._written_at = status, time.monotonic()
