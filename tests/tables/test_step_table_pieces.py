import numpy as np
import polars as pl
import pytest

from laggard.errors import InputError
from support.step_jobs import ingested, step_rows, warned


@pytest.fixture
def tiny_batches(monkeypatch):
    monkeypatch.setattr("laggard.lake.step_files.FILE_ROWS", 40)
    monkeypatch.setattr("laggard.ingestion.step_table.sort._RUN_ROWS", 30)
    monkeypatch.setattr("laggard.ingestion.step_table.sort._UNSPILLED_BYTES", 2000)
    monkeypatch.setattr("laggard.ingestion.step_table.sort._PIECE_ROWS", 7)


def attempts(job, table="steps"):
    """For each step time, its first step, last step and number of rows."""
    rows = job.read(table).group_by(pl.col("step_ns") / 1e9)
    rows = rows.agg(pl.min("step"), pl.max("step").alias("last"), pl.len()).rows()
    return {seconds: tuple(rest) for seconds, *rest in rows}


@pytest.mark.parametrize("seed", range(6))
def test_any_order_and_any_pieces_give_the_same_job(tmp_path, tiny_batches, seed):
    rng = np.random.default_rng(seed)
    whole = step_rows(range(0, 120, 3), range(6), start=0, stage=pl.col("rank") // 3)
    whole = whole.with_columns(wait_time=rng.integers(1, 900, whole.height) / 1000)
    piece = [pl.col("rank"), pl.col("step") // 25, pl.lit(rng.integers(0, 5, whole.height))]
    pieces = whole.with_columns(piece=piece[seed % 3]).partition_by("piece")
    for number in rng.permutation(len(pieces)):
        # Each comes with some rows that another piece also has.
        rows = pl.concat([pieces[number].drop("piece"), whole[number * 9 : number * 9 + 4]])
        job = ingested(tmp_path, **{f"part{number}": rows[rng.permutation(rows.height)]})
    (tmp_path / "once").mkdir()
    once = ingested(tmp_path / "once", whole=whole)
    least = pl.col("wait_time").min().over("step", "stage")
    waits = whole.select(((pl.col("wait_time") - least) * 1e9).round()).to_series()
    assert job.read("steps")["wait_ns"].to_list() == waits.to_list()
    assert job.read("steps").equals(once.read("steps"))
    assert job.read("ranks").equals(once.read("ranks"))
    assert (job.info.steps, job.info.missing_ranks, job.info.warnings) == (40, (), ())
    ends = [end for file in job.files("steps") for end in (file.first_step, file.last_step + 0.5)]
    assert ends == sorted(ends) and not job.files("redone_steps")


def test_only_the_files_that_a_piece_overlaps_are_rewritten(tmp_path, tiny_batches):
    before = set(ingested(tmp_path, a=step_rows(range(10, 60), range(4))).files("steps"))
    job = ingested(tmp_path, b=step_rows(range(31, 35), [4]))
    assert len(before) == 5 and len(before - set(job.files("steps"))) == 1


@pytest.mark.parametrize("start", [None, 0])
@pytest.mark.parametrize("how", ["one file", "two files", "two ingests", "a grown file"])
def test_a_restart_keeps_the_later_attempt(tmp_path, tiny_batches, how, start):
    first = step_rows(range(30), range(4), start=start)
    second = step_rows(range(20, 40), range(4), seconds=2.0, start=start if start is None else 99)
    if how == "two files":
        job = ingested(tmp_path, a=second, b=first)
    elif how == "one file":
        job = ingested(tmp_path, a=pl.concat([first, second]))
    else:
        ingested(tmp_path, a=first)
        if how == "a grown file":
            ingested(tmp_path, a=pl.concat([first, second[:50]]))
        job = ingested(tmp_path, a=second if how == "two ingests" else pl.concat([first, second]))
    assert attempts(job) == {1: (0, 19, 80), 2: (20, 39, 80)}
    assert attempts(job, "redone_steps") == {1: (20, 29, 40)}
    assert job.info.steps == 40 and "(20-29), which means a restart." in warned(job)


def test_a_restart_on_fewer_ranks_leaves_none_of_the_old_attempt_behind(tmp_path):
    first = step_rows(range(30), range(8), world_size=8)
    job = ingested(
        tmp_path, a=first, b=step_rows(range(20, 40), range(4), seconds=2.0, world_size=4)
    )
    assert attempts(job) == {1: (0, 19, 160), 2: (20, 39, 80)}
    assert attempts(job, "redone_steps") == {1: (20, 29, 80)}
    assert "world size changes: 8 from step 0, 4 from step 20" in warned(job)
    sizes = [(each.info.world_size, each.read("steps").height) for each in job.attempts()]
    assert sizes == [(8, 240), (4, 80)]


@pytest.mark.parametrize(
    ("start", "other", "cause"),
    [
        (None, step_rows(range(30), range(4), seconds=2.0), "both start at step 0"),
        (0, step_rows(range(10), range(2), seconds=2.0, start=500), "both start at step 0"),
        (
            0,
            step_rows(range(5, 40), range(4), seconds=1.1, start=0.4),
            "two different steps at once",
        ),
    ],
)
def test_two_jobs_are_not_merged(tmp_path, start, other, cause):
    with pytest.raises(InputError, match=f"b and .*a: two jobs are mixed: .*{cause}"):
        ingested(tmp_path, a=step_rows(range(30), range(4), start=start), b=other)


def test_a_restart_from_the_beginning_is_taken_with_a_caution(tmp_path):
    again = step_rows(range(30), range(4), seconds=2.0, start=500)
    job = ingested(tmp_path, a=step_rows(range(10), range(4), start=0), b=again)
    assert attempts(job) == {2: (0, 29, 120)} and "or two jobs mixed" in warned(job)


def test_a_line_caught_half_written_is_no_restart_and_no_move(tmp_path):
    text = "step,rank,step_time,host,wait_time\n0,0,1,node-12,0.25\n1,0,1,node-12,0.25\n"
    ingested(tmp_path, a=text[:-2])
    job = ingested(tmp_path, a=text)
    assert job.read("steps")["comm_ns"].to_list() == [250_000_000] * 2
    assert job.info.warnings == () and not job.files("redone_steps")
    job = ingested(tmp_path, b="step,rank,step_time,host\n2,0,1,node-12\n3,0,1,node-1")
    assert job.read("ranks")["host"].to_list() == ["node-12"] and job.info.warnings == ()


@pytest.mark.parametrize(
    ("hosts", "stays"),
    [
        ("abb", [("a", 0, 9), ("b", 10, 39)]),
        ("aab", [("a", 0, 19), ("b", 20, 39)]),
        ("bab", [("b", 0, 9), ("a", 10, 19), ("b", 20, 39)]),
        ("acb", [("a", 0, 9), ("c", 10, 19), ("b", 20, 39)]),
    ],
)
@pytest.mark.parametrize("together", [True, False])
def test_a_rank_that_moves_has_each_host_on_record(tmp_path, hosts, stays, together):
    parts = {}
    for n, host in enumerate(hosts + "b"):
        place = pl.when(rank=1).then(pl.lit(host)).otherwise(pl.lit("z"))
        parts[f"part{n}"] = step_rows(range(10 * n, 10 * n + 10), range(2), host=place)
    for files in [parts] if together else [{name: rows} for name, rows in parts.items()]:
        job = ingested(tmp_path, **files)
    assert job.read("ranks")["host"].to_list() == ["z", "b"]
    assert job.read("attempts", ["host", "first_step", "last_step"], ranks=[1]).rows() == stays
    assert job.info.warnings == ()


def test_step_times_that_the_timestamps_contradict_are_doubted(tmp_path):
    rows = step_rows(range(5), range(2), start=0).with_columns(step_time=1000)
    assert "1.00 s apart; if step_time is not in seconds" in warned(ingested(tmp_path, a=rows))


def test_exact_copies_of_rows_count_once_with_a_warning(tmp_path):
    rows = step_rows(range(5), range(2), gpu=pl.format("cuda:{}", "rank"))
    job = ingested(tmp_path, a=pl.concat([rows, rows.filter(rank=1)]))
    assert warned(job).startswith("Some rows repeat others exactly")
    assert (job.read("steps").height, job.read("ranks")["gpu"].to_list()) == (10, [0, 1])
