"""Hugging Face's Trainer and Lightning, unchanged, on gloo."""

import importlib.util

import pytest

import laggard
from benchmarks.unchanged_jobs.jobs import Job, run
from support.recordings import rows, seconds


@pytest.fixture(scope="module", params=["transformers", "lightning"])
def recorded(request, tmp_path_factory):
    """Twelve steps with a slow loader, and a restart from the checkpoint of step 10."""
    layout = request.param
    # Importing them here would find this repository's `kernels` in place of Hugging Face's.
    if not importlib.util.find_spec(layout):
        pytest.skip(f"needs {layout}")
    plan = {
        "job": Job(layout, "loader", steps=12, layer_s=0.005, delay_s=0.25),
        "job+resumed": Job(layout, steps=14, layer_s=0.005, resumes=True),
        "off": Job(layout, steps=12, layer_s=0, environment={"LAGGARD_DISABLE": "1"}),
    }
    return run(plan, tmp_path_factory.mktemp(layout))


def test_steps_carry_the_global_step_across_accumulation_and_a_restart(recorded):
    for rank in range(3):
        found = rows(recorded["job"].folder, rank)
        assert [int(row["step"]) for row in found][:12] == list(range(1, 13))
        assert [int(row["step"]) for row in found][-2:] == [13, 14]
        assert int(found[12]["step"]) > 10
    laggard.ingest(recorded["job"].folder)
    assert laggard.sql("SELECT count(DISTINCT attempt) FROM attempts").item() == 2


def test_saves_and_evaluations_have_their_own_time(recorded):
    found = rows(recorded["job"].folder)[:12]
    assert [row["step"] for row in found if row["evaluation_time_us"]] == ["6", "11"]
    saved = [int(row["step"]) for row in found if seconds(row, "checkpoint")]
    assert saved in ([5, 10], [6, 11])


def test_the_slow_loader_is_named(recorded):
    finding = laggard.diagnose(recorded["job"].folder).findings[0]
    assert (finding.cause, finding.ranks) == ("data_loading", [1])


def test_losses_equal_those_without_the_recorder_bit_for_bit(recorded):
    assert len(recorded["off"].losses[0]) >= 12
    assert recorded["job"].losses == recorded["off"].losses
