import numpy as np
import polars as pl
import pytest

from laggard.analysis.step_matrix import map_steps, read_steps
from laggard.errors import LakeError
from laggard.lake import Lake
from support.step_jobs import store_matrix

RANKS = [0, 1, 2, 5, 9]


@pytest.fixture(params=["dense", "strided", "holes", "huge steps"])
def stored(request, tmp_path, monkeypatch):
    monkeypatch.setattr("laggard.lake.step_files.GROUP_ROWS", 32)
    monkeypatch.setattr("laggard.lake.step_files.FILE_ROWS", 100)
    monkeypatch.setattr("laggard.analysis.step_matrix.GROUP_ROWS", 16)
    rng = np.random.default_rng(0)
    steps = np.arange(60) * {"strided": 10, "huge steps": 10**12}.get(request.param, 1)
    work = rng.integers(1, 10**12, (60, len(RANKS))).astype(float)
    if request.param == "holes":
        work[:, 1:][rng.random((60, 4)) < 0.4] = np.nan
    return store_matrix(tmp_path, work, steps=steps, ranks=RANKS), steps, work


@pytest.mark.parametrize("size", [1, 7, 60, 1000])
def test_chunks_have_the_size_asked_for_and_every_value(stored, size):
    job, steps, work = stored
    chunks = list(read_steps(job, ["work_ns", "gc_ns"], steps_per_chunk=size))
    assert {len(chunk.steps) for chunk in chunks[:-1]} <= {size}
    assert chunks[0].ranks.tolist() == RANKS
    assert np.concatenate([c.steps for c in chunks]).tolist() == steps.tolist()
    np.testing.assert_array_equal(np.vstack([c.values["work_ns"] for c in chunks]), work)
    assert all(np.isnan(chunk.values["gc_ns"]).all() for chunk in chunks)


def test_a_range_of_steps(stored):
    job, steps, work = stored
    parts = map_steps(job, ["work_ns"], lambda m: m.values["work_ns"], steps=(steps[9], steps[41]))
    np.testing.assert_array_equal(np.vstack(list(parts)), work[9:42])
    assert list(read_steps(job, ["work_ns"], steps=(-5, -1))) == []


def test_row_groups_that_split_a_step(stored, monkeypatch):
    job, _, work = stored
    monkeypatch.setattr("laggard.lake.encoding.ROW_GROUP_ROWS", 13)
    monkeypatch.setattr("laggard.analysis.step_matrix.FILE_ROWS", 50)
    with job.lake.write(job.id) as writer:
        writer.drop("steps")
        writer.append("steps", job.read("steps"))
    chunks = read_steps(job.lake.job(job.id), ["work_ns"])
    np.testing.assert_array_equal(np.vstack([c.values["work_ns"] for c in chunks]), work)


def test_stock_readers_decode_the_files(tmp_path):
    work = np.random.default_rng(1).integers(0, 2**53, (700, 3)).astype(float)
    work[::3, 0] = 0
    store_matrix(tmp_path, work)
    expected = work.astype(np.int64).ravel().tolist()
    assert pl.read_parquet(tmp_path / "steps/*/*.parquet")["work_ns"].to_list() == expected
    rows = Lake(tmp_path).sql("SELECT work_ns FROM steps ORDER BY step, rank")
    assert rows["work_ns"].to_list() == expected


def test_a_damaged_page_is_named_not_misread(tmp_path):
    job = store_matrix(tmp_path, np.random.default_rng(2).integers(1, 10**9, (5000, 4)) * 1.0)
    (path,) = tmp_path.glob("steps/*/*.parquet")
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)
    with pytest.raises(LakeError, match=path.name):
        list(read_steps(job, ["step_ns", "work_ns"]))
