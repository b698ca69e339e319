"""The lake's jobs, diagnoses and node health, held in memory so that no request waits for them."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from laggard.analysis.correlate.hosts import host_key
from laggard.errors import LakeError
from laggard.lake import Lake, StoredJob, layout
from laggard.lake.commit import as_lake_error
from laggard.lake.manifest import DamagedError
from laggard.operations.fleet.results import BrokenJob, Fleet
from laggard.operations.fleet.summary import summarise
from laggard.operations.fleet.survey import Survey, survey
from laggard.operations.nodes.health import Health, node_health
from laggard.operations.nodes.job_evidence import JobEvidence

_WEEK_NS = 7 * 86_400 * 10**9
# The period of the report moves on even when no job changes.
_REPORT_EVERY_S = 60.0
# A store's clock may differ from ours by this much.
_CLOCK_SLACK_S = 10.0


@dataclass(frozen=True)
class Entry:
    """`job` is None if its manifest is damaged. `job_evidence` may be of an earlier revision."""

    job: StoredJob | None
    job_evidence: JobEvidence | None = None
    error: str | None = None


@dataclass(frozen=True)
class Report:
    made_s: float
    # Of the last week, and the one to show: that, or of all time if the week had no job.
    week: Fleet
    shown: Fleet
    health: Health
    # By host: its row of `laggard nodes`.
    hosts: dict[str, dict[str, object]]
    # By `host_key`.
    jobs_on: dict[str, list[str]]


class Catalog:
    """Any thread may read it. One calls `look` and `judge_hosts`; any may `analyse`."""

    def __init__(self, lake: Lake, scheduler: str | None = None) -> None:
        self.lake, self._scheduler = lake, scheduler
        self.entries: dict[str, Entry] = {}
        self.report: Report | None = None
        self._lock = threading.Lock()
        self._unanalysed: dict[str, None] = {}
        self._claimed: set[str] = set()
        self._manifests: dict[str, tuple[int, float]] = {}
        self.cluster_revision = ""
        self._changed = True

    @property
    def backlog(self) -> int:
        return len(self._unanalysed)

    def look(self) -> None:
        """Notices what any process has added to the lake, changed or removed."""
        known, listed = set(self.entries), self._listed()
        for name, (size, written_s) in listed.items():
            before = self._manifests.get(name)
            recent = time.time() - written_s < _CLOCK_SLACK_S
            unchanged = before and before[0] == size and abs(before[1] - written_s) < 1
            if recent or not unchanged:
                self._reload(name, unless_claimed=True)
        self._manifests = listed
        for name in known - listed.keys():
            self._reload(name, unless_claimed=True)
        if (revision := self.lake.cluster().revision) != self.cluster_revision:
            # New telemetry may explain the findings of any job.
            with self._lock:
                self._unanalysed |= dict.fromkeys(self.entries)
                self.cluster_revision, self._changed = revision, True

    def analyse_some(self, count: int) -> bool:
        """Works off a part of the backlog, and says whether there was any."""
        with self._lock:
            names = [name for name in self._unanalysed if name not in self._claimed][:count]
        with self.claim(names) as mine:
            self.analyse(mine)
        return bool(mine)

    def analyse(self, names: Iterable[str]) -> None:
        """Brings these jobs up to date. The caller has claimed them."""
        jobs = [job for job in map(self._reload, names) if job]
        found = survey(self.lake, self._scheduler, only=jobs) if jobs else Survey([], [], 0)
        with self._lock:
            for seen in found.diagnosed:
                self.entries[seen.job.id] = Entry(seen.job, seen)
            for broken in found.broken:
                self.entries[broken.job] = Entry(self.entries[broken.job].job, None, broken.error)
            for job in jobs:
                self._unanalysed.pop(job.id, None)
            self._changed |= bool(jobs)

    @contextmanager
    def claim(self, names: Iterable[str]) -> Iterator[list[str]]:
        """Gives those of the jobs that no other thread is working on, and keeps the others off."""
        with self._lock:
            mine = [name for name in names if name not in self._claimed]
            self._claimed.update(mine)
        try:
            yield mine
        finally:
            with self._lock:
                self._claimed.difference_update(mine)

    def judge_hosts(self) -> None:
        """Makes the fleet report and node health anew, if anything has changed."""
        now_s = time.time()
        if not self._changed and self.report and now_s - self.report.made_s < _REPORT_EVERY_S:
            return
        with self._lock:
            entries, self._changed = sorted(self.entries.items()), False
        diagnosed = [entry.job_evidence for _, entry in entries if entry.job_evidence]
        broken = [BrokenJob(name, entry.error) for name, entry in entries if entry.error]
        found, now_ns = Survey(diagnosed, broken, 0), int(now_s * 1e9)
        health = node_health(diagnosed, self.lake.cluster())
        week = summarise(found, health, now_ns - _WEEK_NS, now_ns)
        shown = week if week.period.jobs else summarise(found, health, None, now_ns)
        jobs_on = defaultdict(list)
        keys = {host: host_key(host) for host in {h for seen in diagnosed for h in seen.hosts}}
        for seen in diagnosed:
            for key in {keys[host] for host in seen.hosts}:
                jobs_on[key].append(seen.job.id)
        hosts = {row["host"]: row for row in health.rows().to_dicts()}
        self.report = Report(now_s, week, shown, health, hosts, dict(jobs_on))

    def _listed(self) -> dict[str, tuple[int, float]]:
        """By job: the size of its manifest, and when that was written."""
        with as_lake_error(self.lake.store):
            entries, now_s = self.lake.store.entries(layout.MANIFESTS), time.time()
        files = ((entry.key.rpartition("/")[2], entry) for entry in entries)
        return {
            job: (entry.size, now_s - entry.age)
            for file, entry in files
            if file.endswith(".json") and (job := layout.job_of(file.removesuffix(".json")))
        }

    def _reload(self, name: str, *, unless_claimed: bool = False) -> StoredJob | None:
        before = self.entries.get(name)
        if unless_claimed and name in self._claimed:
            return None
        try:
            entry = Entry(self.lake.job(name)) if self.lake.has_job(name) else None
        except DamagedError as error:
            entry = Entry(None, error=str(error))
        except LakeError:
            if self.lake.has_job(name):
                raise
            entry = None
        with self._lock:
            if unless_claimed and (name in self._claimed or self.entries.get(name) is not before):
                return None
            if entry is None or entry.job is None:
                self._unanalysed.pop(name, None)
                self._changed |= entry != before
                self.entries.pop(name, None)
                self.entries |= {name: entry} if entry else {}
                return None
            same = before and before.job and before.job.revision == entry.job.revision
            # A job that could not be analysed is tried again after any commit, such as a repair.
            if not same or (before and before.error):
                self._unanalysed[name] = None
            self.entries[name] = Entry(
                entry.job, before.job_evidence if before else None, before.error if before else None
            )
        return entry.job
