"""Measures by how much each host that a finding names slows its job's steps.

The finding says who was late and when. But it may merge culprits of different severity, and it is
priced over the whole run, so its cost says little about any one machine.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import polars as pl

from laggard.analysis.correlate.hosts import rank_places
from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.causes import cause_named, hang
from laggard.analysis.diagnosis.checks import check_steps, columns_to_read
from laggard.analysis.diagnosis.excess.periods import raised_stretch
from laggard.analysis.diagnosis.excess.statistics import Peers, series_noise
from laggard.analysis.diagnosis.results import DEFAULT_MIN_LOSS, Diagnosis, Finding
from laggard.analysis.host_fault import host_at_fault
from laggard.analysis.replay.profile import Profile, Workers, median, row_medians
from laggard.analysis.step_matrix import read_steps
from laggard.analysis.views import attempts_of, sees_work
from laggard.lake import StoredJob
from laggard.operations.nodes.job_evidence import CONSECUTIVE_WINDOWS, SlowPeriod
from laggard.timeline.columns import Floats, Integers

_SHORTEST_WINDOW, _LONGEST_WINDOW = 2, 10
_LEAST_SLOWDOWN = thresholds.WORTH_PRICING * DEFAULT_MIN_LOSS
_CELLS_PER_CHUNK = 2**20


@dataclass(frozen=True)
class _Windows:
    """The medians of consecutive windows of `size` steps."""

    size: int
    ranks: Integers
    first_step: Integers
    last_step: Integers
    step_ns: Floats
    # The own time of a rank that no finding names.
    sound_ns: Floats
    # By window and rank: own time beyond that of its sound peers; NaN without any.
    excess_ns: Floats


def hosts_of(job: StoredJob) -> tuple[list[str], list[str]]:
    """Every host that the job ran on, and those that ran too few steps to have shown slow."""
    hosts, tested = set[str](), set[str]()
    for attempt in job.attempts():
        own = _host_of_each_rank(attempt).values()
        hosts.update(own)
        tested.update(own if attempt.info.steps >= thresholds.FEWEST_STEPS else ())
    return sorted(hosts), sorted(hosts - tested)


def slow_periods(job: StoredJob, diagnosis: Diagnosis) -> list[SlowPeriod]:
    """When each host was slow, attempt by attempt."""
    attempts_by_finding = {
        index: {view.attempt for view in attempts_of(job, finding)}
        for index, finding in enumerate(diagnosis.findings)
        if host_at_fault(finding) != "no"
    }
    periods: list[SlowPeriod] = []
    for attempt in job.attempts() if attempts_by_finding else ():
        host_of = _host_of_each_rank(attempt)
        named = [
            SlowPeriod(host=host_of[rank], ranks=[rank], finding=i, attempt=attempt.attempt or 1)
            for i, attempts in attempts_by_finding.items()
            for rank in diagnosis.findings[i].ranks
            if attempt.attempt in attempts and rank in host_of
        ]
        found = _worst_by_host(_measured_in_attempt(attempt, diagnosis, named))
        if attempt.info.steps >= CONSECUTIVE_WINDOWS * _LONGEST_WINDOW:
            # A host that ran on after a restart is slow now only if it is slow in the new attempt.
            recovered = set(host_of.values()) - {period.host for period in found}
            periods = [replace(p, ongoing=p.ongoing and p.host not in recovered) for p in periods]
        periods += found
    return [replace(each, moved_with_rank=_moved_with_rank(each, periods)) for each in periods]


def _host_of_each_rank(job: StoredJob) -> dict[int, str]:
    places = job.read("ranks", ["rank", "host"])
    if places["host"].has_nulls() and job.lake.cluster().files("placements"):
        places = rank_places(job)
    return dict(places.select("rank", "host").drop_nulls().rows())


def _moved_with_rank(period: SlowPeriod, periods: list[SlowPeriod]) -> bool:
    """Whether one finding has the same ranks about as slow on another host, in another attempt."""
    one_attempt = periods[0].attempt == periods[-1].attempt
    return not one_attempt and any(
        other.finding == period.finding
        and other.attempt != period.attempt
        and other.host != period.host
        and set(other.ranks) >= set(period.ranks)
        and other.windows >= CONSECUTIVE_WINDOWS
        and (other.slowdown or 0) >= (period.slowdown or 0) / 2
        for other in periods
    )


def _measured_in_attempt(
    attempt: StoredJob, diagnosis: Diagnosis, named: list[SlowPeriod]
) -> list[SlowPeriod]:
    """Each finding is measured in the longest recording that shows it."""
    views = (attempt.recording(kind) for kind in attempt.recordings) if named else ()
    recordings = [view for view in views if view and view.info.steps and view.info.ranks_seen > 1]
    # A hang, or a wait in a log without steps, has no steps in which to be measured.
    hangs = {i for i, finding in enumerate(diagnosis.findings) if finding.cause == hang.CAUSE.name}
    found = [period for period in named if period.finding in hangs or not recordings]
    for view in sorted(recordings, key=lambda view: not sees_work(view)):
        measured = {period.finding for period in found}
        left = [period for period in named if period.finding not in measured]
        found += _measured(view, diagnosis, left) if left else ()
    return found


def _measured(
    job: StoredJob, diagnosis: Diagnosis, named: list[SlowPeriod]
) -> Iterator[SlowPeriod]:
    workers = Workers.of(job)
    seen = set(workers.rank.tolist())
    named = [period for period in named if period.ranks[0] in seen]
    findings = [diagnosis.findings[index] for index in sorted({p.finding for p in named})]
    if not findings or (windows := _read_windows(job, workers, findings)) is None:
        return
    if len(workers.stages) > 1:
        windows = _as_priced(windows, job, diagnosis, findings)
    worst = np.fmax.reduce(windows.excess_ns, axis=1, initial=0)
    # If step times exclude waiting, the median step includes no delay that must be subtracted.
    healthy_step = np.fmax(windows.step_ns - worst, np.fmax(windows.sound_ns, 1))
    # Thousands of slow ranks share a few steps, and each step is a read of the lake.
    start_of = cache(partial(_start_ns, job))
    for period in named:
        slowdown = windows.excess_ns[:, windows.ranks.searchsorted(period.ranks[0])] / healthy_step
        finding = diagnosis.findings[period.finding]
        if found := _latest_period(job, finding, period, windows, slowdown, start_of):
            yield found


def _span(job: StoredJob, finding: Finding) -> tuple[int, int]:
    if finding.first_step is None or finding.last_step is None:
        return job.info.first_step or 0, job.info.last_step or 0
    return finding.first_step, finding.last_step


def _read_windows(job: StoredJob, workers: Workers, findings: list[Finding]) -> _Windows | None:
    size = min(max(job.info.steps // 10, _SHORTEST_WINDOW), _LONGEST_WINDOW)
    culprits = np.intersect1d(np.concatenate([each.ranks for each in findings]), workers.rank)
    firsts, lasts = zip(*(_span(job, finding) for finding in findings), strict=True)
    chunks = read_steps(
        job,
        columns_to_read(job),
        steps_per_chunk=size * max(1, _CELLS_PER_CHUNK // (size * len(workers.rank))),
        steps=(min(firsts), max(lasts)),
    )
    parts = [_windows_of(check_steps(job, c, workers).profile, size, culprits) for c in chunks]
    if not parts:
        return None
    return _Windows(size, culprits, *map(np.concatenate, zip(*parts, strict=True)))


def _windows_of(
    profile: Profile, size: int, culprits: Integers
) -> tuple[Integers, Integers, Floats, Floats, Floats]:
    own, workers = profile.own, profile.workers
    columns, sound = workers.rank.searchsorted(culprits), ~np.isin(workers.rank, culprits)
    excess = np.full((len(own), len(columns)), np.nan)
    for stage in np.unique(workers.stage[columns]):
        if (peers := sound & (workers.stage == stage)).any():
            here = workers.stage[columns] == stage
            excess[:, here] = own[:, columns[here]] - _typical(own[:, peers])[:, None]
    first = np.arange(0, len(own), size)
    return (
        profile.steps[first],
        profile.steps[np.minimum(first + size, len(own)) - 1],
        _window_medians(row_medians(profile.step_ns)[:, None], size)[:, 0],
        _window_medians(_typical(own[:, sound] if sound.any() else own)[:, None], size)[:, 0],
        _window_medians(excess, size),
    )


def _typical(own: Floats) -> Floats:
    return Peers(np.ascontiguousarray(own)).typical


def _window_medians(values: Floats, size: int) -> Floats:
    padded = np.pad(values, ((0, -len(values) % size), (0, 0)), constant_values=np.nan)
    by_window = padded.reshape(-1, size, values.shape[1]).transpose(0, 2, 1)
    return row_medians(by_window.reshape(-1, size)).reshape(-1, values.shape[1])


def _as_priced(
    windows: _Windows, job: StoredJob, diagnosis: Diagnosis, findings: list[Finding]
) -> _Windows:
    """Only the replay knows what lateness costs in a pipeline, where bubbles absorb some of it.

    A rank with no sound peer in its stage is taken to be as late as its finding's cost implies.
    """
    job_ns = (diagnosis.step_s or 0) * 1e9 * diagnosis.steps
    excess = windows.excess_ns.copy()
    alone = np.isnan(excess).all(axis=0)
    for finding in findings:
        first, last = _span(job, finding)
        steps = min(last + 1 - first, diagnosis.steps)
        own = alone & np.isin(windows.ranks, finding.ranks)
        excess[:, own] = (finding.lost_fraction or 0) * job_ns / steps
    saved_ns = job_ns * sum(finding.lost_fraction or 0 for finding in findings)
    late_ns = windows.size * np.fmax.reduce(excess[:, ~alone], axis=1, initial=0).sum()
    excess[:, ~alone] *= min(saved_ns / max(late_ns, 1), 1)
    return replace(windows, excess_ns=excess)


def _latest_period(
    job: StoredJob,
    finding: Finding,
    named: SlowPeriod,
    windows: _Windows,
    slowdown: Floats,
    start_of: Callable[[int], int | None],
) -> SlowPeriod | None:
    first, last = _span(job, finding)
    inside = (windows.last_step >= first) & (windows.first_step <= last) & ~np.isnan(slowdown)
    rows = np.flatnonzero(inside)
    # A restart may have cut it short.
    lasting = finding.pattern == "persistent" or (
        job.is_partial and last >= (job.info.last_step or 0)
    )
    stretches = _slow_stretches(slowdown[rows], CONSECUTIVE_WINDOWS)
    if not stretches and lasting:
        stretches = _slow_stretches(slowdown[rows], 1)
    if not stretches:
        return None
    latest = rows[stretches[-1]]
    slow_steps = windows.size * sum(len(rows[each]) for each in stretches)
    confirmed_step = int(windows.last_step[latest[:CONSECUTIVE_WINDOWS][-1]])
    last_step = int(windows.last_step[latest[-1]])
    return replace(
        named,
        # The latest third, so that a fault that grows is judged by what it has become.
        slowdown=median(slowdown[latest[-max(len(latest) // 3, CONSECUTIVE_WINDOWS) :]]),
        windows=len(latest),
        window_steps=windows.size,
        first_step=int(windows.first_step[latest[0]]),
        last_step=last_step,
        confirmed_ns=start_of(confirmed_step),
        end_ns=start_of(last_step),
        ongoing=lasting and len(rows) - stretches[-1].stop < CONSECUTIVE_WINDOWS,
        share_of_steps=min(slow_steps / job.info.steps, 1.0),
        undivided=cause_named(finding.cause).vague and "compute_ns" not in job.info.measured,
    )


def _slow_stretches(slowdown: Floats, fewest: int) -> list[slice]:
    """The clearest stretch of slow windows, and those that come after it."""
    found, start = list[slice](), 0
    noise = series_noise(slowdown) if len(slowdown) > CONSECUTIVE_WINDOWS else 0.0
    while len(slowdown) - start >= fewest and (
        stretch := raised_stretch(slowdown[start:], _LEAST_SLOWDOWN, noise, fewest)
    ):
        found.append(slice(start + stretch[0], start + stretch[1] + 1))
        start = found[-1].stop
    return found


def _start_ns(job: StoredJob, step: int) -> int | None:
    if not job.info.has_wall_clock:
        return None
    starts = job.read("steps", ["start_ns"], steps=(step, step))
    start: int | None = starts.select(pl.col("start_ns").median().cast(pl.Int64)).item()
    return start


def _worst_by_host(periods: list[SlowPeriod]) -> list[SlowPeriod]:
    """A host is as slow as its slowest rank."""
    worst: dict[tuple[str, int], SlowPeriod] = {}
    for each in sorted(periods, key=lambda p: (p.windows >= CONSECUTIVE_WINDOWS, p.slowdown or 0)):
        milder = worst.get((each.host, each.finding))
        ranks = sorted([*each.ranks, *(milder.ranks if milder else ())])
        worst[each.host, each.finding] = replace(each, ranks=ranks)
    return [worst[key] for key in sorted(worst)]
