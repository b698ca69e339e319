"""The thread that writes, so that a slow or full disk never holds up training."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from laggard.recorder.clocks import Step
from laggard.recorder.files import RankFiles

_BATCH_STEPS = 1_000
_CLOSE_TIMEOUT_S = 5.0
_log = logging.getLogger("laggard")


class Writer:
    """Every `interval_s`, writes the finished steps or, if there are none, where the rank is."""

    def __init__(
        self,
        files: RankFiles,
        done: deque[Step],
        position: Callable[[], dict[str, Any]],
        interval_s: float,
    ) -> None:
        self._files, self._done, self._position = files, done, position
        self._interval_s = interval_s
        self._unwritten: list[Step] = []
        self._status: dict[str, Any] | None = None
        self._state = "running"
        self._failing = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="laggard-recorder", daemon=True)
        self._thread.start()

    def close(self, state: str) -> None:
        self._state = state
        self._closing.set()
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        self._flush()
        while not self._closing.wait(self._interval_s):
            self._flush()
        self._flush()

    def _flush(self) -> None:
        try:
            state = self._state
            if not self._write_steps() or state != "running" or self._status is None:
                self._write_status(state)
        except Exception as error:
            if not self._failing:
                _log.warning("the step recorder cannot write, and will keep trying: %s", error)
            self._failing = True
        else:
            self._failing = False

    def _write_steps(self) -> bool:
        wrote = bool(self._unwritten or self._done)
        # Steps that finish meanwhile wait for the next turn.
        left = len(self._done)
        while self._unwritten or left:
            if not self._unwritten:
                self._unwritten = [self._done.popleft() for _ in range(min(left, _BATCH_STEPS))]
                left -= len(self._unwritten)
            self._files.append(self._unwritten)
            self._unwritten = []
        return wrote

    def _write_status(self, state: str) -> None:
        status = {"state": state, **self._position()}
        if status != self._status:
            self._files.write_status(status)
            self._status = status
