"""Splits each step's time among phases, on the host's clock or on the GPU's."""

import itertools
import time
from collections import deque
from time import perf_counter_ns
from typing import Any

PHASES = ("compute", "loading", "waiting", "checkpoint", "paused")
COMPUTE, LOADING, WAITING, CHECKPOINT, PAUSED = range(len(PHASES))

# Step number, Unix start in ns, tokens, whether waiting was measured, then the nanoseconds in
# each phase and how many of those went to garbage collection. A plain tuple, for speed.
Step = tuple[int, int, Any, bool, list[int], list[int]]

_MAX_MARKS_PER_STEP = 10_000
_MAX_UNFINISHED_STEPS = 1_000


class CollectorTimer:
    """A `gc.callbacks` entry. A collection on any thread stops all of them."""

    def __init__(self) -> None:
        self.total_ns = 0
        self._started = perf_counter_ns()

    def __call__(self, moment: str, info: dict[str, int]) -> None:
        if moment == "start":
            self._started = perf_counter_ns()
        else:
            self.total_ns += perf_counter_ns() - self._started


class HostClock:
    """For work that is over when the call returns. Finished steps go to `done`."""

    def __init__(self, done: deque[Step], collector: CollectorTimer) -> None:
        self.phase = COMPUTE
        self._done = done
        self._collector = collector
        self._collected = collector.total_ns
        self._since = perf_counter_ns()
        self._start_step()

    def switch(self, phase: int) -> None:
        now, collected = perf_counter_ns(), self._collector.total_ns
        self._spent[self.phase] += now - self._since
        self._collecting[self.phase] += collected - self._collected
        self.phase, self._since, self._collected = phase, now, collected

    def end_step(self, number: int, tokens: Any, waits_known: bool) -> None:
        self.switch(self.phase)
        # Reading a count that lives on a device would wait for the device.
        if tokens is not None:
            tokens = None if _on_device(tokens) else _count(tokens)
        self._done.append((number, self._start, tokens, waits_known, self._spent, self._collecting))
        self._start_step()

    def drain(self, seconds: float) -> None:
        """Nothing is ever outstanding on the host."""

    def _start_step(self) -> None:
        self._start = time.time_ns()
        self._spent = [0] * len(PHASES)
        self._collecting = [0] * len(PHASES)


class CudaClock:
    """Puts a CUDA event in the stream at each change of phase, and reads it once it has passed.

    The time between two events is what the phase cost the GPU: loading that hides behind queued
    kernels costs nothing. Events are queried only from the training thread and never during
    graph capture, because a query from any thread invalidates a capture.
    """

    def __init__(self, done: deque[Step], collector: CollectorTimer, cuda: Any, device: int):
        self.phase = COMPUTE
        self._done = done
        self._collector = collector
        self._cuda = cuda
        self._device = device
        self._stream = cuda.current_stream(device)
        self._spare: list[Any] = []
        self._unfinished: deque[tuple[Any, ...]] = deque(maxlen=_MAX_UNFINISHED_STEPS)
        self._start = time.time_ns()
        self._marks = [self._mark()]

    def switch(self, phase: int) -> None:
        self.phase = phase
        if len(self._marks) < _MAX_MARKS_PER_STEP and not self._cuda.is_current_stream_capturing():
            self._marks.append(self._mark())

    def end_step(self, number: int, tokens: Any, waits_known: bool) -> None:
        if self._cuda.is_current_stream_capturing():
            return
        self._stream = self._cuda.current_stream(self._device)
        if _on_device(tokens):
            # Queued ahead of the closing event, so the copy has landed once that has passed.
            tokens = tokens.detach().to("cpu", non_blocking=True)
        else:
            tokens = _count(tokens)
        marks, closing = self._marks, self._mark()
        if len(marks) < _MAX_MARKS_PER_STEP:
            self._unfinished.append((number, self._start, tokens, waits_known, [*marks, closing]))
        self._start, self._marks = time.time_ns(), [closing]
        self._read_finished()

    def drain(self, seconds: float) -> None:
        """Gives the device a moment to finish the last steps; a hung one is not waited for."""
        deadline = time.monotonic() + seconds
        while self._read_finished() and time.monotonic() < deadline:
            time.sleep(0.01)

    def _mark(self) -> tuple[Any, int, int]:
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event, self.phase, self._collector.total_ns

    def _read_finished(self) -> int:
        """Hands on the steps that the device has finished, and returns how many remain."""
        while self._unfinished:
            number, start, tokens, waits_known, marks = self._unfinished[0]
            # Only the closing event can be on another stream than the ones before it.
            if not (marks[-1][0].query() and marks[-2][0].query()):
                break
            self._unfinished.popleft()
            spent, collecting = [0] * len(PHASES), [0] * len(PHASES)
            for (event, phase, before), (following, _, after) in itertools.pairwise(marks):
                spent[phase] += max(0, round(event.elapsed_time(following) * 1e6))
                collecting[phase] += after - before
                self._spare.append(event)
            self._done.append((number, start, _count(tokens), waits_known, spent, collecting))
        return len(self._unfinished)


def _on_device(value: Any) -> bool:
    return not getattr(value, "is_cpu", True)


def _count(tokens: Any) -> int | None:
    try:
        return None if tokens is None else int(tokens)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
