"""Profiles the steps that `laggard capture` asks for, with PyTorch's own profiler."""

import gzip
import re
import shutil
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import settings
from .patching import Function, wrap
from .stacks import raised_by_signal_handler

_REQUEST = re.compile(r"capture-([0-9]{1,20})-from-([0-9]{1,15})-steps-([0-9]{1,4})")
_SAVE_TIMEOUT_S = 30.0
_JOB_PROFILES = "the job is running a profiler of its own"


@dataclass(frozen=True)
class Request:
    # Higher than that of any earlier request, and than the Unix time in ns at which any rank began.
    id: int
    first_step: int
    steps: int

    @classmethod
    def parse(cls, name: str) -> "Request | None":
        found = _REQUEST.fullmatch(name)
        return cls(*map(int, found.groups())) if found else None

    @property
    def name(self) -> str:
        return f"capture-{self.id}-from-{self.first_step}-steps-{self.steps}"

    def staging(self, job_folder: Path) -> Path:
        """Where the ranks put their profiles. They are moved into view once all are there."""
        return job_folder / settings.CONTROL_FOLDER / f"capture-{self.id}"


class _JobProfilers:
    """A process can run one profiler at a time, and the job's own comes first."""

    def __init__(self) -> None:
        self.running = False
        self.starting_ours = False
        self.ours: Captures | None = None

    def hook(self, module: Any) -> None:
        wrap(module.profile, "_prepare_trace", self._preparing)
        wrap(module.profile, "__exit__", self._ending)

    def _preparing(self, original: Function) -> Function:
        def prepare(*args: Any, **kwargs: Any) -> Any:
            if not self.starting_ours:
                if self.ours:
                    self.ours.abandon(_JOB_PROFILES)
                self.running = True
            return original(*args, **kwargs)

        return prepare

    def _ending(self, original: Function) -> Function:
        def end(*args: Any, **kwargs: Any) -> Any:
            self.running = False
            return original(*args, **kwargs)

        return end


JOB_PROFILERS = _JobProfilers()


class Captures:
    """One rank's side of a capture. `report` goes into its status."""

    def __init__(self, rank: int, started_ns: int) -> None:
        self.report: dict[str, Any] | None = None
        self.pending: tuple[Request, Path] | None = None
        self._rank, self._started_ns = rank, started_ns
        self._seen: set[Request] = set()
        self._profiler: Any = None
        self._saving: threading.Thread | None = None

    def notice(self, names: list[str], folder: Path) -> None:
        """Takes up a new request, or drops one that was withdrawn. For the writer's thread."""
        asked = [request for request in map(Request.parse, names) if request]
        # A request to an earlier attempt has nobody waiting for it.
        asked = [request for request in asked if request.id > self._started_ns]
        pending = self.pending
        if pending and pending[1] == folder and pending[0] not in asked and not self._profiler:
            self.pending = None
        if asked and asked[-1] not in self._seen and not self.pending:
            self._seen.add(asked[-1])
            self._say(asked[-1], "accepted")
            self.pending = asked[-1], folder

    def before_step(self, number: int, on_cuda: bool) -> bool:
        """Whether the profiler started or stopped, which takes each rank a different time."""
        if not (pending := self.pending):
            return False
        request, folder = pending
        try:
            if self._profiler is None:
                return self._start_if_due(request, number, on_cuda)
            if number < request.first_step + request.steps:
                self._profiler.step()
                return False
            self._finish(request, folder)
        except Exception as error:
            self.abandon(f"the profiler failed: {error!r}")
            if raised_by_signal_handler(error):
                raise
        return True

    def abandon(self, reason: str) -> None:
        pending, self.pending = self.pending, None
        if pending:
            self._say(pending[0], "failed", reason)
        try:
            self._stop()
        except Exception as error:
            if pending:
                self._say(pending[0], "failed", f"{reason}; it did not stop: {error!r}")

    def close(self) -> None:
        self.abandon("the job ended first")
        if self._saving:
            self._saving.join(_SAVE_TIMEOUT_S)

    def _start_if_due(self, request: Request, number: int, on_cuda: bool) -> bool:
        # One step warms the profiler up.
        warm_up = request.first_step - 1
        if number < warm_up:
            return False
        torch = sys.modules["torch"]
        if number > warm_up:
            self.pending = None
            self._say(request, "missed")
            return False
        if JOB_PROFILERS.running or torch.autograd._profiler_enabled():
            self.abandon(_JOB_PROFILES)
            return False
        kinds, actions = torch.profiler.ProfilerActivity, torch.profiler.ProfilerAction
        profiler = torch.profiler.profile(
            activities=[kinds.CPU, kinds.CUDA] if on_cuda else [kinds.CPU],
            schedule=lambda step: actions.RECORD if step > warm_up else actions.WARMUP,
            record_shapes=True,
            with_stack=True,
        )
        # Its step markers then carry the job's own numbers.
        profiler.step_num = warm_up
        JOB_PROFILERS.starting_ours = True
        try:
            profiler.start()
        finally:
            JOB_PROFILERS.starting_ours = False
        self._profiler, JOB_PROFILERS.ours = profiler, self
        return True

    def _stop(self) -> Any:
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            JOB_PROFILERS.ours = None
            profiler.stop()
        return profiler

    def _finish(self, request: Request, folder: Path) -> None:
        profiler = self._stop()
        # The export holds up training, so it goes to local disk. A thread takes it from there.
        scratch = Path(tempfile.mkdtemp(prefix="laggard-"))
        try:
            profiler.export_chrome_trace(str(scratch / "trace.json"))
        except Exception:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        self.pending = None
        self._saving = threading.Thread(
            target=self._save, args=(request, scratch, folder), name="laggard-save", daemon=True
        )
        self._saving.start()

    def _save(self, request: Request, scratch: Path, folder: Path) -> None:
        target = request.staging(folder) / f"rank-{self._rank:05d}.json.gz"
        try:
            with (
                (scratch / "trace.json").open("rb") as trace,
                target.open("wb") as file,
                gzip.GzipFile(fileobj=file, mode="wb", compresslevel=1) as packed,
            ):
                shutil.copyfileobj(trace, packed, 2**22)
            self._say(request, "done")
        except OSError as error:
            self._say(request, "failed", f"the profile could not be written: {error}")
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _say(self, request: Request, state: str, reason: str = "") -> None:
        self.report = {"id": request.id, "state": state, "reason": reason[:500]}
