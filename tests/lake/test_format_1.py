"""The lake in format-1/ is never regenerated: every later version must go on reading it."""

import dataclasses
import shutil
from pathlib import Path

import pytest

from laggard.api.lake import compact_lake, verify_lake
from laggard.lake import Lake
from laggard.lake.snapshot import frame_schema
from laggard.lake.tables import TABLES
from laggard.lake.tables.declare import INT64, Column
from support.lakes import put, rows

S = 10**9


@pytest.fixture
def lake(tmp_path):
    return Lake(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "lake"))


@pytest.mark.parametrize(
    ("table", "columns", "expected"),
    [
        ("jobs", "job, world_size", [("run 1", 2), ("traced", 2)]),
        ("ranks", "job, rank, host, stage", [("run 1", 0, "a", None), ("run 1", 1, "b", None)]),
        ("steps", "rank, sum(step_ns), sum(work_ns)", [(0, 7 * S, 2 * S), (1, 7 * S, 7 * S)]),
        (
            "events",
            "rank, step, kind, name, start_ns, duration_ns",
            [(0, 1, "compute", "gemm", 10, 5)],
        ),
        (
            "collectives",
            "comm, seq, op, bytes, wait_ns, transfer_ns",
            [("dp", 0, "all_reduce", 8, 3, 2)],
        ),
        ("findings", "job, cause, ranks, hosts", [("traced", "gc", [1], ["b"])]),
        ("telemetry", "day::TEXT, host, gpu, value", [("2023-11-14", "a", 0, 61.5)]),
    ],
)
def test_its_tables_read_as_they_did(lake, table, columns, expected):
    assert lake.sql(f"SELECT {columns} FROM {table} GROUP BY ALL ORDER BY ALL").rows() == expected


def test_it_verifies_and_takes_more_data(lake):
    assert verify_lake(lake=lake).problems.is_empty()
    job = lake.job("run 1")
    job = put(lake, job.id, job.info, steps=rows("rank step", (0, 3)))
    assert job.read("steps")["step"].to_list() == [1, 1, 2, 2, 3]
    assert [source.name for source in job.sources] == ["steps.csv"]


def test_a_column_added_later_is_null_in_older_files(lake, monkeypatch, request):
    events = TABLES["events"]
    wider = dataclasses.replace(events, columns=(*events.columns, Column("extra", INT64, "")))
    request.addfinalizer(frame_schema.cache_clear)
    with monkeypatch.context() as later_version:
        later_version.setitem(TABLES, "events", wider)
        frame_schema.cache_clear()
        assert lake.sql("SELECT name, extra FROM events").rows() == [("gemm", None)]
        job = put(lake, "traced", events=rows("name extra", ("new", 7)))
        expected = [("gemm", None), ("new", 7)]
        assert job.read("events", ["name", "extra"]).rows() == expected
        assert job.read("events", ["extra"])["extra"].to_list() == [None, 7]
        assert lake.sql("SELECT name, extra FROM events ORDER BY name").rows() == expected

    # This version still reads that lake, and does not compact the column away.
    assert lake.sql("SELECT count(*) FROM events").item() == 2
    assert compact_lake(lake=lake).changes.is_empty()
