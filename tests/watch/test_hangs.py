import contextlib
import shutil
import threading
import time

import pytest

from laggard.recorder import Recorder
from support.live_job import LiveJob
from support.recordings import eventually, status


def test_silence_is_one_alert_and_so_is_the_recovery(tmp_path):
    job = LiveJob(tmp_path).run(50)
    assert job.changes(after_s=30) == []
    assert job.changes(after_s=40) == [("hung", [])]
    assert job.changes(after_s=4000) == []
    assert job.run(1).changes() == [("healthy", [])]


def test_a_pause_as_long_as_an_earlier_checkpoint_is_no_hang(tmp_path):
    job = LiveJob(tmp_path).run(30).run(1, save=200.0).run(30)
    assert job.changes(after_s=300) == []
    assert job.changes(after_s=200) == [("hung", [])]


def test_an_empty_folder_is_no_hang(tmp_path):
    assert LiveJob(tmp_path).changes(after_s=10**6) == []


@contextlib.contextmanager
def recorders_stuck_in(folder, *phases):
    """Real recorders, each of which records five steps and then stays in its phase."""
    release = threading.Event()

    def train(rank, phase):
        with Recorder(folder, rank=rank, host=f"node-{rank}", flush_s=0.02) as recorder:
            for step in range(5):
                recorder.step(step)
            with getattr(recorder, phase)():
                release.wait()

    threads = [threading.Thread(target=train, args=rank) for rank in enumerate(phases)]
    for thread in threads:
        thread.start()
    try:
        for rank, phase in enumerate(phases):
            eventually(lambda rank=rank, phase=phase: status(folder, rank).get("phase") == phase)
        job = LiveJob(folder)
        eventually(lambda: len(list(folder.glob("*.csv"))) == len(phases))
        job.now = time.time()
        yield job
    finally:
        release.set()
        for thread in threads:
            thread.join()


def test_the_rank_that_the_others_wait_for_is_named(tmp_path):
    with recorders_stuck_in(tmp_path, "waiting", "loading", "waiting") as job:
        (alert,) = job.poll(after_s=100)
    assert (alert.state, alert.ranks, alert.hosts) == ("hung", [1], ["node-1"])
    assert "wait for rank 1, loading data" in alert.message


def test_if_all_wait_nobody_is_named(tmp_path):
    with recorders_stuck_in(tmp_path, "waiting", "waiting") as job:
        assert job.changes(after_s=100) == [("hung", [])]


def test_a_rank_that_has_died_is_named(tmp_path):
    with recorders_stuck_in(tmp_path / "live", "waiting", "waiting", "waiting") as job:
        # A living recorder would write its status again.
        gone = shutil.ignore_patterns(".rank-00002.*", "*.part")
        job.folder = shutil.copytree(job.folder, tmp_path / "copy", ignore=gone)
    assert job.changes(after_s=100) == [("hung", [2])]


@pytest.mark.parametrize("phase", ["checkpoint", "paused"])
def test_a_long_save_or_evaluation_is_no_hang_until_it_is_very_long(tmp_path, phase):
    with recorders_stuck_in(tmp_path, phase, "waiting") as job:
        assert job.changes(after_s=900) == []
        assert job.changes(after_s=1000) == [("hung", [0])]


def test_a_clean_end_is_no_hang_and_an_error_is_a_failure(tmp_path):
    with recorders_stuck_in(tmp_path, "waiting", "waiting") as job:
        pass
    assert job.changes(after_s=10**5) == [("finished", [])]
    with pytest.raises(KeyError), Recorder(tmp_path, rank=1) as recorder:
        recorder.step(5)
        raise KeyError
    assert job.changes() == [("failed", [1])]
