import json
import os
import random
import signal
import subprocess
import sys
import time

import pytest

from laggard.errors import UsageError
from laggard.operations.sweep.launch import Launch, find_launch
from laggard.operations.sweep.pairs import next_round
from support.cli import laggard
from support.node_tests import qualify, sweep_file, sweep_run, verdicts


def pair_up(hosts, bad):
    """The rates of the pairs that a sweep would test, and how many rounds it takes."""
    rates, rounds = {}, 0
    while pairs := next_round(hosts, rates, rounds, 0.1):
        rounds += 1
        assert len({host for pair in pairs for host in pair}) == 2 * len(pairs)
        assert not set(pairs) & set(rates)
        rates |= {pair: 100.0 if bad & set(pair) else 190.0 for pair in pairs}
    return rates, rounds


@pytest.mark.parametrize(
    ("nodes", "bad_nodes", "most_rounds"),
    [(3, 1, 3), (4, 1, 3), (4, 2, 3), (5, 1, 4), (8, 0, 2), (8, 1, 2), (33, 3, 3), (128, 12, 3)],
)
def test_pairing_isolates_bad_nodes_in_few_rounds(tmp_path, nodes, bad_nodes, most_rounds):
    hosts = [f"n{number:03}" for number in range(nodes)]
    for seed in range(6):
        bad = set(random.Random(seed).sample(hosts, bad_nodes))
        rates, rounds = pair_up(hosts, bad)
        runs = [sweep_run(pair, [rate], test="all_reduce") for pair, rate in rates.items()]
        result = verdicts(qualify(tmp_path, {"sweep.json": sweep_file(runs)}))
        assert result == {host: "fail" if host in bad else "pass" for host in hosts}
        assert rounds <= most_rounds


def test_under_srun_the_first_node_is_the_meeting_point(monkeypatch):
    for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"PROCID": "9", "STEP_NUM_TASKS": "16", "LOCALID": "1"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    with pytest.raises(UsageError, match="MASTER_ADDR"):
        find_launch(None)
    monkeypatch.setenv("SLURM_STEP_NODELIST", "gpu-[007-008]")
    assert find_launch(None) == Launch(9, 16, 1, "tcp://gpu-007:29500")


@pytest.mark.skipif(sys.platform != "linux", reason="pins processes to a core")
def test_a_real_gloo_sweep_fails_the_node_with_a_throttled_process(tmp_path):
    pytest.importorskip("torch")
    out, hosts = tmp_path / "sweep.json", ["a", "a", "b", "b"]
    command = [sys.executable, "-m", "laggard", "sweep", "--out", out, "--device", "cpu"]
    command += ["--compute", "3s", "--collective", "300ms", "--matrix-size", "128"]
    command += ["--message-mib", "1", "--rendezvous", (tmp_path / "store").as_uri()]
    common = os.environ | {"WORLD_SIZE": "4", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen([*command, "--host", host], env=common | {"RANK": str(rank)})
        for rank, host in enumerate(hosts)
    ]
    try:
        throttle(processes, processes[3], while_=lambda: compute_is_running(out))
        assert [process.wait(300) for process in processes] == [0] * 4
    finally:
        for process in processes:
            process.kill()
    result = laggard("qualify", out, "--tolerance", "0.6", "--format", "json").json()
    compute = {c["rank"]: c["verdict"] for c in result["checks"] if c["test"] == "compute"}
    assert compute == {rank: "fail" if rank == 3 else "pass" for rank in range(4)}
    assert verdicts(result)["b"] == "fail"
    runs = json.loads(out.read_text())["runs"]
    assert all(run["correct"] for run in runs)
    teams = {("".join(run["hosts"]), run["ranks"]) for run in runs if run["test"] == "all_reduce"}
    assert teams == {("a", 2), ("b", 2), ("ab", 4)}


def compute_is_running(out):
    return out.exists() and not json.loads(out.read_text())["runs"]


def throttle(processes, victim, while_):
    """Puts all on one core, for equal shares, and stops the victim most of the time."""
    while not while_():
        assert all(process.poll() is None for process in processes)
        time.sleep(0.02)
    cores = os.sched_getaffinity(0)
    for process in processes:
        os.sched_setaffinity(process.pid, {min(cores)})
    while while_() and victim.poll() is None:
        victim.send_signal(signal.SIGSTOP)
        time.sleep(0.3)
        victim.send_signal(signal.SIGCONT)
        time.sleep(0.01)
