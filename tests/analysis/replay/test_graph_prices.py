"""Graphs of generated traces, given the true fault, against the same job run without it."""

import numpy as np
import pytest

import laggard
from laggard.analysis.replay.calibration import calibrated
from laggard.analysis.replay.profile import Part, row_medians
from laggard.analysis.replay.windows import graph_model, step_models
from laggard.api.synth import synth
from laggard.kernels.graph.overlap import covered_times
from laggard.simulate.synthetic.spec import Layout, Noise, Recording


def generated(folder, **settings):
    truth = synth(folder, **settings)
    return truth, laggard.Lake().job(laggard.ingest(truth.path).job)


def like_its_peers(model, part, rank):
    spent, stage = model.profile.parts[part], model.profile.workers.stage
    peers = (stage == stage[rank]) & (np.arange(len(stage)) != rank)
    amounts = np.zeros_like(spent)
    amounts[:, rank] = spent[:, rank] - row_medians(spent[:, peers])
    return model.saving(part, amounts)


def assert_true_cost(model, saving, truth, within):
    gain, cost = model.gain(saving), truth.faults[0].lost_fraction * model.replayed.sum()
    assert gain.total == pytest.approx(cost, rel=within)
    assert gain.low < cost < gain.high
    return gain


@pytest.mark.parametrize("seed", range(10))
def test_covered_time_agrees_with_painting_every_moment(seed):
    random = np.random.default_rng(seed)
    cuts = np.sort(random.integers(0, 100, (3, 12)), axis=1)
    start, end, work_rank = cuts[:, ::2].ravel(), cuts[:, 1::2].ravel(), np.repeat([0, 2, 3], 6)
    rank, posted = np.sort(random.integers(0, 4, 14)), random.integers(0, 100, 14)
    ended = posted + random.integers(0, 30, 14)
    busy = np.zeros((4, 130), bool)
    for each, first, last in zip(rank, posted, ended, strict=True):
        busy[each, first:last] = True

    covered = covered_times(work_rank, start * 1.0, end * 1.0, rank, posted * 1.0, ended * 1.0)

    stretches = zip(work_rank, start, end, strict=True)
    assert covered.tolist() == [busy[each, first:last].sum() for each, first, last in stretches]


@pytest.mark.parametrize(
    ("cause", "part"), [("slow_worker", Part.COMPUTE), ("data_loading", Part.DATALOAD)]
)
def test_victims_run_faster_once_they_wait_less(tmp_path, cause, part):
    settings = {"steps": 8, "faults": [f"{cause}:ranks=2"], "noise": Noise(overlap_slowdown=0.3)}
    truth, job = generated(tmp_path / "job", **settings)
    model = graph_model(job)

    assert_true_cost(model, like_its_peers(model, part, 2), truth, within=0.04)
    compute = np.median(model.profile.parts[Part.COMPUTE], axis=0)
    expected = 1.3 if cause == "slow_worker" else 1
    assert compute[2] / np.median(compute) == pytest.approx(expected, abs=0.02)
    nothing = model.saving(part, np.zeros(model.profile.own.shape))
    assert model.step_times(nothing) == pytest.approx(model.replayed, rel=1e-5)


def test_packing_evens_the_microbatches_of_a_pipeline_with_few_replicas(tmp_path):
    layout, faults = Layout(pipeline=4), ["sequence_imbalance:size=0.4"]
    truth, job = generated(tmp_path / "job", steps=16, layout=layout, faults=faults)
    model = graph_model(job)
    assert_true_cost(model, model.evening(model.profile.parts[Part.COMPUTE]), truth, within=0.12)


@pytest.mark.parametrize("caught", [True, False])
def test_a_short_profile_prices_a_pipelines_table(tmp_path, caught):
    layout, faults = Layout(pipeline=4, microbatches=4), ["slow_worker:ranks=0,size=0.8"]
    recording = Recording(kind="parquet")
    truth, job = generated(tmp_path / "table", layout=layout, faults=faults, recording=recording)
    _, profile = generated(tmp_path / "profile", layout=layout, steps=3, faults=faults * caught)
    table = next(step_models(job)).model
    saving = like_its_peers(table, Part.COMPUTE, 0)

    gain = assert_true_cost(calibrated(table, graph_model(profile)), saving, truth, within=0.07)

    alone = table.gain(saving)
    assert gain.high - gain.low < 0.7 * (alone.high - alone.low)


def test_a_profile_without_the_culprit_leaves_the_tables_price(tmp_path):
    faults, recording = ["slow_worker:ranks=6"], Recording(kind="parquet")
    _, job = generated(tmp_path / "table", faults=faults, recording=recording)
    _, profile = generated(tmp_path / "profile", steps=3, recording=Recording(missing_ranks=[6]))
    table = next(step_models(job)).model
    saving = like_its_peers(table, Part.COMPUTE, 6)
    assert calibrated(table, graph_model(profile)).gain(saving).total == table.gain(saving).total
