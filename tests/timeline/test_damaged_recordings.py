"""A flaw of the recording is repaired, or its steps are unmeasured. It never changes a cost."""

from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import laggard
from laggard import Layout, Recording
from laggard.analysis.aligned import on_one_clock
from support.chrome_events import label, span
from support.lockstep import noisy_work, write_lockstep
from support.trace_edits import (
    marker,
    replayed_cost,
    rewrite,
    set_clock,
    stored,
    unmeasured,
    warnings_of,
)

GLOO = Path(__file__).parents[2] / "data" / "gloo-slow-rank"
# Rank 3 works 140 ms where the others work 100, and the all-reduce takes 2.
WORK = noisy_work(12, 4, noise=0.002) * [1, 1, 1, 1.4]
COST = pytest.approx(40 / 142, rel=0.02)


def cells(ranks, steps):
    return set(product(ranks, steps))


def of_steps(event, steps):
    return event.get("args", {}).get("correlation", -10) // 10 in steps


@pytest.mark.parametrize("ranks", [[1], [3], [0, 1, 2, 3]])
@pytest.mark.parametrize("steps", [range(4), range(5, 8), range(9, 12)])
def test_steps_whose_kernels_are_lost_are_unmeasured(tmp_path, ranks, steps):
    def keep(rank, step, event):
        return rank not in ranks or step not in steps or event["cat"] != "kernel"

    job = stored(write_lockstep(tmp_path / "t", WORK, keep=keep))

    assert unmeasured(job) == cells(ranks, steps)
    assert replayed_cost(job, 3) == COST
    assert f"Kernel records are lost in {len(ranks) * len(steps)} steps" in warnings_of(job)


def test_a_rank_that_lost_every_kernel_is_not_read_as_running_on_its_host(tmp_path):
    def keep(rank, step, event):
        return rank != 1 or event["cat"] != "kernel"

    job = stored(write_lockstep(tmp_path / "t", WORK, keep=keep))

    assert unmeasured(job) == cells([1], range(12))
    assert replayed_cost(job, 3) == COST


@pytest.mark.parametrize("zeroed", [["ts", "dur"], ["dur"], ["ts"]])
def test_kernels_with_zeroed_times_count_as_lost(tmp_path, zeroed):
    def zero(rank, events):
        for event in events:
            if rank == 1 and event["cat"] == "kernel" and of_steps(event, range(6, 12)):
                event |= dict.fromkeys(zeroed, 0)

    job = stored(rewrite(write_lockstep(tmp_path / "t", WORK), zero))

    assert unmeasured(job) == cells([1], range(6, 12))
    assert replayed_cost(job, 3) == COST


def test_a_full_buffer_that_drops_launches_too_is_noticed(tmp_path):
    def keep(rank, step, event):
        return step < 7 or "Step" in event["name"] or (step == 7 and "forward" in event["name"])

    job = stored(write_lockstep(tmp_path / "t", WORK, keep=keep))

    assert unmeasured(job) == cells(range(4), range(7, 12))
    assert replayed_cost(job, 3) == COST


def test_launches_that_start_no_kernel_are_no_loss(tmp_path):
    def add(rank, events):
        def call(name, at, length, correlation):
            return span(name, at, length, "cuda_runtime", args={"correlation": correlation})

        events[:] = [e for e in events if e["name"] != "forward_gemm" or not of_steps(e, [4])]
        begins = marker(events, 4)["ts"]
        events.append(call("cudaStreamBeginCapture", begins - 1, 0.5, 900))
        events.append(call("cudaStreamEndCapture", begins + 0.9, 0.05, 901))
        events.append(call("cudaMemsetAsync", begins + 5, 1, 902))

    job = stored(rewrite(write_lockstep(tmp_path / "t", WORK), add))

    assert (unmeasured(job), job.info.warnings) == (set(), ())


@pytest.mark.parametrize("late", [0, 3])
@pytest.mark.parametrize("steps", [1, 12])
def test_the_wait_for_a_late_profiler_is_taken_out(tmp_path, late, steps):
    work = WORK[:steps].copy()
    work[0, late] += 17_000

    def open_late(rank, events):
        if rank == late:
            first, forward, backward = (e for e in events[:6] if "Launch" not in e["name"])
            begins, third = first["ts"] + 17_000_000, round(WORK[0, late] * 1000 / 3)
            for event in events[:7]:
                event["ts"] += 17_000_000 * ("Launch" in event["name"])
            first |= {"ts": begins, "dur": first["dur"] - 17_000_000}
            forward |= {"ts": begins, "dur": third}
            backward |= {"ts": begins + third, "dur": 2 * third}

    job = stored(rewrite(write_lockstep(tmp_path / "t", work), open_late))

    assert unmeasured(job) == set()
    assert job.read("steps")["step_ns"].to_numpy() == pytest.approx(142e6, rel=0.02)
    assert replayed_cost(job, 3) == COST
    assert f"profiler of rank {late} started late, by up to 17.0 s" in warnings_of(job)


def test_a_profiler_that_is_slow_to_stop_lengthens_no_step(tmp_path):
    def linger(rank, events):
        last = marker(events, 11)
        if rank == 1:
            last["dur"] += 3_000_000
        else:
            events.append(label("ProfilerStep#12", last["ts"] + last["dur"] + 1, 3_000_000))

    job = stored(rewrite(write_lockstep(tmp_path / "t", WORK), linger))

    assert job.read("steps")["step_ns"].to_numpy() == pytest.approx([142e6] * 48, rel=0.02)


@pytest.mark.parametrize("ranks", [[0], [0, 1, 2], [2, 3]])
@pytest.mark.parametrize(
    ("jumps", "spoiled"),
    [({5: 80}, [5]), ({5: 3_600_000}, [5]), ({5: -15}, [4, 5, 6]), ({8: 30, 3: 50}, [3, 8])],
)
def test_only_the_step_in_which_a_clock_jumps_is_unmeasured(tmp_path, ranks, jumps, spoiled):
    def jump(rank, events):
        for step, ms in jumps.items() if rank in ranks else ():
            set_clock(events, marker(events, step)["ts"] + 20_000, 1000 * ms)

    job = stored(rewrite(write_lockstep(tmp_path / "t", WORK), jump))

    assert unmeasured(job) == cells(ranks, spoiled)
    assert replayed_cost(job, 3) == COST
    assert "A clock jumped" in warnings_of(job)
    last = on_one_clock(job, job.read("steps", steps=(11, 11)))["start_ns"]
    assert last.max() - last.min() < 10_000


def test_a_clock_that_is_set_between_two_recordings_spoils_no_step(tmp_path):
    write_lockstep(tmp_path / "t", WORK)
    folder = write_lockstep(
        tmp_path / "t",
        WORK,
        first_step=500,
        start_us=10**8,
        clock=lambda rank, us: us + 90_000 * (rank >= 2),
        name="later-rank-{rank}.json",
    )
    job = stored(folder)
    assert (unmeasured(job), replayed_cost(job, 3)) == (set(), COST)


def test_a_jump_is_found_among_the_noisy_ends_of_a_real_job(tmp_path):
    def jump(rank, events):
        step = sorted((e for e in events if "ProfilerStep#" in e["name"]), key=lambda e: e["ts"])[6]
        jumped.append(int(step["name"].partition("#")[2]))
        if rank < 2:
            set_clock(events, step["ts"] + 100, 500_000)

    jumped = []
    whole, job = stored(GLOO), stored(rewrite(GLOO, jump, into=tmp_path / "t"))

    assert (unmeasured(whole), unmeasured(job)) == (set(), cells([0, 1], jumped))
    assert replayed_cost(job, 2) == pytest.approx(replayed_cost(whole, 2), rel=0.1)


def test_files_added_one_by_one_are_checked_as_if_they_came_together(tmp_path):
    def harm(rank, events):
        if rank == 0:
            set_clock(events, marker(events, 8)["ts"] + 20_000, 80_000)
        return [e for e in events if rank != 1 or e["cat"] != "kernel" or not of_steps(e, [2])]

    folder = rewrite(write_lockstep(tmp_path / "t", WORK), harm)
    for path in sorted(folder.iterdir()):
        laggard.ingest(path, job="apart")

    apart = laggard.Lake().job("apart")
    assert unmeasured(apart) == {(0, 8), (1, 2)}
    assert apart.read("steps").equals(stored(folder).read("steps"))


@pytest.mark.parametrize(
    ("layout", "damage"),
    [
        (Layout(layers=2), {"cut_window": True}),
        (Layout(fsdp=True, layers=2), {"cut_window": True, "step_markers": False}),
        (Layout(pipeline=2, layers=2), {"step_markers": False}),
        (Layout(tensor=2, layers=2), {"lost_kernel_ranks": [1], "zeroed_kernel_ranks": [0]}),
        (Layout(layers=2), {"clock_jump_ms": -700, "gpus_per_host": 1}),
        (Layout(pipeline=2, layers=2), {"slow_profiler_ranks": [0]}),
    ],
)
def test_damage_changes_no_cost_where_the_host_runs_ahead(tmp_path, layout, damage):
    truth = laggard.synth(
        tmp_path / "t",
        ranks=4,
        steps=12,
        layout=layout,
        faults=["slow_worker:ranks=2,size=0.3"],
        recording=Recording(**damage),
        run_ahead=True,
    )

    job = stored(truth.path)

    lengths = job.read("steps")["step_ns"].to_numpy()
    assert lengths == pytest.approx(np.median(lengths), rel=0.2)
    assert replayed_cost(job, 2) == pytest.approx(truth.faults[0].lost_fraction, rel=0.1)


@pytest.mark.parametrize("landmark", ["fused_adam", "loss"])
def test_windows_that_open_at_different_moments_are_cut_at_the_same_place(tmp_path, landmark):
    def window(rank, events):
        opens = marker(events, 1)["ts"] + (0, 10_000, 20_000, 141_000)[rank] - 1
        closes = marker(events, 10)["ts"] + 50_000
        for event in events:
            event["name"] = event["name"].replace("backward_gemm", landmark)
        return [e for e in events if e["cat"] == "kernel" and opens <= e["ts"] <= closes]

    job = stored(rewrite(write_lockstep(tmp_path / "t", WORK), window))

    spread = job.read("collectives").group_by("step").agg(pl.col("start_ns").diff().abs().max())
    assert spread["start_ns"].max() < 50e6
    assert replayed_cost(job, 3) == pytest.approx(40 / 142, rel=0.15)


def test_without_communication_idle_time_is_nobodys_own(tmp_path):
    def keep(rank, step, event):
        return event.get("args", {}).get("correlation", 0) % 10 != 2

    job = stored(write_lockstep(tmp_path / "t", WORK, keep=keep))

    work = job.read("steps").group_by("rank").agg(pl.mean("work_ns")).sort("rank")["work_ns"]
    assert work.to_list() == pytest.approx([100e6, 100e6, 100e6, 140e6], rel=0.01)
    assert "no communication" in warnings_of(job)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("kineto-megatron-tp8", {"tensor": 8}),
        ("kineto-param-dlrm-8rank", {"data": 8, "expert": 8}),
        ("kineto-amd-ddp-4rank-merged", {"data": 4}),
    ],
)
def test_short_real_profiles_are_measured_matched_and_replayed(samples, name, layout):
    job = stored(samples / "traces" / name)

    assert (unmeasured(job), job.info.layout) == (set(), layout)
    assert job.read("collectives")["seq"].null_count() == 0
    assert abs(replayed_cost(job, 1)) < 0.02
