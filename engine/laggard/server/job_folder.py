"""One job's folder: when to watch it, when to ingest it, and how the job stands."""

import logging
import os
import time
from pathlib import Path

from laggard.errors import InputError
from laggard.lake import StoredJob
from laggard.operations.fleet.live import JobState
from laggard.operations.watch.alerts import TROUBLE, Alert
from laggard.server.folders import Listing, list_folder
from laggard.server.following import FAILURES, Following, StoppingError, describe
from laggard.server.job_ingest import JobIngest
from laggard.server.job_watch import JobWatch

# A folder is looked at in every round for this long after it has changed.
_ACTIVE_FOR_S = 120.0
# After this long, a hang or a failure is history.
_TROUBLE_STANDS_S = 86_400.0
_RUNNING = ("healthy", "straggling", "slow")
_log = logging.getLogger("laggard")


class JobFolder:
    def __init__(self, name: str, folder: Path, how: Following, history_before_s: float) -> None:
        """A folder that last changed before `history_before_s` raises no alert until it changes."""
        self.name, self.folder, self._how = name, folder, how
        self.ingest = JobIngest(name, folder, how)
        self.watch = JobWatch(name, folder, how, self._ingested)
        # Whether there has been an alert since the last update.
        self.urgent = False
        self.traces_tried_s = 0.0
        self._history_before_s = history_before_s
        self._polled: Listing | None = None
        self._changed_s, self._seen_growing = 0.0, False
        self._look_error: str | None = None
        self._warned_of: str | None = None

    @property
    def listing(self) -> Listing | None:
        return self.ingest.listing

    @property
    def error(self) -> str | None:
        text = self._look_error if self._is_starting() else self.ingest.error or self._look_error
        return text and text.replace(f"{self.folder.parent}{os.sep}", "")

    @property
    def is_active(self) -> bool:
        running = self.watch.states.get("steps") in _RUNNING
        return running or self.watch.awaits_traces or self._changed_lately() or self._is_starting()

    @property
    def state(self) -> JobState:
        """What the job is doing, whatever its `error`."""
        steps, listing = self.watch.states.get("steps"), self.listing
        if steps in _RUNNING:
            return "running"
        if steps == "hung":
            # Only the recorder says when a job ends, so the silence of other tables may be that.
            return "hung" if listing and listing.has_statuses and self._is_recent() else "stopped"
        if steps is not None:
            return "failed" if steps == "failed" else "finished"
        if self.name not in self._how.catalog.entries:
            return "waiting"
        return "running" if self._seen_growing and self._changed_lately() else "finished"

    @property
    def alert(self) -> Alert | None:
        ended = self.state in ("stopped", "finished") and "steps" in self.watch.states
        return None if ended or not self._is_recent() else self.watch.trouble

    @property
    def is_off_pace(self) -> bool:
        """Whether its latest steps are slower than a healthy verdict leads one to expect."""
        entry = self._how.catalog.entries.get(self.name)
        found = entry.job_evidence.diagnosis if entry and entry.job_evidence else None
        if not (found and found.step_s and found.verdict == "healthy"):
            return False
        return self.watch.longest_new_step_s > found.step_s * (1 + self._how.slowdown)

    @property
    def may_update(self) -> bool:
        return self.ingest.is_due and not self.watch.traces_are_being_written

    def look(self, *, with_traces: bool = False) -> None:
        """New traces take an ingest, so they wait for a caller that has the time and the claim."""
        if self._how.stopping.is_set() or not self.watch.lock.acquire(blocking=with_traces):
            return
        try:
            self._list()
            if self._how.state and (self.listing != self._polled or self.is_active):
                self._poll(with_traces)
            if not self.is_active:
                self.watch.rest()
            self._look_error = None
        except StoppingError:
            pass
        except FAILURES as failure:
            self._look_error = describe(failure)
        finally:
            self.watch.lock.release()
        self._warn_once()

    def update(self) -> None:
        self.urgent = False
        self.ingest.update(growing=self.state == "running")
        self._warn_once()

    def _list(self) -> None:
        before, listing = self.listing, list_folder(self.folder)
        self.ingest.notice(listing)
        if before is None:
            self._changed_s = min(listing.changed_s, time.time())
            is_history = listing.changed_s < self._history_before_s
            self._polled = listing if is_history and not self.watch.has_a_saved_place else None
        elif listing != before:
            self._changed_s, self._seen_growing = time.time(), bool(self.ingest.updated_s)

    def _poll(self, with_traces: bool) -> None:
        listing = self.listing
        self.watch.scan()
        if with_traces or not self.watch.awaits_traces:
            alerts, self._polled = self.watch.poll(), listing
            self.urgent |= any(a.state in TROUBLE or a.previous in TROUBLE for a in alerts)

    def _ingested(self) -> StoredJob:
        self._list()
        self.update()
        if self._how.stopping.is_set():
            raise StoppingError
        if self.ingest.error:
            raise InputError(self.name, self.ingest.error)
        return self._how.catalog.lake.job(self.name)

    def _is_starting(self) -> bool:
        """Whether it has been launched, as its recorder or its logs show, and has no step yet."""
        recorded = self.listing is not None and self.listing.has_statuses
        watched = self._how.state is not None and self._is_recent()
        unknown = not self.watch.states and self.name not in self._how.catalog.entries
        return watched and (self.ingest.is_launching or (recorded and unknown))

    def _changed_lately(self) -> bool:
        return time.time() - self._changed_s < _ACTIVE_FOR_S

    def _is_recent(self) -> bool:
        return bool(self.listing and time.time() - self.listing.changed_s < _TROUBLE_STANDS_S)

    def _warn_once(self) -> None:
        if (error := self.error) and error != self._warned_of:
            _log.warning("job %s: %s", self.name, error)
        self._warned_of = error
