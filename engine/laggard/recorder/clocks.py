"""Splits each step's time among labels, on the host's clock or on the GPU's."""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

PHASES = ("compute", "loading", "waiting", "checkpoint", "paused", "evaluation")
COMPUTE, LOADING, WAITING, CHECKPOINT, PAUSED, EVALUATION = range(len(PHASES))

_MAX_MARKS_PER_STEP = 50_000
_MAX_UNFINISHED_STEPS = 1_000
_TOO_MANY_MARKS = "the step had too many waits to time"


class Label:
    """What a rank is doing. Its phase may be corrected until the step ends.

    A label interrupts only one of less `depth`: a wait interrupts loading, and nothing a save.
    """

    __slots__ = ("depth", "group", "phase")

    def __init__(self, phase: int, depth: int, group: str | None = None) -> None:
        self.phase, self.depth, self.group = phase, depth, group


@dataclass(slots=True)
class Step:
    number: int
    tokens: Any
    # Why waits may hide in the step, or why it was left untimed. Empty if they were measured.
    unmeasured: str
    drill_ns: int
    start_ns: int = 0
    # Nanoseconds under each label, and how many of those went to garbage collection.
    spent: Any = None
    collecting: Any = None


class Clock:
    """For work that is over when the call returns. Finished steps go to `deliver`."""

    def __init__(self, deliver: Callable[[Step], None], label: Label) -> None:
        self.label = label
        self._deliver = deliver
        self._collection_began = perf_counter_ns()
        self.restart()

    def restart(self) -> None:
        """Forgets the step so far."""
        self._since = perf_counter_ns()
        self._start_step()

    def switch(self, label: Label) -> None:
        now = perf_counter_ns()
        self._spent[self.label] += now - self._since
        self.label, self._since = label, now

    def end_step(self, step: Step) -> None:
        self.switch(self.label)
        # Reading a count that lives on a device would wait for the device.
        if step.tokens is not None:
            step.tokens = None if _on_device(step.tokens) else _count(step.tokens)
        step.start_ns, step.spent, step.collecting = self._start, self._spent, self._collecting
        self._start_step()
        self._deliver(step)

    def on_collection(self, moment: str) -> None:
        """A garbage collection on any thread stops all of them."""
        if moment == "start":
            self._collection_began = perf_counter_ns()
        else:
            self._collecting[self.label] += perf_counter_ns() - self._collection_began

    def drain(self, seconds: float) -> None:
        """Nothing is ever outstanding on the host."""

    def _start_step(self) -> None:
        self._start = time.time_ns()
        self._spent: dict[Label, int] = defaultdict(int)
        self._collecting: dict[Label, int] = defaultdict(int)


class CudaClock(Clock):
    """Puts a CUDA event in the stream at each change of label, and reads it once it has passed.

    The time between two events is what the label cost the GPU: loading that hides behind queued
    kernels costs nothing. Events are queried only from the training thread and never during
    graph capture, because a query from any thread invalidates a capture.
    """

    def __init__(self, deliver: Callable[[Step], None], label: Label, cuda: Any, device: int):
        self.times_waits = True
        self.stream = cuda.current_stream(device)
        self._cuda, self._device = cuda, device
        self._spare: list[Any] = []
        self._unfinished: deque[tuple[Step, list[Any]]] = deque(maxlen=_MAX_UNFINISHED_STEPS)
        super().__init__(deliver, label)

    def restart(self) -> None:
        self._start_step()
        self._marks = [self._mark()]

    def current_stream(self) -> Any:
        return self._cuda.current_stream(self._device)

    def switch(self, label: Label) -> None:
        self.label = label
        if not self.times_waits and (label.phase == WAITING or label is self._marks[-1][1]):
            return
        if len(self._marks) < _MAX_MARKS_PER_STEP and not self._cuda.is_current_stream_capturing():
            self._marks.append(self._mark())

    def end_step(self, step: Step) -> None:
        if self._cuda.is_current_stream_capturing():
            return
        self.stream = self.current_stream()
        if _on_device(step.tokens):
            # Queued ahead of the closing event, so the copy has landed once that has passed.
            step.tokens = step.tokens.detach().to("cpu", non_blocking=True)
        else:
            step.tokens = _count(step.tokens)
        if len(self._marks) >= _MAX_MARKS_PER_STEP:
            step.unmeasured = _TOO_MANY_MARKS
            self._marks[-1] = (self._marks[-1][0], self.label)
        step.start_ns, step.collecting = self._start, self._collecting
        closing = self._mark()
        self._unfinished.append((step, [*self._marks, closing]))
        self._start_step()
        self._marks = [closing]
        self._read_finished()

    def drain(self, seconds: float) -> None:
        """Gives the device a moment to finish the last steps; a hung one is not waited for."""
        deadline = time.monotonic() + seconds
        while self._read_finished() and time.monotonic() < deadline:
            time.sleep(0.01)

    def _mark(self) -> tuple[Any, Label]:
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        event.record(self.stream)
        return event, self.label

    def _read_finished(self) -> int:
        """Hands on the steps that the device has finished, and returns how many remain."""
        while self._unfinished:
            step, marks = self._unfinished[0]
            # Only the closing event can be on another stream than the ones before it.
            if not (marks[-1][0].query() and marks[-2][0].query()):
                break
            self._unfinished.popleft()
            step.tokens, step.spent = _count(step.tokens), defaultdict(int)
            for (event, label), (following, _) in itertools.pairwise(marks):
                step.spent[label] += max(0, round(event.elapsed_time(following) * 1e6))
                self._spare.append(event)
            self._deliver(step)
        return len(self._unfinished)


def _on_device(value: Any) -> bool:
    return not getattr(value, "is_cpu", True)


def _count(tokens: Any) -> int | None:
    try:
        return None if tokens is None else int(tokens)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
