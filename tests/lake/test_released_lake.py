"""Commit 3941945 wrote format-1-runs/ from support/released_inputs.py. It is never regenerated.

Job `restarted` is the tables of both attempts, and `laggard nodes` was run after each. Job
`profiled` is a profile of each attempt, and job `hung` is the dumps.
"""

import shutil
from pathlib import Path

import pytest

import laggard
from laggard.api.lake import verify_lake
from laggard.lake import Lake
from support.health_files import START_US
from support.lockstep import EPOCH_US
from support.released_inputs import later_attempt, slow_attempt, write_hang

ATTEMPTS = """
SELECT job, attempt, string_agg(coalesce(host, '?'), '' ORDER BY rank),
    min(first_step), max(last_step)
FROM attempts GROUP BY ALL ORDER BY ALL
"""


@pytest.fixture
def lake(tmp_path):
    return Lake(shutil.copytree(Path(__file__).with_name("format-1-runs"), tmp_path / "lake"))


def test_it_opens_whole_with_its_attempts(lake):
    tables = ("steps", "redone_steps", "events", "flight_records")
    counts = [lake.sql(f"SELECT count(*) FROM {table}").item() for table in tables]
    assert counts == [(60 + 12) * 3, 10 * 3, 12 * 3 * 7, 14]
    assert verify_lake(lake=lake).problems.is_empty()
    assert lake.sql(ATTEMPTS).rows() == [
        ("hung", 1, "???", None, None),
        ("profiled", 1, "abc", 2, 9),
        ("profiled", 2, "aec", 40, 43),
        ("restarted", 1, "abc", 0, 39),
        ("restarted", 2, "aec", 30, 59),
    ]
    assert [each.read("steps").height for each in lake.job("restarted").attempts()] == [120, 90]
    assert [each.read("events").height for each in lake.job("profiled").attempts()] == [168, 84]


def test_its_jobs_are_diagnosed_on_the_hosts_that_ran_them(lake):
    for job in ("restarted", "profiled"):
        assert laggard.diagnose(job, lake=lake).findings[0].hosts == ["b"]
    assert laggard.diagnose("hung", lake=lake).findings[0].ranks == [1]
    states = dict(laggard.nodes(lake=lake).select("host", "state").rows())
    assert (states["b"], states["e"]) == ("replace_now", "healthy")


def test_a_table_takes_more_rows_and_a_profile(lake, tmp_path):
    slow_attempt().write_table(tmp_path / "restarted" / "1.csv")
    later_attempt(60).write_table(tmp_path / "restarted" / "2.csv")
    later_attempt(60).write_profile(tmp_path / "restarted" / "profile", 70, 4)

    assert laggard.ingest(tmp_path / "restarted", lake=lake).job == "restarted"

    job = lake.job("restarted")
    assert [each.read("steps").height for each in job.attempts()] == [120, 180]
    assert job.sql(ATTEMPTS).drop("job").rows() == [(1, "abc", 0, 39), (2, "aec", 30, 89)]
    assert (job.recording("trace").attempt, job.recording("trace").info.first_step) == (2, 70)
    assert verify_lake(lake=lake).problems.is_empty()


def test_a_profile_takes_its_table_and_dumps(lake, tmp_path):
    tables = [
        slow_attempt().write_table(tmp_path / "1"),
        later_attempt().write_table(tmp_path / "2"),
    ]
    laggard.ingest(
        [*tables, write_hang(tmp_path / "dumps", at=(EPOCH_US + 604 * 10**6 - START_US) * 1000)],
        job="profiled",
        lake=lake,
    )

    job = lake.job("profiled")
    profiles = job.recording("trace").attempts()
    assert job.recordings == ("step_table", "trace", "flight_recorder")
    assert [(each.info.first_step, each.read("events").height) for each in profiles] == [
        (10, 168),
        (45, 84),
    ]
    assert job.recording("flight_recorder").read("ranks")["host"].to_list() == [*"aec"]
    assert verify_lake(lake=lake).problems.is_empty()
