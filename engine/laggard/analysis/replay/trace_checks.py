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
    # The step's length once repaired.
    step_ns: Integers

    @classmethod
    def read(cls, job: StoredJob, steps: Integers, workers: Workers) -> "StepChecks":
        checks = cls(steps, workers, *np.zeros((3, len(steps) * len(workers.rank)), np.int64))
        span = int(steps[0]), int(steps[-1])
        if job.files("trace_steps"):
            rows = job.read("trace_steps", steps=span)
            rows = rows.with_columns(pl.col("step_ns") - pl.col("excess_ns"))
        else:
            # Older lakes record no other flaw, and no repair.
            lost = pl.col("work_ns").is_null() * int(Flaw.LOST_COMMUNICATION)
            rows = job.read("steps", ["rank", "step", "step_ns", "work_ns"], steps=span)
            rows = rows.with_columns(all_flaws=lost, moved_ns=0)
        rows = rows.filter(pl.col("step").is_in(steps.tolist()))
        cell = checks._cells(rows)
        checks.flaws[cell], checks.moved_ns[cell] = rows["all_flaws"], rows["moved_ns"]
        checks.step_ns[cell] = rows["step_ns"]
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
        """Empties each garbled step, except for the empty segments that open and close it."""
        if not self.garbled.any():
            return segments, operations
        # Their own times may be out of order, so each is put at the end of the step before it.
        segments = segments.sort("rank", "step", maintain_order=True)
        cell = self._cells(segments)
        garbled = self.garbled[cell]
        outer = (np.diff(cell, prepend=-1) != 0) | (np.diff(cell, append=-1) != 0)
        emptied = pl.lit(pl.Series(garbled))
        segments = segments.with_columns(
            *(pl.when(emptied).then(0).otherwise(n).alias(n) for n in _LENGTHS),
            start_ns=pl.when(~emptied).then("start_ns"),
            # A phase of their own keeps them out of the means of real work.
            phase=pl.when(emptied).then(pl.max("phase") + 1).otherwise("phase"),
        ).filter(outer | ~garbled)
        placed = pl.col("start_ns").forward_fill().backward_fill().over("rank")
        segments = segments.with_columns(placed.fill_null(pl.min("start_ns")).fill_null(0))
        kept = ~self.garbled[self._cells(operations)]
        behind = operations["queued_behind"].to_numpy()
        ahead, row = np.maximum(np.arange(len(kept)) - behind, 0), np.cumsum(kept)
        behind = np.where(kept[ahead], row - row[ahead], 0)
        return segments, operations.with_columns(queued_behind=behind).filter(kept)

    def _cells(self, rows: pl.DataFrame) -> Integers:
        step = np.searchsorted(self.steps, rows["step"].to_numpy())
        member = np.searchsorted(self.workers.rank, rows["rank"].to_numpy())
        return np.asarray(step * len(self.workers.rank) + member)
