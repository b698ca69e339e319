"""Real three-process gloo jobs: victims show waiting, and only the late rank shows work."""

from statistics import median

import pytest

pytest.importorskip("torch")

from laggard.api.diagnose import diagnose
from support.gloo import run_ranks
from support.recorded_jobs import DELAY_S, STEPS, all_jobs
from support.recordings import rows, seconds

RANKS = range(3)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    run_ranks(all_jobs, len(RANKS), folder, folder)
    return folder


def typical(folder, rank, part):
    return median(seconds(row, part) for row in rows(folder, rank)[2:])


@pytest.mark.parametrize(
    ("job", "culprit", "part"),
    [
        ("backward", 1, "compute"),
        ("reentrant", 1, "compute"),
        ("accumulation", 1, "compute"),
        ("branches", 1, "compute"),
        ("compiled", 1, "dataload"),
        # Rank 0 is the root of the buffer broadcast, so its peers wait in the forward pass.
        ("batch_norm", 0, "dataload"),
    ],
)
def test_the_delay_is_work_on_the_late_rank_and_waiting_on_the_rest(recorded, job, culprit, part):
    folder = recorded / job
    assert typical(folder, culprit, part) >= 0.95 * DELAY_S
    for victim in set(RANKS) - {culprit}:
        assert typical(folder, victim, "wait") > typical(folder, culprit, "wait") + DELAY_S / 2
        assert typical(folder, victim, "compute") < DELAY_S / 2


def test_every_step_of_every_rank_is_recorded(recorded):
    for rank in RANKS:
        found = rows(recorded / "backward", rank)
        assert [int(row["step"]) for row in found] == list(range(STEPS))
        assert {(r["rank"], r["world_size"], r["tokens"]) for r in found} == {
            (str(rank), "3", "32")
        }


def test_diagnose_names_the_root_of_the_broadcast_and_its_loader(recorded):
    finding = diagnose(recorded / "batch_norm").findings[0]
    assert (finding.ranks, finding.cause) == ([0], "data_loading")
