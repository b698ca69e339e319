"""A machine is blamed only when it is the best explanation, and the answer says how sure it is."""

import json

import numpy as np
import pytest

import laggard
from support.barrier_tables import diagnose_table, summary
from support.chrome_events import label, span
from support.lockstep import EPOCH_US, noisy_work

# Milliseconds in a step of a sound rank.
OPERATORS = {
    "gemm_forward": 20,
    "gemm_backward": 40,
    "flash_attention": 25,
    "mlp_fused": 8,
    "elementwise_add": 5,
    "multi_tensor_adam": 2,
}
ARITHMETIC = ["gemm_forward", "gemm_backward", "flash_attention", "mlp_fused"]


def diagnose_operators(
    folder, factor, *, ranks=8, steps=10, shapes=True, model=lambda rank: "H100"
):
    """One all-reduce a step. `factor(rank, step, name)` stretches an operator."""
    random = np.random.default_rng(0)
    speed = 1 + 0.008 * random.normal(size=ranks)
    places = np.ndindex(steps, ranks)
    stretch = [[factor(rank, step, name) for name in OPERATORS] for step, rank in places]
    us = np.reshape(stretch, (steps, ranks, -1)) * list(OPERATORS.values()) * speed[:, None] * 1000
    us = np.round(us * random.normal(1, 0.005, us.shape)) + 10
    starts = EPOCH_US + np.append(0, np.cumsum(us.sum(axis=2).max(axis=1) + 5000)).astype(int)
    for rank in range(ranks):
        events = []
        for step in range(steps):
            began, ended = int(starts[step]), int(starts[step + 1])
            events.append(label(f"ProfilerStep#{step}", began, ended - began))
            cuts = [began, *(began + np.cumsum(us[step, rank]).astype(int)).tolist(), ended]
            for place, name in enumerate([*OPERATORS, "ncclDevKernel_AllReduce_Sum_f32_RING_LL"]):
                link = {"correlation": 10 * step + place, "External id": 10 * step + place + 1}
                host, stream = began + 4 * place, 20 if "nccl" in name else 7
                if shapes and stream == 7:
                    dims = link | {"Input Dims": [[8192, 4096]]}
                    events.append(span(f"aten::{name}", host, 3, "cpu_op", args=dims))
                events.append(span("cudaLaunchKernel", host + 1, 1, "cuda_runtime", args=link))
                length, args = cuts[place + 1] - cuts[place], link | {"device": 0, "stream": stream}
                events.append(span(name, cuts[place], length, "kernel", stream, 0, args))
        content = {
            "distributedInfo": {"backend": "nccl", "rank": rank, "world_size": ranks},
            "deviceProperties": [{"id": 0, "name": model(rank)}],
            "host_name": f"node{rank // 2}",
            "traceEvents": events,
        }
        (folder / f"rank-{rank}.json").write_text(json.dumps(content))
    return laggard.diagnose(folder)


def slower(by, ranks, names=OPERATORS, steps=range(1000)):
    return lambda rank, step, name: by if rank in ranks and name in names and step in steps else 1


def sureness(diagnosis):
    return [(found.cause, found.ranks, found.confidence) for found in diagnosis.findings]


@pytest.mark.parametrize("names", [OPERATORS, ARITHMETIC], ids=["all", "clock-bound"])
def test_a_gpu_that_slows_most_operators_is_drained(tmp_path, names):
    [found] = diagnose_operators(tmp_path, slower(1.3, [5], names)).findings
    assert (found.cause, found.hosts, found.confidence) == ("slow_worker", ["node2"], "confirmed")
    assert found.action.startswith("Drain node2")
    assert found.operators[0].name == "gemm_backward"
    assert found.operators[0].ratio == pytest.approx(1.3, abs=0.03)
    assert found.operators[0].extra_ns == pytest.approx(12e6, rel=0.1)
    extra = 0.3 * sum(OPERATORS[name] for name in names)
    low, high = found.lost_fraction_range
    assert low < extra / (106 + extra) < high


@pytest.mark.parametrize("shapes", [True, False])
@pytest.mark.parametrize(
    ("names", "by"),
    [
        (["flash_attention"], 1.5),
        (["flash_attention"], 8),
        (["mlp_fused"], 4),
        (["gemm_forward", "gemm_backward"], 1.5),
    ],
)
def test_a_few_slower_operators_are_more_work(tmp_path, names, by, shapes):
    [found] = diagnose_operators(tmp_path, slower(by, [3], names), shapes=shapes).findings
    assert (found.cause, found.ranks) == ("extra_work", [3])
    assert {operator.name for operator in found.operators} == set(names)
    assert "drain" not in found.action.lower()


def test_more_work_on_a_gpu_at_the_slow_end_of_normal_is_still_work(tmp_path):
    def factor(rank, step, name):
        return (1.02 * (3 if name == "mlp_fused" else 1)) if rank == 3 else 1

    assert summary(diagnose_operators(tmp_path, factor)) == [("extra_work", [3])]


def test_each_suspect_is_judged_by_itself(tmp_path):
    slow, busy = slower(1.25, [1]), slower(2, [6], ["flash_attention"])
    diagnosis = diagnose_operators(tmp_path, lambda *place: slow(*place) * busy(*place))
    assert sorted(summary(diagnosis)) == [("extra_work", [6]), ("slow_worker", [1])]
    assert any("hides it" in line for found in diagnosis.findings for line in found.evidence)


def test_what_hides_a_slow_gpu_is_reported_with_it(tmp_path):
    lengths = 1 + 0.4 * np.random.default_rng(1).random((8, 12))

    def factor(rank, step, name):
        return (1.07 if rank == 3 else 1) * (lengths[rank, step] if "attention" in name else 1)

    diagnosis = diagnose_operators(tmp_path, factor, steps=12, shapes=False)

    assert summary(diagnosis) == [("slow_worker", [3]), ("sequence_imbalance", [])]
    stretch = [[factor(rank, step, name) for name in OPERATORS] for rank, step in np.ndindex(8, 12)]
    work = np.dot(stretch, list(OPERATORS.values())).reshape(8, 12)
    repaired = np.delete(work, 3, axis=0).mean(axis=0)
    saved = 1 - (repaired + 5).sum() / (work.max(axis=0) + 5).sum()
    assert diagnosis.lost_fraction == pytest.approx(saved, rel=0.15)


@pytest.mark.parametrize("since", [0, 5])
def test_most_ranks_can_be_slow(tmp_path, since):
    [found] = diagnose_operators(
        tmp_path, slower(1.25, range(2, 8), steps=range(since, 10))
    ).findings
    assert (found.cause, found.ranks, found.first_step) == ("slow_worker", [*range(2, 8)], since)


def test_a_slow_gpu_shows_through_uneven_sequences(tmp_path):
    attention = np.random.default_rng(1).lognormal(0, 0.5, (8, 10))

    def factor(rank, step, name):
        return (attention[rank, step] if "attention" in name else 1) * (1.2 if rank == 4 else 1)

    found = dict(summary(diagnose_operators(tmp_path, factor)))
    assert found == {"slow_worker": [4], "sequence_imbalance": []}


def test_another_model_of_gpu_is_no_fault_but_may_have_one(tmp_path):
    def factor(rank, step, name):
        return (1.2 if rank >= 4 else 1) * (1.3 if rank == 6 else 1)

    diagnosis = diagnose_operators(tmp_path, factor, model=lambda r: "H100" if r >= 4 else "H200")
    assert sorted(summary(diagnosis)) == [("mixed_hardware", [4, 5, 6, 7]), ("slow_worker", [6])]


@pytest.mark.parametrize("steps", [1, 2])
def test_a_short_profile_names_a_slow_gpu_and_says_how_to_confirm_it(tmp_path, steps):
    diagnosis = diagnose_operators(tmp_path, slower(1.3, [2]), steps=steps)
    assert sureness(diagnosis) == [("slow_worker", [2], "likely")]
    assert "drain" not in diagnosis.findings[0].action.lower()


def test_a_short_sound_profile_clears_nobody_but_shows_where_the_time_went(tmp_path):
    diagnosis = diagnose_operators(tmp_path, slower(1, []), steps=1)
    assert (diagnosis.verdict, diagnosis.suspects) == ("inconclusive", [])
    assert diagnosis.time_shares["compute"] == pytest.approx(100 / 106, abs=0.02)


def test_without_operators_a_slow_worker_is_only_likely(tmp_path):
    diagnosis = diagnose_table(
        tmp_path, compute=noisy_work(100, 8) * (1 + 0.3 * (np.arange(8) == 2))
    )
    assert sureness(diagnosis) == [("slow_worker", [2], "likely")]
    assert "drain" not in diagnosis.findings[0].action.lower()


def test_a_slow_worker_shows_through_uneven_tokens(tmp_path):
    tokens = np.random.default_rng(2).integers(2000, 6000, (60, 16))
    work = noisy_work(60, 16) * tokens / 4000
    work[:, 9] *= 1.4
    found = dict(summary(diagnose_table(tmp_path, compute=work, extra={"tokens": tokens})))
    assert found == {"slow_worker": [9], "sequence_imbalance": []}


@pytest.mark.parametrize(("interval", "length"), [(10, 1), (50, 1), (80, 1), (60, 8)])
def test_what_keeps_an_exact_beat_is_no_broken_machine(tmp_path, interval, length):
    work = noisy_work(250, 8)
    work[(np.arange(250) + length) % interval < length, 0] += 20 * interval / length
    [found] = diagnose_table(tmp_path, compute=work).findings
    assert (found.cause, found.ranks, found.pattern) == ("extra_work", [0], "periodic")
    assert f"every {interval} steps" in found.action


@pytest.mark.parametrize(("ranks", "at_once", "length"), [(8, 1, 25), (32, 4, 40), (256, 2, 30)])
def test_what_ranks_take_turns_at_is_no_broken_machine(tmp_path, ranks, at_once, length):
    work, order = noisy_work(320, ranks, noise=0.02), np.random.default_rng(0).permutation(ranks)
    for turn, first in enumerate(range(0, 320, length)):
        work[first : first + length, np.roll(order, -turn * at_once)[:at_once]] *= 1.3
    [found] = diagnose_table(tmp_path, compute=work).findings
    assert (found.cause, found.ranks, found.pattern) == ("sequence_imbalance", [], "rotating")


def test_a_slow_machine_is_named_among_ranks_that_take_turns(tmp_path):
    work = noisy_work(320, 16)
    for turn in range(8):
        work[40 * turn : 40 * turn + 40, turn] *= 1.25
    work[:, 12] *= 1.5
    assert summary(diagnose_table(tmp_path, compute=work)) == [("slow_worker", [12])]


def test_gpus_of_one_host_that_throttle_in_turn_are_that_host(tmp_path):
    work = noisy_work(320, 32)
    for turn in range(8):
        work[40 * turn : 40 * turn + 40, 8 + turn] *= 1.3
    hosts = np.array([f"node{rank // 8}" for rank in range(32)])
    [found] = diagnose_table(tmp_path, compute=work, extra={"host": hosts}).findings
    assert (found.cause, found.hosts) == ("slow_worker", ["node1"])


def test_one_rank_with_less_to_do_blames_nobody(tmp_path):
    work = noisy_work(100, 16)
    work[:, 15] *= 0.6
    assert diagnose_table(tmp_path, compute=work).verdict == "healthy"


def test_an_undeclared_heavy_stage_asks_for_stages(tmp_path):
    work = noisy_work(50, 16) * (1 + 0.15 * (np.arange(16) >= 12))
    [found] = diagnose_table(tmp_path, compute=work, transfer_ms=65).findings
    assert (found.cause, found.confidence) == ("unknown", "likely")
    assert "stage column" in found.action


def test_a_gpu_within_the_spread_of_sound_ones_is_not_blamed_for_its_long_documents(tmp_path):
    def factor(rank, step, name):
        return (1.035 * (1.4 if "attention" in name else 1)) if rank == 3 else 1

    assert summary(diagnose_operators(tmp_path, factor)) == [("extra_work", [3])]


@pytest.mark.parametrize(("by", "steps"), [(1.045, range(10)), (1.5, range(3))])
def test_a_slight_or_opening_slowness_drains_nothing(tmp_path, by, steps):
    diagnosis = diagnose_operators(tmp_path, slower(by, [5], steps=steps))
    assert all(found.confidence == "likely" for found in diagnosis.findings)


def test_one_sound_gpu_shows_that_all_others_are_slow(tmp_path):
    diagnosis = diagnose_operators(tmp_path, slower(1.25, range(1, 8)))
    assert sureness(diagnosis) == [("slow_worker", [*range(1, 8)], "likely")]


def test_in_a_table_a_few_fast_ranks_leave_the_question_open(tmp_path):
    diagnosis = diagnose_table(
        tmp_path, compute=noisy_work(50, 16) * (1.25 - 0.25 * (np.arange(16) < 2))
    )
    assert (diagnosis.verdict, diagnosis.suspects[0].ranks) == ("inconclusive", [*range(2, 16)])


def test_a_later_model_that_trails_an_earlier_one_is_a_slow_worker(tmp_path):
    diagnosis = diagnose_operators(
        tmp_path, slower(1.25, range(4, 8)), model=lambda rank: "H200" if rank >= 4 else "H100"
    )
    assert sureness(diagnosis) == [("slow_worker", [4, 5, 6, 7], "likely")]


def test_quick_evaluation_steps_do_not_make_training_look_slow(tmp_path):
    work = noisy_work(400, 8)
    work[np.arange(400) % 100 >= 90] *= 0.35
    assert diagnose_table(tmp_path, compute=work).verdict == "healthy"


@pytest.mark.parametrize(
    ("tokens", "verdict"), [(None, "inconclusive"), (1, "straggling"), (1.5, "healthy")]
)
def test_all_ranks_computing_longer_is_lost_time_only_on_equal_tokens(tmp_path, tokens, verdict):
    later = (np.arange(200) >= 100)[:, None]
    extra = {"tokens": np.where(later, 4000 * tokens, 4000).astype(int)} if tokens else {}
    work = noisy_work(200, 8) * np.where(later, 1.5, 1)
    assert diagnose_table(tmp_path, compute=work, extra=extra).verdict == verdict


def test_rare_long_steps_of_one_rank_name_it_but_not_its_machine(tmp_path):
    work = noisy_work(300, 16)
    work[[99, 219], 0] += 2000
    assert summary(diagnose_table(tmp_path, compute=work)) == [("unknown", [0])]
