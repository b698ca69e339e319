import re

import msgspec
import numpy as np
import pytest

from laggard.operations.watch.watcher import Memory
from support.live_job import LiveJob


@pytest.fixture
def job(tmp_path):
    job = LiveJob(tmp_path / "run")
    assert job.run(103).changes() == []
    return job


@pytest.mark.parametrize("ranks", [2, 8, 64])
def test_a_rank_10_percent_slower_is_named_once_within_50_steps(tmp_path, ranks):
    job = LiveJob(tmp_path, ranks)
    assert job.run(103).changes() == []
    (alert,) = job.run(50, slow=[1], factor=1.1).poll()
    assert (alert.state, alert.previous, alert.ranks) == ("straggling", "healthy", [1])
    assert alert.hosts == ["node-0"]
    assert 1.05 < alert.slowdown < 1.11
    assert job.run(200, slow=[1], factor=1.1).changes() == []
    assert job.run(50).changes() == [("healthy", [])]


def test_a_slow_host_is_one_alert_and_a_further_culprit_another(job):
    assert job.run(50, slow=[4, 5, 6]).changes() == [("straggling", [4, 5, 6])]
    assert job.run(50, slow=[0, 4, 5, 6]).changes() == [("straggling", [0, 4, 5, 6])]
    assert job.run(50, slow=[0]).changes() == []


def test_a_slow_loader_is_called_that(job):
    (alert,) = job.run(50, slow=[3], factor=1, loading=0.5).poll()
    assert re.match(
        r"rank 3 late by \d+ ms a step, mostly in loading data, costing 3", alert.message
    )


def test_a_job_that_slows_all_over_blames_nobody(job):
    assert job.run(50, transfer=0.2).changes() == [("slow", [])]
    assert job.run(1500, transfer=0.2).changes() == []
    assert job.run(50).changes() == [("healthy", [])]


@pytest.mark.parametrize("noise", [0.05, 0.2])
def test_a_noisy_healthy_job_raises_no_alarm(tmp_path, noise):
    assert LiveJob(tmp_path, 16, noise).run(3000).changes() == []


def test_checkpoints_spikes_and_larger_batches_raise_no_alarm(job):
    job.run(1, save=300.0).run(20).run(3, slow=[2], factor=30).run(50).run(60, save=0.3)
    assert job.run(100, slow=range(8), factor=2, tokens=200).changes() == []


def test_ranks_are_compared_within_their_stage_and_slack_is_free(tmp_path):
    job = LiveJob(tmp_path)

    def run(late):
        work = [0.5] * 4 + [0.9] * 4
        work[late] += 0.1
        steps, job.step = range(job.step, job.step + 60), job.step + 60
        rows = [f"{s},{r},{r // 4},1.05,{1.05 - work[r]:.2f}\n" for s in steps for r in range(8)]
        job.write("all.csv", "".join(rows), header="step,rank,stage,step_time,wait_time\n")
        return job.changes()

    assert run(late=1) == []
    assert run(late=6) == [("straggling", [6])]


@pytest.mark.parametrize("back", [0, 10])
@pytest.mark.parametrize("one_poll", [True, False])
def test_the_host_that_ran_the_slow_steps_is_named_and_not_its_replacement(job, back, one_poll):
    job.run(54, slow=[5], factor=1.5)
    alerts = [] if one_poll else job.poll()
    job.step -= back
    for rank, lines in enumerate(job.lines(25)):
        job.write(f"rank-{rank}.csv", "".join(lines).replace("node-1", "spare"))
    alerts += job.poll()
    assert [(alert.state, alert.hosts) for alert in alerts] == [
        ("straggling", ["node-1"]),
        ("healthy", []),
    ]


@pytest.mark.parametrize(("turn", "named"), [(10, 0), (25, 1), (60, 2)])
def test_ranks_that_take_turns_are_soon_not_named(job, turn, named):
    for rank in [*range(8), *range(4)]:
        job.run(turn, slow=[rank], factor=1.3)
    alerts = job.poll()
    assert sum(bool(alert.ranks) for alert in alerts) <= named
    assert alerts[-1].state == "slow" and 0.1 < alerts[-1].lost_fraction < 0.22
    assert job.run(200, slow=[6], factor=1.3).changes()[-1] == ("straggling", [6])


@pytest.mark.parametrize(("pause", "every", "named"), [(1, 4, 0), (8, 50, 0), (30, 120, 2)])
def test_a_periodic_pause_is_not_named_once_its_beat_shows(job, pause, every, named):
    for _ in range(max(5, 120 // every)):
        job.run(pause, slow=[0], factor=2).run(every - pause)
    assert sum(bool(ranks) for _, ranks in job.changes()) == named


def late_loader(folder, header, row):
    """Rank 3 loads for 0.4 s in steps of 1.3 s, and the others for 0.1 s."""
    job, noise = LiveJob(folder), np.random.default_rng(0).normal(0, 0.003, (60, 8))
    rows = [
        (step, rank, *row(step, 0.4 if rank == 3 else 0.1, noise[step, rank]))
        for step in range(60)
        for rank in range(8)
    ]
    job.write("all.csv", "".join(",".join(map(str, row)) + "\n" for row in rows), header)
    (alert,) = job.poll()
    assert alert.ranks == [3] and "mostly in loading data" in alert.message
    assert alert.lost_fraction == pytest.approx(0.3 / 1.3, abs=0.02)


def test_a_compute_column_that_holds_the_wait_does_not_hide_a_late_rank(tmp_path, caplog):
    header = "step,rank,step_time,dataload_time,compute_time\n"
    late_loader(tmp_path, header, lambda step, load, noise: (1.3, load, 1.3 - load + noise))
    assert "holds the time spent waiting" in caplog.text


def test_time_between_steps_counts(tmp_path):
    def row(step, load, noise):
        return 1.7e9 + 1.3 * step + load, 1.3 - load, 0.5 - load + noise

    late_loader(tmp_path, "step,rank,timestamp,step_time,wait_time\n", row)


def test_a_state_saved_with_blocks_of_the_older_form_carries_on(job):
    assert job.run(50, slow=[2]).changes() == [("straggling", [2])]
    saved = msgspec.msgpack.decode(msgspec.msgpack.encode(job.memory))
    for name in ("blocks", "judged_steps", "episodes", "warned"):
        del saved["trend"][name]
    saved["trend"]["window"] = [[110, np.zeros((5, 8)).tobytes(), 0.0, [1e9] * 10, [0.0] * 10]] * 4
    job.memory = msgspec.msgpack.decode(msgspec.msgpack.encode(saved), type=Memory)
    assert job.run(50, slow=[2]).changes() == []
    assert job.run(50).changes() == [("healthy", [])]


def test_turns_that_overlap_and_differ_in_length_are_soon_not_named(tmp_path):
    job, random = LiveJob(tmp_path, 32), np.random.default_rng(0)
    turns = [(random.integers(32), s, s + random.integers(15, 60)) for s in range(0, 600, 20)]
    for step in range(0, 600, 5):
        job.run(5, slow=[r for r, first, last in turns if first <= step < last], factor=1.3)
    alerts = job.poll()
    assert alerts[-1].state == "slow" and all(a.step < 200 for a in alerts if a.ranks)


def test_a_new_fault_is_named_in_time_after_a_whole_host_has_recovered(job):
    job.run(100, slow=[4]).run(200, slow=[4, 5]).poll()
    assert job.run(50, slow=[1]).changes()[-1] == ("straggling", [1])
