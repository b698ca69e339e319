"""Decides why no rows are arriving: the job ended, failed, is saving, or hangs."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from laggard.analysis.diagnosis.hang.crashes import first_failure
from laggard.analysis.diagnosis.hang.processes import launches, place
from laggard.analysis.diagnosis.hang.standstill import LONG_PHASES, has_stalled, standstill
from laggard.operations.watch.alerts import Condition
from laggard.readers.rank_status import RankState, rank_state, read_status, status_files
from laggard.units import ranks_named

# Starting, saving and evaluating may take this long before they count as a hang.
_LONG_PHASE_S = 1800.0
# Stalled ranks have this long to write their status, before silence counts against them.
_REPORTING_S = 10.0
_DEAD = ("failed", "crashed", "terminated")


@dataclass(frozen=True)
class Stall:
    # By rank, the last step in its rows.
    last_step: Mapping[int, int]
    # The Unix times of the latest row and of this look.
    progress_s: float
    now_s: float
    limit_s: float


def judge_stall(folder: Path, stall: Stall) -> Condition | None:
    """None while there is no cause for alarm."""
    states, current, started_s = _states(folder, stall)
    step = max(stall.last_step.values(), default=None)
    ranks = set(stall.last_step) | {state.rank for state in current}
    stalled = has_stalled(current)
    if not stalled and any(state.state in _DEAD for state in current):
        return _failed(states, step)
    ended = [state.state for state in current if state.state in ("finished", "stopped")]
    if ranks and len(ended) == len(ranks):
        message = (
            "the recorder gave up and stopped recording; see the job's log for the reason"
            if "stopped" in ended
            else ""
        )
        return Condition("finished", message or "every rank ended cleanly", step)
    idle_s = stall.now_s - max(stall.progress_s, started_s)
    patient = any(
        s.step is None or s.phase in LONG_PHASES or s.state == "finished" for s in current
    )
    # Ranks that have written their stacks go by the limit that the job was given.
    if not stalled and (not ranks or idle_s < max(stall.limit_s, _LONG_PHASE_S * patient)):
        return None
    unheard = ranks - {state.rank for state in current}
    if current and unheard and idle_s < _REPORTING_S:
        return None
    if not current:
        return Condition("hung", f"no step for {idle_s:,.0f} s{_by_rows_alone(stall)}", step)
    found = standstill([state for state in current if state.state != "stopped"], unheard)
    where = f", at {place(found.frames[0])}" if found.frames else ""
    message = f"no step for {idle_s:,.0f} s; {found.why}{where}"
    return Condition("hung", message, step, found.culprits)


def _failed(states: list[RankState], step: int | None) -> Condition:
    if failure := first_failure(states):
        message = f"rank {failure.rank} failed first: {failure.error}"
        hosts = [failure.host] if failure.host else []
        return Condition("failed", message, step, [failure.rank], hosts)
    dead = [state for state in states if state.state in _DEAD]
    how = "with an error" if any(s.state != "terminated" for s in dead) else "by SIGTERM"
    error = next((f": {state.error}" for state in dead if state.error), "")
    return Condition("failed", f"{ranks_named([s.rank for s in dead])} ended {how}{error}", step)


def _by_rows_alone(stall: Stall) -> str:
    steps = stall.last_step
    behind = sorted(rank for rank in steps if steps[rank] < max(steps.values()))
    trailing = f"; the rows of {ranks_named(behind)} stop first" if behind else ""
    return f", and no rank says why: the job hangs, was killed or has ended{trailing}"


def _states(folder: Path, stall: Stall) -> tuple[list[RankState], list[RankState], float]:
    """The latest launch's states, those not older than their rows, and when it last started."""
    written_s: dict[tuple[int, int | None], float] = {}
    found = []
    for path in _status_paths(folder):
        try:
            modified_s, status = path.stat().st_mtime, read_status(path)
        except OSError:
            continue
        if status:
            found.append(rank_state(path, status))
            written_s[status.rank, status.started_ns] = modified_s
    states, current, started_s = (launches(found) or [[]])[-1], [], 0.0
    for state in states:
        modified_s = written_s[state.rank, state.started_ns]
        if state.step is None and state.state == "running":
            begun_s = state.started_ns / 1e9 if state.started_ns else modified_s
            started_s = max(started_s, min(begun_s, modified_s, stall.now_s))
        # A status with times says by itself how old it is.
        if state.heard_ns or _follows_its_rows(state, modified_s >= stall.progress_s, stall):
            current.append(state)
    return states, current, started_s


def _status_paths(folder: Path) -> Iterator[Path]:
    for inside, folders, _ in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from status_files(Path(inside), earlier=True)


def _follows_its_rows(state: RankState, written_later: bool, stall: Stall) -> bool:
    if state.step is None or state.rank not in stall.last_step:
        return written_later
    # On a GPU the host, which writes the status, runs ahead of the rows.
    ahead = state.step - stall.last_step[state.rank]
    return ahead == 0 or (ahead > 0 and (state.on_device or written_later))
