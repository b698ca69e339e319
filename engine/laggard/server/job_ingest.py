"""Keeps one job in the lake up to date with its folder."""

import logging
import time
from pathlib import Path

from laggard.api.ingest import ingest
from laggard.api.watch_state import path_digest
from laggard.errors import InputError, LaggardError, UsageError
from laggard.server.folders import Listing, holds_only_launch_files, hosts_file
from laggard.server.following import FAILURES, Following, StoppingError, describe

# The note that says which listing of its folder a job holds, so that a restart reads nothing twice.
_NOTE = "folder"
_RETRY_AFTER_S = 30.0
# A job may take this long from its first log line to its first step.
_LAUNCH_S = 1800.0
_log = logging.getLogger("laggard")


class JobIngest:
    """Hold the catalog's claim on the job to call `update`."""

    def __init__(self, name: str, folder: Path, how: Following) -> None:
        self._name, self._folder, self._how = name, folder, how
        self.listing: Listing | None = None
        self.error: str | None = None
        self.only_telemetry = False
        self.new_files, self.updated_s = 0, 0.0
        # Since when the folder has had files that the lake lacks.
        self.waiting_since_s: float | None = None
        self._digest: str | None = None
        self._retry_s = 0.0
        # Since when its error has said no more than that the first step has yet to come.
        self._launched_s: float | None = None
        self._warned: list[str] = []

    @property
    def is_due(self) -> bool:
        return self.waiting_since_s is not None and time.time() >= self._retry_s

    @property
    def is_launching(self) -> bool:
        launched_s = self._launched_s
        return launched_s is not None and time.time() - launched_s < _LAUNCH_S

    def notice(self, listing: Listing) -> None:
        entry = self._how.catalog.entries.get(self._name)
        note = entry.job.notes.get(_NOTE) if entry and entry.job and not self.listing else None
        if note == self._note(listing):
            self._digest = listing.digest
        self.listing = listing
        # A job that is removed from the lake comes back while its folder is there.
        dealt_with = listing.digest == self._digest and (entry or self.only_telemetry or self.error)
        if not listing.size:
            self.waiting_since_s = self.error = None
        elif not dealt_with:
            self.waiting_since_s = self.waiting_since_s or time.time()

    def update(self, *, growing: bool) -> None:
        """Ingests what is new and diagnoses the job. A failure becomes its `error`."""
        began_s, listing, error = time.time(), self.listing, None
        assert listing is not None
        too_early = holds_only_launch_files(self._folder)
        try:
            self._ingest(listing, growing)
            self._how.catalog.analyse([self._name])
        except StoppingError:
            return
        except FAILURES as failure:
            error = describe(failure)
            if _may_pass(failure):
                self.error, self._retry_s = error, time.time() + _RETRY_AFTER_S
                self._launched_s = None
                return
        launched_s = self._launched_s or min(listing.changed_s, began_s)
        self.error, self._launched_s = error, launched_s if error and too_early else None
        self._digest, self.updated_s = listing.digest, time.time()
        self.waiting_since_s = None if self.listing == listing else began_s

    def _ingest(self, listing: Listing, growing: bool) -> None:
        how, lake = self._how, self._how.catalog.lake

        def check_for_stop(done: int, total: int) -> None:
            if how.stopping.is_set():
                raise StoppingError

        done = ingest(
            self._folder,
            job=self._name,
            lake=lake,
            hosts=hosts_file(self._folder),
            options=how.options,
            scheduler=how.scheduler,
            progress=check_for_stop,
        )
        self.only_telemetry = done.steps is None
        self.new_files += done.new_files
        # The job's page shows those that are stored with it.
        stored = () if self.only_telemetry else lake.job(self._name).info.warnings
        for warning in {*done.warnings} - {*stored, *self._warned}:
            _log.warning("job %s: %s", self._name, warning)
        self._warned = done.warnings
        # A growing job is spared this commit, since its listing is out of date at once.
        if not self.only_telemetry and not growing:
            with lake.write(self._name) as writer:
                writer.notes[_NOTE] = self._note(listing)

    def _note(self, listing: Listing) -> dict[str, str]:
        return {"listing": listing.digest, "options": path_digest(repr(self._how.options))}


def _may_pass(failure: BaseException) -> bool:
    """Trouble with the lake, the machine or Dask is not the fault of the files."""
    if isinstance(failure, InputError | UsageError):
        return False
    return isinstance(failure, LaggardError | OSError | MemoryError)
