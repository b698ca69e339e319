"""A job's attempts, and its views, against the rows that each attempt wrote."""

import numpy as np
import polars as pl
import pytest

import laggard
from laggard.analysis.step_matrix import read_steps
from support.cli import laggard as run
from support.lockstep import noisy_work
from support.runs import Attempt
from support.step_jobs import ingested

S = 10**9


def random_attempts(seed, *, dated):
    """Each restart goes back, or moves a host, or changes the size; often several of these."""
    random = np.random.default_rng(seed)
    hosts, first, attempts = ["a", "b", "c", "d"], 0, []
    for number in range(int(random.integers(2, 5))):
        # Without times, only an attempt that gets further than the last can be told from it.
        steps = int(random.integers(4 if dated else 14, 25))
        work = noisy_work(steps, len(hosts), seed=seed * 10 + number, noise=0.1)
        attempts.append(Attempt(work, hosts, first_step=first, at_s=100 * number))
        back = int(random.choice([0, random.integers(1, min(steps, 10))]))
        first, change = first + steps - back, random.integers(0 if back else 1, 3)
        hosts = list(hosts)
        if change == 1:
            hosts[random.integers(len(hosts))] = f"spare{number}"
        elif change == 2:
            hosts = hosts[:-1] if len(hosts) > 3 else [*hosts, f"new{number}"]
    return attempts


def same_rows(view, rows):
    """By every way of reading a job."""
    expected = rows.select("step", "rank", (pl.col("step_time_ms") * 1e6).round().cast(pl.Int64))
    assert view.read("steps", ["step", "rank", "step_ns"]).rows() == expected.rows()
    assert view.sql("SELECT step, rank, step_ns FROM steps ORDER BY ALL").rows() == expected.rows()
    times = np.concatenate(
        [chunk.values["step_ns"].ravel() for chunk in read_steps(view, ["step_ns"])]
    )
    assert times.tolist() == expected["step_time_ms"].to_list()
    info = view.info
    assert (info.steps, info.first_step) == (rows["step"].n_unique(), rows["step"].min())
    assert (info.last_step, info.world_size) == (rows["step"].max(), rows["rank"].n_unique())


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 10, 41, 64])
def test_each_attempt_reads_as_the_rows_that_it_wrote(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("laggard.lake.step_files.FILE_ROWS", 50)
    dated, together = seed % 3 > 0, seed % 2 == 0
    attempts = random_attempts(seed, dated=dated)
    tables = [each.table().with_columns(world_size=len(each.hosts)) for each in attempts]
    files = {f"t{n}": rows if dated else rows.drop("timestamp_us") for n, rows in enumerate(tables)}
    if seed % 4 == 2:
        files = {"one": pl.concat(files.values())}
    for given in [files] if together else [{name: rows} for name, rows in files.items()]:
        job = ingested(tmp_path, **given)

    views = job.attempts()

    assert [view.attempt for view in views] == list(range(1, len(attempts) + 1))
    assert [view.read("ranks")["host"].to_list() for view in views] == [a.hosts for a in attempts]
    for view, rows in zip(views, tables, strict=True):
        same_rows(view, rows)
    first = attempts[-1].first_step + 1
    same_rows(
        views[-1].between(first, first + 1),
        tables[-1].filter(pl.col("step").is_in([first, first + 1])),
    )
    spans = job.sql(
        "SELECT min(first_step), max(last_step) FROM attempts GROUP BY attempt ORDER BY attempt"
    )
    assert spans.rows() == [(rows["step"].min(), rows["step"].max()) for rows in tables]


def test_rows_that_a_restart_repeats_by_chance_do_not_split_its_attempt(tmp_path):
    work, again = noisy_work(60, 4), noisy_work(50, 4, seed=1)
    again[[5, 9, 14], [0, 2, 3]] = work[[45, 49, 54], [0, 2, 3]]
    again[12] = work[52]
    rows = [
        {"step": first + step, "rank": rank, "step_time_ms": ms}
        for first, times in ((0, work), (40, again))
        for (step, rank), ms in np.ndenumerate(times)
    ]
    views = ingested(tmp_path, steps=pl.DataFrame(rows)).attempts()
    assert [(each.info.first_step, each.info.last_step) for each in views] == [(0, 59), (40, 89)]


@pytest.mark.parametrize(("pause_s", "count"), [(0.01, 1), (20, 2)])
def test_a_recorders_new_file_is_a_restart_only_after_a_pause(tmp_path, pause_s, count):
    before = Attempt(noisy_work(10, 1), "a")
    after = Attempt(
        noisy_work(10, 1), "a", first_step=10, at_s=before.step_ms.sum() / 1e3 + pause_s
    )
    names = (f"rank-00000-20260101T00000{n}-000001.csv" for n in (1, 2))
    job = ingested(tmp_path, **dict(zip(names, (before.table(), after.table()), strict=True)))
    assert len(job.attempts()) == count


@pytest.fixture
def job(tmp_path):
    """Rank 1 is slow on b until the restart at 600 s, which goes back from step 59 to step 50."""
    work = noisy_work(60, 4)
    work[:, 1] *= 1.5
    again = Attempt(noisy_work(60, 4, seed=1), "aecd", first_step=50, at_s=600)
    return ingested(tmp_path, a=Attempt(work, "abcd").table(), b=again.table())


def test_since_leaves_out_an_earlier_run_of_the_same_steps(job):
    recent = job.since(1_700_000_000 * S + 300 * S)
    assert [(each.attempt, each.info.first_step) for each in recent.attempts()] == [(2, 50)]
    assert recent.is_partial and recent.info.start_ns == 1_700_000_600 * S
    assert job.since(1_700_000_601 * S).info.first_step == 60


def test_a_part_of_a_job_is_diagnosed_and_not_stored(job):
    def diagnosed(*flags):
        return run("diagnose", "run", "--lake", job.lake.location, "--format", "json", *flags)

    early, late = (
        diagnosed("--steps", "10-39").json(),
        diagnosed("--since", "2023-11-14T22:20Z").json(),
    )

    assert (early["steps"], early["findings"][0]["hosts"]) == (30, ["b"])
    assert (late["steps"], late["verdict"]) == (60, "healthy")
    assert laggard.sql("FROM findings", lake=job.lake).is_empty()
    assert "its steps are 0 to 109" in diagnosed("--steps", "500-600").stderr
    assert "last seen on 2023-11-14" in diagnosed("--since", "2h").stderr
