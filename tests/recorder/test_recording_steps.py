import gc
import subprocess
import sys
import threading
import time

import pytest

from laggard.api.diagnose import diagnose
from laggard.recorder import Recorder, clocks, identity
from support.recordings import eventually, rows, seconds, status


@pytest.fixture
def pass_time(monkeypatch):
    """Replaces the clock with one that moves only when told to."""
    now = [0]
    monkeypatch.setattr(clocks, "perf_counter_ns", lambda: now[0])

    def advance(milliseconds):
        now[0] += milliseconds * 10**6

    return advance


def parts(row):
    names = ("step", "compute", "dataload", "wait", "gc", "checkpoint")
    return {name: round(seconds(row, name) * 1000) for name in names}


def collect(pass_time, milliseconds):
    def during(moment, info):
        if moment == "start":
            pass_time(milliseconds)

    gc.callbacks.append(during)
    gc.collect(0)
    gc.callbacks.remove(during)


def test_an_iterator_of_batches_stays_an_iterator(tmp_path, pass_time):
    with Recorder(tmp_path, rank=0) as recorder:
        batches = recorder.loader(pass_time(3) or number for number in range(3))
        assert batches
        assert (next(batches), list(batches), next(batches, None)) == (0, [1, 2], None)
        recorder.step(0)
    assert seconds(rows(tmp_path, 0)[0], "dataload") == pytest.approx(0.009)


def test_each_part_of_a_step_gets_its_own_time(tmp_path, pass_time):
    def batches():
        pass_time(3)
        collect(pass_time, 2)
        yield "batch"

    with Recorder(tmp_path, rank=5, world_size=8, host='a,"b', gpu=1, stage=2) as recorder:
        for _ in recorder.loader(batches()):
            pass_time(100)
            collect(pass_time, 5)
            with recorder.waiting():
                pass_time(20)
            with recorder.checkpoint(), recorder.waiting():
                pass_time(400)
            with recorder.paused():
                pass_time(9000)
            recorder.step(17, tokens=4096)
    (row,) = rows(tmp_path, 5)
    assert parts(row) == {
        "step": 530,
        "compute": 100,
        "dataload": 3,
        "wait": 20,
        "gc": 7,
        "checkpoint": 400,
    }
    labels = [row[key] for key in ("step", "rank", "world_size", "host", "gpu", "stage", "tokens")]
    assert labels == ["17", "5", "8", 'a,"b', "1", "2", "4096"]
    assert float(row["timestamp"]) == pytest.approx(time.time(), abs=600)


def test_a_job_whose_waiting_nothing_measures_is_not_called_healthy(tmp_path, pass_time):
    for rank in range(4):
        with Recorder(tmp_path / "run", rank=rank) as recorder:
            for step in range(20):
                pass_time(100)
                recorder.step(step)
    row = rows(tmp_path / "run")[0]
    assert (row["wait_time_us"], row["compute_time_us"]) == ("", "")
    assert diagnose(tmp_path / "run").verdict == "inconclusive"


def test_a_background_thread_takes_no_time_from_the_step(tmp_path, pass_time):
    def save():
        with recorder.checkpoint():
            pass_time(50)

    with Recorder(tmp_path) as recorder:
        thread = threading.Thread(target=save)
        thread.start()
        thread.join()
        recorder.step(0)
    assert seconds(rows(tmp_path)[0], "checkpoint") == 0


def test_a_wrapped_loader_behaves_as_the_loader(tmp_path):
    with Recorder(tmp_path) as recorder:
        loader = recorder.loader([1, 2, 3])
        assert (list(loader), list(loader), len(loader)) == ([1, 2, 3], [1, 2, 3], 3)
        assert loader.index(3) == 2
        with pytest.raises(ZeroDivisionError):
            list(recorder.loader(1 / n for n in (1, 0)))


def test_restarts_and_rotation_add_files_and_change_none(tmp_path):
    with Recorder(tmp_path, rotate_bytes=1, flush_s=0.01) as recorder:
        recorder.step(0)
        eventually(lambda: rows(tmp_path))
        recorder.step(1)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.csv")}
    with Recorder(tmp_path) as recorder:
        recorder.step(1)
    assert len(before) == 2
    assert all(path.read_bytes() == content for path, content in before.items())
    assert [row["step"] for row in rows(tmp_path)] == ["0", "1", "1"]


def test_a_file_that_is_moved_away_starts_again_with_its_header(tmp_path):
    with Recorder(tmp_path / "run", flush_s=0.01) as recorder:
        recorder.step(0)
        eventually(lambda: rows(tmp_path / "run"))
        (tmp_path / "run").rename(tmp_path / "old")
        recorder.step(1)
    assert [row["step"] for row in rows(tmp_path / "run")] == ["1"]


def test_a_stalled_rank_says_where_it_is_and_an_ended_one_how(tmp_path):
    with pytest.raises(KeyError), Recorder(tmp_path, flush_s=0.01) as recorder:
        recorder.step(41)
        with recorder.loading():
            eventually(lambda: status(tmp_path).get("phase") == "loading")
            assert (status(tmp_path)["step"], status(tmp_path)["state"]) == (41, "running")
        raise KeyError
    assert status(tmp_path)["state"] == "failed"


def test_the_launcher_s_variables_name_the_rank_and_gpu(tmp_path, monkeypatch):
    for name, value in {"SLURM_PROCID": "0", "RANK": "11", "WORLD_SIZE": "16"}.items():
        monkeypatch.setenv(name, value)
    assert identity.rank_and_world_size() == (11, 16)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, 6,GPU-8932f937")
    assert [identity.physical_gpu(n) for n in (0, 1, 2, 3, None)] == [4, 6, None, None, None]


def test_it_imports_nothing_heavy():
    code = "import sys, laggard.recorder; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "laggard.recorder" in loaded.split()
    assert not {"numpy", "polars", "duckdb", "pyarrow", "numba", "torch"} & set(loaded.split())
