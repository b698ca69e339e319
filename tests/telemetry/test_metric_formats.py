"""Prometheus text and replies, nvidia-smi, dcgmi dmon and plain tables."""

import json
from pathlib import Path

import polars as pl
import pytest

from laggard.errors import InputError, UsageError
from laggard.readers.telemetry.vocabulary import METRICS
from support.telemetry import T0, load, save, stored

SAMPLE = "t, host, gpu, metric, value"


def test_dcgm_text_comes_in_our_units_without_its_blanks(tmp_path):
    gpu = 'gpu="1",UUID="GPU-a",pci_bus_id="00000000:9B:00.0",device="nvidia1",Hostname="n1"'
    ms = T0 * 1000
    warnings = load(
        save(
            tmp_path,
            f"""
            # TYPE DCGM_FI_DEV_GPU_TEMP gauge
            DCGM_FI_DEV_GPU_TEMP{{{gpu},pod="a \\"b\\", }} c"}} 61 {ms}
            DCGM_FI_DEV_GPU_TEMP_CELSIUS{{{gpu}}} 62 {ms + 1500}
            DCGM_FI_DEV_GPU_TEMP{{{gpu}}} 2147483634 {ms + 3000}
            DCGM_FI_DEV_POWER_USAGE{{{gpu}}} 140737488355328.0 {ms}
            DCGM_FI_DEV_THERMAL_VIOLATION{{{gpu}}} 2.5e9 {ms}
            DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{{{gpu}}} 7000 {ms}
            DCGM_FI_DEV_SM_CLOCK{{{gpu}}} fast {ms}
            DCGM_FI_DEV_SM_CLOCK{{{gpu} 1980 {ms}
            """,
        )
    )
    assert stored("telemetry", f"{SAMPLE}, device") == [
        (0, "n1", 1, "energy_j_total", 7, None),
        (0, "n1", 1, "gpu_temperature_c", 61, None),
        (0, "n1", 1, "thermal_throttle_s_total", 2.5, None),
        (1.5, "n1", 1, "gpu_temperature_c", 62, None),
    ]
    assert stored("gpus", "host, gpu, pci, uuid") == [("n1", 1, "0000:9b:00", "GPU-a")]
    assert "2 lines skipped: not a Prometheus sample (first at line 8)" in warnings
    assert "2 samples left out: blank" in warnings


def node_scrape(seconds, retransmits, host="n1"):
    return (
        'node_cpu_seconds_total{cpu="3",mode="idle"} 9\n'
        'node_infiniband_symbol_error_total{device="mlx5_0",port="1"} 4\n'
        f"node_netstat_Tcp_RetransSegs {retransmits}\n"
        f"node_time_seconds {T0 + seconds}\n"
        f'node_uname_info{{nodename="{host}"}} 1\n'
    )


def test_node_exporter_gives_its_own_host_and_times(tmp_path):
    assert load(save(tmp_path, node_scrape(0, 5) + node_scrape(15, 8), saved=0)) == ""
    assert stored("telemetry", "t, host, device, metric, value", "metric LIKE '%total'") == [
        (0, "n1", "3", "cpu_idle_s_total", 9),
        (0, "n1", "mlx5_0:1", "ib_symbol_errors_total", 4),
        (0, "n1", None, "tcp_retransmits_total", 5),
        (15, "n1", "3", "cpu_idle_s_total", 9),
        (15, "n1", "mlx5_0:1", "ib_symbol_errors_total", 4),
        (15, "n1", None, "tcp_retransmits_total", 8),
    ]


def test_scrapes_of_two_hosts_in_one_file_are_refused(tmp_path):
    with pytest.raises(InputError, match="several hosts"):
        load(save(tmp_path, node_scrape(0, 5) + node_scrape(0, 8, "n2")))


SCRAPE = 'DCGM_FI_DEV_GPU_TEMP{gpu="0",hostname="n1"} 61\n'


@pytest.mark.parametrize(
    ("name", "options", "seconds", "said"),
    [
        ("scrape", {}, 0, "dated 2026-05-28T20:26:40Z, when the file was saved"),
        (f"dcgm-{T0 + 7}.prom", {}, 7, ""),
        ("scrape", {"at": "2026-05-28T20:27:40Z"}, 60, ""),
        ("scrape", {"at": "2026-05-28 22:26:40", "timezone": "Europe/Paris"}, 0, ""),
    ],
)
def test_a_snapshot_is_dated_and_a_guess_is_stated(tmp_path, name, options, seconds, said):
    warnings = load(save(tmp_path, SCRAPE, name), **options)
    assert stored("telemetry", "t") == [(seconds,)]
    assert said in warnings and bool(said) == bool(warnings)


def test_an_unreadable_moment_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match="--at"):
        load(save(tmp_path, SCRAPE), at="teatime")


def test_of_undated_scrapes_only_the_last_is_read(tmp_path):
    assert "only the last" in load(save(tmp_path, SCRAPE + SCRAPE.replace("61", "70")))
    assert stored("telemetry", "value") == [(70,)]


def test_a_timestamp_that_was_cut_short_is_not_a_sample_from_1975(tmp_path):
    text = f"{SCRAPE.strip()} {T0}000\n{SCRAPE.strip()} {T0 // 10}"
    assert "half written (line 2" in load(save(tmp_path, text))
    assert stored("telemetry", "t") == [(0,)]


@pytest.mark.parametrize("stamp", ["", f" {T0}.5", f" {T0}000"])
def test_a_whole_last_line_needs_no_line_end(tmp_path, stamp):
    load(save(tmp_path, f"{SCRAPE.strip()}{stamp}\nnode_load1 2{stamp}"))
    assert stored("telemetry", "value") == [(2,), (61,)]


def reply(*series, **more):
    result = [{"metric": labels, "values": values} for labels, values in series]
    return json.dumps(
        {"status": "success", "data": {"resultType": "matrix", "result": result}} | more
    )


def test_a_reply_names_hosts_that_are_scraped_by_address(tmp_path):
    at = {"instance": "10.0.0.1:9100"}
    text = reply(
        ({"__name__": "node_load1", **at}, [[T0 + 0.25, "2"], [T0 + 1, "NaN"], ["soon", "3"]]),
        ({"__name__": "node_uname_info", "nodename": "n1", **at}, []),
        ({"__name__": "node_load1", "instance": "[fe80::1]:9100"}, [[T0, "4"]]),
        ({"__name__": "up", "instance": "https://me:hunter2@n3/x?token=abc"}, [[T0, "1"]]),
        (at, [[T0, "1"]]),
        warnings=["results truncated"],
    )
    warnings = load(save(tmp_path, text))
    assert stored("telemetry", "t, host, metric, value, device, server_clock") == [
        (0, "fe80::1", "load_average", 4, None, True),
        (0, "n3", "up", 1, "instance=https://n3/x", True),
        (0.25, "n1", "load_average", 2, None, True),
    ]
    for said in ("results truncated", "1 series skipped", "1 malformed samples", "1 samples left"):
        assert said in warnings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_replies_may_be_appended_and_in_any_encoding(tmp_path, encoding):
    labels = {"__name__": "node_load1", "instance": "n1:9100"}
    text = "\n".join(reply((labels, [[T0 + t, "2"]])) for t in (0, 5))
    load(save(tmp_path, text.encode(encoding)))
    assert stored("telemetry", "t, host") == [(0, "n1"), (5, "n1")]


def test_a_reply_that_is_cut_off_is_refused(tmp_path):
    with pytest.raises(InputError, match="cut off"):
        load(save(tmp_path, reply(({"__name__": "up"}, [[T0, "1"]]))[:-9]))


SMI = """
    timestamp, index, power.draw [W], clocks_event_reasons.active, clocks_event_reasons_counters.sw_power_cap [us]
    2026/05/28 13:26:40.500, 0, 69.85 W, 0x0000000000000024, 1500000 us
    2026/05/28 13:26:41.000, 1, [N/A], 0x0000000000000001, [Not Supported]
    2026/05/28 13:26:42.000, 1, 70
    """  # noqa: E501
SMI_ROWS = [
    (0.5, "n1", 0, "clock_reasons_mask", 36),
    (0.5, "n1", 0, "power_throttle_s_total", 1.5),
    (0.5, "n1", 0, "power_w", 69.85),
    (1, "n1", 1, "clock_reasons_mask", 1),
]


def test_nvidia_smi(tmp_path):
    warnings = load(save(tmp_path, SMI), host="n1", timezone="America/Los_Angeles")
    assert stored("telemetry", SAMPLE) == SMI_ROWS
    assert "1 line skipped" in warnings and "line 4" in warnings


def test_nvidia_smi_without_a_header_needs_its_query(tmp_path):
    header, body = SMI.strip().split("\n", 1)
    path = save(tmp_path, body)
    with pytest.raises(InputError, match="--columns"):
        load(path)
    query = tuple(name.split()[0] for name in header.split(","))
    load(path, host="n1", timezone="-07:00", columns=query)
    assert stored("telemetry", SAMPLE) == SMI_ROWS


def test_nvidia_smi_flags_make_a_mask_and_what_was_assumed_is_said(tmp_path):
    text = """
        timestamp, index, clocks_throttle_reasons.sw_power_cap, clocks_throttle_reasons.hw_thermal_slowdown
        2026/05/28 20:26:40.000, 0, Not Active, Active
        """  # noqa: E501
    warnings = load(save(tmp_path, text))
    assert stored("telemetry", SAMPLE) == [(0, None, 0, "clock_reasons_mask", 0x40)]
    assert "read as UTC" in warnings and "--host" in warnings


def test_dmon_rounds_count_back_from_the_last(tmp_path):
    text = """
        #Entity   SMCLK   TVIOL
        ID        MHz
        GPU 0     1980    2000000000
        GPU 1     1500    N/A
        #Entity   SMCLK   TVIOL
        ID        MHz
        GPU 0     1155    9223372036854775794
        GPU 1             5000000000
        GPU 2   1400
        """
    warnings = load(save(tmp_path, text), host="n1", at=str(T0))
    assert stored("telemetry", SAMPLE) == [
        (-1, "n1", 0, "sm_clock_mhz", 1980),
        (-1, "n1", 0, "thermal_throttle_s_total", 2),
        (-1, "n1", 1, "sm_clock_mhz", 1500),
        (0, "n1", 0, "sm_clock_mhz", 1155),
        (0, "n1", 1, "thermal_throttle_s_total", 5),
    ]
    assert "1 s apart" in warnings and "line 9" in warnings


def test_dmon_with_times_put_before_its_lines(tmp_path):
    text = f"{T0} #Entity TMPTR\n{T0} ID C\n{T0 + 30} GPU 3 61\n"
    assert load(save(tmp_path, text), host="n1") == ""
    assert stored("telemetry", SAMPLE) == [(30, "n1", 3, "gpu_temperature_c", 61)]


def test_a_plain_table_keeps_its_own_metrics_and_translates_known_ones(tmp_path):
    text = f"""
        Time;Host;Metric;Value;GPU
        2026-05-28T20:26:40Z;cdu1;coolant_c;31,5;
        {T0 + 1};pdu1;power;4000;
        {T0 + 2};n1;DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION;3000;2
        {T0 + 3};n1;power_w;hot;2
        {T0 + 4};n1;power_w;1;all
        """
    warnings = load(save(tmp_path, text))
    assert stored("telemetry", SAMPLE) == [
        (0, "cdu1", None, "coolant_c", 31.5),
        (1, "pdu1", None, "power", 4000),
        (2, "n1", 2, "energy_j_total", 3),
    ]
    assert "line 5: 'hot'" in warnings and "line 6: 'all'" in warnings


def test_a_plain_table_in_parquet(tmp_path):
    columns = {"time_ms": [T0 * 1000], "host": ["sw1"], "port": [7], "metric": ["x"], "value": [2]}
    pl.DataFrame(columns).write_parquet(tmp_path / "table")
    load(tmp_path / "table")
    assert stored("telemetry", "t, host, device, value") == [(0, "sw1", "7", 2)]


def test_the_manual_lists_the_whole_vocabulary():
    manual = (Path(__file__).parents[2] / "docs" / "telemetry.md").read_text()
    assert [name for name in METRICS if f"`{name}`" not in manual] == []


@pytest.mark.parametrize(("readings", "percent"), [((0.25, 1), [25, 100]), ((1, 97), [1, 97])])
def test_dcgm_names_with_their_units_in_them(tmp_path, readings, percent):
    lines = [("GPU_UTIL_RATIO", gpu, value) for gpu, value in enumerate(readings)]
    lines += [("SM_CLOCK_HERTZ", 0, 1.98e9), ("FB_USED_BYTES", 0, 2**30)]
    lines += [("GPU_THERMAL_THROTTLE_SECONDS_TOTAL", 0, 7), ("GPU_UTIL_RATIO", 2, 2**47)]
    text = "".join(f'DCGM_FI_DEV_{name}{{gpu="{gpu}"}} {value}\n' for name, gpu, value in lines)
    load(save(tmp_path, text))
    assert stored("telemetry", "metric, value") == [
        *(("gpu_utilization_percent", value) for value in percent),
        ("memory_used_mib", 1024),
        ("sm_clock_mhz", 1980),
        ("thermal_throttle_s_total", 7),
    ]


def test_one_decimal_mark_holds_for_all_of_nvidia_smi_s_columns(tmp_path):
    load(save(tmp_path, "index;clocks.sm [MHz];power.draw [W]\n0;1.410 MHz;388,20 W\n"))
    assert stored("telemetry", "metric, value") == [("power_w", 388.2), ("sm_clock_mhz", 1410)]


def test_a_plain_table_as_dashboards_export_it(tmp_path):
    text = f"""
        time,host,gpu,metric,value
        {T0},n1:9100,N/A,inlet_c,21.5 °C
        {T0},n1,-1,pump_on,true
        {T0},n1,cuda:3,power_w,7
        """
    assert load(save(tmp_path, text)) == ""
    assert stored("telemetry", "host, metric, gpu, value") == [
        ("n1", "inlet_c", None, 21.5),
        ("n1", "power_w", 3, 7),
        ("n1", "pump_on", None, 1),
    ]
