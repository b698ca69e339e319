"""One job's watcher, with its saved place and its alerts."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from laggard.analysis.diagnosis.results import Diagnosis
from laggard.api.diagnose import diagnose
from laggard.api.ingest import placements
from laggard.api.watch_state import load_state, path_digest, save_state
from laggard.lake import StoredJob
from laggard.operations.recording.capture import Capture
from laggard.operations.watch.alerts import TROUBLE, Alert, State
from laggard.operations.watch.files import scan
from laggard.operations.watch.traces import SETTLE_S
from laggard.operations.watch.watcher import Memory, Settings, Source, Watcher
from laggard.server.folders import hosts_file
from laggard.server.following import Following

_ALERTS_KEPT = 20
_SAVE_EVERY_S = 60.0
# Nothing says when the trouble that some traces showed has passed.
_TRACE_ALERT_STANDS_S = 3600.0


class _Kept(msgspec.Struct):
    memory: Memory = msgspec.field(default_factory=Memory)
    alerts: list[Alert] = []
    # The last step of the traces that have been judged.
    traced_to: int | None = None


class JobWatch:
    """Hold `lock` to call `scan`, `poll` or `rest`."""

    def __init__(
        self, name: str, folder: Path, how: Following, ingested: Callable[[], StoredJob]
    ) -> None:
        """`ingested` gives the job with all that its folder holds now."""
        self._name, self._folder, self._how, self._ingested = name, folder, how, ingested
        self.lock = threading.Lock()
        self.states: dict[Source, State] = {}
        self.alerts: list[Alert] = []
        self.unsent = 0
        # Whether the next poll may ingest profiles, and so take long.
        self.awaits_traces = False
        self._newest_trace_s = 0.0
        self._file = how.state / f"job-{path_digest(name)}" if how.state else None
        self._kept: _Kept | None = None
        self._watcher: Watcher | None = None
        # The content of the hosts file that the watcher goes by.
        self._hosts = b""
        self._saved_s = 0.0
        self._traced_to: int | None = None

    @property
    def has_a_saved_place(self) -> bool:
        return self._file is not None and self._file.exists()

    @property
    def traces_are_being_written(self) -> bool:
        return abs(time.time() - self._newest_trace_s) < SETTLE_S

    @property
    def longest_new_step_s(self) -> float:
        kept = self._kept
        return kept.memory.early_step_ns / 1e9 if kept else 0.0

    @property
    def trouble(self) -> Alert | None:
        """The latest alert about the job's present trouble, by its steps or else its traces."""
        if (state := self.states.get("steps")) in TROUBLE:
            return next((alert for alert in reversed(self.alerts) if alert.state == state), None)
        latest = next((alert for alert in reversed(self.alerts) if alert.source == "traces"), None)
        stands = latest and time.time() - latest.time_ns / 1e9 < _TRACE_ALERT_STANDS_S
        return latest if stands and self.states.get("traces") in TROUBLE else None

    def scan(self) -> None:
        kept = self._load()
        kept.memory.files = scan(self._folder, kept.memory.files)
        self._show(kept)

    def poll(self) -> list[Alert]:
        """The alerts are saved before any is sent, so that a kill loses none."""
        kept, now_s, had_traces = self._load(), time.time(), self.awaits_traces
        # A restart may put other hosts in the file, and an alert must not name the old ones.
        hosts = file.read_bytes() if (file := hosts_file(self._folder)) else b""
        if self._watcher is None or hosts != self._hosts:
            self._watcher, self._hosts = self._new_watcher(kept.memory), hosts
        try:
            alerts = self._watcher.poll(now_s).alerts
        except BaseException:
            # It may have noted a change of state that nobody was told of.
            self._kept = self._watcher = None
            raise
        for alert in alerts:
            self._how.on_alert(alert)
        kept.alerts = [*kept.alerts, *alerts][-_ALERTS_KEPT:]
        self._show(kept)
        if had_traces and not self.awaits_traces:
            kept.traced_to = self._traced_to
        if alerts or had_traces or now_s - self._saved_s > _SAVE_EVERY_S:
            self._save()
        return alerts

    def rest(self) -> None:
        """Saves the watcher's place and frees its memory, unless alerts wait in it."""
        if self._kept and self._save() and not self.unsent:
            self._kept = self._watcher = None

    def forget(self) -> None:
        """For a folder that has gone: another of its name would be another run."""
        if self._file:
            self._file.unlink(missing_ok=True)

    def deliver(self) -> bool:
        """Posts the alerts that wait, in order. False if the webhook failed."""
        while self._how.webhook and (kept := self._kept) and (outbox := kept.memory.outbox):
            text = outbox[0]
            # Without the lock, so that a slow webhook holds up no poll.
            if not self._how.webhook.post(text):
                return False
            with self.lock:
                memory = self._load().memory
                if memory.outbox[:1] == [text]:
                    memory.outbox = memory.outbox[1:]
                self.unsent = len(memory.outbox)
                self._save()
        return True

    def _new_watcher(self, memory: Memory) -> Watcher:
        how, told = self._how, placements(hosts_file(self._folder))
        settings = Settings(
            self._folder,
            self._name,
            how.slowdown,
            how.hang_after_s,
            how.options,
            {rank: place.host for rank, place in told.items()},
            url=how.links.job(self._name) if how.links else None,
            capture=how.capture,
        )
        return Watcher(settings, memory, self._diagnose_new_traces, how.webhook, self._explain)

    def _diagnose_new_traces(self, paths: list[Path]) -> Diagnosis:
        """They join the job, and an alert speaks of their steps alone."""
        job, judged = self._with_new_traces(), self._load().traced_to
        traces, whole = job.recording("trace"), diagnose(job)
        if traces is None or whole.verdict == "hung":
            return whole
        if judged is not None and (traces.info.last_step or 0) > judged:
            traces = traces.between(judged + 1, None)
        return diagnose(traces)

    def _explain(self, taken: Capture) -> tuple[Diagnosis, str]:
        """The report of a capture is the page with the culprit's operators and lines."""
        found, links = diagnose(self._with_new_traces()), self._how.links
        assert links is not None
        ranks = [rank for finding in found.findings for rank in finding.ranks]
        return found, links.rank(self._name, ranks[0]) if ranks else links.job(self._name)

    def _with_new_traces(self) -> StoredJob:
        job = self._ingested()
        traces = job.recording("trace")
        self._traced_to = traces.info.last_step if traces else None
        return job

    def _load(self) -> _Kept:
        if self._kept is None:
            assert self._file is not None
            self._kept = load_state(self._file, _Kept)
            self._traced_to = self._kept.traced_to
        return self._kept

    def _show(self, kept: _Kept) -> None:
        """Copies what other threads read, so that it outlasts `rest`."""
        memory = kept.memory
        self.states = {source: known.state for source, known in memory.announced.items()}
        self.alerts, self.unsent = kept.alerts, len(memory.outbox) if self._how.webhook else 0
        new = [seen.modified_ns / 1e9 for seen in memory.files.values() if seen.new_trace]
        self._newest_trace_s = max(new, default=0.0)
        self.awaits_traces = bool(new or memory.captures.pending)

    def _save(self) -> bool:
        assert self._kept is not None and self._file is not None
        self._saved_s = time.time()
        return save_state(self._kept, self._file)
