"""Numbers a profile's steps as the job's step table does, by when they ran.

A profiler counts steps from its own zero, and does so afresh in each capture.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import polars as pl

from laggard.ingestion import one_run
from laggard.ingestion.trace.windows import Window
from laggard.lake.attempts import Period, periods_of
from laggard.lake.run import Run
from laggard.timeline.columns import Integers
from laggard.units import duration

# Rows are read from this long, and this many steps, before and after a window.
_MARGIN_NS, _MARGIN_STEPS = 60 * 10**9, 200
_FEWEST_STEPS_FOR_A_PACE = 4


@dataclass(frozen=True)
class Fit:
    """Where a window lies in the table."""

    attempt: int
    # What to add to its step numbers.
    offset: int


class TableClock:
    def __init__(self, run: Run) -> None:
        self._key = next((k for k, p in run.parts.items() if p.kind == "step_table"), None)
        self._run = run
        self.warnings: list[str] = []

    def fit(self, windows: list[Window]) -> dict[Window, Fit]:
        """Those of the windows that were recorded while the table was."""
        dated = [window for window in windows if window.facts.wall_clock and len(window.steps)]
        if self._key is None or not dated or not self._run.parts[self._key].info.has_wall_clock:
            return {}
        places = self._run.own_attempts(self._key)
        periods, fits = periods_of(places), dict[Window, Fit]()
        for capture in _captures(dated):
            span = Period(0, 0, min(_times(capture)), max(_times(capture)))
            gaps = {n: one_run.gap_ns(period, span) or 0 for n, period in periods.items()}
            attempt = min(gaps, key=lambda number: gaps[number])
            if gaps[attempt] < 0:
                offset = self._offset(capture, periods[attempt], places.filter(attempt=attempt))
                fits |= {} if offset is None else dict.fromkeys(capture, Fit(attempt, offset))
        return fits

    def _offset(self, capture: list[Window], period: Period, places: pl.DataFrame) -> int | None:
        rows, votes, lengths = self._rows(capture, period), [], []
        for window in capture:
            own = rows.get((window.facts.rank,), next(iter(rows.values()), None))
            if own is None:
                return None
            steps = window.steps
            numbers, inside = _table_steps(own, steps.start_ns + steps.step_ns // 2)
            votes.append((numbers - steps.step)[inside])
            lengths.append((steps.step, steps.step_ns, own))
        if not any(map(len, votes)):
            return None
        drift = max(np.ptp(each) - 1 - len(each) // 4 for each in votes if len(each))
        if drift > 0:
            self._doubt(capture, next(iter(rows.values())), places)
            return None
        offsets, counts = np.unique(np.concatenate(votes), return_counts=True)
        best = int(offsets[counts.argmax()])
        # A table may date each step by its end, which the steps' lengths then give away.
        errors = {offset: _length_error(lengths, offset) for offset in (best, best + 1)}
        return best + 1 if errors[best + 1] < errors[best] / 2 else best

    def _rows(self, capture: list[Window], period: Period) -> dict[tuple[int, ...], pl.DataFrame]:
        """The attempt's rows around the time of the capture, by rank."""
        assert self._key is not None
        assert period.start_ns is not None
        assert period.end_ns is not None
        pace = (period.end_ns - period.start_ns) // (period.last_step - period.first_step + 1)
        margin = max(_MARGIN_NS, _MARGIN_STEPS * pace)
        first = max(min(_times(capture)) - margin, period.start_ns)
        last = min(max(_times(capture)) + margin, period.end_ns - 1)
        table, columns = self._run.own(self._key), ["rank", "step", "start_ns", "step_ns"]
        steps = (period.first_step, period.last_step)
        rows = pl.concat(
            table.read(name, columns, steps=steps, times=(first, last))
            for name in ("steps", "redone_steps")
        )
        return rows.sort("rank", "start_ns").partition_by("rank", as_dict=True)

    def _doubt(self, capture: list[Window], rows: pl.DataFrame, places: pl.DataFrame) -> None:
        """The profile's steps are not the table's: it may count microbatches, or another job's."""
        first = capture[0]
        profiled, recorded = float(np.median(first.steps.step_ns)), rows["step_ns"].to_numpy()
        paces = (
            f"{duration(profiled)} in the profile and {duration(np.median(recorded))} in the table"
        )
        hosts = {window.facts.host for window in capture} - {None}
        table_hosts = set(places["host"].drop_nulls())
        marked = first.facts.step_source == "markers"
        elsewhere = hosts and table_hosts and not _short(hosts) & _short(table_hosts)
        if marked and elsewhere and len(first.steps) >= _FEWEST_STEPS_FOR_A_PACE:
            cause = f"they ran at the same time on different hosts, and a step takes {paces}"
            raise one_run.two_jobs([first.facts.file, "the step table"], cause)
        self.warnings.append(
            f"A step takes {paces}, so the profile keeps its own step numbers. If they are of "
            "different jobs, give each its own --job."
        )


def _captures(windows: list[Window]) -> list[list[Window]]:
    """Windows that were recorded at the same time, and that number their steps alike."""
    by_first_step: dict[int | None, list[list[Window]]] = defaultdict(list)
    for window in sorted(windows, key=lambda each: each.facts.start_ns):
        alike = by_first_step[window.facts.first_step]
        if alike and window.facts.start_ns < _middle(alike[-1][0]):
            alike[-1].append(window)
        else:
            alike.append([window])
    return [capture for alike in by_first_step.values() for capture in alike]


def _middle(window: Window) -> int:
    return (window.facts.start_ns + window.facts.end_ns) // 2


def _times(capture: list[Window]) -> list[int]:
    return [time for window in capture for time in (window.facts.start_ns, window.facts.end_ns)]


def _table_steps(rows: pl.DataFrame, times: Integers) -> tuple[Integers, Integers]:
    """The step that ran at each time, though only every tenth be recorded, and which are known."""
    starts, steps = rows["start_ns"].to_numpy(), rows["step"].to_numpy()
    edges = np.append(starts, starts[-1] + rows["step_ns"][-1]) - starts[0]
    place = np.interp(times - starts[0], edges, np.append(steps, steps[-1] + 1) - steps[0])
    inside = np.flatnonzero((times >= starts[0]) & (times - starts[0] < edges[-1]))
    return steps[0] + place.astype(np.int64), inside


def _length_error(windows: list[tuple[Integers, Integers, pl.DataFrame]], offset: int) -> float:
    errors = []
    for steps, lengths, rows in windows:
        _, ours, theirs = np.intersect1d(steps + offset, rows["step"], return_indices=True)
        errors.append(np.abs(lengths[ours] - rows["step_ns"].to_numpy()[theirs]))
    error = np.concatenate(errors)
    return float(error.mean()) if len(error) >= _FEWEST_STEPS_FOR_A_PACE else np.nan


def _short(hosts: set[str | None]) -> set[str]:
    return {host.partition(".")[0] for host in hosts if host}
