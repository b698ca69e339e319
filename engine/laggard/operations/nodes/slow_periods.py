"""Measures each host that a finding names against its peers, over consecutive windows of steps.

A finding may merge culprits of different severity, and prices them over the whole run, so its cost
says little about any one machine.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from laggard.analysis.correlate.hosts import rank_places
from laggard.analysis.diagnosis.results import Diagnosis, Finding
from laggard.analysis.replay.profile import median, row_medians
from laggard.analysis.step_matrix import StepMatrix, read_steps
from laggard.analysis.views import attempts_of, sees_work
from laggard.lake import StoredJob
from laggard.operations.nodes.job_evidence import CONSECUTIVE_WINDOWS, SlowPeriod
from laggard.timeline.columns import Floats, Integers, Mask

# The rest are the workload's or the network's.
_MAY_BE_THE_MACHINE = ("slow_worker", "host_stall", "data_loading", "unknown", "hang")
_SHORTEST_WINDOW, _LONGEST_WINDOW = 2, 10
# A window is slow if the rank lengthens its median step by this much.
_SLOW = 0.02
_CELLS_PER_CHUNK = 2**20
_TOKEN_STEPS = 100


@dataclass(frozen=True)
class _Windows:
    size: int
    ranks: Integers
    first_step: Integers
    last_step: Integers
    # When each window's last step began; NaN without a clock.
    time_ns: Floats
    step_ns: Floats
    # The work of the median rank that is not suspected.
    work_ns: Floats
    # By window and rank: work beyond the peers' median.
    excess_ns: Floats


def hosts_and_slow_periods(
    job: StoredJob, diagnosis: Diagnosis
) -> tuple[list[str], list[SlowPeriod]]:
    """Every host that the job ran on, and when each was slow, attempt by attempt."""
    suspected = {
        index: finding
        for index, finding in enumerate(diagnosis.findings)
        if finding.cause in _MAY_BE_THE_MACHINE
        and finding.pattern not in ("rotating", "periodic")
        and not finding.drill
    }
    about = {
        index: {view.attempt for view in attempts_of(job, finding)}
        for index, finding in suspected.items()
    }
    hosts: set[str] = set()
    periods: list[SlowPeriod] = []
    # These include attempts that a finding does not name, which can excuse a host but blame none.
    measured: list[SlowPeriod] = []
    for attempt in job.attempts():
        host_of = _host_of_each_rank(attempt)
        hosts |= set(host_of.values())
        measured += (
            own := _worst_by_host(_periods_of_attempt(attempt, diagnosis, suspected, host_of))
        )
        found = [period for period in own if period.attempt in about[period.finding]]
        if attempt.info.steps >= CONSECUTIVE_WINDOWS * _LONGEST_WINDOW:
            # A host that ran on after a restart is slow now only if it is slow in the new attempt.
            stayed = set(host_of.values()) - {period.host for period in found}
            periods = [replace(s, ongoing=s.ongoing and s.host not in stayed) for s in periods]
        periods += found
    moved = [
        replace(period, moved_with_rank=_moved_with_rank(period, measured)) for period in periods
    ]
    return sorted(hosts), moved


def _host_of_each_rank(job: StoredJob) -> dict[int, str]:
    places = job.read("ranks", ["rank", "host"])
    if places["host"].has_nulls() and job.lake.cluster().files("placements"):
        places = rank_places(job)
    return dict(places.select("rank", "host").drop_nulls().rows())


def _moved_with_rank(period: SlowPeriod, periods: list[SlowPeriod]) -> bool:
    """Whether the same ranks were about as slow on another host, in another attempt."""
    one_attempt = periods[0].attempt == periods[-1].attempt
    return not one_attempt and any(
        other.attempt != period.attempt
        and other.host != period.host
        and set(other.ranks) >= set(period.ranks)
        and other.windows >= CONSECUTIVE_WINDOWS
        and (other.slowdown or 0) >= (period.slowdown or 0) / 2
        for other in periods
    )


def _periods_of_attempt(
    attempt: StoredJob, diagnosis: Diagnosis, suspected: dict[int, Finding], host_of: dict[int, str]
) -> list[SlowPeriod]:
    """Each finding is measured in the longest recording that shows it."""
    blanks = [
        SlowPeriod(host=host_of[rank], ranks=[rank], finding=index, attempt=attempt.attempt or 1)
        for index, finding in suspected.items()
        for rank in finding.ranks
        if rank in host_of
    ]
    views = (attempt.recording(kind) for kind in attempt.recordings) if blanks else ()
    recordings = [view for view in views if view and view.info.steps and view.info.ranks_seen > 1]
    # A hang, or a wait in a log without steps, has no steps in which to be measured.
    stepless = {i for i, f in suspected.items() if f.cause == "hang" or not recordings}
    found = [blank for blank in blanks if blank.finding in stepless]
    for view in sorted(recordings, key=lambda view: not sees_work(view)):
        measured = {period.finding for period in found}
        left = [blank for blank in blanks if blank.finding not in measured]
        found += _periods(view, diagnosis, left) if left else ()
    return found


def _periods(
    job: StoredJob, diagnosis: Diagnosis, blanks: list[SlowPeriod]
) -> Iterator[SlowPeriod]:
    places = job.read("ranks", ["rank", "stage"])
    seen = set(places["rank"])
    blanks = [blank for blank in blanks if blank.ranks[0] in seen]
    findings = [diagnosis.findings[index] for index in sorted({b.finding for b in blanks})]
    if not findings or (windows := _measure(job, places, findings)) is None:
        return
    if places["stage"].n_unique() > 1:
        windows = _less_what_bubbles_absorb(windows, diagnosis, findings)
    worst = np.fmax.reduce(windows.excess_ns, axis=1, initial=0)
    # Where each rank reports its own time alone, the median step holds no lateness to take off.
    healthy_step = np.fmax(windows.step_ns - worst, np.fmax(windows.work_ns, 1))
    for blank in blanks:
        slowdown = windows.excess_ns[:, windows.ranks.searchsorted(blank.ranks[0])] / healthy_step
        period = _period(job, diagnosis.findings[blank.finding], blank, windows, slowdown)
        if period and not (period.undivided and _has_more_tokens(job, period)):
            yield period


def _has_more_tokens(job: StoredJob, period: SlowPeriod) -> bool:
    if "tokens" not in job.info.measured or period.last_step is None:
        return False
    first = max(period.first_step or 0, period.last_step - _TOKEN_STEPS)
    rows = job.read("steps", ["rank", "tokens"], steps=(first, period.last_step))
    by_rank = rows.group_by("rank").agg(pl.col("tokens").mean())
    own = pl.col("tokens").filter(pl.col("rank").is_in(period.ranks)).mean()
    usual = pl.col("tokens").quantile(0.5, "lower")
    return bool(by_rank.select(own > usual * (1 + (period.slowdown or 0) / 2)).item())


def _measure(job: StoredJob, places: pl.DataFrame, findings: list[Finding]) -> _Windows | None:
    size = min(max(job.info.steps // 10, _SHORTEST_WINDOW), _LONGEST_WINDOW)
    suspects = np.intersect1d(np.concatenate([each.ranks for each in findings]), places["rank"])
    stages = places.unique("rank").sort("rank")["stage"].fill_null(-1).to_numpy()
    firsts, lasts = zip(*(_span(job, finding) for finding in findings), strict=True)
    chunks = read_steps(
        job,
        ["work_ns", "step_ns", "start_ns"],
        steps_per_chunk=size * max(1, _CELLS_PER_CHUNK // (size * len(stages))),
        steps=(min(firsts), max(lasts)),
    )
    parts = [_windows_of(chunk, size, suspects, stages) for chunk in chunks]
    return (
        _Windows(size, suspects, *map(np.concatenate, zip(*parts, strict=True))) if parts else None
    )


def _span(job: StoredJob, finding: Finding) -> tuple[int, int]:
    if finding.first_step is None or finding.last_step is None:
        return job.info.first_step or 0, job.info.last_step or 0
    return finding.first_step, finding.last_step


def _windows_of(
    chunk: StepMatrix, size: int, suspects: Integers, stages: Integers
) -> tuple[Integers, Integers, Floats, Floats, Floats, Floats]:
    work, columns = chunk.values["work_ns"], chunk.ranks.searchsorted(suspects)
    innocent = ~np.isin(chunk.ranks, suspects)
    excess, innocents = work[:, columns], work[:, innocent] if innocent.any() else work
    for stage in np.unique(stages[columns]):
        peers = (stages == stage) & innocent
        usual = row_medians(work[:, peers if peers.any() else stages == stage])
        excess[:, stages[columns] == stage] -= usual[:, None]
    first = np.arange(0, len(work), size)
    last = np.minimum(first + size, len(work)) - 1
    return (
        chunk.steps[first],
        chunk.steps[last],
        row_medians(chunk.values["start_ns"][last]),
        _window_medians(row_medians(chunk.values["step_ns"])[:, None], size)[:, 0],
        _window_medians(row_medians(innocents)[:, None], size)[:, 0],
        _window_medians(excess, size),
    )


def _window_medians(values: Floats, size: int) -> Floats:
    padded = np.pad(values, ((0, -len(values) % size), (0, 0)), constant_values=np.nan)
    by_window = padded.reshape(-1, size, values.shape[1]).transpose(0, 2, 1)
    return row_medians(by_window.reshape(-1, size)).reshape(-1, values.shape[1])


def _less_what_bubbles_absorb(
    windows: _Windows, diagnosis: Diagnosis, findings: list[Finding]
) -> _Windows:
    """A light pipeline stage can run late at little cost, which only the replay knows."""
    lost = sum(finding.lost_fraction or 0 for finding in findings)
    saved_ns = lost * (diagnosis.step_s or 0) * 1e9 * diagnosis.steps
    excess_ns = windows.size * np.fmax.reduce(windows.excess_ns, axis=1, initial=0).sum()
    return replace(windows, excess_ns=windows.excess_ns * min(saved_ns / max(excess_ns, 1), 1))


def _period(
    job: StoredJob, finding: Finding, blank: SlowPeriod, windows: _Windows, slowdown: Floats
) -> SlowPeriod | None:
    first, last = _span(job, finding)
    inside = (windows.last_step >= first) & (windows.first_step <= last) & ~np.isnan(slowdown)
    here = np.flatnonzero(inside)
    slow = slowdown[here] >= _SLOW
    # A restart may have cut it short.
    lasting = finding.pattern == "persistent" or (
        job.is_partial and last >= (job.info.last_step or 0)
    )
    run = here[_latest_run(slow, fewest=CONSECUTIVE_WINDOWS)]
    if not len(run) and lasting:
        run = here[_latest_run(slow, fewest=1)]
    if not len(run):
        return None
    # The latest third, so that a fault that grows is judged by what it has become.
    level = median(slowdown[run[-max(len(run) // 3, CONSECUTIVE_WINDOWS) :]])
    confirmed, end = windows.time_ns[[run[:CONSECUTIVE_WINDOWS][-1], run[-1]]]
    dated = job.info.has_wall_clock and not np.isnan(confirmed + end)
    return replace(
        blank,
        slowdown=level,
        windows=len(run),
        window_steps=windows.size,
        first_step=int(windows.first_step[run[0]]),
        last_step=int(windows.last_step[run[-1]]),
        confirmed_ns=int(confirmed) if dated else None,
        end_ns=int(end) if dated else None,
        ongoing=lasting and bool(slow[-CONSECUTIVE_WINDOWS:].any()),
        share_of_steps=min(int(slow.sum()) * windows.size / job.info.steps, 1.0),
        undivided=finding.cause == "unknown" and "compute_ns" not in job.info.measured,
    )


def _latest_run(slow: Mask, fewest: int) -> slice:
    edges = np.diff(slow.astype(np.int8), prepend=0, append=0)
    starts, stops = np.flatnonzero(edges == 1), np.flatnonzero(edges == -1)
    long = np.flatnonzero(stops - starts >= fewest)
    return slice(starts[long[-1]], stops[long[-1]]) if len(long) else slice(0)


def _worst_by_host(periods: list[SlowPeriod]) -> list[SlowPeriod]:
    """A host is as slow as its slowest rank."""
    worst: dict[tuple[str, int], SlowPeriod] = {}
    for period in sorted(
        periods, key=lambda s: (s.windows >= CONSECUTIVE_WINDOWS, s.slowdown or 0)
    ):
        milder = worst.get((period.host, period.finding))
        ranks = sorted([*period.ranks, *(milder.ranks if milder else ())])
        worst[period.host, period.finding] = replace(period, ranks=ranks)
    return [worst[key] for key in sorted(worst)]
