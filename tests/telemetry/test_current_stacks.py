"""What recent versions of NCCL, DCGM, Slurm and Kubernetes write, and tables that wrap them."""

import json

import polars as pl
import pytest

import laggard
from laggard.analysis.correlate import add_details
from laggard.errors import InputError
from support.telemetry import T0, finding, load, save, store_job, stored


@pytest.mark.parametrize("source", ["", "p2p.cc:688 ", "net_ib/p2p.cc:688 (operator()) "])
@pytest.mark.parametrize("above", [0, 3000])
def test_nccl_warnings_whatever_names_their_source(tmp_path, source, above):
    said = (
        "NET/IB: Got completion from peer 10.0.0.9<1> with status=IBV_WC_RETRY_EXC_ERR(12) mlx5_3"
    )
    text = "some other output of the job\n" * above
    text += f"[2026-05-28 20:26:45] n7:41:42 [3] {source}NCCL WARN {said}\n"
    text += f"[2026-05-28 20:26:46] n7:41:42 [3] {source}NCCL ATTN look here\n"
    assert "garbled" not in load(save(tmp_path, text))
    assert stored("cluster_events", "t, host, kind, code, device") == [
        (5, "n7", "link_error", 12, "mlx5_3"),
        (6, "n7", "warning", None, None),
    ]


def scrapes(series):
    """Prometheus text from (metric, host, gpu, second, value)."""
    return "".join(
        f'DCGM_FI_DEV_{name}{{Hostname="{host}",gpu="{gpu}"}} {value} {(T0 + t) * 1000}\n'
        for name, host, gpu, t, value in series
    )


def everywhere(name, value):
    places = [(f"n{rank // 2}", rank % 2) for rank in range(8)]
    return [(name, *at, t, value(at, t)) for at in places for t in range(0, 1260, 30)]


@pytest.mark.parametrize(
    ("since", "offset", "detail"), [(600, 0, "xid"), (0, 0, None), (600, 7, None)]
)
def test_an_xid_series_that_appears_among_a_gpus_scrapes_is_new(tmp_path, since, offset, detail):
    """With an offset, it comes from another collector, whose earlier readings nobody has."""
    job = store_job()
    xids = [("XID_ERRORS", "n2", 1, t + offset, 94) for t in range(since, 1260, 30)]
    load(save(tmp_path, scrapes(everywhere("GPU_TEMP", lambda at, t: 60) + xids)))
    assert add_details(job, [finding()])[0].detail == detail
    errors = laggard.query("gpu_errors").select("host", "gpu", "xid", "errors").rows()
    assert errors == ([("n2", 1, 94, 1)] if detail else [])


@pytest.mark.parametrize(
    "field",
    [
        *("ERROR_DL_CRC", "ERROR_DL_RECOVERY", "ERROR_DL_REPLAY", "REPLAY_TOTAL"),
        *("COUNT_RX_MALFORMED_PACKET_ERRORS", "COUNT_LINK_RECOVERY_FAILED_EVENTS"),
        "EFFECTIVE_ERROR_TOTAL",
    ],
)
def test_newer_nvlink_counters_explain_a_slow_network(tmp_path, field):
    job = store_job()
    count = lambda at, t: max(0, t - 500) if at == ("n2", 1) else 0  # noqa: E731
    load(save(tmp_path, scrapes(everywhere(f"NVLINK_{field}", count))))
    assert add_details(job, [finding("network", ranks=())])[0].detail == "link_errors"
    assert laggard.query("network_errors")["host"].to_list() == ["n2"]


def pod(name, resources=None, **spec):
    return {
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "ml", "creationTimestamp": "2026-05-28T20:00:00Z"},
        "spec": {"containers": [{"resources": resources or {}}], **spec},
    }


@pytest.mark.parametrize("driver", ["gpu.nvidia.com", "gaudi.intel.com", "tpu.google.com"])
def test_a_pods_gpus_of_any_maker_and_through_claims(tmp_path, driver):
    drivers = [driver] * 4 + ["compute-domain.nvidia.com"]
    claim = {
        "kind": "ResourceClaim",
        "metadata": {"name": "d-gpus-x1", "namespace": "ml"},
        "spec": {"devices": {}},
        "status": {"allocation": {"devices": {"results": [{"driver": d} for d in drivers]}}},
    }
    from_template = [{"name": "gpus", "resourceClaimTemplateName": "four"}]
    named = {"resourceClaimStatuses": [{"name": "gpus", "resourceClaimName": "d-gpus-x1"}]}
    items = [
        pod("a", {"limits": {"amd.com/gpu": "8", "cpu": "64"}, "requests": {"amd.com/gpu": "8"}}),
        pod("b", {"limits": {"nvidia.com/mig-3g.40gb": "2", "nvidia.com/gpumem": "4000"}}),
        pod("c", {"requests": {"amd.com/cpx_nps4": 3}}),
        pod("d", resourceClaims=from_template) | {"status": named},
        pod("e", resourceClaims=[{"name": "gpus", "resourceClaimName": "elsewhere"}]),
        pod("f", {"limits": {"cpu": "1"}}),
        pod("g", {"limits": {f"deviceclass.resource.kubernetes.io/{driver}": "2"}}),
        claim,
    ]
    warnings = load(save(tmp_path, json.dumps({"apiVersion": "v1", "items": items})))
    assert dict(stored("allocations", "name, gpus")) == {
        "a": 8, "b": 2, "c": 3, "d": 4, "e": None, "f": 0, "g": 2,
    }  # fmt: skip
    assert "pods,resourceclaims" in warnings and "skipped" not in warnings


COMPONENTS = [
    # Offset, state, start, end, nodes, GPUs, exit code.
    (0, "CANCELLED", 0, 100, "n[0-1]", 16, 0),
    (1, "NODE_FAIL", 0, 101, "n2", 4, 1),
    (0, "COMPLETED", 200, 900, "n[0-1]", 16, 0),
    (1, "COMPLETED", 201, 900, "n3", 4, 0),
]


def sacct_table():
    lines = ["JobID|JobName|State|Start|End|NodeList|AllocTRES|ExitCode"]
    for offset, state, start, end, nodes, gpus, code in COMPONENTS:
        rest = f"{state}|{T0 + start}|{T0 + end}|{nodes}|gres/gpu={gpus}|{code}:0"
        lines += [f"123+{offset}|train|{rest}", f"123+{offset}.0|python|{rest}"]
    return "\n".join([*lines, f"200|other|COMPLETED|{T0}|{T0 + 5}|n9|cpu=1|0:0\n"])


def sacct_json():
    def job(number, het, state, start, end, nodes, gpus, code):
        return {
            "job_id": number,
            "het": het,
            "state": {"current": [state]},
            "time": {"start": T0 + start, "end": T0 + end},
            "nodes": nodes,
            "exit_code": {"return_code": code},
            "tres": {"allocated": [{"type": "gres", "name": "gpu", "count": gpus}]},
        }

    jobs = [
        job(123 + offset, {"job_id": 123, "job_offset": {"set": True, "number": offset}}, *rest)
        for offset, *rest in COMPONENTS
    ]
    jobs.append(job(200, {"job_id": 0, "job_offset": None}, "COMPLETED", 0, 5, "n9", 0, 0))
    return json.dumps({"jobs": jobs})


@pytest.mark.parametrize("text", [sacct_table(), sacct_json()], ids=["table", "json"])
def test_a_heterogeneous_slurm_job_is_one_allocation_an_attempt(tmp_path, text):
    load(save(tmp_path, text))
    columns = "scheduler_job, t, (end_ns - start_ns) // 1000000000, state, exit_code, hosts, gpus"
    assert stored("allocations", columns) == [
        ("123", 0, 101, "NODE_FAIL", 1, ["n0", "n1", "n2"], 20),
        ("123", 200, 700, "COMPLETED", 0, ["n0", "n1", "n3"], 20),
        ("200", 0, 5, "COMPLETED", 0, ["n9"], 0),
    ]


@pytest.mark.parametrize("parquet", [False, True])
def test_a_table_with_a_column_for_each_metric(tmp_path, parquet):
    path = save(
        tmp_path,
        """
        timestamp,Hostname,gpu,device,modelName,DCGM_FI_DEV_SM_CLOCK,DCGM_FI_DEV_NEW,memory_used_mib
        2026-05-28T20:26:40Z,a,0,nvidia0,H100,1980,7,100
        2026-05-28T20:26:55Z,a,0,nvidia0,H100,2147483632,,200
        """,
    )
    if parquet:
        pl.read_csv(path.read_bytes()).write_parquet(path)
    load(path)
    assert stored("telemetry", "t, host, gpu, device, metric, value") == [
        (0, "a", 0, None, "DCGM_FI_DEV_NEW", 7),
        (0, "a", 0, None, "memory_used_mib", 100),
        (0, "a", 0, None, "sm_clock_mhz", 1980),
        (15, "a", 0, None, "memory_used_mib", 200),
    ]


def test_a_wrapper_of_nvidia_smi_with_the_date_and_the_time_apart(tmp_path):
    rows = [f"28-05-2026,20:26:4{t},{60 + t + gpu},1000\n" for t in range(3) for gpu in (0, 10)]
    load(save(tmp_path, "Date,Time,Temperature,Memory Used\n" + "".join(rows)), host="a")
    assert stored("telemetry", "t, value", "metric = 'gpu_temperature_c'") == [
        (0, 60), (0, 70), (1, 61), (1, 71), (2, 62), (2, 72),
    ]  # fmt: skip


def test_a_loop_of_nvidia_smi_without_times_is_refused(tmp_path):
    text = "temperature.gpu, clocks.current.sm [MHz]\n60, 1980 MHz\n89, 1410 MHz\n"
    with pytest.raises(InputError, match="add timestamp,index to the query"):
        load(save(tmp_path, text))


def test_dmon_titles_of_nvlink_counters(tmp_path):
    text = "#Entity NFELT NLCRC NLLR NLLRF NLEFBF\nID BER\nGPU 0 1 2 3 4 1.5e-12\n"
    load(save(tmp_path, text), host="n1", at=str(T0))
    assert dict(stored("telemetry", "metric, value")) == {
        "nvlink_flit_errors_total": 1,
        "nvlink_link_crc_errors_total": 2,
        "nvlink_attempted_recoveries_total": 3,
        "nvlink_failed_recoveries_total": 4,
        "nvlink_effective_ber": 1.5e-12,
    }


@pytest.mark.parametrize("between", ["", "Thu Jan  1 10:00:00 UTC 2026\n"])
def test_a_shell_loop_of_nvidia_smi_without_times_is_refused(tmp_path, between):
    text = f"{between}index, clocks.current.sm [MHz]\n0, 1980 MHz\n1, 1980 MHz\n" * 3
    with pytest.raises(InputError, match="add timestamp to the query"):
        load(save(tmp_path, text), host="n1")


@pytest.mark.parametrize("labels", [("n1: ", "n2: "), (" 9: ", "10: ")])
def test_nvidia_smi_behind_a_launchers_labels_needs_a_column_of_hosts(tmp_path, labels):
    def output(column, cell):
        return "".join(
            f"{label}timestamp, index, temperature.gpu{column}\n"
            f"{label}2026/05/28 20:26:41.000, 3, {60 + host}{cell.format(host)}\n"
            for host, label in enumerate(labels, 1)
        )

    with pytest.raises(InputError, match="may mix hosts"):
        load(save(tmp_path, output("", "")), host="n1")
    load(save(tmp_path, output(", hostname", ", n{}")))
    assert stored("telemetry", "t, host, gpu, value") == [(1, "n1", 3, 61), (1, "n2", 3, 62)]


def test_step_lines_labelled_by_the_components_of_a_heterogeneous_job(tmp_path):
    lines = (
        f"P{rank}  0: {json.dumps({'step': step, 'rank': rank, 'step_time': 1.5})}\n"
        for step in range(3)
        for rank in range(2)
    )
    (tmp_path / "job.out").write_text("".join(lines))
    result = laggard.diagnose(tmp_path / "job.out")
    assert (result.steps, result.coverage.ranks_seen) == (3, 2)
