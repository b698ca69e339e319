import itertools
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import laggard
from laggard import Layout
from laggard.api.targets import resolve
from laggard.readers.tables.lengths import read_lengths
from laggard.simulate.advice.packing import pack
from laggard.simulate.advice.pipelines import _percentages, _whole_layers
from laggard.simulate.advice.ranking import advise
from laggard.simulate.advice.remedy import Facts
from support.barrier_tables import barrier_table
from support.cli import laggard as run
from support.lockstep import noisy_work


def mitigations(advice):
    return [option.mitigation for option in advice.options]


def test_a_healthy_job_is_left_alone(tmp_path):
    table = barrier_table(tmp_path / "t.parquet", compute=noisy_work(50, 8))
    assert laggard.advise(table).options == []
    assert run("advise", table).stdout.startswith("Do nothing")


def test_gains_that_do_not_add_are_replayed_together(tmp_path):
    work, loading = np.full((50, 8), 100.0), np.zeros((50, 8))
    work[:, 1], loading[:, 5] = 150, 30

    advice = laggard.advise(barrier_table(tmp_path / "t.parquet", compute=work, dataload=loading))

    assert mitigations(advice) == advice.combined == ["replace_node", "fix_loader"]
    assert [option.gain for option in advice.options] == pytest.approx([20 / 160, 0])
    assert advice.combined_gain == pytest.approx(50 / 160)


def test_planned_gc_still_pays_for_one_pause_and_convergence_comes_last(tmp_path):
    pause = 80.0 * (np.arange(64)[:, None] % 8 == np.arange(8))
    table = barrier_table(tmp_path / "t.parquet", compute=np.full((64, 8), 100.0), gc=pause)

    advice = laggard.advise(table)

    assert mitigations(advice) == ["plan_gc", "async_sgd", "hierarchical_sgd"]
    # K-sync runs 110 ms steps on 7/8 of the batch. Groups of 4 lose one pause in each 2 steps.
    expected = [70 / 190, 1 - 110 * 8 / 7 / 190, 1 - (400 + 160 + 20) / 760]
    assert [option.gain for option in advice.options] == pytest.approx(expected)
    assert [option.changes_convergence for option in advice.options] == [False, True, True]
    assert "so they come last" in run("advise", table).stdout


def test_a_slow_pipeline_link_can_be_repaired_or_absorbed(tmp_path):
    fault = "network:dimension=pipeline,ranks=2+4,size=100"
    layout = Layout(pipeline=4, microbatches=12, layers=1)
    truth = laggard.synth(tmp_path / "t", ranks=8, steps=8, layout=layout, faults=[fault])
    assert set(mitigations(laggard.advise(truth.path))) == {"repair_network", "adapt_warmup"}


@pytest.mark.parametrize("seed", range(10))
def test_the_split_leaves_the_lightest_possible_heaviest_stage(seed):
    fixed = np.random.default_rng(seed).uniform(0, 4, 3)
    splits = [s for s in itertools.product(range(1, 9), repeat=3) if sum(s) == 10]
    split = _whole_layers(fixed, 1.0, 10)
    assert split.sum() == 10
    assert (fixed + split).max() == min((fixed + s).max() for s in splits)


def test_packing_evens_squared_lengths_within_each_step():
    packing = pack(np.array([5, 4, 3, 1, 1, 1, 2, 2]), 2, 1, 4)
    assert packing.plan["step"].to_list() == [0, 0, 0, 0, 1, 1, 1, 1]
    loads = packing.plan.group_by("step", "replica").agg((pl.col("length") ** 2).sum())
    assert sorted(loads["length"]) == [5, 5, 25, 26]
    assert packing.excess_before == pytest.approx((41 + 8) / 30.5 - 1)


@pytest.mark.parametrize(
    "content",
    [
        b"5\n70\n",
        b"\xef\xbb\xbfLength\r\n5\r\n\r\n70",
        b"id;tokens\na;5\nb;70\n",
        "5\n70\n".encode("utf-16"),
    ],
)
def test_lengths_are_read_as_people_save_them(tmp_path, content):
    (tmp_path / "lengths").write_bytes(content)
    assert read_lengths(tmp_path / "lengths").tolist() == [5, 70]


@pytest.mark.parametrize(
    "content", ["5\n-3\n", "5\nlong\n", "", "5\n2.5\n", "id,length\na,\nb,5\n", "1\n2\n3\n6\n"]
)
def test_a_bad_length_is_refused(tmp_path, content):
    (tmp_path / "lengths.txt").write_text(content)
    with pytest.raises(laggard.InputError, match=r"lengths\.txt"):
        read_lengths(tmp_path / "lengths.txt")


def test_on_st_layers_move_off_the_last_stage(samples):
    best = laggard.advise(samples / "osdi25-whatif" / "ST", layers=36).options[0]
    assert (best.mitigation, sum(best.split)) == ("rebalance_stages", 36)
    assert best.split[3] < 9 < min(best.split[:3])
    assert 0.08 < best.gain < 0.16


def test_on_ar_the_worker_at_rank_0_is_replaced(samples):
    advice = laggard.advise(samples / "osdi25-whatif" / "AR")
    assert mitigations(advice) == ["replace_node", "nonuniform_tensor_parallelism"]
    assert (advice.options[0].ranks, advice.options[0].gain) == ([0], pytest.approx(0.5, abs=0.02))


def test_on_se_sequences_are_packed_and_stages_rebalanced(samples, tmp_path):
    lengths = np.random.default_rng(0).integers(100, 8000, 4096)
    (tmp_path / "lengths.txt").write_text("\n".join(map(str, lengths)))
    files = ("--lengths", tmp_path / "lengths.txt", "--plan", tmp_path / "plan.csv")

    advice = run("advise", samples / "osdi25-whatif" / "SE", *files, "--format", "json").json()

    assert advice["combined"] == ["pack_sequences", "rebalance_stages"]
    assert advice["combined_gain"] > advice["options"][0]["gain"] > 0.2
    plan = pl.read_csv(tmp_path / "plan.csv")
    assert plan["length"].to_list() == lengths.tolist()
    assert plan.n_unique(["replica", "microbatch"]) == 32 * 8


def test_another_schedule_is_offered_where_no_layer_can_move(samples):
    advice = laggard.advise(samples / "osdi25-whatif" / "ST", layers=4)
    assert mitigations(advice) == ["zero_bubble_schedule", "interleaved_schedule"]


@pytest.mark.parametrize(("slow", "ended"), [(slice(60, 100), None), (slice(20, 60), 59)])
def test_a_gain_is_also_given_for_the_steps_that_had_the_cause(tmp_path, slow, ended):
    work = np.full((100, 8), 100.0)
    work[slow, 3] = 150
    table = barrier_table(tmp_path / "t.parquet", compute=work)

    [option] = laggard.advise(table).options

    assert option.gain == pytest.approx(40 * 50 / (60 * 110 + 40 * 160))
    assert option.gain_while_present == pytest.approx(50 / 160)
    assert option.ended_at_step == ended
    assert ("only if it returns" in run("advise", table).stdout) == (ended is not None)


def test_a_split_must_fit_the_job_whatever_was_found(tmp_path):
    table = barrier_table(tmp_path / "t.parquet", compute=noisy_work(50, 8))
    with pytest.raises(laggard.UsageError, match="has 1 stage, and the split 2"):
        laggard.advise(table, split=[4, 4])


def test_shares_of_the_layers_add_up():
    assert _percentages(np.array([28.7, 28.6, 28.55, 14.15])).tolist() == [29, 29, 28, 14]


def test_a_repair_follows_what_telemetry_told_the_diagnosis(tmp_path):
    work = np.full((50, 8), 100.0)
    work[:, 3] = 150
    job = resolve(barrier_table(tmp_path / "t.parquet", compute=work))
    plain = laggard.diagnose(job)
    hot = replace(plain.findings[0], detail="thermal_throttle", action="Check the cooling.")

    advice = advise(job, replace(plain, findings=[hot]), Facts(), 0.03)

    assert advice.summary == advice.options[0].action == "Check the cooling."
