"""Sorts a job's profiling windows into attempts, and settles the numbers of their steps.

A window opens a new attempt if its rank has moved to another host, if the job has another size, or
if its step numbers go back. Only a wall clock can show that it came after the others; without one,
steps that go back are another job's.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from laggard.ingestion import one_run
from laggard.ingestion.trace.table_clock import Fit
from laggard.ingestion.trace.windows import Window, overlap


@dataclass
class Profile:
    """The windows of one attempt."""

    windows: list[Window] = field(default_factory=list)
    latest: dict[int, Window] = field(default_factory=dict)
    # A window that states the job's size, and one that the step table places in an attempt.
    sized: Window | None = None
    placed: Window | None = None

    def add(self, window: Window, fits: Mapping[Window, Fit]) -> None:
        self.windows.append(window)
        if len(window.steps) or window.facts.rank not in self.latest:
            self.latest[window.facts.rank] = window
        self.sized = self.sized or (window if window.facts.world_size else None)
        self.placed = self.placed or (window if window in fits else None)


def step_offsets(windows: list[Window], fits: Mapping[Window, Fit]) -> dict[Window, int]:
    """What to add to each window's steps. Those without markers continue after a gap."""
    offsets = {window: fits[window].offset if window in fits else 0 for window in windows}
    taken: dict[int, int] = defaultdict(lambda: -2)
    for window in sorted(windows, key=lambda each: each.facts.start_ns):
        facts = window.facts
        if facts.first_step is None or facts.last_step is None:
            continue
        unnumbered = facts.step_source != "markers" and window not in fits
        if unnumbered and window.key and facts.first_step <= taken[facts.rank]:
            offsets[window] = taken[facts.rank] + 2 - facts.first_step
        taken[facts.rank] = max(taken[facts.rank], facts.last_step + offsets[window])
    return offsets


def sort_into_attempts(
    windows: list[Window], fits: Mapping[Window, Fit], offsets: Mapping[Window, int]
) -> list[list[Window]]:
    dated = all(window.facts.wall_clock for window in windows)

    def order(window: Window) -> tuple[int, int]:
        facts = window.facts
        return facts.start_ns if dated else (facts.first_step or 0) + offsets[window], facts.rank

    profiles = [Profile()]
    for window in sorted(windows, key=order):
        if conflict := _conflict(profiles[-1], window, fits, offsets):
            other, cause = conflict
            if cause and not (dated and _follows(other, window)):
                raise one_run.two_jobs([other.facts.file, window.facts.file], cause)
            profiles[-1:] = (
                _split(profiles[-1], window, fits) if dated else [profiles[-1], Profile()]
            )
        profiles[-1].add(window, fits)
    for profile in profiles:
        _check_ranks_fit(profile)
    return [profile.windows for profile in profiles if profile.windows]


def check_restarts_are_shown(attempts: list[list[Window]]) -> None:
    """Refuses new profiles of the same steps on the same hosts, which two runs leave as well."""
    for earlier, later in pairwise(attempts):
        firsts = {window.facts.rank: window for window in reversed(earlier)}
        pairs = [(firsts[w.facts.rank].facts, w.facts) for w in later if w.facts.rank in firsts]
        given_together = all(window.key for window in (*earlier, *later))
        if not (given_together and pairs) or any(one.host != other.host for one, other in pairs):
            continue
        one, other = pairs[0]
        if one.step_source == "markers" and one.first_step == other.first_step:
            cause = f"both start at step {one.first_step} of rank {one.rank}, at different times"
            raise one_run.two_jobs([one.file, other.file], cause, may_be_a_restart=True)


def _conflict(
    profile: Profile, window: Window, fits: Mapping[Window, Fit], offsets: Mapping[Window, int]
) -> tuple[Window, str] | None:
    """A window of another attempt than this one's, and why they may be of different jobs."""
    facts = window.facts
    if profile.sized and facts.world_size not in (None, size := profile.sized.facts.world_size):
        return profile.sized, f"one has world size {size} and the other {facts.world_size}"
    if profile.placed and window in fits and fits[window].attempt != fits[profile.placed].attempt:
        return profile.placed, ""
    if (before := profile.latest.get(facts.rank)) is None:
        return None
    reached = before.facts.last_step
    if facts.first_step is not None and reached is not None:
        first = facts.first_step + offsets[window]
        if first <= reached + offsets[before]:
            return before, f"they hold different recordings of rank {facts.rank} in step {first}"
    moved = None not in (facts.host, before.facts.host) and facts.host != before.facts.host
    return (before, "") if moved else None


def _follows(earlier: Window, later: Window) -> bool:
    """Whether the later could be of a restart."""
    gap = later.facts.start_ns - earlier.facts.end_ns
    return not overlap(earlier.facts, later.facts) and gap <= one_run.BEYOND_ANY_TIME_ZONE_NS


def _split(profile: Profile, opener: Window, fits: Mapping[Window, Fit]) -> list[Profile]:
    """A rank that the earlier attempt's profile lacks may have begun just before `opener`."""
    before, after = Profile(), Profile()
    for window in profile.windows:
        (after if overlap(window.facts, opener.facts) else before).add(window, fits)
    size = opener.facts.world_size
    if after.sized and size not in (None, other := after.sized.facts.world_size):
        cause = f"one has world size {other} and the other {size}"
        raise one_run.two_jobs([after.sized.facts.file, opener.facts.file], cause)
    return [before, after]


def _check_ranks_fit(profile: Profile) -> None:
    size = profile.sized.facts.world_size if profile.sized else None
    for window in profile.windows:
        if profile.sized and size is not None and window.facts.rank >= size:
            cause = f"one has world size {size} and the other is rank {window.facts.rank}"
            raise one_run.two_jobs([profile.sized.facts.file, window.facts.file], cause)
