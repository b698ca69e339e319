import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from laggard.kernels import threads
from laggard.kernels.threads import run_parallel, split_evenly, thread_count


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setenv("LAGGARD_THREADS", "3")


def test_items_run_at_once_and_results_keep_their_order():
    meeting = threading.Barrier(3, timeout=60)
    assert run_parallel(lambda item: (meeting.wait(), item)[1], iter(range(9))) == list(range(9))


def test_a_nested_call_stays_on_its_thread():
    def outer(_):
        return set(run_parallel(lambda _: threading.get_ident(), range(5))) == {
            threading.get_ident()
        }

    assert run_parallel(outer, range(6)) == [True] * 6


def test_callers_on_several_threads():
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda n: sum(run_parallel(abs, range(n))), range(40))
    assert list(sums) == [sum(range(n)) for n in range(40)]


def test_the_earliest_failure_is_raised_and_no_thread_is_left():
    with pytest.raises(KeyError, match="5"):
        run_parallel(dict.fromkeys(range(5)).__getitem__, range(100))
    assert "laggard" not in [thread.name for thread in threading.enumerate()]


def test_work_is_done_even_if_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert run_parallel(abs, [-1, -2, -3]) == [1, 2, 3]


@pytest.mark.parametrize("setting", ["", "0", "many"])
@pytest.mark.parametrize(("quota", "cpus"), [("max 100000", 5), ("250000 100000", 3)])
def test_the_default_is_the_cpus_this_process_may_use(monkeypatch, tmp_path, setting, quota, cpus):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(threads, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setenv("LAGGARD_THREADS", setting)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {4, 5, 6, 7, 9}, raising=False)
    assert thread_count() == cpus


def test_slices_cover_the_range_and_respect_the_smallest():
    assert split_evenly(10, 3) == [slice(0, 3), slice(3, 6), slice(6, 10)]
    assert split_evenly(0) == [slice(0, 0)]
