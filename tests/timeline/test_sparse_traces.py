"""Traces that lack launches, sizes, communicators or ranks, or that repeat what should not."""

import json

import numpy as np
import pytest

import laggard
from laggard.errors import InputError
from support.chrome_events import label
from support.lockstep import noisy_work, write_lockstep
from support.scripted_job import write_scripted

WORLD = (0, 1, 2, 3)
# Rank 2 takes 150 ms where its peers take 100, before a transfer of 2.
ONE_SLOW = [[100, 100, 150, 100]] * 8
ITS_COST = 50 / 152


def assert_only(diagnosis, cause, ranks, cost):
    assert [(found.cause, found.ranks) for found in diagnosis.findings] == [(cause, ranks)]
    assert diagnosis.findings[0].lost_fraction == pytest.approx(cost, abs=0.01)


def edit_events(path, change):
    content = json.loads(path.read_text())
    change(content["traceEvents"])
    path.write_text(json.dumps(content))


def test_correlation_ids_that_repeat_in_every_step(tmp_path):
    def repeat(events):
        for event in events:
            if "correlation" in event.get("args", {}):
                event["args"]["correlation"] %= 10

    folder = write_lockstep(tmp_path / "t", ONE_SLOW)
    for path in folder.iterdir():
        edit_events(path, repeat)

    assert_only(laggard.diagnose(folder), "slow_worker", [2], ITS_COST)


def test_a_restart_inside_one_file_keeps_the_last_run_of_each_step(tmp_path):
    folder = write_lockstep(tmp_path / "t", ONE_SLOW)
    again = write_lockstep(tmp_path / "again", ONE_SLOW, first_step=5, start_us=60e6)
    for path in folder.iterdir():
        later = json.loads((again / path.name).read_text())["traceEvents"]
        edit_events(path, lambda events, later=later: events.extend(later))

    diagnosis = laggard.diagnose(folder)

    assert (diagnosis.steps, diagnosis.step_s) == (13, pytest.approx(0.152))
    assert_only(diagnosis, "slow_worker", [2], ITS_COST)
    assert any("left out 3 steps" in warning for warning in diagnosis.coverage.warnings)


def test_two_jobs_that_begin_alike_are_no_copies(tmp_path):
    write_lockstep(tmp_path / "t", [[100] * 4] * 8)
    write_lockstep(tmp_path / "t", [[100] * 4] * 6 + ONE_SLOW[:2], name="other-{rank}.json")

    with pytest.raises(InputError, match="two jobs"):
        laggard.diagnose(tmp_path / "t")


def test_a_kernel_longer_than_the_recording_changes_no_cost(tmp_path):
    def stretch(events):
        [e for e in events if e["name"] == "forward_gemm"][3]["dur"] = 60_000_000

    folder = write_lockstep(tmp_path / "t", ONE_SLOW)
    edit_events(folder / "rank-1.json", stretch)

    assert_only(laggard.diagnose(folder), "slow_worker", [2], ITS_COST)


def test_a_recording_that_starts_late_holds_no_replay_back(tmp_path):
    folder = write_lockstep(
        tmp_path / "t", ONE_SLOW, keep=lambda rank, step, event: rank != 1 or step >= 4
    )

    assert_only(laggard.diagnose(folder), "slow_worker", [2], ITS_COST)


def test_a_trace_that_ends_in_a_timeout_is_not_healthy(tmp_path):
    work = noisy_work(8, 4)
    work[-1, 2] = 60_000
    folder = write_lockstep(
        tmp_path / "t", work, keep=lambda rank, step, event: rank != 2 or step < 7
    )

    diagnosis = laggard.diagnose(folder)

    assert diagnosis.verdict == "inconclusive"
    assert any("hung" in w and "rank 2 did not" in w for w in diagnosis.coverage.warnings)


def test_loader_spans_tell_steps_from_identical_layers(tmp_path):
    def mark_loading_only(events):
        steps = [event for event in events if "ProfilerStep" in event["name"]]
        events[:] = [event for event in events if event not in steps]
        events += [label("data_loading", step["ts"], 900) for step in steps]

    layers = [("run", "gemm", 10), ("AllReduce", WORLD, 1, True)] * 3
    folder = write_scripted(tmp_path / "t", lambda rank, step: [("idle", 1), *layers], 4)
    for path in folder.iterdir():
        edit_events(path, mark_loading_only)

    assert laggard.diagnose(folder).steps == 8


def test_overlapped_buckets_are_priced_without_launches(tmp_path):
    def script(rank, step):
        for bucket in range(4):
            yield "run", "gemm", 30 if rank == 2 else 15
            yield "AllReduce", WORLD, 8, bucket == 3

    diagnosis = laggard.diagnose(write_scripted(tmp_path / "t", script, 4))

    assert_only(diagnosis, "slow_worker", [2], 60 / 128)


def test_collectives_of_unknown_and_unequal_size_are_no_slowdown(tmp_path):
    def script(rank, step):
        for transfer in (1, 1, 40):
            yield from (("run", "gemm", 20), ("AllReduce", WORLD, transfer, True))

    diagnosis = laggard.diagnose(write_scripted(tmp_path / "t", script, 4))

    assert (diagnosis.verdict, diagnosis.slowdown) == ("healthy", pytest.approx(1, abs=0.01))


def test_passes_that_vary_together_need_no_collective_between_them(tmp_path):
    lengths = np.random.default_rng(0).uniform(60, 150, (30, 4))

    diagnosis = laggard.diagnose(write_lockstep(tmp_path / "t", lengths))

    assert [found.cause for found in diagnosis.findings] == ["sequence_imbalance"]


def tensor_pairs(rank, step):
    """Ranks 2 and 3 share their layers, and rank 2 stalls for 40 ms."""
    pair = (rank - rank % 2, rank - rank % 2 + 1)
    yield from (("run", "gemm", 20), ("idle", 40 * (rank == 2)))
    yield from [("run", "gemm", 10), ("AllReduce", pair, 1, True)] * 3
    yield "AllReduce", (rank % 2, rank % 2 + 2), 7, True


def test_a_culprit_is_named_though_its_tensor_partner_is_missing(tmp_path):
    folder = write_scripted(tmp_path / "t", tensor_pairs, 4, named=True, without=[3])

    assert_only(laggard.diagnose(folder), "host_stall", [2], 0.4)


def test_a_late_tensor_group_is_no_clock_offset(tmp_path):
    diagnosis = laggard.diagnose(write_scripted(tmp_path / "t", tensor_pairs, 4))

    assert_only(diagnosis, "host_stall", [2], 0.4)
    assert laggard.Lake().job(diagnosis.job).read("ranks")["clock_offset_ns"].to_list() == [0] * 4


def test_two_stages_with_fused_exchanges_are_recovered_and_paired(tmp_path):
    noise = np.random.default_rng(0).normal(1, 0.02, (8, 4, 2))

    def script(rank, step):
        stage, pipeline = rank // 2, (rank % 2, rank % 2 + 2)
        for turn in range(2):
            yield "run", "gemm", (20 + 10 * stage) * noise[step, rank, turn]
            yield "SendRecv", pipeline, 0.3, True
        yield "run", "gemm", 40 * (1 + stage) * noise[step, rank, 0]
        yield "AllReduce", (2 * stage, 2 * stage + 1), 5, True

    job = laggard.Lake().job(laggard.ingest(write_scripted(tmp_path / "t", script, 4, steps=8)).job)

    assert job.read("ranks")["stage"].to_list() == [0, 0, 1, 1]
    pairs = job.sql(
        "SELECT DISTINCT list(rank ORDER BY rank) FROM collectives WHERE op = 'send_recv' "
        "GROUP BY comm, seq"
    )
    assert sorted(pairs.to_series().to_list()) == [[0, 2], [1, 3]]


@pytest.mark.parametrize("ahead", [-50, 100])
def test_a_rank_that_counts_steps_from_elsewhere_is_renumbered(tmp_path, ahead):
    folder = write_lockstep(
        tmp_path / "t",
        ONE_SLOW,
        first_step=50,
        number=lambda rank, step: step + ahead * (rank == 2),
    )

    diagnosis = laggard.diagnose(folder)

    assert (diagnosis.steps, diagnosis.findings[0].first_step) == (8, 50)
    assert_only(diagnosis, "slow_worker", [2], ITS_COST)


def test_a_clock_that_is_whole_steps_ahead_renumbers_nothing(tmp_path):
    folder = write_lockstep(
        tmp_path / "t",
        ONE_SLOW,
        clock=lambda rank, us: us + 304_000 * (rank == 2),
        keep=lambda rank, step, event: rank != 1 or step > 0,
    )

    diagnosis = laggard.diagnose(folder)

    assert (diagnosis.steps, diagnosis.findings[0].first_step) == (8, 0)
