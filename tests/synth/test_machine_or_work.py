"""Slow machines and extra work differ in which operators they slow."""

from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from laggard.api.synth import Layout, Recording, synth
from support.synthetic import QUIET, compute_us, load, spans

KINDS = ("xmma_gemm", "flash", "layer_norm", "Gelu", "Memcpy")


def traced(folder, fault, *, steps=2, **layout):
    layout = Layout(detailed=True, layers=1, **layout)
    truth = synth(folder / "job", ranks=4, steps=steps, layout=layout, faults=[fault], noise=QUIET)
    return truth.faults[0], load(truth)


def compute_times(folder, fault, steps):
    recording, layout = Recording(kind="csv"), Layout(detailed=True)
    options = {"ranks": 4, "steps": steps, "layout": layout, "noise": QUIET}
    truth = synth(folder / "job", faults=[fault], recording=recording, **options)
    frame = pl.read_csv(Path(truth.path) / "steps.csv")
    assert frame["tokens"].n_unique() == 1
    return truth.faults[0], frame["compute_time"].to_numpy().reshape(steps, 4)


def device_us(trace, name):
    return sum(event["dur"] for event in spans(trace, name=name) if "stream" in event["args"])


def shapes(trace):
    return [event["args"].get("Input Dims") for event in spans(trace, "cpu_op")]


@pytest.mark.parametrize(
    ("cause", "finding_cause", "ratios"),
    [
        ("slow_worker:", "slow_worker", [2, 2, 2, 2, 1]),
        ("throttling:", "slow_worker", [2, 1.9, 1.25, 1.25, 1]),
        ("slow_memory:", "slow_worker", [1.3, 1.4, 2, 2, 1]),
        ("slow_copies:", "slow_worker", [1, 1, 1, 1, 2]),
        ("mixed_hardware:", "mixed_hardware", [1.7, 1.85, 2, 2, 1]),
        ("long_documents:marked=false,", "extra_work", [1, 2, 1, 1, 1]),
    ],
)
def test_each_fault_slows_its_own_operators_on_equal_shapes(tmp_path, cause, finding_cause, ratios):
    fault, traces = traced(tmp_path, f"{cause}ranks=2,size=1")
    found = [device_us(traces[2], name) / device_us(traces[0], name) for name in KINDS]
    assert found == pytest.approx(ratios, rel=1e-4)
    assert shapes(traces[2]) == shapes(traces[0])
    assert (fault.ranks, fault.finding_cause) == ([2], finding_cause)
    models = {trace["deviceProperties"][0]["name"] for trace in traces.values()}
    assert len(models) == 1 + (finding_cause == "mixed_hardware")


def test_a_detailed_layer_takes_as_long_as_a_plain_one(tmp_path):
    plain, detailed = (
        load(synth(tmp_path / str(flag), steps=1, layout=Layout(detailed=flag), noise=QUIET))[0]
        for flag in (False, True)
    )
    assert compute_us(detailed) == pytest.approx(compute_us(plain))
    kernels = {(event["name"], *event["args"]["grid"]) for event in spans(detailed, "kernel")}
    assert len(kernels) == 14


def test_long_documents_reach_a_whole_replica_and_show_in_shapes(tmp_path):
    fault, traces = traced(tmp_path, "long_documents:ranks=2,size=1", tensor=2)
    attention = [spans(traces[rank], "cpu_op", "_flash_attention_forward")[0] for rank in range(4)]
    assert [event["args"]["Input Dims"][2] for event in attention] == [[32], [32], [16], [16]]
    assert fault.ranks == [2, 3]


def test_evaluation_adds_forward_kernels_on_its_steps(tmp_path):
    fault, traces = traced(tmp_path, "evaluation:ranks=0,every=3,size=0.5", steps=6)
    counts = [Counter(event["name"] for event in spans(traces[r], "kernel")) for r in (0, 1)]
    assert (counts[0] - counts[1]).total() == 2 * 6
    assert compute_us(traces[0]) - compute_us(traces[1]) == pytest.approx(2 * 100_000)
    assert (fault.first_step, fault.last_step) == (1, 4)


def test_a_loss_layer_moves_work_to_the_last_stage(tmp_path):
    fault, traces = traced(tmp_path, "loss_layer:size=0.5", steps=1, pipeline=2)
    assert [compute_us(traces[rank]) - 8000 for rank in (0, 3)] == pytest.approx([160e3, 240e3])
    assert device_us(traces[3], "flash") == pytest.approx(device_us(traces[0], "flash"))
    assert (fault.stage, fault.finding_cause) == (1, "stage_imbalance")


def test_ranks_take_turns(tmp_path):
    fault, compute = compute_times(tmp_path, "taking_turns:every=3,size=1", 12)
    turns = compute.argmax(axis=1).reshape(4, 3)
    assert (turns == turns[:, :1]).all()
    assert sorted(turns[:, 0]) == fault.involved_ranks == [0, 1, 2, 3]
    assert fault.ranks == []


def test_packed_sequences_move_attention_between_ranks(tmp_path):
    _, compute = compute_times(tmp_path, "packed_sequences", 30)
    assert compute.mean(axis=1) == pytest.approx(0.21, rel=1e-4)
    assert len(set(compute.argmax(axis=1))) == 4


def test_throttling_comes_and_goes_at_irregular_steps(tmp_path):
    _, compute = compute_times(tmp_path, "throttling:ranks=1,every=10", 200)
    slow = compute[:, 1] > 1.1 * compute[:, 0]
    assert 0.35 < slow.mean() < 0.65
    assert len(set(np.diff(np.flatnonzero(np.diff(slow))))) > 5


def test_a_degrading_gpu_slows_steadily(tmp_path):
    _, compute = compute_times(tmp_path, "degrading:ranks=1,size=1", 10)
    assert compute[:, 1] - compute[:, 0] == pytest.approx(0.0208 * np.arange(1, 11), rel=1e-3)
