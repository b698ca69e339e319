"""Has every rank of a running job profile the same steps, through files in the job's folder.

`ask` names steps far enough ahead for all ranks to notice. `check` never blocks, so a watcher can
call it at each look.
"""

import contextlib
import math
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from laggard.analysis.diagnosis.hang.processes import launches
from laggard.errors import InputError, UsageError
from laggard.readers.rank_status import Status, rank_state, read_status, status_files
from laggard.recorder import settings
from laggard.recorder.profiling import Request
from laggard.result import Result
from laggard.units import ranks_named

DEFAULT_STEPS, MOST_STEPS = 4, 1000
_MOST_TRIES = 4
# A rank that has not answered in this time, beyond its heartbeat, is not running.
_ANSWER_S = 15.0
# Exporting a large profile keeps a rank from writing its status for up to this long.
_EXPORT_S = 600.0
# The time from `laggard run` to a job's first status.
_STARTING_S = 120.0


class NotSteppingYetError(InputError):
    """The job runs, but its pace is not known."""


@dataclass(frozen=True, kw_only=True)
class Capture(Result):
    """Profiles of the same steps from every recorded rank."""

    folder: str
    first_step: int
    last_step: int
    ranks: list[int]
    bytes: int


class Pending(msgspec.Struct):
    """A capture that has been asked for."""

    request: Request
    ranks: list[int]
    tries: int
    # The oldest time in the awaited statuses, and this machine's time when that was first seen.
    heard_ns: int
    heard_s: float


def ask(folder: Path, steps: int, tries: int = 1) -> Pending:
    if not 1 <= steps <= MOST_STEPS:
        raise UsageError(f"a capture takes from 1 to {MOST_STEPS:,} steps")
    statuses = list(_running(folder).values())
    if any(status.step is None or not status.step_s for status in statuses):
        if time.time() - _oldest_word(statuses) / 1e9 > _EXPORT_S:
            raise InputError(
                folder,
                "the job has ended: none of its ranks has written its status for a long time",
            )
        raise NotSteppingYetError(folder, "the job has not finished two steps yet")
    earlier = _requests(folder)
    busy = {s.capture.id for s in statuses if s.capture and s.capture.state == "accepted"}
    if any(request.id in busy for request in earlier):
        raise InputError(folder, "another capture is under way")
    for request in earlier:
        withdraw(folder, request)
    floor = max(max(s.started_ns or 0, s.capture.id if s.capture else 0) for s in statuses)
    first_step = max(_first_safe_step(status, tries) for status in statuses)
    request = Request(max(time.time_ns(), floor + 1), first_step, steps)
    staging, requests = request.staging(folder), folder / settings.REQUESTS_FOLDER
    requests.mkdir(parents=True, exist_ok=True)
    staging.mkdir()
    # The job may run as another user of the folder's group.
    shutil.copymode(folder, staging)
    (requests / request.name).touch()
    ranks = [status.rank for status in statuses]
    return Pending(request, ranks, tries, _oldest_word(statuses), time.time())


def check(folder: Path, pending: Pending) -> Pending | Capture:
    """Raises InputError, and withdraws the request, if it cannot be met."""
    try:
        return _check(folder, pending)
    except (InputError, OSError):
        withdraw(folder, pending.request)
        raise


def withdraw(folder: Path, request: Request) -> None:
    with contextlib.suppress(OSError):
        (folder / settings.REQUESTS_FOLDER / request.name).unlink()
    shutil.rmtree(request.staging(folder), ignore_errors=True)


def stored_bytes(folder: Path) -> list[int]:
    """The size of each capture in a job's folder."""
    captures = (folder / settings.CAPTURES_FOLDER).glob("*/")
    return [sum(path.stat().st_size for path in each.iterdir()) for each in captures]


def _check(folder: Path, pending: Pending) -> Pending | Capture:
    request, statuses = pending.request, _latest(folder)
    said = {r: s.capture for r, s in statuses.items() if s.capture and s.capture.id == request.id}
    if failed := [rank for rank, report in said.items() if report.state == "failed"]:
        raise InputError(folder, f"no profile from {ranks_named(failed)}: {said[failed[0]].reason}")
    if any(report.state == "missed" for report in said.values()):
        withdraw(folder, request)
        if pending.tries >= _MOST_TRIES:
            raise InputError(
                folder,
                "the ranks see the request to profile too late to start together; check "
                "whether the shared disk is slow",
            )
        return ask(folder, request.steps, pending.tries + 1)
    late = [rank for rank in pending.ranks if rank not in said or said[rank].state != "done"]
    if not late:
        return _publish(folder, pending)
    _check_running(folder, {rank: statuses.get(rank) for rank in late}, request.id)
    heard_ns = min(statuses[rank].time_ns or 0 for rank in late)
    if heard_ns != pending.heard_ns:
        return msgspec.structs.replace(pending, heard_ns=heard_ns, heard_s=time.time())
    heartbeat_s = settings.heartbeat_s(statuses[late[0]].flush_s or 0)
    patience_s = _EXPORT_S if all(rank in said for rank in late) else _ANSWER_S + heartbeat_s
    if time.time() - pending.heard_s > patience_s:
        quiet = [rank for rank in late if (statuses[rank].time_ns or 0) == heard_ns]
        raise InputError(folder, f"no answer from {ranks_named(quiet)}; is the job running?")
    return pending


def _publish(folder: Path, pending: Pending) -> Capture:
    request = pending.request
    target = folder / settings.CAPTURES_FOLDER / f"step-{request.first_step:08d}"
    target.parent.mkdir(exist_ok=True)
    if target.exists():
        target = target.with_name(f"{target.name}-{request.id}")
    request.staging(folder).rename(target)
    withdraw(folder, request)
    return Capture(
        folder=str(target),
        first_step=request.first_step,
        last_step=request.first_step + request.steps - 1,
        ranks=pending.ranks,
        bytes=sum(path.stat().st_size for path in target.iterdir()),
    )


def _first_safe_step(status: Status, tries: int) -> int:
    """The earliest step that the rank cannot pass before it notices the request."""
    flush_s, step_s = status.flush_s or 0, max(status.step_s or 0, 1e-6)
    heartbeat_s = settings.heartbeat_s(flush_s)
    # Another machine's clock may be off, so the age is trusted only within what is possible.
    age_s = min(max(time.time() - (status.time_ns or 0) / 1e9, 0), heartbeat_s + flush_s)
    ahead_s = (age_s + 2 * flush_s) * 1.25 * math.pow(3, tries - 1)
    # The step under way, one that may begin meanwhile, and one to warm up.
    return (status.step or 0) + math.ceil(ahead_s / step_s) + 3


def _latest(folder: Path) -> dict[int, Status]:
    """By rank, the statuses of the latest launch. Ranks ended by a signal are left out."""
    found = {
        (status.rank, status.started_ns): (rank_state(path, status), status)
        for path in status_files(folder, earlier=True)
        if (status := read_status(path))
    }
    states = (launches(state for state, _ in found.values()) or [[]])[-1]
    alive = [state for state in states if state.state not in ("terminated", "crashed")]
    return {state.rank: found[state.rank, state.started_ns][1] for state in alive}


def _running(folder: Path) -> dict[int, Status]:
    if not next(status_files(folder), None):
        launched = folder / settings.CONTROL_FOLDER
        if launched.exists() and time.time() - launched.stat().st_mtime < _STARTING_S:
            raise NotSteppingYetError(folder, "no rank has started yet")
        raise InputError(
            folder, "no job records here; start one with laggard run --out and this folder"
        )
    statuses = _latest(folder)
    if not statuses:
        raise InputError(folder, "the job has ended")
    _check_running(folder, dict(statuses), math.inf)
    if any(status.time_ns is None for status in statuses.values()):
        raise InputError(folder, "the job's recorder is too old to take profiles")
    return statuses


def _check_running(folder: Path, statuses: dict[int, Status | None], since_ns: float) -> None:
    for rank, status in statuses.items():
        if status is None or status.state != "running" or (status.started_ns or 0) > since_ns:
            raise InputError(folder, f"the job has ended: rank {rank} is not running")
        if status.stall:
            raise InputError(folder, "the job's steps have stopped; see laggard diagnose")


def _requests(folder: Path) -> list[Request]:
    names = (path.name for path in (folder / settings.REQUESTS_FOLDER).glob("capture-*"))
    return [request for request in map(Request.parse, names) if request]


def _oldest_word(statuses: list[Status]) -> int:
    return min(status.time_ns or 0 for status in statuses)
