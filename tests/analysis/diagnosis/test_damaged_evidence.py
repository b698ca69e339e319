"""Input that could make an innocent rank look late, or a late one look fine."""

import json

import numpy as np
import polars as pl
import pytest

import laggard
from laggard import Layout, Recording
from support.barrier_tables import barrier_table, diagnose_table, summary
from support.lockstep import noisy_work, write_lockstep


@pytest.fixture
def work():
    return noisy_work(12, 4)


@pytest.mark.parametrize("pace", [1.05, 1.3])
def test_a_slower_run_is_not_taken_for_a_drifting_clock(tmp_path, work, pace):
    def clock(rank, us):
        return us * pace + 7.2e9 if rank >= 2 else us

    with pytest.raises(laggard.InputError, match="two jobs"):
        laggard.diagnose(write_lockstep(tmp_path / "t", work, clock=clock))


@pytest.mark.parametrize("lost", ["nccl", "gemm|nccl"])
@pytest.mark.parametrize("slow", [False, True])
def test_a_rank_whose_kernels_stop_being_recorded_is_not_blamed(tmp_path, work, lost, slow):
    def keep(rank, step, event):
        return rank != 1 or step < 6 or not any(word in event["name"] for word in lost.split("|"))

    work[:, 3] *= 1.4 if slow else 1
    diagnosis = laggard.diagnose(write_lockstep(tmp_path / "t", work, keep=keep))

    assert summary(diagnosis) == [("slow_worker", [3])] * slow
    assert "lost in 6 steps of rank 1" in " ".join(diagnosis.coverage.warnings)


@pytest.mark.parametrize("harm", ["lost collective", "late start"])
def test_a_poorly_recorded_step_costs_what_the_others_do(tmp_path, harm):
    def keep(rank, step, event):
        if harm == "late start":
            return (rank, step) != (3, 0)
        return (rank, step) != (1, 1) or "nccl" not in event["name"]

    work = noisy_work(4, 4) * [1, 1, 1, 1.4]
    [finding] = laggard.diagnose(write_lockstep(tmp_path / "t", work, keep=keep)).findings
    assert finding.lost_fraction == pytest.approx(39.5 / 142, rel=0.06)


@pytest.mark.parametrize(("kept", "expected"), [(0.05, []), (0.3, [("slow_worker", [3])])])
def test_a_culprit_whose_file_is_cut_is_never_cleared(tmp_path, work, kept, expected):
    path = write_lockstep(tmp_path / "t", work * [1, 1, 1, 1.4]) / "rank-3.json"
    path.write_text(path.read_text()[: int(kept * path.stat().st_size)])

    diagnosis = laggard.diagnose(path.parent)

    assert summary(diagnosis) == expected
    assert diagnosis.verdict == ("straggling" if expected else "inconclusive")


@pytest.mark.parametrize("seed", range(3))
def test_a_victim_cut_with_its_events_in_any_order_changes_no_verdict(tmp_path, work, seed):
    path = write_lockstep(tmp_path / "t", work * [1, 1, 1, 1.4]) / "rank-1.json"
    trace = json.loads(path.read_text())
    np.random.default_rng(seed).shuffle(trace["traceEvents"])
    path.write_text(json.dumps(trace)[: path.stat().st_size // 2])
    assert summary(laggard.diagnose(path.parent)) == [("slow_worker", [3])]


def test_rows_that_stop_as_their_rank_turns_slow_leave_the_question_open(tmp_path):
    work = noisy_work(100, 8)
    work[50:, 3] *= 1.4
    path = barrier_table(tmp_path / "t.parquet", compute=work)
    pl.read_parquet(path).filter((pl.col("rank") != 3) | (pl.col("step") < 50)).write_parquet(path)

    diagnosis = laggard.diagnose(path)

    assert diagnosis.verdict == "inconclusive"
    assert "record of rank 3" in diagnosis.coverage.warnings[-1]


def test_a_job_in_which_most_ranks_are_slow_is_not_healthy(tmp_path):
    diagnosis = diagnose_table(tmp_path, compute=noisy_work(50, 4) * [1.4, 1.4, 1.4, 1])
    assert (diagnosis.verdict, diagnosis.findings) == ("inconclusive", [])


def test_one_slow_first_step_is_no_finding(tmp_path, work):
    work[0, 2] *= 4
    assert laggard.diagnose(write_lockstep(tmp_path / "t", work)).verdict == "healthy"


def test_a_rank_that_is_slow_in_every_other_step_is_named(tmp_path):
    work = noisy_work(20, 4)
    work[1::2, 1] *= 1.6
    assert summary(laggard.diagnose(write_lockstep(tmp_path / "t", work))) == [("slow_worker", [1])]


def test_without_markers_a_rank_that_turns_slow_is_dated(tmp_path, work):
    work[7:, 3] *= 1.4
    folder = write_lockstep(tmp_path / "t", work, keep=lambda r, s, e: "Profiler" not in e["name"])
    [finding] = laggard.diagnose(folder).findings
    assert (finding.ranks, finding.first_step) == ([3], 7)


@pytest.mark.parametrize(
    "slow_steps", [np.r_[2:60], np.r_[5:15, 40:50], np.r_[3, 11, 16, 30, 34, 47, 55]]
)
def test_every_slow_transfer_is_priced(tmp_path, slow_steps):
    transfer = np.full(60, 10.0)
    transfer[slow_steps] = 60
    diagnosis = diagnose_table(tmp_path, compute=noisy_work(60, 4), transfer_ms=transfer)

    [finding] = diagnosis.findings
    lost = 50 * len(slow_steps) / (60 * 101 + transfer.sum())
    assert (finding.cause, finding.lost_fraction) == ("network", pytest.approx(lost, rel=0.03))
    assert diagnosis.slowdown >= 0.99 / (1 - lost)


def test_a_busy_expert_is_no_slow_worker_when_experts_span_the_data_group(tmp_path):
    truth = laggard.synth(
        tmp_path / "t",
        ranks=4,
        steps=10,
        layout=Layout(expert=4, layers=2),
        faults=["busy_expert:ranks=2,size=1"],
        recording=Recording(shapes=False, group_metadata=False),
    )
    assert summary(laggard.diagnose(truth.path)) == [("extra_work", [2])]
