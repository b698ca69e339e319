"""One job's folder: its watcher, its place in the lake, and how the job stands."""

import logging
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from laggard.analysis.diagnosis.results import Diagnosis
from laggard.api.diagnose import diagnose
from laggard.api.ingest import ingest, placements
from laggard.api.watch_state import load_state, path_digest, save_state
from laggard.errors import InputError, LaggardError, LakeError
from laggard.operations.fleet.live import JobState
from laggard.operations.watch.alerts import DEFAULT_SLOWDOWN, TROUBLE, Alert
from laggard.operations.watch.captures import CaptureBudget
from laggard.operations.watch.files import scan
from laggard.operations.watch.traces import SETTLE_S
from laggard.operations.watch.watcher import Memory, Settings, Watcher
from laggard.operations.watch.webhook import Webhook
from laggard.readers.base import ReadOptions
from laggard.report.pages.links import SiteLinks
from laggard.server.catalog import Catalog
from laggard.server.folders import Listing, hosts_file, list_folder

# The note that says which listing of its folder a job holds, so that a restart reads nothing twice.
_NOTE = "folder"
_ALERTS_KEPT = 20
_SAVE_EVERY_S = 60.0
# A folder is looked at in every round for this long after it has changed.
_ACTIVE_FOR_S = 120.0
# An alert about a job that has ended or fallen silent stands for this long.
_ALERT_STANDS_S = 86_400.0
_RETRY_AFTER_S = 30.0
_RUNNING = ("healthy", "straggling", "slow")
_log = logging.getLogger("laggard")


class StoppingError(Exception):
    """Ends an ingest early, which leaves the lake as it was."""


@dataclass(frozen=True, kw_only=True)
class Following:
    """How every folder is followed."""

    catalog: Catalog
    options: ReadOptions = field(default_factory=ReadOptions)
    scheduler: str | None = None
    # Where watchers keep their places; None to watch nothing.
    state: Path | None = None
    slowdown: float = DEFAULT_SLOWDOWN
    hang_after_s: float | None = None
    webhook: Webhook | None = None
    capture: bool = False
    # With the server's whole address, for the links of alerts.
    links: SiteLinks | None = None
    on_alert: Callable[[Alert], None] = lambda alert: None
    stopping: threading.Event = field(default_factory=threading.Event)


class _Kept(msgspec.Struct):
    memory: Memory = msgspec.field(default_factory=Memory)
    alerts: list[Alert] = []
    # The last step of the traces that have been judged.
    traced_to: int | None = None


class JobFolder:
    """Hold `lock` to call `watch` or `rest`, and the catalog's claim on the job to `update`."""

    def __init__(self, name: str, folder: Path, how: Following, history_before_s: float) -> None:
        """A folder that last changed before `history_before_s` raises no alert until it changes."""
        self.name, self.folder, self._how = name, folder, how
        self.lock = threading.Lock()
        self.listing: Listing | None = None
        self._errors: dict[str, str] = {}
        self.alerts: list[Alert] = []
        self.unsent = self.new_files = 0
        # Whether there has been an alert since the last update.
        self.urgent = False
        self.updated_s = self.traces_tried_s = 0.0
        # Since when it has had files that the lake lacks.
        self.waiting_since_s: float | None = None
        self.only_telemetry = False
        self._history_before_s = history_before_s
        self._state_file = how.state and how.state / f"job-{path_digest(name)}"
        self._states: dict[str, str] = {}
        self._has_recorder = False
        self._warned: list[str] = []
        self._newest_trace_s: float | None = None
        self._kept: _Kept | None = None
        self._watcher: Watcher | None = None
        self._watched: Listing | None = None
        self._active_until_s = self._saved_s = self._retry_s = 0.0
        self._ingested: str | None = None

    @property
    def error(self) -> str | None:
        return self._errors.get("ingest") or self._errors.get("watch") or None

    @property
    def is_active(self) -> bool:
        running = self._states.get("steps") in _RUNNING
        return running or self.has_new_traces or time.time() < self._active_until_s

    @property
    def has_new_traces(self) -> bool:
        return self._newest_trace_s is not None

    @property
    def state(self) -> JobState:
        steps = self._states.get("steps")
        if self.error:
            return "error"
        if steps in _RUNNING:
            return "running"
        if steps == "hung":
            # Only the recorder says when a job ends, so the silence of other tables may be that.
            return "hung" if self._has_recorder and self._is_recent() else "stopped"
        if steps == "failed":
            return "failed"
        return "finished" if self.listing and self.listing.size and self._ingested else "waiting"

    @property
    def alert(self) -> Alert | None:
        """The trouble that the job is in, by its steps or else by its latest traces."""
        if self.state in ("stopped", "finished") and "steps" in self._states:
            return None
        latest: dict[str, Alert] = {alert.source: alert for alert in self.alerts}
        standing = (latest[source] for source in ("steps", "traces") if source in latest)
        return next((a for a in standing if a.state in TROUBLE and self._is_recent(a)), None)

    @property
    def is_off_pace(self) -> bool:
        """Whether its latest steps are slower than a healthy verdict leads one to expect."""
        entry, kept = self._how.catalog.entries.get(self.name), self._kept
        found = entry.job_evidence.diagnosis if entry and entry.job_evidence else None
        if not (kept and found and found.step_s and found.verdict == "healthy"):
            return False
        return kept.memory.early_step_ns / 1e9 > found.step_s * (1 + self._how.slowdown)

    def look(self) -> bool:
        """Lists the folder, and says whether the watcher has anything to do."""
        before, now_s = self.listing, time.time()
        self.listing = listing = list_folder(self.folder)
        if before is None:
            self._ingested = self._noted_digest()
        if listing.size and not self._is_ingested(listing):
            self.waiting_since_s = self.waiting_since_s or now_s
        elif not listing.size:
            self.waiting_since_s = None
            self.record("ingest", None)
        if self._state_file is None:
            return False
        if before is None:
            self._active_until_s = min(listing.changed_s, now_s) + _ACTIVE_FOR_S
            history = listing.changed_s < self._history_before_s
            self._watched = listing if history and not self._state_file.exists() else None
        elif listing != before:
            self._active_until_s = now_s + _ACTIVE_FOR_S
        return listing != self._watched or self.is_active

    def scan(self) -> None:
        """Finds out whether there are new traces, which `watch` would take long over."""
        memory = self._load().memory
        memory.files = scan(self.folder, memory.files)
        self._note_traces(memory)

    def watch(self) -> None:
        """One poll. Its alerts are saved before any is sent, so that a kill loses none."""
        kept, listing, now_s = self._load(), self.listing, time.time()
        had_traces = self.has_new_traces
        self._watcher = self._watcher or self._new_watcher(kept.memory)
        try:
            poll = self._watcher.poll(now_s)
        except BaseException:
            # It may have noted a change of state that nobody was told of.
            self._kept = self._watcher = None
            raise
        self._note_traces(kept.memory)
        if had_traces and not self.has_new_traces:
            kept.traced_to = self._last_traced_step()
        for alert in poll.alerts:
            self._how.on_alert(alert)
        kept.alerts = [*kept.alerts, *poll.alerts][-_ALERTS_KEPT:]
        self.urgent |= any(a.state in TROUBLE or a.previous in TROUBLE for a in poll.alerts)
        if any(alert.state in ("hung", "failed") for alert in poll.alerts):
            # Stacks and errors are in hidden files, which the listing leaves out.
            self._ingested, self.waiting_since_s = None, self.waiting_since_s or now_s
        self._watched = listing
        self._show(kept)
        if poll.alerts or had_traces or now_s - self._saved_s > _SAVE_EVERY_S:
            self._save()

    def rest(self) -> None:
        """Saves the watcher's place and frees its memory, unless alerts wait in it."""
        if self._kept and self._save() and not self.unsent:
            self._kept = self._watcher = None

    def forget(self) -> None:
        """For a folder that has gone: another of its name would be another run."""
        if self._state_file:
            self._state_file.unlink(missing_ok=True)

    def deliver(self) -> bool:
        """Posts the alerts that wait, in order. False if the webhook failed."""
        while self._how.webhook and self._kept and (outbox := self._kept.memory.outbox):
            text = outbox[0]
            # Without the lock, so that a slow webhook holds up no poll.
            if not self._how.webhook.post(text):
                return False
            with self.lock:
                memory = self._load().memory
                memory.outbox = memory.outbox[memory.outbox[:1] == [text] :]
                self.unsent = len(memory.outbox)
                self._save()
        return True

    def may_update(self) -> bool:
        """Whether the lake lacks some of its files, and no trace is being written."""
        now_s = time.time()
        writing = abs(now_s - (self._newest_trace_s or 0)) < SETTLE_S
        return self.waiting_since_s is not None and now_s >= self._retry_s and not writing

    def update(self) -> None:
        """Ingests what is new and diagnoses the job. A failure becomes the job's `error`."""
        began_s, listing = time.time(), self.listing
        assert listing is not None
        self.urgent, error = False, None
        try:
            self._ingest(listing)
            self._how.catalog.analyse([self.name])
        except StoppingError:
            return
        except (LakeError, OSError, MemoryError) as failure:
            # These are not the files' fault, and may pass.
            self._retry_s = time.time() + _RETRY_AFTER_S
            self.record("ingest", failure)
            return
        except Exception as failure:
            # Even a bug that one job's files set off must not stop the other jobs.
            error = failure
        self._ingested = listing.digest
        self.waiting_since_s = None if self.listing == listing else began_s
        self.updated_s = time.time()
        self.record("ingest", error)

    def record(self, work: Literal["ingest", "watch"], error: BaseException | None) -> None:
        """Notes how some work ended, and warns of an error once."""
        text = "" if error is None else describe(error).replace(f"{self.folder.parent}{os.sep}", "")
        if text and text not in self._errors.values():
            _log.warning("job %s: %s", self.name, text)
        self._errors[work] = text

    def _note_traces(self, memory: Memory) -> None:
        times = (seen.modified_ns / 1e9 for seen in memory.files.values() if seen.new_trace)
        self._newest_trace_s = max(times, default=None)

    def _ingest(self, listing: Listing) -> None:
        how, lake = self._how, self._how.catalog.lake

        def check_for_stop(done: int, total: int) -> None:
            if how.stopping.is_set():
                raise StoppingError

        done = ingest(
            self.folder,
            job=self.name,
            lake=lake,
            hosts=hosts_file(self.folder),
            options=how.options,
            scheduler=how.scheduler,
            progress=check_for_stop,
        )
        self.only_telemetry = done.steps is None
        self.new_files += done.new_files
        # The job's page shows those that are stored with it.
        stored = () if self.only_telemetry else lake.job(self.name).info.warnings
        for warning in {*done.warnings} - {*stored, *self._warned}:
            _log.warning("job %s: %s", self.name, warning)
        self._warned = done.warnings
        # A running job is spared this commit, since its listing is out of date at once.
        if not self.only_telemetry and self._states.get("steps") not in _RUNNING:
            with lake.write(self.name) as writer:
                writer.notes[_NOTE] = self._note(listing.digest)

    def _note(self, digest: str) -> dict[str, str]:
        return {"listing": digest, "options": path_digest(repr(self._how.options))}

    def _noted_digest(self) -> str | None:
        entry = self._how.catalog.entries.get(self.name)
        note = entry.job.notes.get(_NOTE) if entry and entry.job else None
        digest = self.listing.digest if self.listing else ""
        return digest if note == self._note(digest) else None

    def _is_ingested(self, listing: Listing) -> bool:
        """A job that is removed from the lake comes back while its folder is there."""
        held = self.name in self._how.catalog.entries or self.only_telemetry or self.error
        return listing.digest == self._ingested and bool(held)

    def _new_watcher(self, memory: Memory) -> Watcher:
        how = self._how
        hosts = {rank: place.host for rank, place in placements(hosts_file(self.folder)).items()}
        url = how.links.job(self.name) if how.links else None
        settings = Settings(
            self.folder,
            self.name,
            how.slowdown,
            how.hang_after_s,
            how.options,
            hosts,
            url=url,
            capture=CaptureBudget() if how.capture else None,
        )
        return Watcher(settings, memory, self._diagnose_new_traces, how.webhook)

    def _diagnose_new_traces(self, paths: list[Path]) -> Diagnosis:
        """They join the job, and an alert speaks of their steps alone."""
        self.listing = list_folder(self.folder)
        self.update()
        if self._how.stopping.is_set():
            raise StoppingError
        if error := self._errors.get("ingest"):
            raise InputError(self.name, error)
        job = self._how.catalog.lake.job(self.name)
        traces, judged = job.recording("trace"), self._load().traced_to
        whole = diagnose(job)
        if traces is None or whole.verdict == "hung":
            return whole
        if judged is not None and (traces.info.last_step or 0) > judged:
            traces = traces.between(judged + 1, None)
        return diagnose(traces)

    def _last_traced_step(self) -> int | None:
        entry = self._how.catalog.entries.get(self.name)
        traces = entry.job.recording("trace") if entry and entry.job else None
        return traces.info.last_step if traces else None

    def _is_recent(self, alert: Alert | None = None) -> bool:
        if alert and alert.source == "traces":
            return time.time() - alert.time_ns / 1e9 < _ALERT_STANDS_S
        return bool(self.listing and time.time() - self.listing.changed_s < _ALERT_STANDS_S)

    def _load(self) -> _Kept:
        if self._kept is None:
            assert self._state_file is not None
            self._kept = load_state(self._state_file, _Kept)
            self._show(self._kept)
        return self._kept

    def _show(self, kept: _Kept) -> None:
        states: dict[str, str] = {s: known.state for s, known in kept.memory.announced.items()}
        if states.get("steps") == "hung" != self._states.get("steps"):
            self._has_recorder = any(self.folder.rglob(".rank-*.status"))
        self._states, self.alerts = states, kept.alerts
        self.unsent = len(kept.memory.outbox) if self._how.webhook else 0

    def _save(self) -> bool:
        assert self._kept is not None and self._state_file is not None
        self._saved_s = time.time()
        return save_state(self._kept, self._state_file)


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        name = error.filename and os.fsdecode(error.filename)
        text = f"{name}: {error.strerror}" if name else error.strerror
    else:
        text = str(error) if isinstance(error, LaggardError) else f"{type(error).__name__}: {error}"
    return text.encode(errors="backslashreplace").decode()
