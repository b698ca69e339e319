import numpy as np
import pytest

import laggard
from laggard import Layout, Recording
from support.lockstep import noisy_work, write_lockstep


def stored(folder):
    return laggard.Lake().job(laggard.ingest(folder).job)


def test_the_rank_that_waits_least_sets_the_transfer(tmp_path):
    job = stored(write_lockstep(tmp_path / "t", [[30, 60, 45]] * 2))

    collectives = job.read("collectives", steps=(1, 1)).sort("rank")
    assert (collectives["wait_ns"] / 1e6).to_list() == [30, 0, 15]
    assert collectives.select("seq", "op", "transfer_ns").unique().rows() == [
        (1, "all_reduce", 2e6)
    ]
    steps = job.read("steps", ["step_ns", "work_ns", "wait_ns"], steps=(1, 1)).to_numpy() / 1e6
    assert steps.tolist() == [[62, 30, 30], [62, 60, 0], [62, 45, 15]]


@pytest.mark.parametrize(("offset_us", "ppm"), [(50_000, 0), (-7.2e9, 0), (1_000, 300)])
def test_offset_and_drift_are_recovered(tmp_path, offset_us, ppm):
    def clock(rank, us):
        return us + (offset_us + us * ppm / 1e6 if rank == 2 else 0)

    ranks = stored(write_lockstep(tmp_path / "t", noisy_work(20, 4), clock=clock)).read("ranks")

    assert ranks["clock_offset_ns"].to_list() == pytest.approx([0, 0, offset_us * 1e3, 0], abs=2e3)
    assert ranks["clock_drift_ppm"].to_list() == pytest.approx([0, 0, ppm, 0], abs=2)


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_lost_collective_costs_one_match(tmp_path, ranks):
    def keep(rank, step, event):
        return not (rank == 1 and step == 3 and "nccl" in event["name"])

    job = stored(write_lockstep(tmp_path / "t", noisy_work(8, ranks), keep=keep))

    found = job.sql(
        "SELECT min(step), max(step), count(*) FROM collectives WHERE seq NOT NULL GROUP BY seq"
    )
    whole = [(step, step, ranks) for step in range(8) if step != 3]
    assert sorted(found.rows()) == sorted(whole + [(3, 3, 3)] * (ranks == 4))


def test_a_profiler_that_started_a_step_late_is_no_clock_offset(tmp_path):
    folder = write_lockstep(
        tmp_path / "t",
        noisy_work(12, 4),
        keep=lambda rank, step, event: rank != 2 or step > 0,
        number=lambda rank, step: step - (rank == 2),
    )

    job = stored(folder)

    assert job.read("ranks")["clock_offset_ns"].to_list() == [0, 0, 0, 0]
    assert job.read("steps", ranks=[2])["step"].to_list() == list(range(1, 12))
    assert job.read("events", ranks=[2])["step"].min() == 1
    assert any("renumbered" in warning for warning in job.info.warnings)


def test_steps_are_inferred_without_markers(tmp_path):
    work = noisy_work(7, 3)
    folder = write_lockstep(
        tmp_path / "t", work, keep=lambda rank, step, e: "Profiler" not in e["name"]
    )

    job = stored(folder)

    assert job.read("steps")["work_ns"].to_numpy() / 1e6 == pytest.approx(work.ravel(), abs=0.01)
    assert any("inferred" in warning for warning in job.info.warnings)


def test_device_work_belongs_to_the_step_that_launched_it(tmp_path):
    truth = laggard.synth(tmp_path / "t", ranks=2, steps=6, run_ahead=True)
    job = stored(truth.path)

    events = job.read("events", ranks=[0])
    markers, kernels = events.filter(kind="step"), events.filter(kind="compute")
    by_time = np.searchsorted(markers["start_ns"].sort(), kernels["start_ns"], side="right") - 1
    assert (by_time + job.info.first_step > kernels["step"].to_numpy()).any()
    assert kernels["step"].value_counts()["count"].n_unique() == 1


@pytest.mark.parametrize(
    "recording",
    [
        Recording(),
        Recording(group_descriptions=False),
        Recording(group_metadata=False, sequence_numbers=False),
    ],
    ids=["described", "undescribed", "unnamed"],
)
@pytest.mark.parametrize(
    "layout",
    [
        Layout(tensor=2, layers=2),
        Layout(tensor=2, context=2, layers=2),
        Layout(expert=4, layers=2),
        Layout(pipeline=4),
        Layout(tensor=2, pipeline=2, layers=2),
    ],
    ids=["tensor", "context", "expert", "pipeline", "tensor and pipeline"],
)
def test_parallel_groups_are_recovered(tmp_path, layout, recording):
    truth = laggard.synth(tmp_path / "t", ranks=16, steps=10, layout=layout, recording=recording)
    job = stored(truth.path)

    assert job.read("ranks")["stage"].fill_null(0).to_list() == [s or 0 for s in truth.stages]
    found = {
        (kind, tuple(ranks))
        for kind, ranks in job.read("communicators", ["dimension", "ranks"]).rows()
    }
    wanted = ("data", "tensor", "context", "expert")
    expected = {(g.dimension, tuple(g.ranks)) for g in truth.groups if g.dimension in wanted}
    assert {group for group in found if group[0] in wanted} == expected


def test_hosts_that_end_a_little_apart_are_still_one_communicator(tmp_path):
    work = noisy_work(20, 8, noise=0.03)
    work[:, 6] *= 1.3
    lag = np.random.default_rng(0).uniform(0, 200, 4096)

    def clock(rank, us):
        return us + (lag[int(us) % len(lag)] if rank >= 4 else 0)

    folder = write_lockstep(tmp_path / "t", work, transfer_ms=20, clock=clock)

    assert stored(folder).read("communicators")["size"].to_list() == [8]
    assert [(f.cause, f.ranks) for f in laggard.diagnose(folder).findings] == [("slow_worker", [6])]
