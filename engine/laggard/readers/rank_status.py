"""The hidden files in which the recorder says how each rank's process stands, or how it ended.

`.rank-N.status` is JSON. `.rank-N.faults` beside it is what Python's `faulthandler` printed.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from laggard import limits
from laggard.recorder import settings

State = Literal["running", "finished", "failed", "stopped", "terminated", "crashed"]
_Rank = Annotated[int, msgspec.Meta(ge=0, le=limits.MAX_RANK + 1)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_Line = Annotated[int, msgspec.Meta(ge=-1, le=2**31 - 1)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=limits.MAX_DURATION_NS / 1e9)]

_MOST_BYTES = 2**20
_DUMP_START = re.compile(r"^(?:Timeout \(.*\)!|Fatal Python error: (.*)|(Stack) \(most.*)$", re.M)
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x([0-9a-f]{1,16})", re.M)
# How `faulthandler` writes a letter outside ASCII.
_ESCAPE = re.compile(r"\\(x[a-f][0-9a-f]|u[0-9a-f]{4}|U000[0-9a-f]{5})")
_FRAME = re.compile(r'^  File "(.*)", line ([0-9]{1,9}|\?\?\?) in (.*)$', re.M)


class StackFrame(NamedTuple):
    function: str
    file: str
    line: int | None


@dataclass(frozen=True)
class Stack:
    thread: str
    is_training: bool
    # Innermost first.
    frames: list[StackFrame]


@dataclass(frozen=True, kw_only=True)
class RankState:
    """One process of a rank. Its fields, less `stacks`, are the columns of `rank_states`."""

    rank: int
    state: State
    step: int | None
    waits: int
    phase: str
    on_device: bool
    host: str | None = None
    stage: int | None = None
    world_size: int | None = None
    comm: str | None = None
    # The first release of the recorder wrote no times and no errors.
    started_ns: int | None = None
    stepped_ns: int | None = None
    heard_ns: int | None = None
    heartbeat_ns: int | None = None
    usual_step_ns: int | None = None
    ended_ns: int | None = None
    error: str | None = None
    # What had the stacks taken: "stall", "watchdog" (the GIL was held), "signal",
    # "crash" or "error".
    stack_source: str | None = None
    stacks: list[Stack] = field(default_factory=list)

    @property
    def frames(self) -> list[StackFrame]:
        """Where the training thread stands."""
        return next((stack.frames for stack in self.stacks if stack.is_training), [])


class _Thread(msgspec.Struct):
    id: int
    name: str
    frames: list[tuple[str, str, _Line | None]]


class _Stall(msgspec.Struct):
    threads: list[_Thread]


class _Error(msgspec.Struct):
    text: str
    time_ns: _Count
    frames: list[tuple[str, str, _Line | None]] = []


class Group(msgspec.Struct):
    description: str
    # First, last and stride of each run of members.
    ranks: list[tuple[_Rank, _Rank, Annotated[int, msgspec.Meta(ge=1)]]]


class CaptureReport(msgspec.Struct):
    id: int
    state: Literal["accepted", "missed", "failed", "done"]
    reason: str


class Status(msgspec.Struct):
    rank: _Rank
    state: Literal["running", "finished", "failed", "stopped"]
    step: Annotated[int, msgspec.Meta(ge=-limits.MAX_STEP, le=limits.MAX_STEP)] | None
    waits: _Count
    phase: str
    cuda: bool
    group: str | None = None
    host: str | None = None
    world_size: _Rank | None = None
    stage: _Rank | None = None
    thread: int | None = None
    started_ns: _Count | None = None
    stepped_ns: _Count | None = None
    time_ns: _Count | None = None
    flush_s: _Seconds | None = None
    step_s: _Seconds | None = None
    groups: dict[str, Group] = {}
    capture: CaptureReport | None = None
    stall: _Stall | None = None
    error: _Error | None = None


def is_status_file(path: Path) -> bool:
    return path.name.startswith(".rank-") and path.suffix == ".status"


def status_files(folder: Path, *, earlier: bool = False) -> Iterator[Path]:
    """Those of each rank's latest process in `folder` itself, and those of `earlier` ones."""
    for each in [folder, *[folder / settings.EARLIER_FOLDER] * earlier]:
        yield from sorted(each.glob(".rank-*.status"))


def read_status(path: Path) -> Status | None:
    """None if the file is gone, half written or not the recorder's."""
    try:
        return msgspec.json.decode(_head(path), type=Status)
    except (OSError, ValueError, RecursionError):
        return None


def rank_state(path: Path, status: Status) -> RankState:
    threads = status.stall.threads if status.stall else []
    state = RankState(
        rank=status.rank,
        state=status.state,
        step=status.step,
        waits=status.waits,
        phase=_printable(status.phase),
        on_device=status.cuda,
        host=status.host and _printable(status.host),
        stage=status.stage,
        world_size=status.world_size,
        comm=status.group and _printable(status.group),
        started_ns=status.started_ns,
        stepped_ns=status.stepped_ns,
        heard_ns=status.time_ns,
        heartbeat_ns=_ns(status.flush_s and settings.heartbeat_s(status.flush_s)),
        usual_step_ns=_ns(status.step_s),
        ended_ns=status.error.time_ns if status.error else None,
        error=_printable(status.error.text) if status.error else None,
        stack_source="stall" if threads else None,
        stacks=[_stack(each.name, each.id == status.thread, each.frames) for each in threads],
    )
    if status.error and status.error.frames and not threads:
        state = replace(state, stack_source="error", stacks=[_stack("", True, status.error.frames)])
    if status.state != "running":
        return replace(state, ended_ns=state.ended_ns or state.heard_ns)
    return _with_fault_log(state, path.with_suffix(".faults"), status.thread)


def _with_fault_log(state: RankState, path: Path, training_thread: int | None) -> RankState:
    try:
        text, written_ns = _head(path).decode(errors="replace"), path.stat().st_mtime_ns
    except OSError:
        return state
    text = "\n".join(line.rstrip() for line in text.splitlines())
    text = _ESCAPE.sub(lambda found: chr(int(found[1][1:], 16)), text)
    starts = list(_DUMP_START.finditer(text))
    for start, following in zip(starts, [*starts[1:], None], strict=False):
        dump = text[start.end() : following.start() if following else None]
        fatal, terminated = start[1], start[2]
        stacks = _dumped_stacks(dump, training_thread)
        if fatal:
            # A copy of the folder has new times, and the rank died within a heartbeat.
            latest_ns = (state.heard_ns or written_ns) + (state.heartbeat_ns or 0)
            ended_ns = min(written_ns, latest_ns)
            state = replace(state, state="crashed", error=_printable(fatal), ended_ns=ended_ns)
        elif terminated and state.state == "running":
            state = replace(state, state="terminated", ended_ns=written_ns)
        if stacks and not state.stacks:
            source = "crash" if fatal else "signal" if terminated else "watchdog"
            state = replace(state, stacks=stacks, stack_source=source)
    return state


def _dumped_stacks(dump: str, training_thread: int | None) -> list[Stack]:
    """A dump without thread headings shows the one thread that took a signal."""
    pieces = _THREAD.split(dump)
    threads: list[tuple[int | None, str]]
    threads = [(int(i, 16), text) for i, text in zip(pieces[1::2], pieces[2::2], strict=True)]
    stacks = [
        _stack(
            f"{ident or 0:#x}",
            ident == training_thread,
            [(f, file, int(n) if n.isdigit() else None) for file, n, f in _FRAME.findall(text)],
        )
        for ident, text in threads or [(training_thread, dump)]
    ]
    return [stack for stack in stacks if stack.frames]


def _stack(thread: str, is_training: bool, frames: list[tuple[str, str, int | None]]) -> Stack:
    kept = [StackFrame(_printable(name), _printable(file), line) for name, file, line in frames]
    return Stack(_printable(thread), is_training, kept)


def _head(path: Path) -> bytes:
    # Without O_NONBLOCK, opening a pipe of this name would never return.
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return file.read(_MOST_BYTES) or b""


def _ns(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1e9)


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text[:1000]))
