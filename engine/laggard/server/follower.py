"""Keeps the lake, the diagnoses and the alerts of every job folder current.

Each kind of work has a thread, so that a long ingest or a dead webhook delays no alert.
"""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from laggard.api.watch_state import load_state, save_state
from laggard.operations.fleet.live import JobRow
from laggard.server.catalog import Entry
from laggard.server.folders import job_folders, loose_files
from laggard.server.following import FAILURES, Following, describe
from laggard.server.job_folder import JobFolder
from laggard.server.readers import Readers
from laggard.units import counted, duration, listed

# Folders that were already this old when they were first followed are history, and raise no alert.
_HISTORY_S = 3600.0
# The share of each round that goes to looking at folders that have come to rest.
_RESTING_SHARE = 0.1
# Work that can wait takes at most this share of its thread's time.
_ROUTINE_SHARE, _REPORT_SHARE = 0.5, 0.1
_JOBS_AT_ONCE = 16
_IDLE_S = 0.1
# How long a look at a job, and work that can wait, pause for requests.
_LOOK_PAUSE_S, _ROUTINE_PAUSE_S = 0.03, 0.5
# The server is unhealthy once files, or a round of its watcher, have waited this long.
_BEHIND_S = 600.0
_log = logging.getLogger("laggard")


class _Root(msgspec.Struct):
    first_followed_s: float = msgspec.field(default_factory=time.time)


class Follower:
    def __init__(self, root: Path, how: Following, interval_s: float = 5.0) -> None:
        self.root, self.how, self.interval_s = root, how, interval_s
        self.catalog, self.readers = how.catalog, Readers()
        self.folders: dict[str, JobFolder] = {}
        self._history_before_s = 0.0
        if how.state:
            kept = load_state(how.state / "root", _Root)
            save_state(kept, how.state / "root")
            self._history_before_s = kept.first_followed_s - _HISTORY_S
        self._resting: list[JobFolder] = []
        self._threads: list[threading.Thread] = []
        self._lake_read = threading.Event()
        # When the watcher last got on, and by thread what keeps it from its work.
        self._watched_s: float | None = None
        self._faults: dict[str, str] = {}
        self._rows: dict[str, tuple[tuple[object, ...], JobRow]] = {}

    def warn_of_loose_files(self) -> None:
        if names := loose_files(self.root):
            _log.warning("only subfolders are jobs, so these files are left out: %s", listed(names))

    def start(self) -> None:
        self.warn_of_loose_files()
        lanes: dict[str, Callable[[], float]] = {
            "lake": self._follow_lake,
            "watch": self._watch_round,
            "urgent ingest": lambda: self._update_next(urgent=True),
            "ingest": lambda: self._update_next(urgent=False),
            "webhook": self._deliver,
        }
        for name, work in lanes.items():
            thread = threading.Thread(
                target=self._repeat, args=(name, work), name=name, daemon=True
            )
            self._threads.append(thread)
            thread.start()

    def stop(self, patience_s: float) -> bool:
        """Saves each watcher's place, and says whether all work ended in time."""
        self.how.stopping.set()
        deadline = time.monotonic() + patience_s
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        for job in self.folders.values():
            if job.watch.lock.acquire(blocking=False):
                job.watch.rest()
                job.watch.lock.release()
        return not any(thread.is_alive() for thread in self._threads)

    def find_folders(self) -> None:
        lake, state = self.catalog.lake, self.how.state
        own = {
            path.resolve() for path in (lake.store.is_local and Path(lake.location), state) if path
        }
        found = job_folders(self.root, own)
        gone = {name: job for name, job in self.folders.items() if name not in found}
        # An empty root is more likely a file system that is not mounted than the end of all jobs.
        for job in gone.values() if found else ():
            if not job.watch.unsent:
                job.watch.forget()
        self.folders = {name: job for name, job in gone.items() if job.watch.unsent} | {
            name: self.folders.get(name) or JobFolder(name, path, self.how, self._history_before_s)
            for name, path in sorted(found.items())
        }

    def rows(self) -> list[JobRow]:
        rows = filter(None, map(self.row, sorted({*self.catalog.entries, *self.folders})))
        return list(rows)

    def row(self, name: str) -> JobRow | None:
        """The same object for as long as nothing about the job changes."""
        entry, job = self.catalog.entries.get(name), self.folders.get(name)
        if entry is None and (job is None or (job.ingest.only_telemetry and not job.error)):
            self._rows.pop(name, None)
            return None
        basis = (entry, job and (job.state, job.listing, job.watch.alerts, job.alert, job.error))
        held = self._rows.get(name)
        if held is None or held[0][0] is not entry or held[0][1] != basis[1]:
            held = self._rows[name] = (basis, _row(name, entry or Entry(None), job))
        return held[1]

    @property
    def lag_s(self) -> float:
        """How long the files that have waited longest for the lake have done so."""
        waits = (job.ingest.waiting_since_s for job in self.folders.values())
        now_s = time.time()
        return now_s - min([now_s, *filter(None, waits)])

    def problems(self) -> list[str]:
        """Why the server is not keeping up; empty if it is."""
        found = [f"{name}: {fault}" for name, fault in list(self._faults.items())]
        if self._watched_s is None:
            return found or ["starting"]
        if (silent_s := time.time() - self._watched_s) > _BEHIND_S + self.interval_s:
            found.append(f"no folder has been looked at for {duration(silent_s * 1e9)}")
        if (lag_s := self.lag_s) > _BEHIND_S + self.interval_s:
            waiting = sum(job.ingest.waiting_since_s is not None for job in self.folders.values())
            found.append(
                f"ingest is {duration(lag_s * 1e9)} behind, with {counted(waiting, 'job')}"
            )
        return found

    def _repeat(self, name: str, work: Callable[[], float]) -> None:
        """`work` returns the seconds to pause before it runs again."""
        stopping, pause_s = self.how.stopping, 0.0
        while not stopping.wait(pause_s):
            if name != "lake" and not self._lake_read.wait(_IDLE_S):
                continue
            try:
                pause_s = work()
                self._faults.pop(name, None)
            except FAILURES as error:
                if self._faults.get(name) != describe(error):
                    _log.warning("%s; trying again", describe(error))
                self._faults[name], pause_s = describe(error), min(self.interval_s, 30)

    def _follow_lake(self) -> float:
        began = time.monotonic()
        try:
            self.catalog.look()
        finally:
            # Alerts need no lake, so they do not wait for one that cannot be read.
            self._lake_read.set()
        deadline = time.monotonic() + max(self.interval_s, 5 * (time.monotonic() - began))
        while time.monotonic() < deadline and not self.how.stopping.is_set():
            if not self.catalog.analyse_some(_JOBS_AT_ONCE):
                break
        else:
            self.catalog.judge_hosts()
            return 0.0
        self.readers.let_go_first(_ROUTINE_PAUSE_S)
        began = time.monotonic()
        self.catalog.judge_hosts()
        return max(min(self.interval_s, 2.0), (time.monotonic() - began) / _REPORT_SHARE)

    def _watch_round(self) -> float:
        began = time.monotonic()
        self.find_folders()
        jobs = list(self.folders.values())
        resting = [job for job in jobs if job.listing and not job.is_active]
        for job in jobs:
            if job.is_active:
                self.readers.let_go_first(_LOOK_PAUSE_S)
                self._look_at(job)
        # After a start, thousands of folders must not keep the running jobs waiting.
        self._look_for(self.interval_s, _newest_last([job for job in jobs if not job.listing]))
        self._resting = self._resting or resting
        self._look_for(_RESTING_SHARE * self.interval_s, self._resting)
        self._watched_s = time.time()
        took_s = time.monotonic() - began
        # With many jobs, looks come less often, so that ingest and pages get their share.
        return max(self.interval_s - took_s, min(took_s, self.interval_s))

    def _look_for(self, seconds: float, jobs: list[JobFolder]) -> None:
        deadline = time.monotonic() + seconds
        while jobs and time.monotonic() < deadline:
            job = jobs.pop()
            if self.folders.get(job.name) is job:
                self._look_at(job)

    def _look_at(self, job: JobFolder) -> None:
        job.look()
        self._watched_s = self._watched_s and time.time()

    def _update_next(self, *, urgent: bool) -> float:
        """Updates the job that needs it most. The urgent thread takes only those in trouble."""
        self.readers.let_go_first(0 if urgent else _ROUTINE_PAUSE_S)
        now_s = time.time()
        due = [job for job in self.folders.values() if self._is_due(job, now_s, urgent)]
        for job in sorted(due, key=self._priority):
            with self.catalog.claim([job.name]) as mine:
                if not mine:
                    continue
                routine = not job.urgent and job.name in self.catalog.entries
                if job.watch.awaits_traces:
                    job.traces_tried_s = now_s
                    job.look(with_traces=True)
                if job.may_update:
                    job.update()
                return (time.time() - now_s) * (1 / _ROUTINE_SHARE - 1) if routine else 0.0
        return _IDLE_S

    def _is_due(self, job: JobFolder, now_s: float, urgent: bool) -> bool:
        if job.ingest.waiting_since_s is None and not job.watch.awaits_traces:
            return False
        if job.watch.awaits_traces and now_s - job.traces_tried_s > min(self.interval_s, 2.0):
            return not urgent or job.state == "running"
        if job.urgent or job.name not in self.catalog.entries:
            return (job.urgent or not urgent) and job.may_update
        rested = now_s - job.ingest.updated_s >= self.interval_s
        return rested and (not urgent or job.is_off_pace) and job.may_update

    def _priority(self, job: JobFolder) -> tuple[bool, bool, float]:
        """Alerts first, then running jobs that the lake lacks, then the longest wait."""
        is_new = job.is_active and job.name not in self.catalog.entries
        return not job.urgent, not is_new, job.ingest.waiting_since_s or 0.0

    def _deliver(self) -> float:
        for job in list(self.folders.values()):
            if job.watch.unsent and not self.how.stopping.is_set() and not job.watch.deliver():
                return min(self.interval_s, 30)
        return _IDLE_S


def _newest_last(jobs: list[JobFolder]) -> list[JobFolder]:
    def changed_s(job: JobFolder) -> float:
        try:
            return job.folder.stat().st_mtime
        except OSError:
            return 0.0

    return sorted(jobs, key=changed_s)


def _row(name: str, entry: Entry, job: JobFolder | None) -> JobRow:
    seen, info = entry.job_evidence, entry.job.info if entry.job else None
    error = (job and job.error) or entry.error
    ingested_s = info.ingested_ns / 1e9 if info else 0.0
    return JobRow(
        job=name,
        state="error" if error else job.state if job else "stored",
        info=seen.job.info if seen else info,
        diagnosis=seen.diagnosis if seen else None,
        hosts=seen.hosts if seen else [],
        alert=job.alert if job else None,
        alerts=job.watch.alerts if job else [],
        error=error,
        changed_s=job.listing.changed_s if job and job.listing else ingested_s,
    )
