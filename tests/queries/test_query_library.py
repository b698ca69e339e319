import re
import runpy
from pathlib import Path

import pytest

from laggard import queries
from laggard.lake import Lake
from support.cli import laggard
from support.lakes import put, rows

ROOT = Path(__file__).parents[2]
STEPS = rows("rank step step_ns work_ns", (0, 1, 30, 10), (1, 1, 30, 30), (2, 1, 30, 10))


@pytest.mark.parametrize("name", queries.names())
def test_every_query_documents_its_parameters_and_columns(name):
    query = queries.find(name)
    values = query.bind({p.name: "1" for p in query.parameters if p.required})

    assert query.question.endswith("?")
    assert set(re.findall(r"\$(\w+)", query.sql)) == set(values)
    assert Lake().sql(query.sql, values).columns == list(query.columns)


def test_every_query_has_a_test_of_its_answer():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*quer*.py"))
    assert [name for name in queries.names() if f'"{name}"' not in tests] == []


@pytest.mark.parametrize("page", ["schema.md", "queries.md"])
def test_the_generated_pages_are_current(page):
    write = runpy.run_path(str(ROOT / "docs" / "generate_lake.py"))["PAGES"][page]
    stored = (ROOT / "docs" / page).read_text(encoding="utf-8")
    assert stored == write(), "run python docs/generate_lake.py"


def test_without_a_name_the_queries_are_listed():
    listed = {row["name"]: row for row in laggard("query", "--format", "json").json()}
    assert len(listed) >= 15
    assert listed["rank_history"]["parameters"] == "job rank"


def test_the_only_job_need_not_be_named():
    put(Lake(), "only", steps=STEPS)
    [row] = laggard("query", "late-ranks", "-p", "top=1", "--format", "json").json()
    assert (row["rank"], row["mean_excess_ns"]) == (1, 20)


def test_shown_sql_runs_as_it_is():
    put(Lake(), "a'; DROP VIEW steps; -- $top", steps=STEPS)
    shown = laggard("query", "worst_steps", "--show").stdout
    assert laggard("sql", "--format", "json", "--", shown).json()[0]["busiest_rank"] == 1
    assert "$rank" in laggard("query", "rank_history", "--show").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["late_rank"], 2, "did you mean late_ranks?"),
        (["../../README"], 2, "`laggard query` lists them"),
        (["late_ranks"], 2, "--job ID"),
        (["late_ranks", "--job", "run-3"], 1, "did you mean 'run-"),
        (["late_ranks", "--job", "run-1", "-p", "tpo=1"], 2, "did you mean top?"),
        (["late_ranks", "--job", "run-1", "-p", "top=1; --"], 2, "top must be a whole number"),
        (["late_ranks", "--job", "run-1", "-p", "top=1e99"], 2, "top must be a whole number"),
        (["late_ranks", "--job", "run-1", "-p", "top=-1"], 2, "negative"),
        (["late_ranks", "--job", "run-1", "-p", "top"], 2, "NAME=VALUE"),
        (["rank_history", "--job", "run-1"], 2, "--param rank=VALUE"),
    ],
)
def test_a_mistake_is_explained(arguments, status, message):
    for job in ("run-1", "run-2"):
        put(Lake(), job, steps=STEPS)
    run = laggard("query", *arguments)
    assert (run.status, run.stdout) == (status, "")
    assert message in run.stderr
