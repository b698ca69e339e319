"""What the checks of a recording found, in the form that its graph needs."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from laggard.analysis.replay.profile import MEASURED_PARTS, Workers
from laggard.lake import StoredJob
from laggard.timeline.columns import Integers, Mask
from laggard.timeline.flaws import GARBLED, Flaw

_LENGTHS = ("duration_ns", *(part.value for part in MEASURED_PARTS))


@dataclass(frozen=True)
class StepChecks:
    """Arrays have an entry for each cell: step index * ranks + rank index."""

    steps: Integers
    workers: Workers
    flaws: Integers
    # The wait for a profiler that started late, by which the step's start is put off.
    moved_ns: Integers
    # The part of the recorded length that the job did not spend.
    excess_ns: Integers

    @classmethod
    def read(cls, job: StoredJob, steps: Integers, workers: Workers) -> "StepChecks":
        checks = cls(steps, workers, *np.zeros((3, len(steps) * len(workers.rank)), np.int64))
        span = int(steps[0]), int(steps[-1])
        if job.files("trace_steps"):
            columns = ["rank", "step", "all_flaws", "moved_ns", "jump_ns"]
            rows = job.read("trace_steps", columns, steps=span)
            cell = checks._cells(rows)
            checks.flaws[cell], checks.moved_ns[cell] = rows["all_flaws"], rows["moved_ns"]
            checks.excess_ns[cell] = rows["moved_ns"] + rows["jump_ns"]
        else:
            # Older lakes know of no other flaw.
            rows = job.read("steps", ["rank", "step", "work_ns"], steps=span)
            rows = rows.filter(pl.col("work_ns").is_null(), pl.col("step").is_in(steps.tolist()))
            checks.flaws[checks._cells(rows)] = Flaw.LOST_COMMUNICATION
        return checks

    @property
    def unmeasured(self) -> Mask:
        return np.asarray(self.flaws != 0)

    @property
    def garbled(self) -> Mask:
        return np.asarray((self.flaws & GARBLED) != 0)

    def without_garbled(
        self, segments: pl.DataFrame, operations: pl.DataFrame
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Leaves of each garbled step only the empty segments that open and close it."""
        if not self.garbled.any():
            return segments, operations
        cell = self._cells(segments)
        garbled = self.garbled[cell]
        outer = (np.diff(cell, prepend=-1) != 0) | (np.diff(cell, append=-1) != 0)
        emptied = pl.lit(pl.Series(garbled))
        segments = segments.with_columns(
            *(pl.when(emptied).then(0).otherwise(n).alias(n) for n in _LENGTHS),
            # A phase of their own keeps them out of the means of real work.
            phase=pl.when(emptied).then(pl.max("phase") + 1).otherwise("phase"),
        ).filter(outer | ~garbled)
        kept = ~self.garbled[self._cells(operations)]
        behind = operations["queued_behind"].to_numpy()
        ahead, row = np.maximum(np.arange(len(kept)) - behind, 0), np.cumsum(kept)
        behind = np.where(kept[ahead], row - row[ahead], 0)
        return segments, operations.with_columns(queued_behind=behind).filter(kept)

    def _cells(self, rows: pl.DataFrame) -> Integers:
        step = np.searchsorted(self.steps, rows["step"].to_numpy())
        member = np.searchsorted(self.workers.rank, rows["rank"].to_numpy())
        return np.asarray(step * len(self.workers.rank) + member)
