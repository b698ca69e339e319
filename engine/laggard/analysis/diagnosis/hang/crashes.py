"""Names the first rank to die. Its peers follow, of a closed connection or a signal."""

from laggard.analysis.diagnosis.hang.processes import lost_a_peer, own_code, place, timed_out
from laggard.analysis.diagnosis.results import Failure
from laggard.readers.rank_status import RankState
from laggard.recorder.settings import SIGNALLED

_KILLED = (
    "it stopped without a word, as a process does when it is killed (SIGKILL, out of memory) or "
    "its host fails"
)
_UNTOLD = "it ended with an error that was not recorded; see its log"
# What clocks on different hosts, and the last write of a dying process, may be apart.
_SLACK_NS = 10**9


def first_failure(states: list[RankState]) -> Failure | None:
    """`states` are of one launch. None if nothing died, or if nothing tells who went first."""
    own, followers = _own_and_followers(states)
    if own:
        first = min(own, key=lambda state: state.ended_ns or 0)
        undated = len(own) > 1 and first.ended_ns is None
        return None if undated else _failure(first, _error(first))
    terminated = [state for state in states if state.state == "terminated" or _interrupted(state)]
    aborted = [state for state in states if _aborted(state)]
    survivors = followers + terminated + aborted
    if not survivors:
        return None
    began_ns = min(state.ended_ns or 0 for state in survivors)
    if silent := [s for s in states if _was_silent_by(s, began_ns)]:
        # A rank that only timed out may be waiting for one that hangs.
        died = any(not timed_out(state) for state in survivors)
        on_one_host = len(silent) == 1 or len({s.host or s.rank for s in silent}) == 1
        return _failure(silent[0], _KILLED) if died and on_one_host else None
    # NCCL's watchdog aborts every rank that waits, so only a lone abort is a rank's own.
    if len(aborted) == 1 and aborted[0].stack_source != "stall":
        return _failure(aborted[0], _error(aborted[0]))
    return _left_early(states, terminated, [s for s in followers if not timed_out(s)])


def _own_and_followers(states: list[RankState]) -> tuple[list[RankState], list[RankState]]:
    failed = [s for s in states if s.state in ("failed", "crashed")]
    failed = [s for s in failed if not (_aborted(s) or _interrupted(s))]
    if any(state.error for state in failed) or not failed:
        return [s for s in failed if not lost_a_peer(s)], [s for s in failed if lost_a_peer(s)]
    # Without their errors, go by how far each came: a survivor dies in a wait, the culprit before.
    reached = {s.rank: (-1 if s.step is None else s.step, s.waits) for s in failed}
    furthest = max(reached.values())
    behind = [s for s in failed if reached[s.rank] < furthest]
    if not behind and not furthest[1] and 2 * len(failed) <= len(states):
        behind = failed
    culprits = {state.rank for state in behind}
    return behind, [s for s in failed if s.rank not in culprits]


def _was_silent_by(state: RankState, time_ns: int) -> bool:
    """A rank that wrote its stacks, or anything after the first death, outlived that death."""
    alive = state.stacks or (state.heard_ns or 0) > time_ns + _SLACK_NS
    return state.state == "running" and not alive


def _left_early(
    states: list[RankState], terminated: list[RankState], cut_off: list[RankState]
) -> Failure | None:
    """A rank that ended without an error of its own, and so cut its peers off."""
    if not cut_off:
        return None
    noticed_ns = min(state.ended_ns or 0 for state in cut_off)
    if finished := [state for state in states if state.state == "finished"]:
        first = min(finished, key=lambda state: state.ended_ns or 0)
        return _failure(first, "it exited while the other ranks still needed it")
    # A launcher signals the rest only after it has seen a rank die, and signals them all at once.
    earlier = [state for state in terminated if (state.ended_ns or 0) <= noticed_ns]
    if earlier and len({s.host or s.rank for s in earlier}) == 1 and len(earlier) <= len(cut_off):
        first = min(earlier, key=lambda state: state.ended_ns or 0)
        return _failure(first, first.error or "it was ended by SIGTERM")
    return None


def _aborted(state: RankState) -> bool:
    return state.state == "crashed" and state.error == "Aborted"


def _interrupted(state: RankState) -> bool:
    """Ctrl-C, or a signal that the job turned into an exception or the usual exit status."""
    if state.error in ("SystemExit: 130", "SystemExit: 143"):
        return True
    kind = (state.error or "").partition(":")[0].partition(" ")[0]
    return kind in ("KeyboardInterrupt", "SignalException", "SIGTERMException", SIGNALLED)


def _error(state: RankState) -> str:
    if state.stack_source in ("crash", "error") and (frames := own_code(state.frames)):
        return f"{state.error}, in {place(frames[0])}"
    return state.error or _UNTOLD


def _failure(state: RankState, error: str) -> Failure:
    return Failure(rank=state.rank, host=state.host, error=error)
