"""One rank's recording. The hooks and `Recorder` tell it what the rank is doing."""

import gc
import logging
import os
import sys
import time
from pathlib import Path
from threading import get_ident
from typing import Any

from . import clocks, identity, settings
from .clocks import CHECKPOINT, COMPUTE, LOADING, PAUSED, PHASES, WAITING, Label
from .drills import Delays
from .fault_log import FAULT_LOG
from .files import RankFiles
from .profiling import Captures
from .sampling import Sampling
from .stacks import error_record, raised_by_signal_handler
from .stalls import Pace, StallWatch
from .writer import Writer

ROTATE_BYTES = 64 * 2**20
COMPUTING, FETCHING = Label(COMPUTE, 0), Label(LOADING, 1)
BLOCKED, SAVING, PAUSING = Label(WAITING, 2), Label(CHECKPOINT, 2), Label(PAUSED, 2)

_NO_WAIT_SEEN = "nothing that was recorded waits for another rank"
_log = logging.getLogger("laggard")


class Active:
    """The session that the hooks report to, if any."""

    session: "Session | None" = None


class Session:
    """Its own trouble is logged and never raised, and at worst the recording stops."""

    def __init__(
        self, folders: list[Path], who: identity.Identity, flush_s: float, rotate_bytes: int
    ) -> None:
        self.who = who
        self.clock = clocks.Clock(self._deliver, COMPUTING)
        self.thread = get_ident()
        self.last_step: int | None = None
        # Why waits may hide: in this step, and in every step from here on.
        self.blind_now = self.blind = ""
        self.waits = 0
        self.waits_seen = False
        # Tokens that a framework has counted in this step.
        self.tokens: int | None = None
        # By name: what each process group is.
        self.groups: dict[str, dict[str, Any]] = {}
        # The hooks' own state, by its class.
        self.trackers: dict[type, Any] = {}
        self.on_cuda = self.evaluating = False
        self.state = "running"
        self._pid, self._started_ns, self._flush_s = os.getpid(), time.time_ns(), flush_s
        self._error: dict[str, Any] | None = None
        self._new_device: int | None = None
        self._last_waits = 0
        self._pace = Pace(settings.hang_after_s())
        self._stalls, self._sampling = StallWatch(self._pace), Sampling()
        self._captures = Captures(who.rank, self._started_ns)
        drill = settings.drill()
        self.delays = Delays(drill) if drill and drill.rank == who.rank else None
        if drill and who.rank == 0 and drill.rank >= (who.world_size or 1):
            _log.warning("the drill names rank %d, which this job does not have", drill.rank)
        self._files = [RankFiles(folder, who, rotate_bytes) for folder in folders]
        self._writers = [Writer(f, self._status, self._chores, flush_s) for f in self._files]

    def start(self, device: int | None) -> None:
        if device is not None:
            self._use_cuda(device)
        self.expect_step(0)
        gc.callbacks.append(self._on_collection)
        for writer in self._writers:
            writer.start()
        Active.session = self

    def enter(self, label: Label) -> Label | None:
        """Starts `label` and returns the one to go back to, or None if it does not count."""
        clock = self.clock
        before = clock.label
        if before.depth >= label.depth or (get_ident() != self.thread and not in_backward_pass()):
            return None
        if label.phase == WAITING:
            self.waits += 1
        try:
            clock.switch(label)
        except Exception as error:
            self.give_up(error)
        return before

    def switch(self, label: Label) -> None:
        try:
            self.clock.switch(label)
        except Exception as error:
            self.give_up(error)

    def on_training_thread(self) -> bool:
        return get_ident() == self.thread or in_backward_pass()

    def tracker(self, kind: Any) -> Any:
        if kind not in self.trackers:
            self.trackers[kind] = kind(self)
        return self.trackers[kind]

    def note_device(self, device: Any) -> None:
        """The job was seen to compute on `device`."""
        if device.type == "cuda" and not self.on_cuda:
            self._new_device, self.blind_now = device.index, settings.WARMING_UP
        elif device.type not in ("cuda", "cpu", "meta"):
            self.blind = f"work on a {device.type} device cannot be timed from the host"

    def expect_step(self, number: int) -> None:
        """Says which step comes first, where that is known ahead."""
        if self.delays:
            self.delays.before_step(number)

    def skip_setup(self) -> None:
        """Leaves what came so far out of the first step."""
        if self.last_step is None and get_ident() == self.thread:
            self.clock.restart()

    def end_step(self, number: int, tokens: Any = None) -> None:
        if self.state != "running":
            return
        try:
            self._end_step(number, self.tokens if tokens is None else tokens)
            self._begin_step(number + 1)
        except Exception as error:
            self.give_up(error)

    def note_error(self, error: BaseException) -> None:
        """Keeps the first error that is about to end the process."""
        if self._error is None:
            self._error = error_record(error)

    def close(self, drain_s: float) -> None:
        self._stop("failed" if self._error else "finished", drain_s)

    def give_up(self, error: Exception) -> None:
        if raised_by_signal_handler(error):
            raise error
        if self.state == "running":
            _log.warning("the step recorder has stopped: %r", error)
            self._stop("stopped", 0)

    def _end_step(self, number: int, tokens: Any) -> None:
        for tracker in list(self.trackers.values()):
            tracker.end_step()
        self.waits_seen = self.waits_seen or self.waits > 0
        unseen = "" if self.waits_seen else _NO_WAIT_SEEN
        planted_ns = self.delays.end_step() if self.delays else 0
        unmeasured = self.blind or self.blind_now or unseen
        self.clock.end_step(clocks.Step(number, tokens, unmeasured, planted_ns))
        self.last_step, self._last_waits, self.waits = number, self.waits, 0
        self.blind_now, self.tokens = "", None
        if not in_backward_pass():
            self.thread = get_ident()
        self._pace.on_step()

    def _begin_step(self, number: int) -> None:
        if self._new_device is not None:
            self._use_cuda(self._new_device)
        if isinstance(self.clock, clocks.CudaClock):
            self.clock.times_waits = self._sampling.times(number)
            self.blind_now = "" if self.clock.times_waits else settings.SAMPLED_OUT
        if self._captures.pending:
            # As a paused rank, it is not taken to hang while it exports a profile.
            label, self.clock.label = self.clock.label, PAUSING
            try:
                switched = self._captures.before_step(number, self.on_cuda)
            finally:
                self.clock.label = label
            if switched:
                self.blind_now = settings.PROFILER_SWITCHED
                self.clock.restart()
        self.expect_step(number)

    def _use_cuda(self, device: int) -> None:
        cuda = sys.modules["torch.cuda"]
        self.clock = clocks.CudaClock(self._deliver, self.clock.label, cuda, device)
        self.on_cuda, self._new_device = True, None
        if self.who.gpu is None:
            self.who.gpu = identity.physical_gpu(device)

    def _deliver(self, step: clocks.Step) -> None:
        for writer in self._writers:
            writer.done.append(step)

    def _on_collection(self, moment: str, info: dict[str, int]) -> None:
        self.clock.on_collection(moment)

    def _hang_limit_s(self) -> float:
        return self._pace.limit_s(self.evaluating or self.clock.label.phase in (CHECKPOINT, PAUSED))

    def _chores(self, files: RankFiles) -> None:
        """Runs on a writer's thread."""
        first = files is self._files[0]
        if self.state != "running":
            if first and self.state == "finished":
                self._stalls.forget(files)
            return
        requests = files.requests()
        self._captures.notice(requests, files.folder)
        if first:
            FAULT_LOG.keep(self, files.fault_log, self._hang_limit_s)
            self._stalls.check(files, self._hang_limit_s())
            self._sampling.notice(requests)
            if self.on_cuda and self.last_step is not None and (step_s := self._pace.usual_s()):
                self._sampling.ask_if_needed(files, self.last_step, self._last_waits, step_s)

    def _status(self) -> dict[str, Any]:
        label, who = self.clock.label, self.who
        return {
            "rank": who.rank,
            "state": self.state,
            "step": self.last_step,
            "waits": self.waits,
            "phase": "evaluation" if self.evaluating and label.depth < 2 else PHASES[label.phase],
            "cuda": self.on_cuda,
            "group": label.group,
            "host": who.host,
            "world_size": who.world_size,
            "stage": who.stage,
            "thread": self.thread,
            "started_ns": self._started_ns,
            "stepped_ns": self._pace.stepped_ns,
            "flush_s": self._flush_s,
            "step_s": self._pace.usual_s(),
            "groups": self.groups.copy(),
            "capture": self._captures.report,
            "stall": self._stalls.stall,
            "error": self._error,
        }

    def _stop(self, state: str, drain_s: float) -> None:
        # A forked loader worker has a copy of the session, but the files are its parent's.
        if os.getpid() != self._pid or self.state != "running":
            return
        if Active.session is self:
            Active.session = None
        clock, self.clock = self.clock, clocks.Clock(lambda step: None, self.clock.label)
        try:
            if self._on_collection in gc.callbacks:
                gc.callbacks.remove(self._on_collection)
            for tracker in list(self.trackers.values()):
                tracker.remove()
            self._captures.close()
            if drain_s:
                clock.drain(drain_s)
        except Exception as error:
            _log.warning("the step recorder lost its last steps: %r", error)
        self.state = state
        for writer in self._writers:
            writer.close()
        self._stalls.join()
        FAULT_LOG.close(self)


class Tracker:
    """What a hook remembers for one session."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def end_step(self) -> None:
        """Runs just before a step ends."""

    def remove(self) -> None:
        """Runs when the recording stops."""


def in_backward_pass() -> bool:
    """On a GPU, autograd does the training thread's work on threads of its own."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch._C._current_graph_task_id() != -1)


def _forget_in_child() -> None:
    Active.session = None


os.register_at_fork(after_in_child=_forget_in_child)
