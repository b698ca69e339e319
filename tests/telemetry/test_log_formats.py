"""Kernel and NCCL logs, Slurm and Kubernetes records."""

import json

import pytest

from laggard.errors import InputError
from laggard.readers.telemetry.hostlist import expand_hosts
from support.telemetry import T0, S, load, save, stored

XID = "NVRM: Xid (PCI:0000:9B:00): 79, pid=7, GPU has fallen off the bus."


@pytest.mark.parametrize(
    ("prefix", "host"),
    [
        ("[Thu May 28 20:26:40 2026] ", None),
        ("2026-05-28T22:26:40,000000+02:00 ", None),
        ("2026-05-28T20:26:40+0000 n1 kernel: ", "n1"),
        ("May 28 20:26:40 n1.lan kernel: [  12.000000] ", "n1.lan"),
        ("n1: [Thu May 28 20:26:40 2026] ", "n1"),
    ],
)
def test_an_xid_under_each_prefix(tmp_path, prefix, host):
    load(save(tmp_path, f"{prefix}usb 1-1: new device\n{prefix}{XID}\n"))
    assert stored("cluster_events", "t, time_assumed, host, device, kind, code") == [
        (0, False, host, "0000:9b:00", "xid", 79)
    ]


def test_a_december_line_in_a_january_file_is_from_last_year(tmp_path):
    load(save(tmp_path, f"Dec 31 23:59:59 n1 kernel: {XID}\n", saved=1767225600 + 3600))
    assert stored("cluster_events", "time_ns") == [((1767225600 - 1) * S,)]


def test_seconds_since_boot_are_marked_as_no_real_time_and_counted_once(tmp_path):
    log = f"[  100.000000] {XID}\n[  130.000000] {XID}\n"
    load(save(tmp_path, log), host="n1")
    assert stored("cluster_events", "t, time_assumed") == [(-30, True), (0, True)]
    load(save(tmp_path, log + "[ 900.000000] eth0: up\n", saved=T0 + 10**6), host="n1")
    assert stored("cluster_events", "count(*)") == [(2,)]


NCCL = """
    [1,0]<stdout>:n1:41:42 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_3:1/IB [RO]; OOB eth0:192.0.2.1<0>
    n1:41:42 [0] NCCL INFO Using network IB
    n1:41:42 [0] NCCL INFO comm 0x1 rank 0 nranks 2 cudaDev 0 nvmlDev 5 busId 9b000 commId 0x2 - Init COMPLETE
    n1:41:42 [0] NCCL INFO comm 0x1 rank 6 nranks 8 cudaDev 0 nvmlDev 5 busId 9b000 commId 0x3 - Init COMPLETE
    n1:41:42 [0] NCCL INFO Channel 00/0 : 6[5] -> 7[0] [send] via NET/IB/1(5)/GDRDMA
    n2:51:52 [1] NCCL INFO NET/IB : Using [RO]; OOB eth0:192.0.2.2<0>
    n2:51:52 [1] NCCL INFO NET/Socket : Using [0]eth0:192.0.2.2<0>
    n2:51:52 [1] NCCL INFO comm 0x1 rank 7 nranks 8 cudaDev 1 busId 10a01d0 - Init COMPLETE
    n2:51:52 [1] NCCL INFO Channel 00 : 6[9b000] -> 7[a01d0] [receive] via NET/Socket/0
    n2:51:52 [1] NCCL INFO Using netwon1:41:42 [0] NCCL INFO Using network IB
    [2026-05-28 20:26:50] n1:41:43 [0] net_ib.cc:7 NCCL WARN NET/IB: Got completion from peer 192.0.2.2<4> with status=IBV_WC_RETRY_EXC_ERR(12) opcode=0 hca mlx5_3
    n1:41:43 [0] net_ib.cc:9 NCCL WARN NET/IB : mlx5_3:1 Got async event : port error
    n1:41:43 [0] net_ib.cc:9 NCCL WARN NET/IB : mlx5_3:1 Got async event : port error
    """  # noqa: E501


def test_an_nccl_log_gives_placements_and_errors(tmp_path):
    warnings = load(save(tmp_path, NCCL), job="run")
    columns = "rank, world_size, host, gpu, pci, transport, nics, gpu_direct, job"
    assert stored("placements", columns) == [
        (6, 8, "n1", 5, "0000:9b:00", "IB", ["mlx5_3:1"], True, "run"),
        (7, 8, "n2", 1, "0010:a0:1d", "Socket", ["eth0"], False, "run"),
    ]
    assert stored("cluster_events", "t, time_assumed, kind, code, device, repeats") == [
        (0, True, "port_event", None, "mlx5_3", 2),
        (10, False, "link_error", 12, "mlx5_3", 1),
    ]
    assert "garbled (line 10)" in warnings


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("None assigned", []),
        ("n[08-10,3],login", ["n08", "n09", "n10", "n3", "login"]),
        ("r[1-2]b[0-1].x", ["r1b0.x", "r1b1.x", "r2b0.x", "r2b1.x"]),
    ],
)
def test_host_lists(text, hosts):
    assert expand_hosts(text) == hosts


@pytest.mark.parametrize(
    "text", ["n[01-", "n[3-1]", "n[1-2]+", "n[1--2]", "n[0-999999999999]", "[0-99999]" * 50]
)
def test_bad_host_lists(text):
    with pytest.raises(ValueError, match="host list"):
        expand_hosts(text)


SACCT = """
    JobID|JobName|State|Start|End|NodeList|AllocTRES|ExitCode
    7|two
    lines|NODE_FAIL|2026-05-28T20:26:40|2026-05-28T20:36:40|n[1-2]|cpu=8,gres/gpu:h100=16,gres/gpu=16|0:9
    7.batch|batch|CANCELLED|2026-05-28T20:26:40|2026-05-28T20:36:40|n1|gres/gpu=8|0:9
    8|a|b|FAILED|2026-05-28T20:26:40|2026-05-28T20:36:40|n9|cpu=1|1:0
    7|train|RUNNING|2026-05-28T20:46:40|Unknown|n[1,3]|gres/gpu:a=4,gres/gpu:b=12,gres/gpumem=9G|0:0
    9_1.0|py|CANCELLED by 5|2026-05-28T20:26:41|2026-05-28T20:26:50|n4|cpu=1|0:0
    """
ATTEMPTS = "scheduler_job, t, (end_ns - start_ns) // 1e9, state, hosts, gpus, exit_signal"


@pytest.mark.parametrize("delimiter", ["|", "|#"])
def test_sacct_has_a_row_for_each_attempt(tmp_path, delimiter):
    warnings = load(save(tmp_path, SACCT.replace("|", delimiter)))
    assert stored("allocations", ATTEMPTS) == [
        ("7", 0, 600, "NODE_FAIL", ["n1", "n2"], 16, 9),
        ("7", 1200, None, "RUNNING", ["n1", "n3"], 16, 0),
        ("9_1", 1, 9, "CANCELLED", ["n4"], 0, 0),
    ]
    assert "not one field for each column (line 5)" in warnings


def test_a_later_report_ends_an_attempt_and_an_earlier_one_does_not_revive_it(tmp_path):
    running = save(tmp_path, "JobID|State|Start|End\n7|RUNNING|2026-05-28T20:26:40|Unknown\n", "a")
    job = {"job_id": 7, "nodes": "n1", "state": {"current": ["TIMEOUT"]}, "tres": {}}
    job["time"] = {"start": T0, "end": {"set": True, "number": T0 + 10**6}}
    ended = save(tmp_path, json.dumps({"jobs": [job, {"job_id": "x"}]}), "b")
    load(running, job="run")
    assert "1 job skipped: malformed (job 2" in load(ended)
    load(running)
    assert stored("allocations", f"{ATTEMPTS}, job") == [
        ("7", 0, 10**6, "TIMEOUT", ["n1"], None, 0, "run")
    ]


@pytest.mark.parametrize(
    "text", ["JobID|State\n7|FAILED\n", "JobID  State Start\n-----  ----- --\n"]
)
def test_sacct_that_cannot_be_used_says_what_to_run(tmp_path, text):
    with pytest.raises(InputError, match="run sacct -D -P"):
        load(save(tmp_path, text))


def test_a_pod_is_an_allocation_and_its_environment_stays_out(tmp_path):
    container = {
        "env": [{"name": "TOKEN", "value": "hunter2"}],
        "resources": {"limits": {"nvidia.com/gpu": "8"}},
    }
    killed = {"exitCode": 137, "reason": "OOMKilled", "finishedAt": "2026-05-28T20:27:40Z"}
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "w-0", "namespace": "ml", "labels": {"job-name": "run"}},
        "spec": {"nodeName": "n1", "containers": [container]},
        "status": {
            "phase": "Running",
            "startTime": "2026-05-28T20:26:40Z",
            "containerStatuses": [{"name": "main", "lastState": {"terminated": killed}}],
        },
    }
    load(save(tmp_path, json.dumps(pod)))
    assert stored("allocations", ATTEMPTS) == [("ml/run", 0, None, "Running", ["n1"], 8, None)]
    assert stored("cluster_events", "t, host, kind, code") == [(60, "n1", "OOMKilled", 137)]
    assert "hunter2" not in str(stored("allocations", "*") + stored("cluster_events", "*"))


def test_an_event_that_goes_on_repeating_stays_one_row(tmp_path):
    for count in (2, 5):
        event = {
            "kind": "Event",
            "metadata": {},
            "regarding": {"kind": "Node", "name": "n1"},
            "reason": "NodeNotReady",
            "note": "see https://u:hunter2@host/log?key=1",
            "eventTime": "2026-05-28T20:26:40.000000Z",
            "series": {"count": count, "lastObservedTime": "2026-05-28T20:30:00.000000Z"},
        }
        load(save(tmp_path, json.dumps({"apiVersion": "v1", "items": [event]})))
    assert stored("cluster_events", "t, host, repeats, message") == [
        (0, "n1", 5, "see https://host/log")
    ]


@pytest.mark.parametrize(
    ("chatter", "line", "table"),
    [
        (
            "[Thu May 28 20:00:00 2026] audit: denied",
            f"[Thu May 28 20:26:40 2026] {XID}",
            "cluster_events",
        ),
        ("May 28 20:00:00 n1 CRON: opened", f"May 28 20:26:40 n1 kernel: {XID}", "cluster_events"),
        ("loading a shard of the data set", "n1:1:2 [0] NCCL INFO Using network IB", "placements"),
    ],
)
def test_a_log_is_known_by_lines_far_below_its_top(tmp_path, chatter, line, table):
    load(save(tmp_path, f"{chatter}\n" * 3000 + f"{line}\n"), host="n1")
    assert stored(table, "t, host") == [(0, "n1")]


def test_sacct_with_elapsed_seconds_and_no_end(tmp_path):
    load(save(tmp_path, f"JobID|State|Start|ElapsedRaw\n7|FAILED|{T0}|90\n"))
    assert stored("allocations", "end_ns - start_ns") == [(90 * S,)]
