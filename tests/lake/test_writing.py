import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from laggard.errors import LakeError, UsageError
from laggard.lake import Lake, encoding, staging, step_files
from laggard.lake.info import Source
from support.lakes import INFO, add_one, contents, one_step, path_of, put, replace_all, rows

DAY_NS = 86_400 * 10**9
ODD_IDS = ["123", "007", "NULL", "null", "a'b", "../x", "/etc/x", "..", "*", "[a]?", "a=b", "%41",
           "a b+c", "训练", "cluster", "x" * 240, "2026-01-01", "a\\b"]  # fmt: skip


@pytest.fixture
def lake(tmp_path):
    return Lake(tmp_path / "lake")


def test_what_is_written_reads_back(lake):
    source = Source("rank0.json", "abc", 3, "kineto")
    with lake.write("run") as writer:
        assert writer.previous is None
        writer.info = dataclasses.replace(INFO, steps=np.int64(2), missing_ranks=(3,))
        writer.sources.append(source)
        writer.notes["seen"] = {"a": [1]}
        writer.append("steps", pl.concat([one_step(1), one_step(2, work_ns=20)]))

    job = pickle.loads(pickle.dumps(lake)).job("run")
    assert job.info == dataclasses.replace(INFO, steps=2, missing_ranks=(3,))
    assert (job.sources, job.notes) == ((source,), {"seen": {"a": [1]}})
    assert [(f.rows, f.first_step, f.last_step) for f in job.files("steps")] == [(4, 1, 2)]
    assert job.read("steps", ["work_ns", "gc_ns"], steps=(2, 9), ranks=[1]).rows() == [(20, None)]
    assert job.read("steps", ranks=[]).schema == job.read("redone_steps").schema
    assert lake.jobs().select("job", "steps").rows() == [("run", 2)]
    assert lake.jobs().equals(lake.sql("FROM jobs"))
    assert job.read("jobs").equals(lake.jobs().drop("job"))


def test_text_in_any_form_reads_back_as_plain_strings_in_stock_tools(lake):
    null_in_dictionary = pa.DictionaryArray.from_arrays(pa.array([0, 1], pa.int8()), ["d", None])
    with lake.write("run") as writer:
        writer.info = INFO
        writer.append("events", pl.DataFrame({"name": ["a", None]}))
        writer.append("events", pl.DataFrame({"name": ["b", "a"]}).cast(pl.Categorical))
        writer.append("events", pa.record_batch({"name": pa.array(["c"]).dictionary_encode()}))
        writer.append("events", pa.table({"name": null_in_dictionary}))
    expected = ["a", None, "b", "a", "c", "d", None]
    folder = f"{lake.location}/events/"

    arrow = pyarrow.dataset.dataset(folder, partitioning="hive").to_table()
    polars = pl.scan_parquet(folder).collect()
    duck = duckdb.read_parquet(f"{folder}*/*.parquet", hive_partitioning=True).pl()

    assert arrow["name"].type == pa.string()
    for frame in (pl.DataFrame(arrow), polars, duck):
        assert frame.schema["name"] == pl.String
        assert frame.select("job", "name").rows() == [("run", name) for name in expected]
    chunk = pq.read_metadata(path_of(lake.job("run"), "events")).row_group(0).column(0)
    assert chunk.compression == "ZSTD"


def test_a_job_id_stays_text_and_stays_in_the_lake(tmp_path):
    lake = Lake(tmp_path / "rank=9" / "it's [a] lake*")
    put(Lake(tmp_path / "rank=9" / "it's a lake"), "123", steps=one_step(999))
    before = set(contents(tmp_path))
    for step, job in enumerate(ODD_IDS):
        put(lake, job, steps=one_step(step))
    expected = {(job, step, 0) for step, job in enumerate(ODD_IDS)}

    assert lake.job_ids() == sorted(ODD_IDS)
    assert all(name.startswith("rank=9/it's [a]") for name in set(contents(tmp_path)) - before)
    assert set(lake.sql("SELECT job, step, rank FROM steps WHERE rank = 0").rows()) == expected
    assert lake.sql("SELECT DISTINCT step FROM steps WHERE job = ?", ["*"]).rows() == [(8,)]
    assert lake.job("a'b").sql("SELECT DISTINCT job, step FROM steps").rows() == [("a'b", 4)]


def test_stock_tools_see_odd_job_ids_as_they_were_given(lake):
    for job in ODD_IDS:
        put(lake, job, steps=one_step(0))
    folder = f"{lake.location}/steps/"
    duck = duckdb.read_parquet(f"{folder}*/*.parquet", hive_partitioning=True).pl()
    arrow = pyarrow.dataset.dataset(folder, partitioning="hive").to_table()
    assert set(duck["job"]) == set(arrow["job"].to_pylist()) == set(ODD_IDS)
    assert set(pl.scan_parquet(folder).collect()["job"]) == set(ODD_IDS)


@pytest.mark.parametrize("job", ["", "a\nb", "\0", "\udcff", "x" * 241, "é" * 41])
def test_an_impossible_job_id_is_refused(lake, job):
    with pytest.raises(UsageError, match="job id"), lake.write(job):
        pass
    assert not lake.has_job(job)


def test_writing_the_same_again_changes_nothing(lake):
    replace_all(lake, "run", 1)
    before = contents(lake.location)
    replace_all(lake, "run", 1)
    with lake.write("run") as writer:
        writer.append("steps", one_step(0).clear())
    assert contents(lake.location) == before


def test_only_data_changes_the_revision(lake):
    first = put(lake, "run", steps=one_step(0))
    with lake.write("run") as writer:
        writer.append("findings", rows("cause ranks", ("gc", [1])))
        writer.notes["diagnosis"] = "cached"
    assert lake.job("run").revision == first.revision
    assert lake.job("run").read("findings")["ranks"].to_list() == [[1]]
    assert put(lake, "run", steps=one_step(1)).revision != first.revision


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ValueError])
def test_a_writer_that_fails_leaves_the_old_state(lake, failure):
    put(lake, "run", steps=one_step(0))
    before = contents(lake.location)
    with pytest.raises(failure), lake.write("run") as writer:
        writer.drop("steps")
        writer.append("events", pl.DataFrame({"rank": np.zeros(encoding.ROW_GROUP_ROWS, "i4")}))
        (writer.scratch / "spill").write_text("x")
        raise failure
    assert contents(lake.location) == before


def test_mistakes_of_a_caller_are_not_stored(lake):
    with lake.write("run") as writer:
        with pytest.raises(ValueError, match="no column wrok_ns"):
            writer.append("steps", rows("wrok_ns", (1,)))
        with pytest.raises(ValueError, match="not a table of a job"):
            writer.append("telemetry", rows("time_ns", (1,)))
        with pytest.raises(pa.ArrowInvalid):
            writer.append("steps", rows("rank", (2**40,)))
    with pytest.raises(LakeError, match="not in the lake"), lake.write("run") as writer:
        writer.append("findings", rows("cause", ("gc",)))
    assert lake.job_ids() == []


def test_many_appends_make_few_files_and_keep_their_order(lake, monkeypatch):
    monkeypatch.setattr(encoding, "ROW_GROUP_ROWS", 100)
    monkeypatch.setattr(encoding, "FILE_BYTES", 4000)
    monkeypatch.setattr(staging, "_MAX_PIECES", 5)
    with lake.write("run") as writer:
        writer.info = INFO
        for start in range(0, 1400, 7):
            steps = list(range(start, start + 7))
            writer.append("events", pl.DataFrame({"step": steps, "name": [f"n{s}" for s in steps]}))

    job = lake.job("run")
    assert 1 < len(job.files("events")) < 10
    assert job.read("events", ["step", "name"]).rows() == [(s, f"n{s}") for s in range(1400)]
    assert job.read("events", ["step"], steps=(299, 700))["step"].to_list() == [*range(299, 701)]


def test_an_adopted_file_is_kept_as_it_is_if_it_fits_the_schema(lake):
    with lake.write("run") as writer:
        writer.info = INFO
        fitting = step_files.encode_steps(one_step(5), writer.scratch)
        content = fitting.read_bytes()
        writer.adopt("steps", fitting)
        one_step(1).write_parquet(writer.scratch / "partial.parquet")
        writer.adopt("steps", writer.scratch / "partial.parquet")

    job = lake.job("run")
    assert job.read("steps")["step"].to_list() == [1, 1, 5, 5]
    assert Path(lake.store.url(job.files("steps")[1].key)).read_bytes() == content


def test_cluster_rows_are_filed_by_day(lake, monkeypatch):
    monkeypatch.setattr(staging, "_MAX_BUFFERED_BYTES", 1)
    monkeypatch.setattr(staging, "_MAX_OPEN_FILES", 1)
    times = [DAY_NS, -1, DAY_NS - 1, 0, DAY_NS + 1]
    with lake.write_cluster() as writer:
        for time in times:
            writer.append("telemetry", rows("time_ns host", (time, "a"), (0, "b")))

    by_day = lake.sql("SELECT day::TEXT, count(*) FROM telemetry GROUP BY day ORDER BY day")
    assert by_day.rows() == [("1969-12-31", 1), ("1970-01-01", 7), ("1970-01-02", 2)]
    assert lake.cluster().read("telemetry", times=(1, DAY_NS))["time_ns"].to_list() == [
        DAY_NS - 1,
        DAY_NS,
    ]
    assert lake.job_ids() == []
    assert put(lake, "run").sql("SELECT count(*) FROM telemetry").item() == 10


def test_eight_writers_of_one_job_take_turns(lake):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: add_one(Lake(lake.location), "run"), range(16)))
    assert lake.job("run").read("steps", ranks=[0])["step"].to_list() == list(range(16))


def test_a_snapshot_outlasts_later_commits(lake):
    replace_all(lake, "run", 1)
    old = lake.job("run")
    replace_all(lake, "run", 2)

    assert old.read("steps")["step"].to_list() == [1, 1]
    assert old.sql("SELECT DISTINCT job, step FROM events").rows() == [("run", 1)]
    assert pl.scan_parquet(f"{lake.location}/steps/").collect()["step"].to_list() == [2, 2]
