"""Notices that steps have stopped, and keeps what shows where the rank stands."""

import contextlib
import math
import sys
import threading
import time
from collections import deque
from typing import Any

from .files import RankFiles, write_whole
from .stacks import thread_stacks

_LEAST_HANG_S = 60.0
# Starting, saving and evaluating may take this long before they count as a hang.
_LONG_PHASE_S = 1800.0
_RECENT_STEPS = 20


class Pace:
    """How long steps take on the host's clock, and so how long a silence means a hang."""

    def __init__(self, hang_after_s: float | None) -> None:
        self._hang_after_s = hang_after_s
        self._recent: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._longest_s = 0.0
        self._steps = 0
        self.stepped_at, self.stepped_ns = time.monotonic(), time.time_ns()

    def on_step(self) -> None:
        now = time.monotonic()
        # The first step holds the job's start-up.
        if self._steps:
            self._recent.append(now - self.stepped_at)
            self._longest_s = max(self._longest_s, now - self.stepped_at)
        self._steps += 1
        self.stepped_at, self.stepped_ns = now, time.time_ns()

    def usual_s(self) -> float | None:
        recent = sorted(self._recent.copy())
        return recent[len(recent) // 2] if recent else None

    def limit_s(self, in_long_phase: bool) -> float:
        if self._hang_after_s:
            return self._hang_after_s
        least_s = _LONG_PHASE_S if in_long_phase or not self._recent else _LEAST_HANG_S
        return max(least_s, 5 * (self.usual_s() or 0), 2 * self._longest_s)


class StallWatch:
    """Takes the stacks and a flight recorder dump at a stall, and drops them if it ends."""

    def __init__(self, pace: Pace) -> None:
        self.stall: dict[str, Any] | None = None
        self._pace = pace
        self._since = self._taken_at = -math.inf
        self._dumping: threading.Thread | None = None

    def check(self, files: RankFiles, limit_s: float) -> None:
        now, since = time.monotonic(), self._pace.stepped_at
        if self.stall and (since != self._since or now - since < limit_s):
            self.forget(files)
        if now - since < limit_s or (self.stall and now - self._taken_at < limit_s):
            return
        first, self._since, self._taken_at = self.stall is None, since, now
        self.stall = {"time_ns": time.time_ns(), "threads": thread_stacks()}
        if first and not (self._dumping and self._dumping.is_alive()):
            # A dump asks the device about its collectives, and may never return.
            self._dumping = threading.Thread(
                target=_write_dump, args=(files,), name="laggard-dump", daemon=True
            )
            self._dumping.start()

    def forget(self, files: RankFiles) -> None:
        self.join()
        if self.stall:
            self.stall = None
            with contextlib.suppress(OSError):
                files.dump.unlink()

    def join(self) -> None:
        if self._dumping:
            self._dumping.join(1.0)


def _write_dump(files: RankFiles) -> None:
    # The stacks stand by themselves if there is no dump to be had.
    with contextlib.suppress(Exception):
        distributed = sys.modules["torch.distributed"]
        c10d = sys.modules["torch"]._C._distributed_c10d
        # NCCL keeps a buffer of its own.
        nccl = "nccl" in distributed.get_backend_config()
        dump = c10d._dump_nccl_trace if nccl else c10d._dump_fr_trace
        data = dump(includeCollectives=True, includeStackTraces=False, onlyActive=False)
        if b"profiling_name" in data:
            write_whole(files.dump, data)
