"""Others' files, against values read from them by other means."""

import json
from datetime import UTC, datetime

import pytest

from laggard.errors import InputError
from support.telemetry import S, load, stored


@pytest.fixture
def folder(samples):
    return samples / "telemetry"


def unix(text):
    return int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()) * S


def test_dcgm_replies(folder):
    names = {
        "gpu-temp": "gpu_temperature_c",
        "power-usage": "power_w",
        "fb-used": "memory_used_mib",
    }
    expected = []
    for name, metric in (names | {"gpu-util": "gpu_utilization_percent"}).items():
        path = folder / f"dcgm-exporter/prometheus-instant-{name}.json"
        assert load(path) == ""
        for one in json.loads(path.read_text())["data"]["result"]:
            labels, (time, value) = one["metric"], one["value"]
            at = round(time * 1000) * 10**6
            expected.append((at, labels["Hostname"], int(labels["gpu"]), metric, float(value)))
    assert stored("telemetry", "time_ns, host, gpu, metric, value") == sorted(expected)


def test_dcgm_scrapes(folder):
    load(folder / "dcgm-exporter/h100x8-scrape-excerpt.prom")
    load(folder / "other-constructed/dcgm-exporter-throttle-xid.prom")
    assert stored("telemetry", "count(*)") == [(38,)]
    assert ("gpu-node-1", "power_w", 68.347) in stored(
        "telemetry", "host, metric, value", "gpu = 1"
    )
    assert stored("telemetry", "value", "host = 'node02' AND gpu = 1") == [
        (31,),
        (36,),
        (87,),
        (1155,),
    ]


def test_node_exporter_keeps_every_series(folder):
    path = folder / "node-exporter/e2e-output.txt"
    warnings = load(path, host="n1")
    lines = [line for line in path.read_text().split("\n") if line and line[0] != "#"]
    assert stored("telemetry", "count(*)", "host = 'n1'") == [(len(lines),)]
    assert stored("telemetry", "value", "metric = 'tcp_retransmits_total'") == [(227,)]
    assert "ib_tx_wait_ticks_total is stuck" in warnings


def test_prometheus_matrices(folder):
    path = folder / "prometheus-matrix/up-result-array.json"
    load(path)
    values = [float(v) for one in json.loads(path.read_text()) for _, v in one["values"]]
    assert stored("telemetry", "count(*), sum(value)") == [(len(values), sum(values))]

    assert "truncated" in load(folder / "other-constructed/prometheus-query-range.json")
    retransmits = stored("telemetry", "t, value", "host = 'node02'")
    assert retransmits == [(0, 9000), (15, 9040), (450, 12), (465, 20)]
    with pytest.raises(InputError, match="exceeded maximum resolution"):
        load(folder / "other-constructed/prometheus-error-400.json")


def test_nvidia_smi(folder):
    warnings = load(*sorted(folder.glob("nvidia-smi/*.csv")), host="n1")
    assert "skipped" not in warnings and "not a number" not in warnings
    assert stored("telemetry", "count(DISTINCT time_ns)") == [(8,)]
    at = unix("2026-07-14 08:12:53") + 353 * 10**6
    loaded = dict(stored("telemetry", "metric, value", f"time_ns = {at}"))
    expected = {"power_w": 631.95, "gpu_temperature_c": 59, "gpu_utilization_percent": 100}
    expected |= {"sm_clock_mhz": 1980, "memory_used_mib": 19818, "temperature_headroom_c": 26}
    assert {name: loaded[name] for name in expected} == expected


def test_dmon(folder):
    load(folder / "other-constructed/dcgmi-dmon.txt")
    assert stored("telemetry", "gpu, value", "metric = 'sm_active_ratio'") == [
        (0, 0.744),
        (1, 0.912),
    ]
    assert stored("telemetry", "count(*)") == [(22,)]


def test_inspector_metrics(folder):
    load(*folder.glob("nccl-inspector-*/**/*.prom"))
    assert stored("telemetry", "host, gpu, value", "metric = 'nccl_bus_gb_per_s'") == [
        ("node01", 0, 40.1049),
        ("nvl72004-T01", 0, 678.263),
    ]
    assert stored("telemetry", "t", "host = 'node01'") == [(1,)] * 3


def test_xids(folder):
    load(folder / "kernel-xid/dmesg-with-xid-119.log")
    assert stored("cluster_events", "min(time_ns), count(*), min(code), min(device)") == [
        (unix("2025-02-23 16:24:18"), 5, 119, "0000:9b:00")
    ]


def test_nccl_logs(folder):
    load(folder / "nccl-debug-logs/efa-2x8-a100-allreduce.log")
    assert stored("placements", "rank, host[-1], gpu, transport") == [
        (rank, str(rank // 8), rank % 8, "AWS Libfabric") for rank in range(16)
    ]
    load(folder / "nccl-debug-logs/nccl-2.29-socket-fallback-head.log")
    assert stored("placements", "transport, pci", "host = 'lab'") == [("Socket", "0000:02:00")]
    load(folder / "other-constructed/nccl-debug-ib.log")
    assert stored("placements", "rank, nics", "NOT gpu_direct") == [(3, ["mlx5_3:1"])]
    assert stored("cluster_events", "kind, code") == [("link_error", 12)] * 2


def test_sacct_json(folder):
    load(*sorted(folder.glob("slurm-sacct-json/*.json")))
    assert stored("allocations", "scheduler_job, state, len(hosts), gpus, end_ns // 1e9") == [
        ("20247445_100", "FAILED", 4, 16, 1693865044),
        ("4", "RUNNING", 1, 2, None),
        ("55978384", "REQUEUED", 1, 1, 1673369386),
    ]


def test_sacct_tables(folder):
    paths = sorted(folder.glob("slurm-sacct-parsable/sample*"))
    assert "skipped" not in load(*paths, folder / "other-constructed/sacct-duplicates.txt")
    assert stored("allocations", "len(hosts), gpus, start_ns", "scheduler_job = '200131'") == [
        (256, 2048, unix("2023-01-16 00:56:11"))
    ]
    assert stored("allocations", "state, len(hosts)", "scheduler_job = '1234'") == [
        ("NODE_FAIL", 2),
        ("PREEMPTED", 2),
        ("RUNNING", 5),
    ]
    midnight = folder / "slurm-sacct-parsable/sample-sacct-output-midnight-edge-case.txt"
    ids = {line.split("|")[0].split(".")[0] for line in midnight.read_text().splitlines()[1:]}
    assert ids <= {job for (job,) in stored("allocations", "scheduler_job")}


def test_kubernetes(folder):
    assert load(*folder.glob("kubernetes/*.json")) == ""
    assert stored("cluster_events", "count(*), sum(repeats)") == [(18, 37)]
    assert stored("allocations", "state, exit_code, hosts") == [("OOMKilled", 137, ["minikube"])]


def test_the_fault_trace(folder):
    load(folder / "fault-trace-infinitehbd/fault_trace.json")
    summary = "count(*) FILTER (kind = 'fault_start'), count(*), count(DISTINCT host), min(time_ns)"
    assert stored("cluster_events", summary) == [(584, 1168, 231, 336_571_200_000_000)]
