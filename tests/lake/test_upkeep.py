import dataclasses
import shutil
import time
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest

from laggard.api import lake as upkeep
from laggard.errors import LakeError
from laggard.lake import Lake, step_files
from support.cli import laggard
from support.lakes import INFO, contents, one_step, path_of, put, rows

DAY_NS = 86_400 * 10**9
EVENT = rows("rank name", (0, "gemm"))


@pytest.fixture
def lake():
    """Two jobs, each written in four pieces out of order, and telemetry in two."""
    lake, now = Lake(), time.time_ns()
    for job, age_days in (("old", 40), ("new", 1)):
        info = dataclasses.replace(INFO, end_ns=now - age_days * DAY_NS, ingested_ns=now)
        for step in (2, 0, 3, 1):
            put(lake, job, info, steps=one_step(step), events=rows("name", (f"e{step}",)))
        put(lake, job, info, findings=rows("cause", ("gc",)), kernels=EVENT)
        with lake.write_cluster() as writer:
            writer.append("telemetry", rows("time_ns", (now - 40 * DAY_NS,), (now,)))
    return lake


def changes(*arguments):
    found = laggard("lake", *arguments, "--format", "json").json()["changes"]
    return [(change["job"], change["table"], change["files"]) for change in found]


def test_compaction_keeps_rows_order_and_revision(lake):
    before = lake.job("old")
    untouched = contents(lake.location)
    expected = [(None, "telemetry", 4)]
    expected += [(job, table, 4) for job in ("new", "old") for table in ("events", "steps")]

    assert changes("compact", "--dry-run") == expected
    assert contents(lake.location) == untouched
    assert changes("compact") == expected

    after = lake.job("old")
    assert after.revision == before.revision
    for table in ("steps", "events"):
        assert len(after.files(table)) == 1
        assert after.read(table).equals(before.read(table))
    assert after.read("steps")["step"].to_list() == [0, 0, 1, 1, 2, 2, 3, 3]
    chunk = pq.read_metadata(path_of(after, "steps")).row_group(0).column(4)
    assert "DELTA_BINARY_PACKED" in chunk.encodings
    assert len(lake.cluster().files("telemetry")) == 2
    assert pl.scan_parquet(f"{lake.location}/steps/").collect().height == 16
    assert laggard("lake", "compact").stdout == "Nothing to merge.\n"


def test_compacted_steps_stay_in_disjoint_files_of_bounded_size(lake, monkeypatch):
    monkeypatch.setattr(step_files, "FILE_ROWS", 4)
    upkeep.compact_lake(job="old")
    assert [(f.first_step, f.last_step) for f in lake.job("old").files("steps")] == [(0, 1), (2, 3)]
    assert len(lake.job("new").files("steps")) == 4


def test_replaced_files_are_deleted_once_their_readers_have_had_time(lake, monkeypatch):
    stale = lake.job("old")
    upkeep.compact_lake()
    monkeypatch.setattr(upkeep, "RETIRED_FOR_S", -1)
    upkeep.compact_lake()
    assert not Path(lake.location, "_retired").exists()
    for read in (lambda: stale.read("steps"), lambda: stale.sql("FROM steps")):
        with pytest.raises(LakeError, match="removed while in use"):
            read()


def test_compaction_passes_over_a_damaged_job(lake):
    path = path_of(lake.job("new"), "events")
    path.write_bytes(path.read_bytes().replace(b"e2", b"e9"))
    run = laggard("lake", "compact")
    assert run.status == 1
    assert str(path) in run.stderr
    assert [len(lake.job(job).files("events")) for job in ("old", "new")] == [1, 4]


def test_expiry_deletes_only_old_raw_events(lake, caplog):
    before, untouched = lake.job("old"), contents(lake.location)
    assert changes("expire", "--older-than", "30d", "--dry-run") == [("old", "events", 4)]
    assert (
        "Would delete 4 files" in laggard("lake", "expire", "--older-than=30d", "--dry-run").stdout
    )
    assert contents(lake.location) == untouched

    assert changes("expire", "--older-than", "30d") == [("old", "events", 4)]

    after = lake.job("old")
    assert (after.expired, after.revision) == (("events",), before.revision)
    assert [after.read(t).height for t in ("events", "steps", "findings", "kernels")] == [
        0,
        8,
        1,
        1,
    ]
    assert caplog.text.count("the events of job old have expired") == 1
    assert lake.job("new").read("events").height == 4
    assert len(untouched) - len(contents(lake.location)) == 4


def test_other_tables_expire_only_on_request(lake):
    asked = ("expire", "--older-than", "30d", "--table", "kernels", "--table", "telemetry")
    assert changes(*asked) == [(None, "telemetry", 2), ("old", "kernels", 1)]
    assert lake.cluster().read("telemetry").height == 2
    for table, message in (("steps", "never expires"), ("evnts", "did you mean events")):
        run = laggard("lake", "expire", "--older-than", "1s", "--table", table)
        assert run.status == 2
        assert message in run.stderr


def test_a_job_without_a_wall_clock_ages_from_its_ingest():
    info = dataclasses.replace(INFO, end_ns=5 * 10**9, ingested_ns=time.time_ns() - 2 * DAY_NS)
    put(Lake(), "run", info, events=EVENT)
    assert changes("expire", "--older-than", "3d") == []
    assert changes("expire", "--older-than", "1d") == [("run", "events", 1)]


@pytest.mark.parametrize("damaged", [False, True])
def test_removing_a_job_leaves_none_of_it(lake, damaged):
    upkeep.compact_lake()
    if damaged:
        Path(lake.location, "_manifests/job=old.json").write_text("{")
    untouched = contents(lake.location)
    listed = changes("remove", "old", "--dry-run")
    assert contents(lake.location) == untouched
    assert changes("remove", "old") == listed
    assert len(listed) == 5
    assert lake.job_ids() == ["new"]
    assert [n for n in contents(lake.location) if "job=old" in n and "_locks" not in n] == []
    assert "no job 'old'" in laggard("lake", "remove", "old").stderr


def test_verify_names_every_kind_of_problem(lake):
    assert laggard("lake", "verify").stdout == "Checked 26 files: no problems.\n"
    flipped, missing = (path_of(lake.job("old"), table) for table in ("events", "steps"))
    stray = shutil.copy(missing, missing.with_name("copy.parquet"))
    flipped.write_bytes(flipped.read_bytes().replace(b"e2", b"e9"))
    missing.unlink()

    run = laggard("lake", "verify")

    assert run.status == 1
    assert set(run.stdout.splitlines()[:-1]) == {
        f"{flipped}: not as it was written",
        f"{missing}: missing",
        f"{stray}: in no manifest",
    }
    assert laggard("lake", "verify", "--job", "new").status == 0


def test_files_lists_exactly_what_is_committed(lake):
    real = path_of(lake.job("old"), "steps")
    shutil.copy(real, real.with_name("uncommitted.parquet"))
    paths = laggard("lake", "files", "steps", "--job", "old").stdout.splitlines()
    assert pl.read_parquet(paths).equals(lake.job("old").read("steps"))
    assert len(laggard("lake", "files", "steps", "--format", "json").json()) == 8
