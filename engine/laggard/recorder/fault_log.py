"""Lets `faulthandler` write a rank's stacks when Python code cannot run.

That is at a crash, at SIGTERM, and while C code holds the GIL. A process has one of each of these
handlers, so the job's own come first.
"""

import contextlib
import faulthandler
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .files import open_in_folder
from .patching import Function, wrap

_LONGEST_TICK_S = 5.0
_arm, _disarm = faulthandler.dump_traceback_later, faulthandler.cancel_dump_traceback_later


class FaultLog:
    """The watchdog reads stacks without the GIL, which is safe only while no Python code runs.

    So a thread that never touches the disk keeps putting it off, and it fires only if that thread
    is starved for as long as a hang takes.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._owner: object = None
        self._file: Any = None
        self._thread: threading.Thread | None = None
        self._closing = threading.Event()
        self._on_crash = self._on_term = self._armed = self._fired = False
        self._job_has_watchdog = False
        wrap(faulthandler, "dump_traceback_later", self._giving_way)
        # A forked child that inherits an armed watchdog deadlocks when it exits.
        os.register_at_fork(
            before=self._before_fork, after_in_parent=self._unlock, after_in_child=self._in_child
        )

    def keep(self, owner: object, path: Path, limit_s: Callable[[], float]) -> None:
        """Opens the log, or empties it after a stall that has ended. For the writer's thread."""
        if self._owner is None:
            file = open_in_folder(path, "ab")
            with self._lock:
                if self._owner is None:
                    self._open(owner, file, limit_s)
                else:
                    file.close()
        elif self._owner is owner and self._fired:
            self._fired = False
            self._file.truncate(0)

    def close(self, owner: object) -> None:
        if self._owner is owner:
            self._closing.set()
            if self._thread:
                self._thread.join(1.0)
            with self._lock:
                self._release()

    def _open(self, owner: object, file: Any, limit_s: Callable[[], float]) -> None:
        self._owner, self._file, self._closing = owner, file, threading.Event()
        self._on_crash = not faulthandler.is_enabled()
        if self._on_crash:
            faulthandler.enable(file)
        self._on_term = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if self._on_term:
            faulthandler.register(signal.SIGTERM, file, all_threads=False, chain=True)
        self._thread = threading.Thread(
            target=self._put_off, args=(limit_s,), name="laggard-watchdog", daemon=True
        )
        self._thread.start()

    def _put_off(self, limit_s: Callable[[], float]) -> None:
        while not self._job_has_watchdog:
            seconds, armed_at = limit_s(), time.monotonic()
            with self._lock, contextlib.suppress(Exception):
                if self._file and not self._job_has_watchdog:
                    _arm(seconds, file=self._file)
                    self._armed = True
            if self._closing.wait(min(seconds / 4, _LONGEST_TICK_S)):
                return
            self._fired |= time.monotonic() - armed_at >= seconds

    def _release(self) -> None:
        self._stop_watchdog()
        if self._on_crash:
            faulthandler.disable()
        handler = signal.getsignal(signal.SIGTERM)
        if self._on_term and handler == signal.SIG_DFL:
            faulthandler.unregister(signal.SIGTERM)
        elif self._on_term and handler and threading.current_thread() is threading.main_thread():
            # Unregistering also removes a handler that the job has set since.
            faulthandler.unregister(signal.SIGTERM)
            signal.signal(signal.SIGTERM, handler)
        if self._file:
            self._file.close()
        self._owner = self._file = self._thread = None
        self._on_crash = self._on_term = self._fired = False

    def _stop_watchdog(self) -> None:
        if self._armed:
            self._armed = False
            _disarm()

    def _giving_way(self, original: Function) -> Function:
        def dump_traceback_later(*args: Any, **kwargs: Any) -> Any:
            with self._lock:
                self._job_has_watchdog, self._armed = True, False
            return original(*args, **kwargs)

        return dump_traceback_later

    def _before_fork(self) -> None:
        self._lock.acquire()
        self._stop_watchdog()

    def _unlock(self) -> None:
        self._lock.release()

    def _in_child(self) -> None:
        self._lock = threading.RLock()
        self._release()


FAULT_LOG = FaultLog()
