"""A finding gains a detail only from a signal that sets its culprit apart while it is slow.

The job is that of `store_job`: rank 5 is GPU 1 of host n2, and steps are slow from 500 s on.
"""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from laggard.analysis.correlate import add_details, culprit_telemetry, with_telemetry
from laggard.analysis.correlate.hosts import match_hosts
from laggard.lake import Lake, StoredJob
from support.diagnoses import diagnosis
from support.telemetry import T0, S, finding, load, save, store_job

SLOW, NORMAL, ALWAYS = range(500, 1250), range(500), range(1250)
TIMES = range(5, 1250, 10)
HOSTS = ("n0", "n1", "n2", "n3")


def record(metric, usual, odd, at=("n2",), when=SLOW, *, part=1, hosts=HOSTS, shift=0, **more):
    """Every GPU or host reads `usual`, but `part` of the hosts `at` reads `odd` during `when`.

    A counter rises by that much a second. `part` is a GPU index, a device, or None.
    """
    parts = (0, 1) if isinstance(part, int) else {part, part and "mlx5_0:1"}
    rows = []
    for host in hosts:
        for one in parts:
            total = 1000.0
            for t in TIMES:
                value = odd if host.split(".")[0] in at and one == part and t in when else usual
                total += 10 * value
                rows.append(
                    {
                        "time_ns": (T0 + t + shift * (host in at)) * S,
                        "host": host,
                        "gpu" if isinstance(one, int) else "device": one,
                        "metric": metric,
                        "value": total if metric.endswith("_total") else float(value),
                    }
                    | more
                )
    with Lake().write_cluster() as writer:
        writer.append("telemetry", pl.DataFrame(rows))


def detailed(job, *arguments, **fields):
    [found] = add_details(job, [finding(*arguments, **fields)])
    return found


FAULTS = [
    ("thermal_throttle", "slow_worker", "clock_reasons_mask", 1, 0x24, 1),
    ("thermal_throttle", "slow_worker", "thermal_throttle_s_total", 0, 0.5, 1),
    ("power_cap", "slow_worker", "clock_reasons_mask", 0, 0x4, 1),
    ("power_cap", "slow_worker", "power_limit_w", 700, 400, 1),
    ("ecc", "slow_worker", "ecc_corrected_total", 0, 2, 1),
    ("pcie", "slow_worker", "pcie_width", 16, 4, 1),
    ("pcie", "data_loading", "pcie_replays_total", 0, 9, 1),
    ("link_errors", "network", "ib_symbol_errors_total", 0.01, 5, "mlx5_1:1"),
    ("congestion", "network", "tcp_retransmits_total", 1, 80, None),
    ("storage", "data_loading", "storage_latency_ms", 4, 90, None),
    ("cpu_contention", "host_stall", "cpu_pressure_s_total", 0.01, 0.6, None),
    ("cpu_contention", "host_stall", "cpu_idle_s_total", 0.6, 0.01, "7"),
    ("cpu_contention", "host_stall", "cpu_utilization", 45, 99, None),
    ("storage", "data_loading", "disk_busy_s_total", 0.4, 0.99, None),
]


@pytest.mark.parametrize(("detail", "cause", "metric", "usual", "odd", "part"), FAULTS)
def test_each_fault_is_named(detail, cause, metric, usual, odd, part):
    job = store_job()
    record(metric, usual, odd, part=None if part == "7" else part)
    found = detailed(job, cause, ranks=[] if cause == "network" else [5])
    assert found.detail == detail
    assert found.evidence[0] == "late" and found.evidence[1].startswith("n2")
    assert "n2" in found.action


@pytest.mark.parametrize("fault", [FAULTS[0], FAULTS[4], FAULTS[5], FAULTS[10]], ids=lambda f: f[2])
@pytest.mark.parametrize(
    "decoy",
    [{"at": ("n1",)}, {"at": HOSTS}, {"when": NORMAL}, {"when": ALWAYS}, {"hosts": HOSTS[:2]}],
    ids=["elsewhere", "everywhere", "earlier", "also when normal", "not collected"],
)
def test_a_signal_must_differ_and_coincide(fault, decoy):
    _, cause, metric, usual, odd, part = fault
    job = store_job()
    record(metric, usual, odd, part=part, **decoy)
    found = detailed(job, cause)
    assert (found.detail, found.evidence, found.action) == (None, ["late"], "Drain it.")


def test_the_evidence_gives_the_figures():
    job = store_job()
    record("power_limit_w", 700, 400)
    assert detailed(job).evidence[1] == (
        "n2 GPU 1: power limit (power_limit_w) at 400 W while the job was slow, against 700 W on "
        "7 other GPUs and 700 W in normal steps"
    )


@pytest.mark.parametrize("every_gpu", [None, 1])
def test_the_neighbouring_gpu_is_not_the_culprit_unless_gpus_are_unknown(every_gpu):
    record("clock_reasons_mask", 0, 0x20, part=0)
    assert detailed(store_job()).detail is None
    with Lake().write("run") as writer:
        ranks = writer.previous.read("ranks")
        writer.drop("ranks")
        writer.append("ranks", ranks.with_columns(gpu=every_gpu))
    found = detailed(Lake().job("run"))
    assert found.detail == "thermal_throttle" and "does not say which GPU" in found.evidence[-1]


@pytest.mark.parametrize(
    ("metric", "hot"), [("gpu_temperature_c", 88), ("memory_temperature_c", 96)]
)
def test_heat_alone_is_no_throttling_but_with_a_low_clock_it_is(metric, hot):
    job = store_job()
    record(metric, 78, hot, when=ALWAYS)
    assert detailed(job).detail is None
    record("sm_clock_mhz", 1980, 1200)
    assert detailed(job).detail == "thermal_throttle"


@pytest.mark.parametrize(("clock", "detail"), [(1980, None), (1400, "power_cap")])
def test_a_power_cap_matters_only_if_the_clock_falls(clock, detail):
    job = store_job()
    record("clock_reasons_mask", 0, 0x4)
    record("sm_clock_mhz", 1980, clock)
    assert detailed(job).detail == detail


def test_noise_in_every_signal_explains_nothing():
    job, random = store_job(), np.random.default_rng(0)
    grid = pl.DataFrame(
        [(host, gpu, (T0 + t) * S) for host in HOSTS for gpu in (0, 1) for t in TIMES[::3]],
        schema=["host", "gpu", "time_ns"],
        orient="row",
    )
    count = grid.height
    readings = {
        "sm_clock_mhz": random.normal(1900, 40, count),
        "gpu_temperature_c": random.normal(78, 4, count),
        "clock_reasons_mask": random.choice([0, 0, 1, 4], count),
        "tcp_retransmits_total": random.poisson(200, count).cumsum(),
        "ib_symbol_errors_total": random.poisson(2, count).cumsum(),
        "storage_latency_ms": random.lognormal(2, 0.7, count),
        "load_average": random.normal(40, 10, count),
    }
    with Lake().write_cluster() as writer:
        for metric, values in readings.items():
            writer.append("telemetry", grid.with_columns(metric=pl.lit(metric), value=values))
    for ranks in ([1], [4], [6], []):
        assert detailed(job, "unknown", ranks=ranks).detail is None


def test_a_hot_gpu_does_not_explain_slow_loading():
    job = store_job()
    record("clock_reasons_mask", 0, 0x20)
    assert detailed(job, "data_loading").detail is None


def test_shared_storage_explains_a_stall_of_every_rank():
    job = store_job()
    record("disk_reads_total", 100, 100, part=None)
    record("disk_read_s_total", 0.1, 8, at=HOSTS, part=None)
    found = detailed(job, "data_loading", ranks=[])
    assert found.detail == "storage" and "at 80 ms" in found.evidence[1]
    assert "the job's hosts" in found.action


def test_a_fault_that_comes_and_goes_is_matched_step_by_step():
    job = store_job(slow=[*range(10, 20), *range(80, 90)])
    record("clock_reasons_mask", 0, 0x20, when=[*range(100, 250), *range(850, 1000)])
    record("pcie_width", 16, 4, when=range(300, 800))
    found = detailed(job, steps=(10, 89), pattern="transient")
    assert found.detail == "thermal_throttle" and len(found.evidence) == 2


def test_a_short_profile_uses_the_scrapes_beside_it():
    job = store_job(steps=1, slow=())
    record("clock_reasons_mask", 0, 0x20, when=ALWAYS, shift=20)
    assert detailed(job, steps=(0, 0)).detail == "thermal_throttle"


@pytest.mark.parametrize(
    ("stamps", "detail"),
    [
        ({"shift": 600}, "thermal_throttle"),
        ({"server_clock": True}, "thermal_throttle"),
        ({}, None),
    ],
)
def test_a_host_whose_clock_is_ahead(stamps, detail):
    job = store_job(offsets=[0, 0, 0, 0, 600, 600, 0, 0])
    record("clock_reasons_mask", 0, 0x20, **stamps)
    assert detailed(job).detail == detail


def test_full_host_names_match_short_ones():
    job = store_job()
    record("clock_reasons_mask", 0, 0x20, hosts=[f"{host}.example.org" for host in HOSTS])
    assert detailed(job).detail == "thermal_throttle"


def test_host_names_that_could_be_two_machines_do_not_match():
    assert match_hosts(["N1", "n2.a"], ["n1.a.", "n2", "n10"]) == {"n1.a.": "N1", "n2": "n2.a"}
    assert match_hosts(["n1"], ["n1.a", "n1.b"]) == {}
    assert match_hosts(["n1.a"], ["n1.a", "n1.b"]) == {"n1.a": "n1.a"}
    assert match_hosts(["10.0.0.1"], ["10.0.0.2", "10"]) == {}


@pytest.mark.parametrize(("when", "detail"), [(SLOW, "xid"), (ALWAYS, None)])
def test_only_a_new_xid_code_counts(when, detail):
    job = store_job()
    record("xid_last_code", 0, 79, when=when)
    assert detailed(job).detail == detail


@pytest.mark.parametrize(
    ("seconds", "bus", "detail"), [(499, "64", "xid"), (400, "64", None), (600, "53", None)]
)
def test_a_kernel_xid_finds_its_gpu_by_address(tmp_path, seconds, bus, detail):
    job = store_job()
    scrape = "".join(
        f'DCGM_FI_DEV_GPU_TEMP{{gpu="{gpu}",pci_bus_id="00000000:{at}:00.0",hostname="n2"}} 60\n'
        for gpu, at in enumerate(("53", "64"))
    )
    minute, second = divmod(26 * 60 + 40 + seconds, 60)
    log = f"[Thu May 28 20:{minute}:{second:02d} 2026] NVRM: Xid (PCI:0000:{bus}:00): 119, late\n"
    load(save(tmp_path, scrape, "scrape"), save(tmp_path, log, "dmesg"), host="n2")
    assert detailed(job).detail == detail


@pytest.mark.parametrize(("hosts", "detail"), [(("n2", "n0"), "xid"), (HOSTS[:3], None)])
def test_an_xid_that_most_hosts_have_sets_no_one_apart(tmp_path, hosts, detail):
    job = store_job()
    line = "2026-05-28T20:36:40Z {} kernel: NVRM: Xid (PCI:0000:53:00): 43, stopped\n"
    load(save(tmp_path, "".join(map(line.format, hosts))))
    assert detailed(job).detail == detail


def test_a_detail_for_one_culprit_keeps_the_advice_for_the_others():
    job = store_job()
    record("clock_reasons_mask", 0, 0x20)
    assert detailed(job, ranks=[0, 5]).action.endswith("As for the rest: Drain it.")


def nccl_log(folder, sockets=()):
    lines = []
    for rank in range(8):
        gpu = rank % 2
        said = (
            "NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB",
            f"Using network {'Socket' if rank in sockets else 'IB'}",
            f"comm 0x1 rank {rank} nranks 8 cudaDev {gpu} busId {gpu}000 - Init COMPLETE",
            f"Channel 00 : 0[0] -> 1[1] [send] via NET/IB/{gpu}",
        )
        lines += [f"n{rank // 2}:{rank}:1 [{gpu}] NCCL INFO {text}\n" for text in said]
    return save(folder, "".join(lines))


@pytest.mark.parametrize(
    ("sockets", "first_step", "detail"),
    [([4, 5], 0, "socket_fallback"), (range(8), 0, None), ([4, 5], 50, None)],
)
def test_socket_fallback(tmp_path, sockets, first_step, detail):
    job = store_job()
    load(nccl_log(tmp_path, sockets), job="run")
    found = detailed(job, "network", ranks=[], steps=(first_step, 99))
    assert found.detail == detail
    assert ("TCP sockets" in found.evidence[-1]) == (len(sockets) < 8)


def test_socket_fallback_after_a_relaunch(tmp_path):
    job = store_job(break_before=50)
    load(nccl_log(tmp_path, [4, 5]), job="run")
    found = detailed(job, "network", ranks=[])
    assert (found.detail, found.hosts) == ("socket_fallback", ["n2"])


@pytest.mark.parametrize(("rank", "detail"), [(5, "link_errors"), (4, None)])
def test_link_errors_must_be_on_the_rank_s_own_nic(tmp_path, rank, detail):
    job = store_job()
    load(nccl_log(tmp_path), job="run")
    record("ib_symbol_errors_total", 0, 5, part="mlx5_1:1")
    assert detailed(job, "unknown", ranks=[rank]).detail == detail


@pytest.mark.parametrize(("members", "detail"), [([4, 6], "link_errors"), ([0, 2], None)])
def test_a_slow_link_is_explained_only_by_its_members(members, detail):
    job = store_job()
    record("ib_symbol_errors_total", 0, 5, part="mlx5_1:1")
    assert detailed(job, "network", ranks=[], involved_ranks=members).detail == detail


def test_a_hang_is_explained_by_what_happened_at_the_end():
    job = store_job()
    record("xid_last_code", 0, 79, when=range(1200, 1250))
    assert detailed(job, "hang", steps=(None, None)).detail == "xid"


def test_without_telemetry_no_table_is_read(monkeypatch):
    job, findings = store_job(), [finding()]
    monkeypatch.setattr(StoredJob, "read", None)
    assert add_details(job, findings) is findings
    assert culprit_telemetry(job, findings[0]).is_empty()


def test_the_chart_sets_the_culprit_beside_its_peers():
    job = store_job()
    record("sm_clock_mhz", 1980, 1200)
    record("clock_reasons_mask", 0, 0x20)
    chart = culprit_telemetry(job, detailed(job))
    assert chart["metric"].unique(maintain_order=True).to_list() == [
        "thermal throttling",
        "SM clock",
    ]
    clock = chart.filter(metric="SM clock")
    assert clock.row(0) == ((T0 + 5) * S, "SM clock", "MHz", 1980, 1980, 1980, 1980)
    assert clock.row(-1) == ((T0 + 1245) * S, "SM clock", "MHz", 1200, 1980, 1980, 1980)


OWN_NAMES = [
    ("thermal_throttle", "slow_worker", "Thermal_Throttle", 0, 1),
    ("power_cap", "slow_worker", "gpu_power_limit_watts", 700, 400),
    ("ecc", "slow_worker", "ecc_errors", 0, 9),
    ("link_errors", "network", "switch_port_errors", 0, 900),
    ("link_errors", "network", "link_flaps", 0, 2),
    ("link_errors", "network", "ib_symbol_errors_per_s", 0, 4),
    ("congestion", "network", "pfc_pause_frames", 0, 90_000),
    ("storage", "data_loading", "read_latency_ms", 2, 80),
    ("storage", "data_loading", "lustre_latency_s", 0.002, 0.08),
    (None, "data_loading", "nfs_read_latency_ms", 0.1, 0.9),
    (None, "network", "gc_pause_ms", 0, 90_000),
    (None, "network", "application_errors", 0, 900),
]


@pytest.mark.parametrize(("detail", "cause", "metric", "usual", "odd"), OWN_NAMES)
def test_a_table_may_use_its_own_names(detail, cause, metric, usual, odd):
    job = store_job()
    record(metric, usual, odd, part=None, when=range(510, 1250))
    assert detailed(job, cause, ranks=[] if cause == "network" else [5]).detail == detail


def test_an_old_count_that_stands_still_explains_nothing():
    job = store_job(slow=range(100))
    record("switch_port_errors", 0, 900, part=None, when=ALWAYS)
    assert detailed(job, "network", ranks=[], steps=(0, 99)).detail is None


@pytest.mark.parametrize(
    ("also", "detail"),
    [
        (None, "thermal_throttle"),
        (("sm_clock_mhz", 1980, 1980), None),
        (("clock_reasons_mask", 0, 0), None),
        (("clock_reasons_mask", 0, 0x8), "thermal_throttle"),
        (("clock_reasons_mask", 0, 0x4), "power_cap"),
    ],
)
def test_great_heat_counts_unless_the_gpu_says_otherwise(also, detail):
    job = store_job()
    record("gpu_temperature_c", 60, 91)
    if also:
        record(*also)
    found = detailed(job)
    assert found.detail == detail
    assert sum("91 C" in line for line in found.evidence) == 1


def test_a_warm_inlet_is_evidence_and_explains_a_low_clock():
    job = store_job()
    record("inlet_temp_c", 22, 39, part=None)
    found = detailed(job)
    assert found.detail is None and "39 C" in found.evidence[1]
    record("sm_clock", 1980, 1300)
    assert detailed(job).detail == "thermal_throttle"


@pytest.mark.parametrize(
    ("metric", "odd", "cause"),
    [("clock_reasons_mask", 0x20, "slow_worker"), ("pcie_replays_total", 9, "unknown")],
)
def test_throttling_shows_an_unexplained_late_rank_to_be_a_slow_worker(metric, odd, cause):
    job = store_job()
    record(metric, 0, odd)
    found = detailed(job, "unknown")
    assert found.cause == cause and found.detail


@pytest.mark.parametrize(("at", "hosts"), [(("n2",), ["n2"]), (HOSTS, [])])
def test_a_network_finding_names_the_one_host_with_a_bad_link(at, hosts):
    job = store_job()
    record("ib_symbol_errors_total", 0, 5, at=at, part="mlx5_1:1")
    found = detailed(job, "network", ranks=[])
    assert (found.detail, found.ranks, found.hosts) == ("link_errors", [], hosts)


@pytest.mark.parametrize(("second", "detail"), [(475, "xid"), (440, None)])
def test_an_xid_shortly_before_a_long_slowness_explains_it(tmp_path, second, detail):
    job = store_job()
    line = f"{T0 + second}.000000 n2 kernel: NVRM: Xid (PCI:0000:9b:00): 63, pid=7\n"
    load(save(tmp_path, line))
    assert detailed(job).detail == detail


def test_a_record_that_ended_before_the_job_explains_nothing():
    job = store_job(slow=range(100))
    record("clock_reasons_mask", 0, 0x20, when=ALWAYS, at=("n2",), shift=-1260)
    assert detailed(job, steps=(0, 99)).detail is None


@pytest.mark.parametrize(
    ("metric", "odd", "ranks", "confirmed"),
    [
        ("clock_reasons_mask", 0x20, [5], True),
        ("ecc_corrected_total", 2, [5], True),
        ("xid_last_code", 31, [5], False),
        ("clock_reasons_mask", 0x20, [0, 5], False),
    ],
)
def test_only_the_fault_itself_confirms_and_only_then_is_a_host_drained(
    metric, odd, ranks, confirmed
):
    job = store_job()
    record(metric, 0, odd)
    found = detailed(job, ranks=ranks, action="Confirm it.")
    assert found.detail and (found.confidence == "confirmed") == confirmed
    assert ("drain" in found.action.lower()) == confirmed


@pytest.mark.parametrize(
    "fields",
    [
        {"cause": "extra_work"},
        {"cause": "mixed_hardware"},
        {"cause": "slow_worker", "drill": True},
        {"cause": "unknown", "pattern": "periodic"},
        {"cause": "unknown", "pattern": "rotating", "ranks": []},
    ],
)
def test_throttling_does_not_turn_work_or_a_drill_into_blame(fields):
    job = store_job()
    record("clock_reasons_mask", 0, 0x20)
    found = detailed(job, action="Look.", **fields)
    assert (found.cause, found.confidence) == (fields["cause"], "likely")
    assert "drain" not in found.action.lower() and (found.ranks or not found.hosts)


def healthy(job, **fields):
    return with_telemetry(job, replace(diagnosis(verdict="healthy"), **fields))


def test_telemetry_leaves_a_suspect_a_suspect():
    job = store_job()
    record("clock_reasons_mask", 0, 0x20)
    found = healthy(job, suspects=[finding()])
    assert (found.verdict, found.findings, found.suspects) == ("healthy", [], [finding()])


@pytest.mark.parametrize(
    ("readings", "part", "detail"),
    [
        ({"clock_reasons_mask": 0x20}, 1, "thermal_throttle"),
        ({"clock_reasons_mask": 0x80}, 1, "power_cap"),
        ({"sm_clock_mhz": 900, "max_sm_clock_mhz": 1980}, 1, "power_cap"),
        ({"pcie_width": 8, "pcie_max_width": 16}, 1, "pcie"),
        ({"ib_symbol_errors_total": 40}, "mlx5_1:1", "link_errors"),
        ({"clock_reasons_mask": 0x4, "sm_clock_mhz": 1600, "max_sm_clock_mhz": 1980}, 1, None),
        ({"gpu_temperature_c": 88, "pcie_width": 16, "pcie_max_width": 16}, 1, None),
        ({"ib_symbol_errors_total": 0.1}, "mlx5_1:1", None),
    ],
)
def test_a_fault_on_every_machine_is_never_healthy(readings, part, detail):
    job = store_job(slow=())
    for metric, value in readings.items():
        record(metric, value, value, part=part)
    found = healthy(job)
    assert found.verdict == ("inconclusive" if detail else "healthy") and not found.findings
    assert [suspect.detail for suspect in found.suspects] == [detail] * bool(detail)
    for suspect in found.suspects:
        assert not suspect.hosts and "drain" not in suspect.action.lower()
        assert set(Lake().sql(suspect.sql)["host"]) == set(HOSTS)


@pytest.mark.parametrize("sockets", [range(8), [4, 5], ()])
def test_a_job_on_sockets_is_never_healthy(tmp_path, sockets):
    job = store_job(slow=())
    load(nccl_log(tmp_path, sockets), job="run")
    found = healthy(job)
    assert found.verdict == ("inconclusive" if sockets else "healthy")
    if sockets:
        (suspect,) = found.suspects
        assert (suspect.cause, suspect.detail) == ("network", "socket_fallback")
        assert Lake().sql(suspect.sql)["rank"].to_list() == list(sockets)
