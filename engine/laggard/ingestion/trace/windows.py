"""Profiling windows, and the check that each was recorded once."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from laggard.ingestion import one_run
from laggard.ingestion.corrections import Corrections, WindowKey
from laggard.readers.spans import ProcessGroup
from laggard.timeline.rank import Operations, Steps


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
    issue_ns: int | None
    gpu_model: str | None = None


@dataclass(eq=False)
class Window:
    facts: WindowFacts
    steps: Steps
    operations: Operations
    # What `operations.group` indexes.
    groups: tuple[ProcessGroup, ...]
    # The part of the job that holds its rows.
    part: str
    # None for a window that is already in the lake.
    key: WindowKey | None = None

    def renumber(self, offset: int) -> None:
        self.steps.step = self.steps.step + offset
        self.operations.step = self.operations.step + offset
        first, last = self.facts.first_step, self.facts.last_step
        if first is not None and last is not None:
            self.facts = replace(self.facts, first_step=first + offset, last_step=last + offset)


def without_copies(
    windows: list[Window], corrections: Corrections
) -> tuple[list[Window], list[Window]]:
    """The windows to keep, and the copies that fuller ones replace. New copies are noted."""
    by_rank: dict[int, list[Window]] = defaultdict(list)
    copies: list[Window] = []
    for window in sorted(windows, key=lambda w: (-w.facts.spans, w.key is not None)):
        kept = by_rank[window.facts.rank]
        twin = next((other for other in kept if overlap(other.facts, window.facts)), None)
        if twin is None:
            kept.append(window)
            continue
        if not _same_recording(twin, window):
            cause = f"they hold different recordings of rank {twin.facts.rank} at the same time"
            raise one_run.two_jobs([twin.facts.file, window.facts.file], cause)
        copies.append(window)
        if window.key:
            corrections.skipped[window.key] = twin.facts.file
    return [window for kept in by_rank.values() for window in kept], copies


def overlap(one: WindowFacts, other: WindowFacts) -> bool:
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
