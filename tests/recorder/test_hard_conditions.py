"""The recorder never costs a job its life, and loses little when the job loses it."""

import gc
import subprocess
import sys
import textwrap

import pytest

from laggard.recorder import Recorder
from support.recordings import eventually, rows, status


def script(folder, body):
    start = "import sys, time\nfrom laggard.recorder import Recorder\nfolder = sys.argv[1]\n"
    return [sys.executable, "-c", start + textwrap.dedent(body), str(folder)]


def steps(folder):
    return [int(row["step"]) for row in rows(folder)]


def test_a_killed_process_has_written_all_but_its_last_moments(tmp_path):
    body = """
        recorder = Recorder(folder)
        for step in range(500):
            recorder.step(step)
        sys.stdin.read()
    """
    with subprocess.Popen(script(tmp_path, body), stdin=subprocess.PIPE) as process:
        try:
            eventually(lambda: len(rows(tmp_path)) == 500)
        finally:
            process.kill()
    assert steps(tmp_path) == list(range(500))
    assert status(tmp_path).get("state") != "finished"


def test_a_full_disk_delays_rows_and_leaves_no_half_line(tmp_path):
    # The kernel cuts a write short at a file size limit, just as it does on a full disk.
    body = """
        import logging, resource, threading
        refused = threading.Event()
        logging.getLogger("laggard").addFilter(lambda record: refused.set() or True)
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
        recorder = Recorder(folder, flush_s=0.01)
        for step in range(300):
            recorder.step(step)
            time.sleep(0.001)
        assert refused.wait(60)
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        recorder.step(300)
    """
    done = subprocess.run(script(tmp_path, body), capture_output=True, text=True, check=True)
    assert done.stderr.count("cannot write") == 1
    assert steps(tmp_path) == list(range(301))
    assert all(None not in (*row, *row.values()) for row in rows(tmp_path))


@pytest.mark.parametrize(("ending", "state"), [("pass", "finished"), ("1 / 0", "failed")])
def test_exit_without_close_writes_the_rest(tmp_path, ending, state):
    subprocess.run(script(tmp_path, f"Recorder(folder).step(3); {ending}"), capture_output=True)
    assert (steps(tmp_path), status(tmp_path)["state"]) == ([3], state)


def test_a_forked_child_does_not_write_its_parent_s_steps(tmp_path):
    body = """
        import os
        recorder = Recorder(folder, flush_s=60)
        time.sleep(0.1)
        recorder.step(0)
        if os.fork() == 0:
            sys.exit()
        os.wait()
    """
    subprocess.run(script(tmp_path, body), check=True)
    assert steps(tmp_path) == [0]


@pytest.mark.parametrize("folder", ["file/below", "nul\0", None])
def test_an_unusable_folder_is_logged_and_training_goes_on(tmp_path, caplog, folder):
    (tmp_path / "file").touch()
    callbacks = list(gc.callbacks)
    with Recorder(folder and tmp_path / folder) as recorder:
        for step in recorder.loader(range(3)):
            with recorder.checkpoint():
                recorder.step(step)
    assert step == 2
    assert len(caplog.records) == 1
    assert gc.callbacks == callbacks


def test_bad_arguments_are_not_raised(tmp_path, caplog):
    with Recorder(tmp_path) as recorder:
        recorder.step(0, tokens=float("nan"))
        recorder.step("one")
        recorder.step(2)
    assert [(row["step"], row["tokens"]) for row in rows(tmp_path)] == [("0", "")]
    assert "has stopped" in caplog.text
    assert status(tmp_path)["state"] == "stopped"


def test_a_hung_disk_holds_up_neither_training_nor_the_exit(tmp_path):
    # Opening a pipe that nobody reads never returns, as opening a file on a hung server does not.
    body = """
        import os
        os.mkfifo(f"{folder}/.rank-00000.status.{os.getpid()}.part")
        recorder = Recorder(folder, flush_s=0.01)
        for step in range(300):
            recorder.step(step)
            time.sleep(0.001)
        print("trained")
    """
    done = subprocess.run(script(tmp_path, body), capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, status(tmp_path)) == (0, "trained\n", {})


def test_a_child_forked_while_the_watchdog_is_armed_can_exit(tmp_path):
    body = """
        import os, threading
        recorder = Recorder(folder, flush_s=0.01)
        while "laggard-watchdog" not in {thread.name for thread in threading.enumerate()}:
            time.sleep(0.01)
        time.sleep(0.2)
        if os.fork() == 0:
            sys.exit(5)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    done = subprocess.run(script(tmp_path, body), capture_output=True, text=True, timeout=120)
    assert done.stdout == "5\n"


def test_the_job_s_own_handler_of_sigterm_outlives_the_recorder(tmp_path):
    body = """
        import os, signal
        with Recorder(folder, flush_s=0.01):
            while not os.path.exists(f"{folder}/.rank-00000.status"):
                time.sleep(0.01)
            signal.signal(signal.SIGTERM, lambda *_: print("saving"))
            os.kill(os.getpid(), signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)
    """
    done = subprocess.run(script(tmp_path, body), capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "saving\nsaving\n")


def test_the_stacks_of_a_stall_that_ends_are_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv("LAGGARD_HANG_AFTER", "1")
    with Recorder(tmp_path, flush_s=0.01) as recorder:
        recorder.step(0)
        eventually(lambda: status(tmp_path).get("stall"))
        eventually(lambda: recorder.step(1) or not status(tmp_path)["stall"])
    assert status(tmp_path)["stall"] is None


def test_it_can_be_turned_off(tmp_path, monkeypatch):
    monkeypatch.setenv("LAGGARD_DISABLE", "1")
    with Recorder(tmp_path) as recorder, recorder.waiting():
        assert list(recorder.loader([1, 2])) == [1, 2]
        recorder.step(0)
    assert not list(tmp_path.iterdir())
