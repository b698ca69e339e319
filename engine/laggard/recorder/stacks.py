"""Stacks as functions, files and lines, innermost first. Variables are never read."""

import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from itertools import islice
from types import FrameType
from typing import Any

from .settings import SIGNALLED

_MOST_FRAMES, _MOST_THREADS, _MOST_CHARACTERS = 100, 32, 400
# What schedulers and people end a job with.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def thread_stacks() -> list[dict[str, Any]]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    # The main thread is the oldest, and so comes last.
    threads = list(sys._current_frames().items())[::-1]
    return [
        {"id": ident, "name": names.get(ident, ""), "frames": _frames(traceback.walk_stack(frame))}
        for ident, frame in threads
        if not names.get(ident, "").startswith("laggard-")
    ][:_MOST_THREADS]


def error_record(error: BaseException) -> dict[str, Any]:
    try:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    except Exception:
        lines = []
    # A loader worker's error comes with its traceback, which ends in the cause.
    chosen = lines[-1:] if any("Traceback" in line for line in lines) else lines[:1]
    signalled = told_to_stop() or _in_handler(traceback.walk_tb(error.__traceback__), _STOP_SIGNALS)
    return {
        "text": ": ".join([*[SIGNALLED] * signalled, type(error).__name__, *chosen])[
            :_MOST_CHARACTERS
        ],
        "time_ns": time.time_ns(),
        "frames": _frames(reversed(list(traceback.walk_tb(error.__traceback__)))),
    }


def raised_by_signal_handler(error: BaseException) -> bool:
    """A handler runs wherever the main thread is, so its error can surface in the recorder."""
    return _in_handler(traceback.walk_tb(error.__traceback__), signal.valid_signals())


def told_to_stop() -> bool:
    """Whether the caller runs inside the job's handler of a signal such as SIGTERM."""
    return _in_handler(traceback.walk_stack(sys._getframe()), _STOP_SIGNALS)


def _in_handler(walked: Iterable[tuple[FrameType, int]], signals: Iterable[int]) -> bool:
    handlers = map(signal.getsignal, signals)
    # A partial function keeps the real one in `func`.
    codes = [getattr(getattr(each, "func", each), "__code__", None) for each in handlers]
    return any(frame.f_code in codes for frame, _ in walked)


def _frames(walked: Iterable[tuple[FrameType, int]]) -> list[tuple[str, str, int]]:
    kept = islice(walked, _MOST_FRAMES)
    return [(frame.f_code.co_name, frame.f_code.co_filename, line) for frame, line in kept]
