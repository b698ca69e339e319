"""A job keeps its identity while its files grow, and each row counts once."""

import gzip
import os
from contextlib import nullcontext

import numpy as np
import polars as pl
import pytest

import laggard
from laggard.errors import InputError
from laggard.ingestion.step_table import pieces
from laggard.lake import Lake
from laggard.lake.stores.local import LocalStore
from support.lockstep import noisy_work
from support.runs import Attempt


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "live").mkdir()
    return tmp_path / "live"


def rows_of(steps=40, seed=0):
    return Attempt(noisy_work(steps, 3, seed=seed), ["node-10", "node-11", "node-12"]).table()


def write(folder, rows, steps, suffix=".csv"):
    for (rank,), own in (
        rows.filter(pl.col("step") < steps).partition_by("rank", as_dict=True).items()
    ):
        (own.write_csv if suffix == ".csv" else own.write_parquet)(folder / f"rank-{rank}{suffix}")


@pytest.mark.parametrize(("form", "job"), [("csv", None), ("ndjson", "named")])
def test_files_cut_at_any_byte_end_as_one_job(folder, tmp_path, monkeypatch, form, job):
    monkeypatch.setattr("laggard.ingestion.step_table.steps._TINY_FILE_ROWS", 4)
    again = Attempt(
        noisy_work(30, 3, seed=1), ["node-10", "node-11", "node-2"], first_step=30, at_s=60
    )
    rows, random = pl.concat([rows_of(), again.table()]), np.random.default_rng(1)
    texts = [getattr(own, f"write_{form}")() for own in rows.partition_by("rank")]
    for look in range(1, 9):
        for rank, text in enumerate(texts):
            size = len(text) * look // 8 - (look < 8) * int(random.integers(150))
            (folder / f"rank-{rank}").write_text(text[:size])
        name = laggard.ingest(folder, job=job).job

    grown = Lake().job(name)
    whole = Lake(tmp_path / "whole").job(laggard.ingest(folder, lake=tmp_path / "whole").job)
    assert (Lake().job_ids(), len(grown.sources)) == ([job or "live"], 3)
    for one, other in zip([grown, *grown.attempts()], [whole, *whole.attempts()], strict=True):
        assert all(
            one.read(name).equals(other.read(name)) for name in ("steps", "ranks", "attempts")
        )
    assert grown.read("redone_steps").height == 30
    assert (grown.info.steps, len(grown.attempts())) == (60, 2)
    assert "skipped" not in " ".join(grown.info.warnings)


def test_only_new_lines_are_parsed_and_files_stay_few(folder, monkeypatch):
    monkeypatch.setattr("laggard.ingestion.step_table.steps._TINY_FILE_ROWS", 1)
    rows, parsed = rows_of(160), []
    read_together = pieces._read_together
    monkeypatch.setattr(
        pieces, "_read_together", lambda *given: parsed.append(read_together(*given)) or parsed[-1]
    )
    for steps in range(10, 161, 10):
        write(folder, rows, steps)
        laggard.ingest(folder)
    job = Lake().job("live")
    assert [sum(map(len, frames)) for frames in parsed] == [30] * 15
    assert job.read("steps").height == 480 and len(job.files("steps")) <= 5


def test_a_table_that_is_written_anew_with_more_rows_keeps_its_job(folder):
    for steps in (10, 25, 40):
        write(folder, rows_of(), steps, ".parquet")
        assert laggard.ingest(folder).job == "live"
    write(folder, rows_of(50, seed=1), 50, ".parquet")
    assert laggard.ingest(folder).job != "live"
    assert Lake().job("live").read("steps").height == 120


def test_a_job_whose_name_was_taken_keeps_the_one_it_got(folder):
    write(folder, rows_of(seed=1), 40)
    laggard.ingest(folder)
    names = set()
    for steps in (10, 20, 30):
        write(folder, rows_of(), steps)
        names.add(laggard.ingest(folder).job)
    assert len(names) == 1 and sorted(Lake().jobs()["steps"]) == [30, 40]


def test_rotated_and_deleted_files_do_not_end_a_job(folder):
    rows = rows_of()
    write(folder, rows, 10)
    laggard.ingest(folder)
    for path in list(folder.iterdir()):
        path.rename(f"{path}.1")
    write(folder, rows.filter(pl.col("step") >= 10), 20)
    laggard.ingest(folder)
    for path in folder.glob("*.1"):
        path.unlink()
    write(folder, rows.filter(pl.col("step") >= 10), 40)
    assert [laggard.ingest(folder).new_files for _ in range(2)] == [3, 0]
    assert Lake().jobs().select("job", "steps").rows() == [("live", 40)]


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_file_that_shrinks_before_it_is_read_is_read_again_later(folder, monkeypatch, kept):
    write(folder, rows_of(), 40)
    path, read = folder / "rank-2.csv", pieces._read
    content = path.read_bytes()

    def read_after_a_cut(item, context):
        if path.stat().st_size == len(content):
            os.truncate(path, int(len(content) * kept))
        return read(item, context)

    with monkeypatch.context() as patched:
        patched.setattr(pieces, "_read", read_after_a_cut)
        laggard.ingest(folder)
    path.write_bytes(content)

    assert laggard.ingest(folder).new_files == 1
    assert Lake().job("live").read("steps").height == 120
    assert Lake().job("live").info.warnings == ()


def test_a_file_that_never_stops_growing_is_read_from_a_copy(folder, monkeypatch):
    rows, read, steps = rows_of(), pieces._read, iter(range(11, 40))
    write(folder, rows, 10)

    def read_while_it_grows(item, context):
        write(folder, rows, next(steps))
        return read(item, context)

    with monkeypatch.context() as patched:
        patched.setattr(pieces, "_read", read_while_it_grows)
        assert laggard.ingest(folder).steps == 13
    write(folder, rows, 40)
    laggard.ingest(folder)
    assert Lake().job("live").read("steps").height == 120


def test_input_that_a_read_only_lake_holds_can_be_diagnosed(folder, tmp_path, monkeypatch):
    write(folder, rows_of(), 40)
    (folder / "gpus.csv").write_text("time,host,metric,value\n1700000001,node-10,power_w,300\n")
    (tmp_path / "hosts").write_text("rank,host\n0,x\n")
    laggard.ingest(folder, hosts=tmp_path / "hosts")

    def refuse(*arguments, **options):
        raise PermissionError(30, "Read-only file system")

    # Permissions would not stop a test that runs as root.
    monkeypatch.setattr(LocalStore, "lock", refuse)
    assert laggard.diagnose(folder, hosts=tmp_path / "hosts").steps == 40


@pytest.mark.parametrize("how", ["sorted", "compressed", "rotated", "cut back", "overwritten"])
def test_a_rewritten_table_that_carries_the_run_on_keeps_its_job(folder, how):
    rows, path, step = rows_of(), folder / "steps.csv", pl.col("step")
    rows.filter(step < 20).write_csv(path)
    laggard.ingest(folder)
    resumed = Attempt(noisy_work(25, 3, seed=1), "abc", first_step=15, at_s=60).table()
    later = {
        "sorted": rows.sort("rank"),
        "compressed": rows,
        "rotated": rows.filter(step >= 20),
        "cut back": pl.concat([rows.filter(step < 15), resumed]),
        "overwritten": resumed,
    }[how]
    path.unlink()
    if how == "compressed":
        path.with_suffix(".csv.gz").write_bytes(gzip.compress(later.write_csv().encode()))
    else:
        later.write_csv(path)

    assert [laggard.ingest(folder).new_files for _ in range(2)] == [1, 0]
    assert Lake().jobs().select("job", "steps").rows() == [("live", 40)]
    redone = 15 if how in ("cut back", "overwritten") else 0
    assert Lake().job("live").read("redone_steps").height == redone


@pytest.mark.parametrize("how", ["begun again", "far ahead", "edited"])
def test_a_rewritten_table_of_another_run_gets_its_own_job(folder, how):
    rows, path, length = rows_of(), folder / "steps.csv", pl.col("step_time_ms")
    rows.head(60).write_csv(path)
    laggard.ingest(folder)
    other = Attempt(noisy_work(40, 3), "abc", first_step=500 * (how == "far ahead"), at_s=60)
    edited = rows.with_columns(length + (pl.col("step") == 10))
    (edited if how == "edited" else other.table()).write_csv(path)
    assert laggard.ingest(folder).job != "live"


@pytest.mark.parametrize("more", ["", "900,0,node-10,1700000100000000,100.0,1.0\n"])
def test_an_edit_in_the_middle_of_a_table_that_has_grown_is_noticed(folder, more):
    rows, path = rows_of(200), folder / "steps.csv"
    for count in (90, 300, 600):
        rows.head(count).write_csv(path)
        laggard.ingest(folder)
    path.touch()
    assert laggard.ingest(folder).new_files == 0
    path.write_text(path.read_text().replace("\n100,0,node-10", "\n100,0,node-99") + more)
    assert "node-99" in Lake().job(laggard.ingest(folder).job).read("attempts")["host"]


@pytest.mark.parametrize(("first_step", "refused"), [(1000, True), (40, False)])
def test_ranks_in_two_places_at_once_are_two_jobs_unless_the_steps_follow_on(
    folder, first_step, refused
):
    rows_of().write_csv(folder / "a.csv")
    Attempt(noisy_work(40, 3), "xyz", first_step=first_step).write_table(folder / "b.csv")
    both = r"a\.csv and .*b\.csv: two jobs are mixed: rank 0 runs the steps from 0 and those from"
    with pytest.raises(InputError, match=both) if refused else nullcontext():
        laggard.ingest(folder)
    assert Lake().job_ids() == ([] if refused else ["live"])
