"""`laggard run` as a user calls it, with real launchers."""

import ast
import os
import signal
import subprocess
import sys
import textwrap
import zipfile

import pytest

import laggard
from support import cli
from support.recordings import eventually, rows, status

TRAIN = """
    import os, sys, time, torch, torch.distributed as dist
    from torch.utils.data import DataLoader

    def train():
        dist.init_process_group("gloo")
        assert not [name for name in sys.modules if name.split(".")[0] == "laggard"]
        weight = torch.nn.Parameter(torch.ones(2))
        for step, x in enumerate(DataLoader(torch.ones(8, 2), num_workers=1)):
            if step == 6 and dist.get_rank() == 1:
                raise KeyError("no such shard")
            (weight * x).sum().backward()
            dist.all_reduce(weight.grad)
            time.sleep(0.1)

    if __name__ == "__main__":
        train()
"""
# The child joins a group of its own, as the process of an asynchronous checkpoint does.
SPAWN = """
    import signal, subprocess, sys, torch, torch.distributed as dist

    def train(steps):
        for _ in range(steps):
            torch.ones(1, requires_grad=True).backward()

    def join():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def rank(_):
        join()
        train(3)
        subprocess.run([sys.executable, __file__, "child"], check=True)
        train(3)

    if sys.argv[1:]:
        join()
        train(2)
    else:
        train(1)
        torch.multiprocessing.start_processes(rank, start_method="fork")
"""


def command(out, *words, options=()):
    return [sys.executable, "-m", "laggard", "run", "--out", str(out), *options, "--", *words]


def run(out, *words, options=(), **environment):
    return subprocess.run(
        command(out, *words, options=options),
        env=os.environ
        | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        | environment,
        input="typed\n",
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_torchrun_s_ranks_are_recorded_and_its_other_processes_are_not(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "train.py").write_text(textwrap.dedent(TRAIN))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun += ["--local-addr", "127.0.0.1", str(tmp_path / "train.py")]
    done = run(tmp_path / "out", *torchrun, LAGGARD_HOST="node-a")
    assert done.returncode == 1, done.stderr
    assert len(list((tmp_path / "out").glob("*.csv"))) == 2
    assert [(row["step"], row["host"]) for row in rows(tmp_path / "out", 1)] == [
        (str(step), "node-a") for step in range(6)
    ]
    failure = laggard.diagnose(tmp_path / "out").failure
    assert (failure.rank, failure.host) == (1, "node-a")
    assert failure.error.startswith("KeyError: 'no such shard', in train (")


def test_neither_a_launcher_that_trains_nor_a_child_with_a_group_passes_for_the_rank(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "train.py").write_text(textwrap.dedent(SPAWN))
    out = tmp_path / "my runs" / "run 1"
    done = run(out, sys.executable, str(tmp_path / "train.py"))
    assert done.returncode == 0, done.stderr
    # The launcher's one backward pass comes first.
    assert [int(row["step"]) for row in rows(out)] == [0, *range(6)]
    assert (status(out)["state"], status(out)["step"]) == ("finished", 5)


def test_a_job_that_exits_from_its_handler_of_sigterm_has_not_failed(tmp_path):
    pytest.importorskip("torch")
    code = """
        import signal, sys, torch
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(99))
        for _ in range(3):
            torch.ones(1, requires_grad=True).backward()
        signal.raise_signal(signal.SIGTERM)
    """
    assert run(tmp_path, sys.executable, "-c", textwrap.dedent(code)).returncode == 99
    assert status(tmp_path)["error"]["text"] == "Signalled: SystemExit: 99"
    assert laggard.diagnose(tmp_path).failure is None


def test_the_exit_status_streams_and_arguments_are_the_command_s(tmp_path):
    code = "import sys; print(input(), sys.argv[1:]); sys.exit(42)"
    done = run(tmp_path, sys.executable, "-c", code, "--out", "a b", "--help")
    said = "typed ['--out', 'a b', '--help']\n"
    assert (done.returncode, done.stdout, done.stderr) == (42, said, "")
    assert "no rank has recorded here" in cli.laggard("diagnose", tmp_path).stderr
    assert run(tmp_path, "no-such-launcher").returncode == 127


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGPIPE])
def test_signals_reach_the_command(tmp_path, number):
    words = command(tmp_path, "sh", "-c", "echo ready; exec sleep 600")
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
    assert process.returncode == -number


def test_the_job_s_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    code = "import sitecustomize, sys; print(sitecustomize.MARK, 'torch' in sys.modules)"
    assert run(tmp_path / "out", sys.executable, "-c", code, PYTHONPATH=paths).stdout == (
        "theirs False\n"
    )


def test_it_can_be_turned_off(tmp_path):
    done = run(tmp_path / "out", "sh", "-c", "echo ${LAGGARD_OUT-unset}", LAGGARD_DISABLE="1")
    assert (done.stdout, (tmp_path / "out").exists()) == ("unset\n", False)


def test_a_folder_that_cannot_be_written_does_not_stop_the_job(tmp_path):
    (tmp_path / "file").touch()
    done = run(tmp_path / "file" / "out", "echo", "trained", TMPDIR=str(tmp_path))
    assert (done.returncode, done.stdout) == (0, "trained\n")
    assert "warning" in done.stderr


@pytest.mark.parametrize(
    "drill",
    ["rank=1", "rank=1,delay=5", "rank=-1,delay=5ms", "rank=1,delay=5ms,steps=0", "rank=1,rank=2"],
)
def test_a_malformed_drill_is_refused_before_the_job_starts(tmp_path, drill):
    with pytest.raises(laggard.UsageError, match="rank=2,delay=50ms"):
        laggard.job_environment(tmp_path, drill=drill)


def test_hang_after_takes_seconds_or_a_duration(tmp_path):
    for given, seconds in (("90", "90.0"), ("2m", "120.0")):
        done = run(
            tmp_path, "sh", "-c", "echo $LAGGARD_HANG_AFTER", options=["--hang-after", given]
        )
        assert done.stdout.strip() == seconds


def test_the_bundle_needs_only_python_3_10_s_standard_library(tmp_path):
    assert cli.laggard("bundle", tmp_path / "recorder.zip").status == 0
    with zipfile.ZipFile(tmp_path / "recorder.zip") as archive:
        trees = [ast.parse(archive.read(n), feature_version=(3, 10)) for n in archive.namelist()]
    imported = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported.add(node.module)
    assert "faulthandler" in imported
    assert {name.partition(".")[0] for name in imported} <= sys.stdlib_module_names


def test_a_bundle_records_a_job_that_has_a_recorder_of_its_own_once(tmp_path):
    pytest.importorskip("torch")
    cli.laggard("bundle", tmp_path / "recorder.zip")
    code = """
        import sys, torch
        from laggard.recorder import Recorder
        with Recorder(sys.argv[1]) as recorder:
            for step in range(100, 104):
                torch.ones(1, requires_grad=True).backward()
                recorder.step(step)
    """
    paths = os.pathsep.join([str(tmp_path / "recorder.zip"), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths, "LAGGARD_OUT": str(tmp_path / "out")}
    words = [
        sys.executable,
        "-W",
        "error::UserWarning",
        "-c",
        textwrap.dedent(code),
        tmp_path / "own",
    ]
    done = subprocess.run(words, env=environment, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    for folder in (tmp_path / "out", tmp_path / "own"):
        assert [row["step"] for row in rows(folder)] == ["100", "101", "102", "103"]
        eventually(lambda folder=folder: status(folder)["state"] == "finished")
