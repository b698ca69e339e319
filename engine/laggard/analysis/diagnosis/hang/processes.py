"""What the states of a job's processes have in common, for hangs and crashes alike."""

import re
from collections.abc import Iterable

from laggard.readers.rank_status import RankState, StackFrame

# What a rank says when a peer has gone, or has not come.
_TIMED_OUT = re.compile(r"timed? ?out", re.IGNORECASE)
_OF_COMMUNICATION = re.compile(
    r"^Dist(Backend|Network|Store)?Error|gloo/|\[.*(pair|unbound_buffer)\.cc|\bNCCL\b|ncclRemote"
    r"|Connection (closed|reset) by (remote )?peer|(recv|send) operation to complete"
    r"|monitoredBarrier"
)
# These come through the same channels, yet are the rank's own fault.
_OF_ITS_OWN = re.compile(r"out of memory|illegal|CUDA error|cuda failure|ECC", re.IGNORECASE)
_LIBRARY = re.compile(
    r"(site|dist)-packages|/lib/python3|^<|[/_]laggard[/_]recorder/"
    # py-spy cuts the import folder off each path.
    r"|^(torch|jax|numpy|multiprocessing|concurrent|asyncio)/"
    r"|^(threading|queue|selectors|socket|ssl|subprocess|contextlib|runpy)\.py$"
)
_RECORDER = re.compile(r"[/_]laggard[/_]recorder/")


def launches(states: Iterable[RankState]) -> list[list[RankState]]:
    """The processes that ran together, earliest first. A rank that starts again opens a new one."""
    found: list[dict[int, RankState]] = [{}]
    for state in sorted(states, key=lambda state: state.started_ns or 0):
        if state.rank in found[-1]:
            found.append({})
        found[-1][state.rank] = state
    return [[each[rank] for rank in sorted(each)] for each in found if each]


def lost_a_peer(state: RankState) -> bool:
    """Whether the rank failed only because its communication did."""
    error = state.error or ""
    return bool(_OF_COMMUNICATION.search(error)) and not _OF_ITS_OWN.search(error)


def timed_out(state: RankState) -> bool:
    return lost_a_peer(state) and bool(_TIMED_OUT.search(state.error or ""))


def without_recorder(frames: list[StackFrame]) -> list[StackFrame]:
    return [frame for frame in frames if not _RECORDER.search(frame.file)]


def own_code(frames: list[StackFrame]) -> list[StackFrame]:
    """The frames outside libraries; or all, for a job that is itself installed as one."""
    return [f for f in frames if not _LIBRARY.search(f.file)] or without_recorder(frames)


def place(frame: StackFrame) -> str:
    return f"{frame.function} ({frame.file}:{frame.line})"
