"""When a finding was slowing the job, and when the job ran normally, on the reference clock."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from laggard.analysis.aligned import on_one_clock
from laggard.analysis.diagnosis.causes import hang
from laggard.analysis.diagnosis.results import Finding
from laggard.lake import StoredJob

Times = NDArray[np.int64]
SECOND_NS = 10**9
# A hang has no slow steps. What stopped a rank shows around the end of the recording.
_AROUND_A_HANG_NS = 600 * SECOND_NS
_SHORTEST_RELAUNCH_NS = 10 * SECOND_NS


@dataclass(frozen=True)
class Intervals:
    """Time intervals that are sorted and do not overlap."""

    starts: Times
    ends: Times

    def __bool__(self) -> bool:
        return len(self.starts) > 0

    def overlap(self, starts: Times, ends: Times) -> Times:
        """How much of each of these spans the intervals cover."""
        return self._covered_by(ends) - self._covered_by(starts)

    def near(self, times: Times, before: int = 1, after: int = 1) -> NDArray[np.bool_]:
        """Whether each time is in an interval, or at most this long before or after one."""
        return self.overlap(times - after, times + before) > 0

    def _covered_by(self, times: Times) -> Times:
        if not self:
            return np.zeros_like(times)
        lengths = self.ends - self.starts
        last = np.maximum(np.searchsorted(self.starts, times, side="right") - 1, 0)
        earlier = (np.cumsum(lengths) - lengths)[last]
        covered: Times = earlier + np.clip(times - self.starts[last], 0, lengths[last])
        return covered


@dataclass(frozen=True)
class Periods:
    slow: Intervals
    normal: Intervals
    step_ns: int
    # Whether the job stood still just before the first slow step, long enough to be relaunched.
    follows_a_break: bool = False

    @property
    def span(self) -> tuple[int, int]:
        return int(self.slow.starts[0]), int(self.slow.ends[-1])


def job_steps(job: StoredJob, rank: int) -> pl.DataFrame:
    """Columns step, start_ns and end_ns. In a synchronous job one rank's steps stand for all."""
    rows = job.read("steps", ["rank", "step", "start_ns", "step_ns"], ranks=[rank]).drop_nulls()
    rows = on_one_clock(job, rows).sort("start_ns")
    end = pl.min_horizontal(pl.col("start_ns") + pl.col("step_ns"), pl.col("start_ns").shift(-1))
    return rows.select("step", "start_ns", end_ns=end)


def periods(
    job: StoredJob, steps: pl.DataFrame, finding: Finding, others: Sequence[Finding]
) -> Periods | None:
    """None if the job has no clock. Steps that `others` also slow are not counted as normal."""
    if finding.cause == hang.CAUSE.name and job.info.end_ns is not None:
        end = np.array([job.info.end_ns])
        slow = Intervals(end - _AROUND_A_HANG_NS, end + _AROUND_A_HANG_NS)
        return Periods(slow, Intervals(end[:0], end[:0]), 0)
    if steps.is_empty():
        return None
    length = (steps["end_ns"] - steps["start_ns"]).to_numpy()
    slow_steps, normal_steps = _slow(steps, length, finding), np.ones(steps.height, np.bool_)
    for other in (finding, *others):
        normal_steps &= ~_slow(steps, length, other)
    if not slow_steps.any():
        return None
    pause = (steps["start_ns"] - steps["end_ns"].shift()).fill_null(0)
    # A table may hold only every nth step, and then each row follows a pause.
    stopped = pause > max(_SHORTEST_RELAUNCH_NS, 3 * float(np.median(pause.to_numpy())))
    return Periods(
        _runs(steps, slow_steps),
        _runs(steps, normal_steps),
        int(np.median(length)),
        bool(stopped[int(slow_steps.argmax())]),
    )


def _slow(steps: pl.DataFrame, length: Times, finding: Finding) -> NDArray[np.bool_]:
    numbers = steps["step"].to_numpy()
    first = numbers.min() if finding.first_step is None else finding.first_step
    last = numbers.max() if finding.last_step is None else finding.last_step
    spanned: NDArray[np.bool_] = (numbers >= first) & (numbers <= last)
    if not spanned.any() or finding.pattern == "persistent":
        return spanned
    # The fault may be intermittent. Its first and last steps show how long a slow step is.
    slow = length[spanned][[0, -1]].min()
    usual = np.quantile(length, 0.25)
    if slow <= usual:
        slow = np.quantile(length[spanned], 0.99)
    return spanned & (length >= (usual + slow) / 2) if slow > 1.03 * usual else spanned


def _runs(steps: pl.DataFrame, chosen: NDArray[np.bool_]) -> Intervals:
    edges = np.diff(chosen.astype(np.int8), prepend=0, append=0)
    first, after = np.flatnonzero(edges == 1), np.flatnonzero(edges == -1)
    return Intervals(steps["start_ns"].to_numpy()[first], steps["end_ns"].to_numpy()[after - 1])
