"""The model of a step table, given the true fault, against the same job run without it."""

import numpy as np
import pytest

import laggard
from laggard.analysis.replay.barrier import BarrierModel
from laggard.analysis.replay.profile import Part, Profile, Workers
from laggard.analysis.replay.step_shapes import Pipeline
from support.barrier_tables import barrier_table
from support.lockstep import noisy_work
from support.slow_pipeline import pipeline_steps

STEPS = 60


def model_of(step, compute, pause=0.0, *, stage=None, **settings):
    """`step` is each step's length, or a matrix of them."""
    steps, ranks = compute.shape
    stage = np.zeros(ranks, int) if stage is None else stage
    workers = Workers(np.arange(ranks, dtype=np.int32), stage, np.full(ranks, -1), [None] * ranks)
    parts = {Part.COMPUTE: compute * 1e6, Part.DATALOAD: (0 * compute + pause) * 1e6}
    step_ns = np.broadcast_to(step.reshape(steps, -1), compute.shape) * 1e6
    profile = Profile(np.arange(steps), workers, step_ns, sum(parts.values()), parts)
    return BarrierModel(profile, sees_transfers=True, **settings)


def assert_priced(model, part, amounts, truth_ms, within=0.05):
    gain = model.gain(model.saving(part, amounts * 1e6))
    assert gain.total / 1e6 == pytest.approx(truth_ms, rel=within)
    assert gain.low <= truth_ms * 1e6 <= gain.high
    return gain


def on_rank(rank, amounts, ranks=8):
    matrix = np.zeros((STEPS, ranks))
    matrix[:, rank] = amounts
    return matrix


@pytest.mark.parametrize("seed", range(8))
def test_the_pipeline_kernel_agrees_with_a_plain_run(seed):
    random = np.random.default_rng(seed)
    stages, microbatches, gpipe = random.integers(2, 6), int(random.integers(1, 10)), seed % 2 == 1
    work, pause = random.uniform(50, 150, (2, 35, stages))

    shape = Pipeline(microbatches, forwards_first=gpipe, latency=2.0)
    peaks = np.array([work.T + pause.T, work.T, pause.T, pause.T, work.T]).copy()

    passes = pipeline_steps(0.97 * work, pause, microbatches, gpipe=gpipe, latency=2.0)
    optimizer = 0.03 * work.max(axis=1)
    assert shape.lengths(peaks) == pytest.approx(passes + optimizer)


@pytest.mark.parametrize("gpipe", [False, True])
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_stage_that_turns_slow_shows_the_schedule(stage, gpipe):
    healthy, still = noisy_work(STEPS, 4), np.zeros((STEPS, 4))
    extra = on_rank(stage, 60.0 * (np.arange(STEPS) >= 25), 4)
    slow, fast = (pipeline_steps(w, still, 8, gpipe=gpipe) + 9 for w in (healthy + extra, healthy))
    model = model_of(slow, healthy + extra, stage=np.arange(4))
    assert_priced(model, Part.COMPUTE, extra, (slow - fast).sum(), within=0.08)


@pytest.mark.parametrize(("stage", "share"), [(0, 1), (3, 0.5)])
def test_a_late_stage_loads_for_free_while_the_pipeline_fills(stage, share):
    work = noisy_work(STEPS, 4)
    pause = on_rank(stage, noisy_work(STEPS, 1, base=50, noise=0.1, seed=1)[:, 0], 4)
    slow, fast = (pipeline_steps(work, p, 4) + 5 for p in (pause, 0 * pause))
    model = model_of(slow, work, pause, stage=np.arange(4), microbatches=4)
    gain = assert_priced(model, Part.DATALOAD, pause, (slow - fast).sum(), within=0.15)
    assert gain.total / pause.sum() / 1e6 == pytest.approx(share, abs=0.1)


def test_the_range_is_wide_where_the_table_cannot_show_the_schedule():
    healthy, still = np.full((STEPS, 4), 100.0), np.zeros((STEPS, 4))
    extra = on_rank(0, 50.0, 4)
    slow, fast = (pipeline_steps(w, still, 8) + 15 for w in (healthy + extra, healthy))
    model = model_of(slow, healthy + extra, stage=np.arange(4))
    gain = assert_priced(model, Part.COMPUTE, extra, (slow - fast).sum(), within=0.5)
    assert gain.high - gain.low > 0.4 * gain.total


def test_a_table_can_give_its_microbatches(tmp_path):
    extra = {"stage": np.arange(4), "microbatches": 6}
    table = barrier_table(tmp_path / "job.parquet", compute=noisy_work(5, 4), extra=extra)
    job = laggard.Lake().job(laggard.ingest(table).job)
    assert job.info.layout == {"pipeline": 4, "microbatches": 6}


@pytest.mark.parametrize("sharded", [False, True])
def test_a_pause_adds_to_another_ranks_slow_work_only_if_ranks_meet_in_every_layer(sharded):
    extra, work = on_rank(1, 30.0), noisy_work(STEPS, 8)
    pause = on_rank(5, noisy_work(STEPS, 1, base=20, noise=0.15, seed=1)[:, 0])

    def run(work):
        return (work.max(axis=1) + pause.max(axis=1) if sharded else (work + pause).max(axis=1)) + 8

    model = model_of(run(work + extra), work + extra, pause)
    assert_priced(model, Part.COMPUTE, extra, (run(work + extra) - run(work)).sum())


def test_a_slow_rank_hides_transfers_that_return_when_it_is_fixed():
    extra, work = on_rank(2, 50.0 * (np.arange(STEPS) >= 30)), noisy_work(STEPS, 8)

    def run(work):
        slowest = work.max(axis=1)
        return np.maximum(slowest, slowest / 3 + 80) + 10

    model = model_of(run(work + extra), work + extra)
    assert_priced(model, Part.COMPUTE, extra, (run(work + extra) - run(work)).sum())


def test_pauses_either_side_of_a_steps_end_overlap():
    """Rank 0 pauses after the last collective of step 3, and rank 1 before the first of step 4."""
    work, pause, step = np.full((8, 4), 100.0), np.zeros((8, 4)), np.full((8, 4), 110.0)
    pause[3, 0], pause[4, 1] = 50, 40
    step[3, 0], step[4, 1:] = 160, 160
    model = model_of(step, work, pause)

    assert model.replayed / 1e6 == pytest.approx([110, 110, 110, 160, 110, 110, 110, 110])
    assert_priced(model, Part.DATALOAD, pause, 50)
    assert_priced(model, Part.DATALOAD, pause * [1, 0, 0, 0], 10)


def test_victims_get_back_the_compute_that_waiting_cost_them():
    work, pause = noisy_work(STEPS, 8), on_rank(3, 30.0)
    slowed = work + 10 * (pause == 0)
    model = model_of((work + pause).max(axis=1) + 8, slowed, pause)

    assert np.median(model.profile.parts[Part.COMPUTE]) / 1e6 == pytest.approx(100, abs=1)
    assert_priced(model, Part.DATALOAD, pause, ((work + pause).max(1) - work.max(1)).sum())


def test_many_slow_ranks_are_not_taken_for_victims():
    work = noisy_work(STEPS, 8)
    work[30:, :4] *= 1.3
    model = model_of(work.max(axis=1) + 8, work)
    assert model.profile.parts[Part.COMPUTE] == pytest.approx(work * 1e6)


def test_a_gain_comes_on_top_of_what_is_given():
    work = np.full((STEPS, 8), 100.0) + on_rank(0, 40.0) + on_rank(1, 25.0)
    model = model_of(work.max(axis=1) + 5, work)
    first, second = (model.saving(Part.COMPUTE, on_rank(*f)) for f in ((0, 40e6), (1, 25e6)))
    assert model.gain(second).total == 0
    assert model.gain(second, given=first).saved == pytest.approx(np.full(STEPS, 25e6))


def test_a_heavy_stage_without_replicas_may_cost_what_a_slow_machine_would(tmp_path):
    healthy, still = noisy_work(STEPS, 4), np.zeros((STEPS, 4))
    work = healthy * [1, 2, 1, 1]
    slow, fast = (pipeline_steps(w, still, 4) + 5 for w in (work, healthy))
    extra = {"stage": np.arange(4), "microbatches": 4}
    idle = slow - work.max(axis=1)
    table = barrier_table(tmp_path / "job.parquet", compute=work, transfer_ms=idle, extra=extra)

    [finding] = laggard.diagnose(table).findings

    true_cost = 1 - fast.sum() / slow.sum()
    assert finding.lost_fraction < true_cost < finding.lost_fraction_range[1]
    assert laggard.whatif(table, fixes=["rank=1"]).fixed_gain == pytest.approx(true_cost, rel=0.1)
