"""Who hung or died first, in situations that a small gloo job cannot be put in."""

from dataclasses import replace

import pytest

from laggard.analysis.diagnosis.hang.crashes import first_failure
from laggard.analysis.diagnosis.hang.standstill import has_stalled, standstill
from laggard.readers.rank_status import RankState, Stack, StackFrame

S = 10**9
CUT_OFF = "DistBackendError: NCCL error: remote process exited or there was a network error"


def rank(number, at=None, **fields):
    """A live rank, 100 s after its last step. With `at`, it has written its stack."""
    state = RankState(
        rank=number,
        state="running",
        step=9,
        waits=3,
        phase="compute",
        on_device=False,
        host=f"node-{number // 2}",
        started_ns=1,
        stepped_ns=1000 * S,
        heard_ns=1100 * S,
        heartbeat_ns=10 * S,
        usual_step_ns=S,
    )
    if at:
        stack = Stack("main", True, [StackFrame(at, "/job/train.py", len(at))])
        state = replace(state, stacks=[stack], stack_source="stall")
    return replace(state, **fields)


def dead(number, error, at_s=1101, state="failed"):
    return rank(number, state=state, error=error, ended_ns=at_s * S)


def test_on_gpus_the_rank_that_queued_less_and_stands_apart_is_only_likely():
    states = [rank(n, "log_loss", on_device=True, waits=40) for n in range(3)]
    found = standstill([*states, rank(3, "tokenize", on_device=True)])
    assert (found.culprits, found.certain, found.frames[0].function) == ([3], False, "tokenize")


def test_on_gpus_ranks_that_all_read_a_result_name_nobody():
    assert standstill([rank(n, "log_loss", on_device=True) for n in range(4)]).culprits == []


def test_stages_of_a_pipeline_may_stand_at_different_lines():
    places = ["send", "send", "send", "receive"]
    states = [rank(n, at, phase="waiting", stage=n // 3) for n, at in enumerate(places)]
    assert standstill(states).culprits == []


def test_a_rank_that_still_saves_is_no_hang():
    waiting = [rank(n, "barrier", phase="waiting") for n in (1, 2)]
    assert not has_stalled([rank(0, phase="checkpoint"), *waiting])
    assert has_stalled([rank(0, "save", phase="checkpoint"), *waiting])


def test_work_after_the_other_ranks_have_finished_is_no_hang():
    assert not has_stalled([rank(0, "upload"), rank(1, state="finished")])


def test_a_job_that_was_killed_whole_names_nobody():
    phases = ["waiting", "compute", "waiting"]
    states = [rank(n, phase=phase, heard_ns=1000 * S + 1) for n, phase in enumerate(phases)]
    assert (standstill(states).culprits, first_failure(states)) == ([], None)


@pytest.mark.parametrize(
    ("states", "culprit"),
    [
        # A survivor may be the first to write its error down.
        ([dead(0, CUT_OFF, 1100), dead(1, "OutOfMemoryError: CUDA out of memory", 1105)], 1),
        ([dead(0, CUT_OFF), dead(1, "DistBackendError: NCCL: CUDA error: illegal access")], 1),
        ([dead(0, "ValueError: b", 1102), dead(1, "ValueError: a", 1101)], 1),
        # A host fails with both of its ranks.
        ([dead(0, CUT_OFF), dead(1, CUT_OFF), rank(2), rank(3)], 2),
        ([dead(0, None, state="terminated"), rank(1)], 1),
        ([dead(0, CUT_OFF, 1102), dead(1, None, state="terminated")], 1),
        ([dead(0, CUT_OFF), rank(1, state="finished")], 1),
        # The scheduler cancels the job, a user interrupts it, or NCCL's watchdog aborts it.
        ([dead(n, None, state="terminated") for n in range(3)], None),
        ([dead(n, "KeyboardInterrupt") for n in range(3)], None),
        ([dead(n, "Aborted", state="crashed") for n in range(3)], None),
        # The network fails under all, or a rank was heard from after the others died.
        ([dead(n, CUT_OFF) for n in range(3)], None),
        ([dead(0, CUT_OFF, 1050), rank(1)], None),
    ],
)
def test_the_first_failure(states, culprit):
    failure = first_failure(states)
    assert (failure and failure.rank) == culprit
