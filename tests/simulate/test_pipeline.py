import pytest

from laggard import simulate


@pytest.mark.parametrize(("stages", "microbatches"), [(2, 2), (4, 12), (8, 8), (3, 9)])
@pytest.mark.parametrize(
    ("schedule", "chunks"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 2), ("interleaved", 3)]
)
def test_the_bubble_is_the_closed_form(schedule, chunks, stages, microbatches):
    result = simulate.pipeline(
        schedule=schedule, stages=stages, microbatches=microbatches, chunks=chunks
    )
    assert result.step_s == pytest.approx(0.03 * (microbatches + (stages - 1) / chunks))
    bubble = (stages - 1) / (microbatches * chunks + stages - 1)
    assert (result.idle_fraction, result.unavoidable_idle_fraction) == pytest.approx((bubble,) * 2)


@pytest.mark.parametrize(("stages", "microbatches"), [(1, 3), (4, 8), (8, 24)])
def test_zero_bubble_leaves_a_third_of_the_bubble(stages, microbatches):
    result = simulate.pipeline(schedule="zero-bubble", stages=stages, microbatches=microbatches)
    assert result.step_s == pytest.approx(0.03 * (microbatches + (stages - 1) / 3))


@pytest.mark.parametrize(
    ("schedule", "peaks"),
    [("gpipe", [12] * 4), ("1f1b", [4, 3, 2, 1]), ("zero-bubble", [4] * 4)],
)
def test_activation_memory(schedule, peaks):
    assert [s.peak_activations for s in simulate.pipeline(schedule=schedule).stages] == peaks


def test_the_heaviest_stage_sets_the_pace():
    result = simulate.pipeline(schedule="gpipe", stage_loads=[1, 1.5, 1, 0.5], optimizer_ms=5)
    assert result.step_s == pytest.approx(0.03 * (4 + 11 * 1.5) + 0.005)
    assert result.ideal_step_s == pytest.approx(0.03 * 15 + 0.005)
    idle = [stage.idle_fraction for stage in result.stages]
    assert idle[1] < idle[0] == pytest.approx(idle[2])


def test_pipemorph_pays_a_slow_link_once_and_in_memory():
    result = simulate.pipeline(microbatches=24, slow_link=1, link_delay_ms=45)
    remedies = {(each.adapt_warmup, each.host_transfers): each for each in result.remedies}
    plain, adapted, both = remedies[False, False], remedies[True, False], remedies[True, True]
    assert both.step_s == pytest.approx(result.ideal_step_s + 2 * 0.045)
    # The link is slower than the stages, so sends on the GPU queue up.
    assert result.step_s == plain.step_s > adapted.step_s > 24 * 0.045
    assert (plain.peak_activations, both.peak_activations) == (4, 10)
    stages = simulate.pipeline(slow_link=1, link_delay_ms=45, adapt_warmup=True).stages
    assert [stage.warmup_forwards for stage in stages] == [10, 9, 2, 1]


@pytest.mark.parametrize(
    ("stage", "stall_ms", "spill"), [(0, 100, 0.1), (3, 100, 0.01), (3, 80, 0)]
)
def test_a_stall_spills_into_the_next_step_unless_the_bubble_absorbs_it(stage, stall_ms, spill):
    # The last stage is idle for 90 ms between steps, and the first not at all.
    result = simulate.pipeline(stall_ms=stall_ms, stall_stage=stage, stall_step=1)
    assert result.by_step_s == pytest.approx([0.45, 0.45, 0.45 + spill, 0.45])


def test_noise_costs_time_and_is_seeded():
    first, again, other = (simulate.pipeline(variability=0.2, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert first.ideal_step_s < first.step_interval_s[0] < first.step_s < first.step_interval_s[1]


def test_the_timeline_keeps_each_microbatch_in_order():
    timeline = simulate.pipeline(transfer_ms=1, variability=0.1).timeline
    passes = sorted((bar for bar in timeline if bar.microbatch == 5), key=lambda bar: bar.start_s)
    assert [(bar.stage, bar.kind[0]) for bar in passes] == list(
        zip([0, 1, 2, 3, 3, 2, 1, 0], "ffffbbbb", strict=True)
    )
