"""Works out one host's state from its evidence, in time order. The tiers follow the Guard paper."""

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Literal, get_args

from laggard.analysis.diagnosis.causes import cause_named
from laggard.analysis.host_fault import host_at_fault
from laggard.operations.nodes.blame import HostBlame
from laggard.operations.nodes.job_evidence import CONSECUTIVE_WINDOWS, JobEvidence
from laggard.units import counted, ranks_named

State = Literal[
    "healthy", "watch", "replace_at_checkpoint", "replace_now", "quarantined", "retired"
]
STATES: tuple[State, ...] = get_args(State)
TO_REPLACE: tuple[State, ...] = ("replace_at_checkpoint", "replace_now")
OUT_OF_SERVICE: tuple[State, ...] = ("quarantined", "retired")

# Guard's "about 10%" and "20% or more": whatever rounds to 8% and to 20%.
_AT_CHECKPOINT, _NOW = 0.075, 0.195
_FLAGS_TO_RETIRE, _WEEK_NS = 3, 7 * 86_400 * 10**9
_CLEAN_JOBS_TO_CLEAR, _CLEAN_JOBS_TO_DOUBT = 2, 3
# A slow period that has passed counts only if it took this share of the job's steps.
_LONG_PERIOD = 0.25


@dataclass(frozen=True)
class Change:
    time_ns: int
    host: str
    previous_state: State
    state: State
    job: str | None
    reason: str
    evidence: list[str]


@dataclass(frozen=True)
class _OtherJobs:
    """What other jobs and attempts have shown of a host since it was last healthy."""

    slow: bool
    slow_at_other_ranks: bool


@dataclass
class Node:
    host: str
    state: State = "healthy"
    reason: str = ""
    evidence: list[str] = field(default_factory=list)
    slowdown: float | None = None
    # The share of its time that the job behind the state lost to this host.
    lost_fraction: float | None = None
    # Whether, by its own fault, it was still slow when last seen.
    slow_now: bool = False
    changes: list[Change] = field(default_factory=list)
    # When it went from fit to needing replacement.
    flags_ns: list[int] = field(default_factory=list)
    # What stands against it since it was last healthy.
    _slow_jobs: set[str] = field(default_factory=set)
    # Each job and attempt that blames the host itself, by the ranks that it held.
    _blaming_jobs: dict[frozenset[int], set[tuple[str, int]]] = field(default_factory=dict)
    _last_trouble_ns: int = 0
    _clean_jobs: list[str] = field(default_factory=list)
    _forgiven_flags: int = 0

    def slow(self, time_ns: int, blame: HostBlame) -> None:
        job = blame.job_evidence.job.id
        if blame.on == "workload" and self.state == "healthy":
            self.reason, self.evidence = f"slow in {job}, but {blame.doubt}", _evidence(blame)
        if blame.on == "workload" or self.state in OUT_OF_SERVICE:
            return
        ranks = frozenset(blame.period.ranks)
        earlier = self._other_jobs(blame.run, ranks)
        self._slow_jobs.add(job)
        if blame.on == "host":
            self._blaming_jobs.setdefault(ranks, set()).add(blame.run)
        self._trouble(time_ns)
        state, reason = _tier(blame, earlier)
        if STATES.index(state) < STATES.index(self.state):
            return
        self.slowdown = blame.period.slowdown
        self.lost_fraction = blame.job_evidence.lost_to(blame.period)
        self.slow_now = blame.period.ongoing and not _doubt(blame, earlier)
        if state in TO_REPLACE and self.state not in TO_REPLACE:
            self.flags_ns.append(time_ns)
            first = bisect_right(self.flags_ns, time_ns - _WEEK_NS, self._forgiven_flags)
            if (recent := len(self.flags_ns) - first) >= _FLAGS_TO_RETIRE:
                state, reason = "retired", f"flagged {recent} times in a week; {reason}"
        self._move(time_ns, state, reason, _evidence(blame), job)

    def clean(self, time_ns: int, seen: JobEvidence) -> None:
        if self.state in ("healthy", *OUT_OF_SERVICE) or time_ns <= self._last_trouble_ns:
            return
        self.slow_now = False
        self._clean_jobs.append(seen.job.id)
        count = len(self._clean_jobs)
        evidence = [f"It kept up with its peers in {', '.join(self._clean_jobs[-5:])}."]
        if self.state == "watch" and count >= _CLEAN_JOBS_TO_CLEAR:
            self._start_afresh()
            self._move(time_ns, "healthy", f"clean in {count} later jobs", evidence, seen.job.id)
        elif count >= _CLEAN_JOBS_TO_DOUBT and len(self._slow_jobs) == 1:
            self._clean_jobs, self.slowdown, self.lost_fraction = [], None, None
            reason = f"slow in one job only, and clean in {count} since"
            self._move(time_ns, "watch", reason, evidence, seen.job.id)

    def failed(self, time_ns: int, what: str) -> None:
        self._trouble(time_ns)
        if self.state == "healthy":
            self._move(
                time_ns,
                "watch",
                "reported a fault, and has not reported recovering from it",
                [what],
            )

    def acted_on(self, time_ns: int, action: str, note: str | None) -> None:
        state: State = "healthy"
        if action == "quarantine":
            state = "retired" if self.state == "retired" else "quarantined"
        elif self.state == "retired":
            self._forgiven_flags = len(self.flags_ns)
        self._start_afresh()
        reason = f"{action} recorded by an operator"
        self._move(time_ns, state, reason, [note] if note else [], always=True)

    def _other_jobs(self, run: tuple[str, int], ranks: frozenset[int]) -> _OtherJobs:
        blaming = self._blaming_jobs.items()
        return _OtherJobs(
            any(runs != {run} for _, runs in blaming),
            any(runs != {run} and held.isdisjoint(ranks) for held, runs in blaming),
        )

    def _trouble(self, time_ns: int) -> None:
        self._last_trouble_ns, self._clean_jobs = time_ns, []

    def _start_afresh(self) -> None:
        self._slow_jobs, self._blaming_jobs, self._clean_jobs = set(), {}, []
        self.slowdown, self.lost_fraction, self.slow_now = None, None, False

    def _move(
        self,
        time_ns: int,
        state: State,
        reason: str,
        evidence: list[str],
        job: str | None = None,
        *,
        always: bool = False,
    ) -> None:
        if always or state != self.state:
            change = Change(time_ns, self.host, self.state, state, job, reason, evidence)
            self.changes.append(change)
        self.state, self.reason, self.evidence = state, reason, evidence


def _tier(blame: HostBlame, earlier: _OtherJobs) -> tuple[State, str]:
    period, finding = blame.period, blame.finding
    cause = "unexplained extra time" if cause_named(finding.cause).vague else finding.cause
    what = f"{finding.detail or cause} in {blame.job_evidence.job.id}"
    if period.slowdown is None:
        return "watch", f"named for {what}"
    reason = f"late by {period.slowdown:.0%} of a healthy step: {what}"
    if period.slowdown < _AT_CHECKPOINT:
        return "watch", reason
    if doubt := _doubt(blame, earlier):
        return "watch", f"{reason}, but {doubt}"
    if not period.ongoing:
        return "replace_at_checkpoint", f"{reason}, though it had recovered by the job's end"
    return "replace_now" if period.slowdown >= _NOW else "replace_at_checkpoint", reason


def _doubt(blame: HostBlame, earlier: _OtherJobs) -> str:
    """Why this slow period is not enough to take the machine out."""
    period = blame.period
    if blame.on != "host":
        return blame.doubt
    # Without a breakdown, step time is the only evidence. Rank 0 is exempt, as it often has extra
    # work such as logging.
    by_step_time = period.undivided and period.ranks != [0]
    if host_at_fault(blame.finding) != "yes" and not (blame.in_hardware or by_step_time):
        # A rank that logs or loads for the others stalls on whichever machine it gets.
        if not earlier.slow_at_other_ranks:
            return "that may be caused by the job and not by the host"
    elif period.windows < CONSECUTIVE_WINDOWS and (not earlier.slow or period.share_of_steps < 0.5):
        return "for too few steps to be sure"
    if not period.ongoing and period.share_of_steps < _LONG_PERIOD and not earlier.slow:
        return "it soon recovered"
    return ""


def _evidence(blame: HostBlame) -> list[str]:
    period = blame.period
    if period.slowdown is None:
        return blame.finding.evidence
    measured = (
        f"In {blame.job_evidence.job.id}, {ranks_named(period.ranks)} ran behind the median rank "
        f"in {counted(period.windows, 'consecutive window')} of {period.window_steps} steps "
        f"(steps {period.first_step} to {period.last_step}). The latest delay was "
        f"{period.slowdown:.1%} of a healthy step."
    )
    return [measured, *blame.finding.evidence]
