"""Groups the ranks of a stopped job by where they stand, and finds those the rest wait for."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from laggard.analysis.diagnosis.hang.processes import (
    lost_a_peer,
    own_code,
    place,
    timed_out,
    without_recorder,
)
from laggard.readers.rank_status import RankState, StackFrame
from laggard.units import ranks_named

LONG_PHASES = ("checkpoint", "paused", "evaluation")
_DOING = {
    "loading": "loading data",
    "checkpoint": "saving a checkpoint",
    "paused": "in a paused block",
    "evaluation": "evaluating",
    "compute": "in compute",
}
_STALL_SOURCES = ("stall", "watchdog")
_WAITING_CALL = re.compile(r"^laggard_wait |/distributed_c10d\.py$")
_MOST_PLACES = 6


@dataclass(frozen=True)
class Standstill:
    culprits: list[int]
    # Completes "no step for 80 s; ...".
    why: str
    # Whether the culprits are seen not to wait while their peers do.
    certain: bool = False
    # Where the first culprit stands, or else most ranks; innermost first.
    frames: list[StackFrame] = field(default_factory=list)
    # A sentence for each place at which ranks stand, the rarest first.
    places: list[str] = field(default_factory=list)
    # Whether the culprits have left no word, so that their host is in question.
    silent: bool = False


def has_stalled(states: list[RankState]) -> bool:
    """Whether the ranks themselves show a hang: some gave up on a step, and none still works."""
    gave_up = any(map(timed_out, states))
    if not gave_up and not any(s.stack_source in _STALL_SOURCES for s in states):
        return False
    if any(s.state == "finished" for s in states) and not any(map(_waits, states)):
        return False
    # Such a rank allows itself longer, as when it saves or evaluates.
    silent = set(_ranks(_silent(states)))
    return gave_up or not any(
        s.state in ("running", "terminated")
        and s.stack_source not in _STALL_SOURCES
        and (s.rank not in silent or s.phase in LONG_PHASES)
        for s in states
    )


def standstill(states: list[RankState], unheard: Collection[int] = ()) -> Standstill:
    """`states` are of one launch whose steps have stopped. `unheard` ranks have left none."""
    places = _places(states)
    silent = _silent(states)
    if gone := sorted({*unheard, *(state.rank for state in silent)}):
        why = f"no word from {ranks_named(gone)}: killed, frozen or cut off"
        return Standstill(gone, why, bool(silent), [], places, silent=True)
    waiting = [state for state in states if _waits(state)]
    ended = [s for s in states if s.state in ("finished", "failed", "crashed")]
    # A rank that ended after it had stalled is judged by where it stood.
    ended = [s for s in ended if not _waits(s) and s.stack_source not in _STALL_SOURCES]
    if ended:
        why = f"{ranks_named(_ranks(ended))} ended before the others"
        return Standstill(_ranks(ended) if waiting else [], why, bool(waiting), [], places)
    standing = [s for s in states if s.stacks or _phase_holds(s)]
    if stuck := _held_up_by(standing, waiting):
        doing = " or ".join(sorted({_doing(state) for state in stuck}))
        why = f"the others wait for {ranks_named(_ranks(stuck))}, {doing}"
        certain = not any(state.on_device for state in stuck) and len(stuck) <= len(waiting)
        return Standstill(_ranks(stuck), why, certain, own_code(stuck[0].frames), places)
    if odd := _odd_ones(standing):
        frames = own_code(odd[0].frames)
        why = f"{ranks_named(_ranks(odd))} stopped at another line than the rest"
        return Standstill(_ranks(odd), why, False, frames, places)
    common = max(_by_place(standing).values(), key=len, default=[])
    frames = own_code(common[0].frames) if common else []
    if not standing:
        return Standstill([], "no rank says why: the job hangs, or was killed")
    return Standstill([], "no rank is behind the others", False, frames, places)


def _silent(states: list[RankState]) -> list[RankState]:
    """Ranks that have missed two heartbeats which their peers have sent."""
    latest_ns = max((state.heard_ns or 0 for state in states), default=0)
    return [
        s
        for s in states
        if s.state == "running"
        and s.stack_source not in _STALL_SOURCES
        and s.heard_ns is not None
        and latest_ns - s.heard_ns > max(2 * (s.heartbeat_ns or 0), 2 * 10**9)
    ]


def _phase_holds(state: RankState) -> bool:
    """A status written while steps still finished shows only where the rank happened to be."""
    if state.heard_ns is None or state.stepped_ns is None or state.stack_source == "stall":
        return True
    return state.heard_ns - state.stepped_ns >= 2 * (state.usual_step_ns or 0)


def _waits(state: RankState) -> bool:
    if state.stack_source == "watchdog":
        return False
    in_call = any(_WAITING_CALL.search(f"{f.function} {f.file}") for f in state.frames[:1])
    return in_call or lost_a_peer(state) or (state.phase == "waiting" and _phase_holds(state))


def _held_up_by(standing: list[RankState], waiting: list[RankState]) -> list[RankState]:
    busy = [state for state in standing if not _waits(state)]
    if not any(state.on_device for state in standing):
        return busy if waiting else []
    # On a GPU, a host blocks wherever it next reads from a stream that waits. So go by who has
    # queued fewer collectives than its peers, and is not in such a read.
    furthest: dict[int | None, tuple[int, int]] = defaultdict(lambda: (-1, 0))
    for state in standing:
        furthest[state.stage] = max(furthest[state.stage], _reached(state))
    behind = [state for state in busy if _reached(state) < furthest[state.stage]]
    return [state for state in behind if state.phase != "compute"] or _odd_ones(standing, behind)


def _reached(state: RankState) -> tuple[int, int]:
    return -1 if state.step is None else state.step, state.waits


def _odd_ones(standing: list[RankState], among: list[RankState] | None = None) -> list[RankState]:
    """Ranks that stand apart from more than half of their stage."""
    stages: dict[int | None, list[RankState]] = defaultdict(list)
    for state in standing:
        stages[state.stage].append(state)
    odd = []
    for peers in stages.values():
        groups = sorted(_by_place(peers).values(), key=len)
        if groups and 2 * len(groups[-1]) > sum(map(len, groups)):
            odd += [state for group in groups[:-1] for state in group]
    allowed = set(_ranks(odd if among is None else among))
    return sorted((state for state in odd if state.rank in allowed), key=lambda state: state.rank)


def _by_place(states: list[RankState]) -> dict[tuple[StackFrame, ...], list[RankState]]:
    groups: dict[tuple[StackFrame, ...], list[RankState]] = defaultdict(list)
    for state in states:
        # Hosts may keep the same code under different paths.
        if frames := without_recorder(state.frames):
            key = tuple(frame._replace(file=frame.file.rpartition("/")[2]) for frame in frames)
            groups[key].append(state)
    return groups


def _places(states: list[RankState]) -> list[str]:
    groups = sorted(_by_place(states).values(), key=len)
    sentences = []
    for group in groups[:_MOST_PLACES]:
        first = group[0]
        innermost, own = without_recorder(first.frames)[0], own_code(first.frames)[0]
        inside = "" if innermost == own else f", inside {innermost.function}"
        peers = f" in process group {first.comm}" if first.comm else ""
        doing = f"waiting for peers{peers}" if _waits(first) else _doing(first)
        sentences.append(f"{ranks_named(_ranks(group))}: {doing}, at {place(own)}{inside}")
    more = len(groups) - _MOST_PLACES
    return sentences + [f"other ranks stand at {more:,} more places"] * (more > 0)


def _doing(state: RankState) -> str:
    if state.stack_source == "watchdog":
        return "in native code that holds the GIL"
    return _DOING.get(state.phase, "busy")


def _ranks(states: list[RankState]) -> list[int]:
    return [state.rank for state in states]
