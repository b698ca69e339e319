import datetime
import os
import shutil
import signal
import tempfile
import threading

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from laggard.errors import LakeError, UsageError
from laggard.lake import Lake, database, engine
from laggard.lake.sqltext import literal
from laggard.lake.stores.local import LocalStore
from laggard.lake.tables import TABLES
from support.cli import laggard
from support.lakes import contents, one_step, path_of, put, replace_all


@pytest.fixture
def lake():
    lake = Lake()
    for step, job in enumerate("abc"):
        put(lake, job, steps=one_step(step))
    return lake


def test_every_table_is_a_view(lake):
    assert set(lake.sql("SHOW TABLES")["name"]) == set(TABLES)
    assert lake.sql("SELECT sum(work_ns) FROM query_table('ste' || 'ps')").item() == 60
    assert lake.sql('SELECT count(*) FROM "EVENTS"').item() == 0
    assert lake.sql("FROM steps").schema == lake.sql("FROM redone_steps").schema


def test_a_filter_on_the_job_skips_other_files(lake):
    plan = lake.sql("EXPLAIN ANALYZE SELECT * FROM steps WHERE job = $job", {"job": "b"})
    assert "Scanning Files: 1/3" in plan.row(0)[1]


def test_results_have_ordinary_types(lake):
    result = lake.sql("SELECT sum(step) a, 2::HUGEINT << 70 a, INTERVAL 90 MINUTE b FROM steps")
    assert result.rows() == [(6, 2**71, datetime.timedelta(minutes=90))]
    assert result.schema["a"] == pl.Int64


def test_a_stream_goes_on_past_what_it_holds_back(lake, monkeypatch):
    monkeypatch.setattr(engine, "_HELD_BYTES", 1)
    query = "SELECT if(range < $fail, range, error('late failure')) FROM range(3_000_000)"
    assert sum(len(batch) for batch in lake.stream(query, {"fail": 10**9})) == 3_000_000
    with pytest.raises(UsageError, match="late failure"):
        lake.stream(query, {"fail": 2_999_999}).read_all()


def test_a_query_larger_than_memory_spills_and_cleans_up(lake, tmp_path, monkeypatch):
    (spill := tmp_path / "spill").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(spill))
    monkeypatch.setenv("LAGGARD_SQL_MEMORY", "48MB")
    spilled = lake.sql(
        "CREATE TEMP TABLE big AS SELECT hash(range) FROM range(10_000_000);"
        "SELECT sum(size) FROM duckdb_temporary_files()"
    )
    assert spilled.item() > 2**20
    assert list(spill.iterdir()) == []


def test_ctrl_c_stops_a_long_query(lake):
    lake.sql("SELECT 1")
    main = threading.main_thread().ident
    timer = threading.Timer(0.5, signal.pthread_kill, (main, signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            lake.sql("SELECT max(hash(range)) FROM range(1_000_000_000_000)")
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)


def test_no_extension_is_fetched(lake):
    settings = dict(lake.sql("SELECT name, value FROM duckdb_settings()").rows())
    assert settings["autoinstall_known_extensions"] == "false"
    assert settings["autoload_known_extensions"] == "false"
    assert settings["custom_extension_repository"].startswith(tempfile.gettempdir())


def test_reading_creates_nothing(tmp_path):
    for command in (["jobs"], ["sql", "FROM steps"], ["query", "costliest_findings"]):
        run = laggard(*command, "--lake", tmp_path / "typo", "--format", "json")
        assert run.json() == []
        assert "there is no lake at" in run.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_lake_that_cannot_be_written_is_read_even_with_a_crashed_writer(lake, monkeypatch):
    def read_only(*_, **__):
        raise PermissionError(13, "Permission denied")

    os.makedirs(f"{lake.location}/_staging/job=a")  # noqa: PTH103
    for method in ("lock", "put", "publish", "delete", "move"):
        monkeypatch.setattr(LocalStore, method, read_only)
    assert lake.sql("SELECT count(*) FROM steps").item() == 6
    with pytest.raises(LakeError, match="Permission denied"), lake.write("a"):
        pass


def test_a_lake_can_be_moved(lake, tmp_path):
    shutil.move(lake.location, tmp_path / "moved")
    assert laggard("jobs", "--lake", tmp_path / "moved", "--format", "json").json()[2]["job"] == "c"
    assert Lake(tmp_path / "moved").sql("SELECT count(*) FROM steps").item() == 6


def test_a_newer_format_is_refused_and_left_alone(lake):
    with open(f"{lake.location}/_format.json", "w") as file:  # noqa: PTH123
        file.write('{"format_version": 2}')
    before = contents(lake.location)
    for command in (["jobs"], ["sql", "SELECT 1"], ["lake", "compact"], ["lake", "remove", "a"]):
        run = laggard(*command)
        assert run.status == 1
        assert "format 2, from a newer version" in run.stderr
    with pytest.raises(LakeError, match="newer version"), lake.write("a"):
        pass
    assert contents(lake.location) == before


def _cut(path):
    path.write_bytes(path.read_bytes()[:100])


def _scramble(path):
    content = path.read_bytes()
    path.write_bytes(content[:4] + b"\xff" * 200 + content[204:])


@pytest.mark.parametrize("harm", [_cut, _scramble, os.remove, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("victim", ["a", "b"])
def test_a_damaged_file_is_named_and_other_jobs_work(lake, harm, victim):
    path = path_of(lake.job(victim), "steps")
    harm(path)

    for read in (lambda: lake.job(victim).read("steps"), lambda: lake.sql("FROM steps")):
        with pytest.raises(LakeError, match="damaged") as caught:
            read()
        assert str(path) in str(caught.value)
    assert lake.sql("SELECT sum(work_ns) FROM steps WHERE job = 'c'").item() == 20
    assert lake.job("c").read("steps").height == 2


def test_a_flipped_bit_that_still_decodes_gives_no_wrong_number(lake, monkeypatch):
    monkeypatch.setattr(database, "_CHECKED_BYTES", database._BYTES_TO_OPEN)
    work = np.random.default_rng(0).integers(2**40, size=5000)
    steps = pl.DataFrame({"step": range(5000), "work_ns": work}).with_columns(rank=0)
    path = path_of(put(lake, "z", steps=steps), "steps")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(LakeError, match=f"{path.name}: damaged"):
        lake.sql("SELECT sum(work_ns) FROM steps WHERE job = 'z'")


def test_a_damaged_manifest_hides_only_its_job(lake, caplog):
    with open(f"{lake.location}/_manifests/job=b.json", "w") as file:  # noqa: PTH123
        file.write('{"files": [{"key": "../../x", "rows": 1, "size": 1, "digest": ""}]}')
    assert lake.job_ids() == ["a", "c"]
    assert "job=b.json: damaged manifest" in caplog.text
    with pytest.raises(LakeError, match="damaged manifest"):
        lake.job("b")


def test_readers_during_writes_see_whole_commits(lake):
    replace_all(lake, "busy", 0)
    writing = threading.Thread(target=lambda: [replace_all(lake, "busy", n) for n in range(40)])
    writing.start()
    query = "SELECT list(step) FROM (FROM steps UNION ALL BY NAME FROM events) WHERE job = 'busy'"
    try:
        while True:
            job = lake.job("busy")
            from_snapshot = [*job.read("steps")["step"], *job.read("events")["step"]]
            for seen in (lake.sql(query).item().to_list(), from_snapshot):
                assert seen == seen[:1] * 4
            if not writing.is_alive():
                break
    finally:
        writing.join()


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELEC 1", "syntax error"),
        ("FROM stepz", "did you mean steps?"),
        ("SELECT wrok_ns FROM steps", "work_ns"),
        ("SELECT job::INTEGER FROM steps", "Conversion Error"),
        (" ; ", "no statement"),
        ("SELECT '\udcff'", "cannot encode"),
    ],
)
def test_bad_sql_is_a_usage_error(lake, query, message):
    run = laggard("sql", query)
    assert (run.status, run.stdout) == (2, "")
    assert message in run.stderr


def test_a_location_that_cannot_be_a_lake_is_refused(tmp_path):
    (tmp_path / "file").write_text("")
    assert laggard("jobs", "--lake", tmp_path / "file").status == 1
    run = laggard("jobs", "--lake", "https://me:hunter2@lake.invalid/x")
    assert run.status == 2
    assert "hunter2" not in run.stderr


@pytest.fixture(scope="module")
def connection():
    with database.connect() as connection:
        yield connection


@settings(derandomize=True, deadline=None)
@given(st.text() | st.integers(-(2**63), 2**63) | st.floats() | st.booleans() | st.none())
def test_a_literal_evaluates_to_its_value(connection, value):
    [(result,)] = connection.execute(f"SELECT {literal(value)}").fetchall()
    assert repr(result) == repr(value)


def test_numpy_values_and_lists_have_literals():
    assert literal([np.int32(1), np.array(["a'b"])]) == "[1, ['a''b']]"
