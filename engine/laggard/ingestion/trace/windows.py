"""Checks that the profiling windows handed in are one job, each recorded once."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from laggard.errors import InputError
from laggard.timeline.rank import Operations, Steps

_SEPARATE = "two jobs, or two runs of one job, are mixed here; give each its own folder or --job"

# A window is known by its file and its place among that file's traces.
WindowKey = tuple[str, int]


@dataclass(frozen=True)
class WindowFacts:
    """A row of `trace_windows`."""

    rank: int
    file: str
    start_ns: int
    end_ns: int
    first_step: int | None
    last_step: int | None
    spans: int
    step_source: str
    world_size: int | None
    host: str | None
    gpu: int | None
    wall_clock: bool
    loader_spans: bool
    gc_spans: bool
    gpu_model: str | None = None


@dataclass(frozen=True)
class Window:
    facts: WindowFacts
    steps: Steps
    operations: Operations
    # None for a window that is already in the lake.
    key: WindowKey | None = None


@dataclass
class Corrections:
    """What only shows once every file is read, and needs them read again."""

    skipped: dict[WindowKey, str] = field(default_factory=dict)
    step_offsets: dict[WindowKey, int] = field(default_factory=lambda: defaultdict(int))
    warnings: list[str] = field(default_factory=list)
    steps_aligned: bool = False


class RereadError(Exception):
    """The write must start over with these corrections."""

    def __init__(self, corrections: Corrections) -> None:
        super().__init__()
        self.corrections = corrections


def check_one_job(windows: list[Window], corrections: Corrections) -> list[Window]:
    """Returns the stored windows that fuller copies replace. May raise `RereadError`."""
    _check_world_size([window.facts for window in windows])
    by_rank: dict[int, list[Window]] = defaultdict(list)
    for window in windows:
        by_rank[window.facts.rank].append(window)
    replaced: list[Window] = []
    corrected = False
    for own in by_rank.values():
        kept: list[Window] = []
        for window in sorted(own, key=lambda w: (-w.facts.spans, w.key is not None)):
            twin = next((other for other in kept if _overlap(other.facts, window.facts)), None)
            if twin is None:
                kept.append(window)
            elif not _same_recording(twin, window):
                raise _mixed(twin.facts, window.facts, "at the same time")
            elif window.key is None:
                replaced.append(window)
            else:
                corrections.skipped[window.key], corrected = twin.facts.file, True
        corrected |= _number_in_time_order(kept, corrections)
    if corrected:
        raise RereadError(corrections)
    return replaced


def _check_world_size(facts: list[WindowFacts]) -> None:
    told = [fact for fact in facts if fact.world_size is not None]
    for fact in facts if told else ():
        size = told[0].world_size or 0
        if fact.world_size not in (None, size):
            cause = f"has world size {fact.world_size}, but {told[0].file} has {size}"
            raise InputError(fact.file, f"{cause}: {_SEPARATE}")
        if fact.rank >= size:
            cause = f"is rank {fact.rank}, but the world size in {told[0].file} is {size}"
            raise InputError(fact.file, f"{cause}: {_SEPARATE}")


def _overlap(one: WindowFacts, other: WindowFacts) -> bool:
    """Neighbouring windows may touch, as the device trails the host."""
    shared = min(one.end_ns, other.end_ns) - max(one.start_ns, other.start_ns)
    return 2 * shared >= min(one.end_ns - one.start_ns, other.end_ns - other.start_ns)


def _same_recording(fuller: Window, other: Window) -> bool:
    """A copy may hold less than the other, but where both have a record they agree exactly."""
    ours, theirs = fuller.operations, other.operations
    if len(theirs):
        if not len(ours):
            return False
        shared = (theirs.start_ns >= ours.start_ns[0]) & (theirs.start_ns <= ours.start_ns[-1])
        starts, lengths = theirs.start_ns[shared], theirs.duration_ns[shared]
        agree = np.isin(starts, ours.start_ns) & np.isin(lengths, ours.duration_ns)
        return bool(shared.any() and agree.all())
    starts = np.isin(other.steps.start_ns, fuller.steps.start_ns)
    return bool(starts.any()) or not len(other.steps)


def _number_in_time_order(windows: list[Window], corrections: Corrections) -> bool:
    """Windows without markers each count from zero; later ones continue after a gap."""
    windows = sorted((w for w in windows if len(w.steps)), key=lambda w: w.facts.start_ns)
    taken, corrected = -2, False
    for window in windows:
        first, last = int(window.steps.step.min()), int(window.steps.step.max())
        if window.facts.step_source != "markers" and window.key and first <= taken:
            corrections.step_offsets[window.key] += taken + 2 - first
            last, corrected = last + taken + 2 - first, True
        taken = max(taken, last)
    in_step_order = sorted(windows, key=lambda w: w.steps.step.min())
    for earlier, later in () if corrected else pairwise(in_step_order):
        if later.steps.step.min() <= earlier.steps.step.max():
            raise _mixed(earlier.facts, later.facts, f"in step {later.steps.step.min()}")
    return corrected


def _mixed(one: WindowFacts, other: WindowFacts, when: str) -> InputError:
    return InputError(
        other.file,
        f"and {one.file} hold different recordings of rank {one.rank} {when}: {_SEPARATE}",
    )
