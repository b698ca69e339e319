"""Each query about telemetry and goodput, on rows small enough to check by eye."""

import dataclasses

import polars as pl
from pytest import approx

from laggard.lake import Lake
from support.lakes import INFO, put, rows

S = 10**9
_ = None


def cluster(**tables):
    with Lake().write_cluster() as writer:
        for table, frame in tables.items():
            writer.append(table, frame)


def series(host, part, metric, *values, start=1000):
    """Readings 10 s apart of a GPU, given by its index, or of a device."""
    gpu, device = (part, _) if isinstance(part, int) else (_, part)
    table = [
        ((start + 10 * i) * S, host, gpu, device, metric, float(v)) for i, v in enumerate(values)
    ]
    cluster(telemetry=rows("time_ns host gpu device metric value", *table))


def ask(name, **params):
    return Lake().query(name, **params).rows()


def test_coverage_of_a_job_is_that_of_its_hosts_and_time():
    info = dataclasses.replace(INFO, start_ns=1000 * S, end_ns=1020 * S)
    put(Lake(), "run", info, ranks=rows("rank host", (0, "a"), (1, "10.0.0.1")))
    series("A.example.org", 0, "power_w", 1, 2)
    series("A.example.org", 0, "power_w", 1, start=2000)
    series("10.0.0.1", 0, "power_w", 1)
    series("10.0.0.2", 0, "power_w", 1)

    assert ask("telemetry_coverage") == [("power_w", 3, 3, 5, 1000 * S, 2000 * S)]
    assert ask("telemetry_coverage", job="run") == [("power_w", 2, 2, 3, 1000 * S, 1010 * S)]


def test_throttling_reads_masks_by_bit():
    series("a", 0, "sm_clock_mhz", 2000, 2000)
    series("a", 0, "clock_reasons_mask", 1, 1)
    series("a", 1, "sm_clock_mhz", 2000, 1000)
    series("a", 1, "gpu_temperature_c", 70, 90)
    series("a", 1, "clock_reasons_mask", 0, 0x24, 0x40, 0x41)
    series("a", 1, "thermal_throttle_s_total", 50, 53, 2)

    assert ask("gpu_throttling") == [
        ("a", 1, 1500, 1000, 90, _, 0.75, 0.25, 5, _),
        ("a", 0, 2000, 2000, _, _, 0, 0, _, _),
    ]


def test_errors_are_increases_and_changes_of_code():
    series("a", 0, "ecc_corrected_total", 7, 7, 10)
    series("a", 0, "xid_last_code", 31, 31, 31)
    series("a", 1, "xid_last_code", 0, 79, 79, 63, 0)
    cluster(
        gpus=rows("time_ns host gpu pci", (0, "a.lan", 4, "0000:9b:00")),
        cluster_events=rows(
            "time_ns host device kind code repeats",
            (5 * S, "a", "0000:9b:00", "xid", 119, 1),
            (9 * S, "a", "0000:9b:00", "xid", 119, 1),
        ),
    )

    assert ask("gpu_errors") == [
        ("a", 0, _, "ecc_corrected_total", _, 3, 1020 * S, 1020 * S),
        ("a", 1, _, "xid_last_code", 63, 1, 1030 * S, 1030 * S),
        ("a", 1, _, "xid_last_code", 79, 1, 1010 * S, 1010 * S),
        ("a", 4, "0000:9b:00", "kernel log", 119, 2, 5 * S, 9 * S),
    ]


def test_network_counters_survive_a_reset():
    series("a", _, "tcp_retransmits_total", 9000, 9040, 12, 20)
    series("a", "mlx5_0:1", "ib_symbol_errors_total", 5, 25)
    series("a", "mlx5_1:1", "ib_symbol_errors_total", 99, 99)
    series("a", "mlx5_0:1", "ib_ecn_marks_total", 0, 100)
    series("a", "mlx5_0:1", "ib_tx_bytes_total", 0, 100)

    assert ask("network_errors") == [
        ("a", _, "mlx5_0:1", "congestion", "ib_ecn_marks_total", 100, 10),
        ("a", _, "mlx5_0:1", "link_error", "ib_symbol_errors_total", 20, 2),
        ("a", _, _, "retransmission", "tcp_retransmits_total", 60, 2),
    ]


def test_throughput_of_counters_and_of_rates():
    series("a", "mlx5_0:1", "ib_tx_bytes_total", 0, 100e9, 400e9)
    series("a", 0, "pcie_rx_bytes_per_s", 1e9, 3e9)

    assert ask("link_throughput") == [
        ("a", _, "mlx5_0:1", "ib", "tx", 20, 30),
        ("a", 0, _, "pcie", "rx", 2, 3),
    ]


def test_storage_latency_weighs_intervals_by_their_operations():
    series("a", "sda", "disk_reads_total", 0, 900, 1000, 1000)
    series("a", "sda", "disk_read_s_total", 0, 0.9, 2, 2)
    series("b", "/data", "storage_latency_ms", 4, 8)

    assert ask("storage_latency") == [
        ("b", "/data", "storage", _, 6, 8),
        ("a", "sda", "disk_read", 1000, approx(2), approx(11)),
    ]


def test_samples_join_the_step_that_their_rank_was_in():
    # Step 2 is long, and nothing was recorded from 1040 s to 1050 s.
    steps = [(1, 1000, 10, 5), (2, 1010, 30, 25), (3, 1050, 5, 5)]
    table = [(0, step, start * S, length * S, work * S) for step, start, length, work in steps]
    put(
        Lake(),
        "run",
        ranks=rows("rank host gpu", (0, "a", 1)),
        steps=rows("rank step start_ns step_ns work_ns", *table),
    )
    series("a.lan", 1, "sm_clock_mhz", 5, 2000, 1000, 1000, 1000, 5, 2000, 5, start=990)
    series("a.lan", 1, "power_limit_w", 700, 700)
    series("a.lan", 0, "sm_clock_mhz", 5, 5)

    assert ask("rank_telemetry", job="run") == [
        (0, "power_limit_w", 2, 700, 700, 700, _),
        (0, "sm_clock_mhz", 5, 1400, 1000, 2000, approx(-1)),
    ]


def with_steps(columns, *values, **tables):
    put(Lake(), "run", steps=rows(columns, *values), **tables)


def test_step_time_spread():
    with_steps("step rank step_ns", (1, 0, 90), (1, 1, 100), (2, 0, 200), (3, 0, 300))
    assert ask("step_time_spread", job="run") == [(3, 200, 100, 0.5, 200, 298, 300)]


def restarted_job():
    """Steps of half an hour. Step 1 was lost once, and the restart took another half hour."""
    half = 1800 * S
    columns = "step rank start_ns step_ns tokens"
    kept = [(s, r, at * half, half, 10) for s, at in enumerate((0, 3, 4, 5)) for r in (0, 1)]
    with_steps(columns, *kept, redone_steps=rows(columns, (1, 0, half, half, 10)))


def test_a_redone_step_is_useful_once():
    restarted_job()
    assert ask("useful_throughput", job="run") == [(0, 1, 20), (1, 1, 20), (2, 2, 40)]


def test_a_milestone_pays_for_the_restart_in_it():
    restarted_job()
    assert ask("milestone_cost", job="run", every=2) == [(0, 1, 4, 4), (2, 3, 2, 6)]


def test_without_start_times_steps_lie_end_to_end():
    with_steps("step rank step_ns", *((step, 0, 1800 * S) for step in range(3)))
    assert ask("useful_throughput", job="run") == [(0, 2, _), (1, 1, _)]
    assert ask("milestone_cost", job="run", every=2) == [(0, 1, 2, 2), (2, 2, 1, 3)]


def test_the_late_rank_sees_the_highest_bandwidth():
    put(
        Lake(),
        "run",
        communicators=rows("comm size", ("dp", 4)),
        collectives=rows(
            "rank comm op bytes duration_ns wait_ns",
            (0, "dp", "all_reduce", 1000, 500, 400),
            (1, "dp", "all_reduce", 1000, 100, 0),
        ),
    )
    assert ask("rank_bandwidth", job="run") == [
        (0, "all_reduce", 1, 500, 400, 3),
        (1, "all_reduce", 1, 100, 0, 15),
    ]


def test_loader_latency():
    waits = [(1, 0, 100, 1), (1, 1, 100, 10), (2, 1, 100, 20), (3, 1, 100, 30)]
    with_steps("step rank step_ns dataload_ns", *waits, ranks=rows("rank host", (1, "b")))
    assert ask("loader_latency", job="run") == [(1, "b", 20, 10, 30, 0.2), (0, _, 1, _, 1, 0.01)]


def test_checkpoint_times():
    saves = {2: 10, 4: 30, 6: 20}
    with_steps(
        "step rank step_ns checkpoint_ns", *((s, 0, 100, saves.get(s, 0)) for s in range(1, 7))
    )
    assert ask("checkpoint_times", job="run") == [(3, 2, 20, 10, 30, 4, 0.1)]


def test_one_quick_step_is_not_yet_steady():
    lengths = (900, 100, 300, 105, 100, 100, 100)
    with_steps("step rank step_ns", *((step, 0, n) for step, n in enumerate(lengths)))
    assert ask("steady_state", job="run") == [(3, 3, 1300, 100)]


def test_restarts_name_the_replaced_nodes():
    attempts = rows(
        "scheduler_job start_ns end_ns state hosts",
        ("7", 0, 100, "NODE_FAIL", ["a", "b"]),
        ("7", 130, _, "RUNNING", ["a", "c"]),
        ("8", 0, 50, "COMPLETED", ["d"]),
    )
    cluster(allocations=attempts.with_columns(time_ns="start_ns", scheduler=pl.lit("slurm")))

    assert ask("restarts") == [
        ("7", 1, 0, "NODE_FAIL", 100, _, [], []),
        ("7", 2, 130, "RUNNING", _, 30, ["b"], ["c"]),
    ]
    assert ask("restarts", id="8") == []
