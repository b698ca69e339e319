"""Each fault leaves its own signature, and the truth prices it."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from laggard.api.synth import Fault, Layout, Recording, synth, truth_path
from laggard.errors import UsageError
from support.synthetic import QUIET, collectives, compute_us, end, load, spans, transfers


def table(folder, *faults, **options):
    """The truth, and a function from a column's name to its [step, rank] values."""
    options = {"steps": 20, "noise": QUIET} | options
    truth = synth(folder, faults=faults, recording=Recording(kind="csv"), **options)
    frame = pl.read_csv(Path(truth.path) / "steps.csv")
    return truth, lambda name: frame[name].to_numpy().reshape(truth.job.steps, -1)


def test_a_slow_worker_computes_longer_and_waits_least_during_its_steps(tmp_path):
    fault = "slow_worker:ranks=3+6,size=0.5,first_step=105,last_step=114"
    truth, column = table(tmp_path / "job", fault, first_step=100)
    expected = np.ones((20, 8))
    expected[5:15, [3, 6]] = 1.5
    assert column("compute_time") / column("compute_time")[0, 0] == pytest.approx(expected, 0.001)
    assert set(column("wait_time")[5:15].argmin(axis=1)) <= {3, 6}
    (planted,) = truth.faults
    assert (planted.ranks, planted.first_step, planted.last_step) == ([3, 6], 105, 114)
    # Half of the steps gain half of 200 ms of compute and 8 ms of optimizer.
    assert planted.lost_fraction * truth.step_s == pytest.approx(0.052, rel=0.01)


def test_the_cost_is_that_of_the_same_job_generated_without_the_fault(tmp_path):
    faults = ["slow_worker:ranks=1", "gc_pause:size=0.8", "sequence_imbalance:size=0.1"]
    options = {"layout": Layout(tensor=2, pipeline=2), "seed": 7, "steps": 10}
    options["recording"] = Recording(kind="parquet")
    truth = synth(tmp_path / "all", faults=faults, **options)
    without_last = synth(tmp_path / "fewer", faults=faults[:2], **options)
    assert truth.faults[2].lost_fraction == pytest.approx(1 - without_last.step_s / truth.step_s)
    assert truth.healthy_step_s == synth(tmp_path / "none", **options).step_s
    assert json.loads(truth_path(tmp_path / "all").read_text()) == truth.to_dict()


def test_a_slow_loader_shows_in_the_loaders_time(tmp_path):
    _, column = table(tmp_path / "job", "data_loading:ranks=2")
    assert column("dataload_time").mean(axis=0) == pytest.approx(
        [0.001, 0.001, 0.061, *[0.001] * 5], rel=0.06
    )


def test_a_host_stall_is_time_that_no_column_explains(tmp_path):
    _, column = table(tmp_path / "job", "host_stall:ranks=4,size=1")
    parts = sum(column(f"{name}_time") for name in ("compute", "dataload", "gc", "wait"))
    unexplained = (column("step_time") - parts).mean(axis=0)
    assert unexplained[4] > 0.15
    assert np.delete(unexplained, 4).max() < 0.001


def test_gc_visits_each_rank_in_turn(tmp_path):
    truth, column = table(tmp_path / "job", "gc_pause:every=8", steps=24)
    paused = column("gc_time") > 0
    assert (paused.sum(axis=1) == 1).all()
    assert (paused[:8].sum(axis=0) == 1).all()
    assert (paused[:16] == paused[8:]).all()
    assert truth.faults[0].ranks == []


def test_gc_costs_the_same_without_its_spans(tmp_path):
    marked, hidden = (
        synth(tmp_path / mark, steps=10, faults=[f"gc_pause:marked={mark}"])
        for mark in ("true", "false")
    )
    assert [len(spans(load(each)[0], name="Python GC")) for each in (marked, hidden)] == [1, 0]
    assert marked.step_s == pytest.approx(hidden.step_s)


def test_checkpoints_recur(tmp_path):
    truth, column = table(tmp_path / "job", "checkpoint:ranks=0,size=2,every=8")
    assert np.argwhere(column("checkpoint_time")).tolist() == [[4, 0], [12, 0]]
    assert (truth.faults[0].first_step, truth.faults[0].last_step) == (4, 12)
    # The others wait for the saver in the step after.
    assert np.flatnonzero(column("wait_time")[:, 1] > 0.3).tolist() == [5, 13]


def test_an_outlier_strikes_one_replica(tmp_path):
    truth, column = table(
        tmp_path / "job", "outlier_input:size=2,every=20", layout=Layout(tensor=2)
    )
    steps, ranks = np.nonzero(column("tokens") == 3 * 4096)
    assert steps.tolist() == [10, 10]
    assert ranks.tolist() == truth.faults[0].involved_ranks


def test_uneven_sequences_move_work_between_ranks(tmp_path):
    _, column = table(tmp_path / "job", "sequence_imbalance:size=0.2")
    compute = column("compute_time")
    assert compute.mean(axis=1) == pytest.approx(0.208, rel=0.001)
    assert len(set(compute.argmax(axis=1))) > 4
    assert np.corrcoef(compute.ravel(), column("tokens").ravel())[0, 1] > 0.999


def test_a_heavy_stage_is_heavy_on_every_replica(tmp_path):
    fault = "stage_imbalance:stage=1,size=0.5"
    truth, column = table(tmp_path / "job", fault, layout=Layout(pipeline=2))
    assert column("compute_time")[0] - 0.0081 == pytest.approx([0.16] * 4 + [0.24] * 4, rel=0.001)
    assert (truth.faults[0].stage, truth.faults[0].ranks) == (1, [])


def test_a_busy_expert_slows_only_its_own_kernel(tmp_path):
    truth = synth(
        tmp_path / "job",
        steps=2,
        layout=Layout(expert=4),
        faults=["busy_expert:ranks=1"],
        noise=QUIET,
    )
    traces = load(truth)

    def ratio(name):
        busy, calm = (spans(traces[rank], "kernel", name)[0] for rank in (5, 0))
        assert busy["args"]["grid"] == calm["args"]["grid"]
        return busy["dur"] / calm["dur"]

    assert (ratio("Grouped"), ratio("flash")) == pytest.approx((1.3, 1))
    assert (truth.faults[0].ranks, truth.faults[0].involved_ranks) == ([], [1, 5])


def test_a_slow_communicator_slows_only_its_own_transfers(tmp_path):
    fault = "network:dimension=tensor,ranks=5,size=3"
    truth = synth(tmp_path / "job", steps=2, layout=Layout(tensor=2), faults=[fault], noise=QUIET)
    traces = load(truth)
    transfer = {
        name: min(event["dur"] for event in members.values())
        for (name, _), members in collectives(traces).items()
    }
    tensor = [group.name for group in truth.groups if group.dimension == "tensor"]
    assert [transfer[name] for name in tensor] == pytest.approx([1250, 1250, 5000, 1250], abs=5)
    assert (truth.faults[0].communicators, truth.faults[0].involved_ranks) == ([tensor[2]], [4, 5])
    assert compute_us(traces[5]) == pytest.approx(compute_us(traces[0]))


def test_a_slow_link_slows_both_directions_between_its_ends(tmp_path):
    fault = "network:dimension=pipeline,ranks=3+5,size=9"
    truth = synth(tmp_path / "job", steps=1, layout=Layout(pipeline=4), faults=[fault], noise=QUIET)
    slow = {
        (sender, receiver)
        for sender, receiver, send, receive in transfers(load(truth))
        if end(send) - max(send["ts"], receive["ts"]) > 2000
    }
    assert slow == {(3, 5), (5, 3)}


def test_a_slow_period_makes_everyone_wait(tmp_path):
    _, column = table(tmp_path / "job", "network:size=3,first_step=8,last_step=11")
    assert np.flatnonzero(column("wait_time").min(axis=1) > 0.04).tolist() == [8, 9, 10, 11]


def test_faults_can_be_written_as_text():
    assert Fault.parse("gc_pause: rank=1+2, first-step=4,marked=False") == Fault(
        "gc_pause", (1, 2), first_step=4, marked=False
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("gremlins", "cause must be one of"),
        ("slow_worker", "needs ranks"),
        ("slow_worker:ranks=8", "between 0 and 7"),
        ("slow_worker:ranks=x", "cannot read 'ranks=x'"),
        ("slow_worker:ranks=1,size=nan", "size must be"),
        ("slow_worker:ranks=1,stage=0", "stage does not apply"),
        ("gc_pause:colour=red", "setting must be one of"),
        ("gc_pause:first_step=50", "outside the job's steps"),
        ("stage_imbalance", "needs a pipeline"),
        ("network:dimension=tensor", "no tensor-parallel groups"),
    ],
)
def test_impossible_faults_are_refused_before_anything_is_written(tmp_path, fault, message):
    with pytest.raises(UsageError, match=message):
        synth(tmp_path / "job", faults=[fault])
    assert not list(tmp_path.iterdir())
