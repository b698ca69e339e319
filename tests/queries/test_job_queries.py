"""Each query about jobs, on rows small enough to check by eye."""

import dataclasses

import duckdb
import pytest
from pytest import approx

from laggard import queries
from laggard.api.query import query_text
from laggard.lake import Lake
from support.lakes import INFO, put, rows

JOB = "it's"
_ = None
# Stage 0 is ranks 0 to 2, and rank 2 is slow in step 2. Stage 1 is rank 3. Rank 4 sent nothing.
TABLES = {
    "ranks": rows(
        "rank host gpu stage clock_offset_ns clock_drift_ppm clock_uncertainty_ns",
        (0, "a", 0, 0, 0, 0.0, 1),
        (1, "b", 0, 0, -50, 2.0, 3),
        (2, "b", 1, 0, -50, 2.0, 4),
        (3, _, _, 1, 7, 0.0, _),
    ),
    "steps": rows(
        "step rank step_ns work_ns wait_ns comm_ns dataload_ns gc_ns tokens",
        (1, 0, 200, 100, 90, 100, 0, 0, 10),
        (1, 1, 200, 100, 90, 100, 4, 0, 10),
        (1, 2, 200, 100, 90, 100, 0, 0, 10),
        (1, 3, 200, 200, 0, 0, 0, 0, _),
        (2, 0, 400, 100, 290, 300, 0, 0, 10),
        (2, 1, 400, 100, 290, 300, 0, 0, 10),
        (2, 2, 400, 300, 90, 100, 0, 200, 40),
    ),
    "communicators": rows("comm dimension size", ("dp", "data", 4), ("pp", "pipeline", 2)),
    "collectives": rows(
        "comm seq step rank op bytes wait_ns transfer_ns duration_ns",
        ("dp", 0, 1, 0, "all_reduce", 100, 0, 10, 10),
        ("dp", 0, 1, 1, "all_reduce", 100, 0, 10, 10),
        ("dp", 0, 1, 2, "all_reduce", 100, 0, 12, 12),
        ("dp", 1, 2, 0, "all_reduce", 300, 200, 10, 210),
        ("dp", 1, 2, 1, "all_reduce", 300, 190, 10, 200),
        ("dp", 1, 2, 2, "all_reduce", 300, 0, 10, 10),
        ("dp", _, 2, 2, "all_reduce", 300, _, _, 999),
        ("pp", 0, 1, 0, "send", 80, 0, 20, 20),
        ("pp", 0, 1, 3, "recv", 80, 30, 20, 50),
    ),
    "kernels": rows(
        "rank step name shape calls total_ns clear_calls clear_ns",
        (0, 1, "GEMM", "8x8", 2, 20, 2, 20),
        (1, 1, "GEMM", "8x8", 2, 20, 0, 0),
        (2, 1, "GEMM", "8x8", 2, 60, 1, 30),
        (3, 1, "GEMM", "8x8", 1, 10, 1, 10),
        (3, 1, "loss", _, 1, 90, 1, 90),
    ),
    "events": rows(
        "rank step kind name on_device start_ns duration_ns",
        (2, 2, "step", "ProfilerStep#2", False, 1000, 400),
        (2, 2, "compute", "GEMM", True, 1010, 30),
        (2, 2, "gc", "Python GC", False, 1050, 200),
        (2, 1, "gc", "another step", False, 0, 500),
        (1, 2, "gc", "another rank", False, 0, 500),
    ),
    "findings": rows(
        "cause ranks hosts lost_fraction lost_gpu_hours action",
        ("gc", [2], ["b"], 0.3, 5.0, "freeze"),
    ),
}
OTHER_JOB = {
    "ranks": rows("rank host stage", (0, "b", 0), (2, "c", 0)),
    "steps": rows("step rank step_ns work_ns", (2, 0, 9000, 9000), (3, 2, 9000, 9000)),
    "communicators": rows("comm dimension size", ("dp", "tensor", 8)),
    "findings": rows("cause ranks hosts lost_gpu_hours", ("slow_worker", [2], ["c"], 7.0)),
}

CASES = [
    (
        "late_ranks",
        {"top": 2},
        [(2, "b", 0, 2, 1, 100, 1.0), (0, "a", 0, 2, 0, 0, 0.0)],
    ),
    ("late_ranks", {"first_step": 2, "top": 1}, [(2, "b", 0, 1, 1, 200, 2.0)]),
    ("late_ranks", {"last_step": 1, "top": 1}, [(0, "a", 0, 1, 0, 0, 0.0)]),
    ("slow_hosts", {}, [("b", [1, 2], 0.5, 2, 1.0), ("a", [0], 0.0, 0, 0.0)]),
    (
        "worst_steps",
        {},
        [(2, 400, approx(400 / 300), 2, 300, 100), (1, 200, approx(200 / 300), 3, 200, 100)],
    ),
    ("step_time_trend", {"periods": 1}, [(1, 2, 300, 390, 400, approx(940 / 2000))]),
    ("rank_history", {"rank": 2}, [(1, 100, 100, 0.0, 90), (2, 300, 100, 2.0, 90)]),
    ("rank_history", {"rank": 3}, [(1, 200, _, _, 0)]),
    ("time_breakdown", {"top": 1}, [(2, 300, 200, _, 0, 100, _, 90, 10, 0)]),
    ("stage_balance", {}, [(0, 3, 100, 1.0, approx(940 / 1800)), (1, 1, 200, 2.0, 0.0)]),
    ("stalls", {}, [(2, 2, "gc", 200, 0.5), (1, 1, "dataload", 4, 0.02)]),
    ("token_imbalance", {}, [(2, 2, 40, 2.0, approx(1)), (1, 0, 10, 1.0, _)]),
    ("missing_steps", {}, [(4, _, 2, _, _), (3, _, 1, 1, 1)]),
    ("last_to_arrive", {}, [("dp", "data", 2, 1, 0.5, 190)]),
    (
        "comm_bandwidth",
        {},
        [
            ("dp", "data", 4, "all_reduce", 2, 200, 20.0, 30.0),
            ("pp", "pipeline", 2, "send", 1, 80, 4.0, 4.0),
        ],
    ),
    ("comm_bandwidth", {"min_bytes": 200}, [("dp", "data", 4, "all_reduce", 1, 300, 30.0, 45.0)]),
    (
        "slowest_collectives",
        {},
        [
            (2, "dp", 1, "all_reduce", 300, 210, 200, 10, 2),
            (1, "pp", 0, "send", 80, 50, 30, 20, 0),
            (1, "dp", 0, "all_reduce", 100, 12, 0, 10, _),
        ],
    ),
    ("top_kernels", {}, [("GEMM", 7, 110, 16, 0.55), ("loss", 1, 90, 90, 0.45)]),
    ("top_kernels", {"rank": 2}, [("GEMM", 2, 60, 30, 1.0)]),
    (
        "kernel_across_ranks",
        {"name": "gem", "top": 3},
        [
            ("GEMM", "8x8", 2, "b", 2, 30, 30, 3.0),
            ("GEMM", "8x8", 0, "a", 2, 10, 10, 1.0),
            ("GEMM", "8x8", 1, "b", 2, 10, _, 1.0),
        ],
    ),
    ("slow_gpus", {}, [(2, "b", 1, 1, 1, 3.0), (0, "a", 0, 1, 0, 1.0), (3, _, _, 1, 0, 1.0)]),
    (
        "longest_events",
        {"rank": 2, "step": 2},
        [("gc", "Python GC", False, 50, 200), ("compute", "GEMM", True, 10, 30)],
    ),
    ("clock_offsets", {}, [("b", [1, 2], -50, 2.0, 4), (_, [3], 7, 0.0, _), ("a", [0], 0, 0.0, 1)]),
    (
        "costliest_findings",
        {},
        [
            ("other", "slow_worker", [2], ["c"], _, 7.0, _),
            (JOB, "gc", [2], ["b"], 0.3, 5.0, "freeze"),
        ],
    ),
    ("costliest_findings", {"cause": "gc"}, [(JOB, "gc", [2], ["b"], 0.3, 5.0, "freeze")]),
    ("host_history", {"host": "b"}, [("other", 20, [0], _, _), (JOB, 10, [1, 2], ["gc"], 5.0)]),
]


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    lake = Lake(tmp_path_factory.mktemp("lake"))
    put(lake, JOB, dataclasses.replace(INFO, world_size=5, start_ns=10), **TABLES)
    put(lake, "other", dataclasses.replace(INFO, start_ns=20), **OTHER_JOB)
    return lake


@pytest.fixture(scope="module")
def stock_duckdb(lake):
    with duckdb.connect() as connection:
        for table in ("jobs", *TABLES):
            files = f"{lake.location}/{table}/*/*.parquet"
            connection.read_parquet(files, hive_partitioning=True).create_view(table)
        yield connection


@pytest.mark.parametrize(("name", "params", "expected"), CASES, ids=[case[0] for case in CASES])
def test_a_query_gives_its_documented_answer(lake, stock_duckdb, name, params, expected):
    query = queries.find(name)
    if any(parameter.name == "job" for parameter in query.parameters):
        params = {"job": JOB, **params}

    answer = lake.query(name, **params)

    assert answer.rows() == expected
    assert answer.columns == list(query.columns)
    assert stock_duckdb.execute(query_text(name, params, lake=lake)).fetchall() == expected
