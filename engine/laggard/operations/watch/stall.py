"""Tells what it means that no rows arrive: an end, a failure, a long save, or a hang."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from laggard.operations.watch.alerts import Condition
from laggard.units import ranks_named

# Starting, saving and evaluating may take this long before they count as a hang.
_LONG_PHASE_S = 1800.0
_LONG_PHASES = ("checkpoint", "paused")
_STATES = ("failed", "finished", "stopped")
_STATUS_BYTES = 4096
# Stalled ranks have this long to write their status, before silence counts against them.
_REPORTING_S = 10.0
_DOING = {
    "loading": "loading data",
    "checkpoint": "saving a checkpoint",
    "paused": "in a paused block",
    "compute": "in compute",
}


class _Status(msgspec.Struct):
    """What the recorder writes as it starts and ends, and while no step finishes."""

    rank: int
    state: str
    step: int | None
    waits: int
    phase: str
    cuda: bool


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
    statuses, started_s = _statuses(folder, stall)
    step = max(stall.last_step.values(), default=None)
    ranks = set(stall.last_step) | set(statuses)
    by_state = {s: sorted(r for r in statuses if statuses[r].state == s) for s in _STATES}
    if by_state["failed"]:
        message = f"{ranks_named(by_state['failed'])} ended with an error"
        return Condition("failed", message, step)
    if ranks and len(by_state["finished"]) + len(by_state["stopped"]) == len(ranks):
        message = "the recorder gave up; see the job's log" if by_state["stopped"] else ""
        return Condition("finished", message or "every rank ended cleanly", step)
    idle_s = stall.now_s - max(stall.progress_s, started_s)
    patient = any(
        status.step is None or status.phase in _LONG_PHASES or status.state == "finished"
        for status in statuses.values()
    )
    if not ranks or idle_s < max(stall.limit_s, _LONG_PHASE_S if patient else 0):
        return None
    if statuses and len(statuses) < len(ranks) and idle_s < _REPORTING_S:
        return None
    culprits, why = _culprits(statuses, ranks, stall)
    return Condition("hung", f"no step for {idle_s:,.0f} s{why}", step, culprits)


def _statuses(folder: Path, stall: Stall) -> tuple[dict[int, _Status], float]:
    """The statuses that are not older than their rank's rows, and when the last rank started."""
    statuses, started_s = {}, 0.0
    for path in folder.rglob(".rank-*.status"):
        try:
            with path.open("rb") as file:
                status = msgspec.json.decode(file.read(_STATUS_BYTES), type=_Status)
                written_s = os.fstat(file.fileno()).st_mtime
        except (OSError, ValueError, RecursionError):
            continue
        after_the_rows = written_s >= stall.progress_s
        if status.step is None:
            current = after_the_rows
            started_s = max(started_s, min(written_s, stall.now_s))
        elif status.rank in stall.last_step:
            # On a GPU the host, which writes the status, runs ahead of the rows.
            ahead = status.step - stall.last_step[status.rank]
            current = ahead == 0 or (ahead > 0 and (status.cuda or after_the_rows))
        else:
            current = after_the_rows
        if current:
            statuses[status.rank] = status
    return statuses, started_s


def _culprits(statuses: dict[int, _Status], ranks: set[int], stall: Stall) -> tuple[list[int], str]:
    if not statuses:
        steps = stall.last_step
        behind = sorted(rank for rank in steps if steps[rank] < max(steps.values()))
        trailing = f"; the rows of {ranks_named(behind)} stop first" if behind else ""
        return [], f", and no rank says why: the job hangs, was killed or has ended{trailing}"
    if silent := sorted(ranks - set(statuses)):
        return silent, f"; no word from {ranks_named(silent)}: killed, frozen or cut off"
    running = {r: s for r, s in statuses.items() if s.state == "running"}
    if ended := sorted(r for r, s in statuses.items() if s.state == "finished"):
        waiting = any(status.phase == "waiting" for status in running.values())
        return ended if waiting else [], f"; {ranks_named(ended)} ended before the others"
    reached = {rank: (status.step or 0, status.waits) for rank, status in running.items()}
    furthest = max(reached.values(), default=(0, 0))
    # With a GPU, a host in compute may only be reading a result from a stream that waits.
    stuck = sorted(
        rank
        for rank, status in running.items()
        if reached[rank] < furthest
        and status.phase != "waiting"
        and not (status.cuda and status.phase == "compute")
    )
    if not stuck:
        return [], "; no rank is behind the others: collect flight recorder dumps"
    doing = " or ".join(sorted({_DOING.get(running[rank].phase, "busy") for rank in stuck}))
    return stuck, f"; the others wait for {ranks_named(stuck)}, {doing}"
