"""The recordings of one run make one job, whatever order they come in."""

import itertools

import polars as pl
import pytest

import laggard
from laggard.api.lake import compact_lake, verify_lake
from laggard.lake import Lake
from support.lockstep import noisy_work
from support.runs import Attempt


def stored(*paths, **options):
    return Lake().job(laggard.ingest(list(paths), job="run", **options).job)


def steps_of(job, table):
    return sorted(set(job.read(table)["step"].drop_nulls()))


def hosts_of(job):
    return "".join(host or "?" for host in job.read("ranks")["host"])


@pytest.fixture
def first():
    return Attempt(noisy_work(40, 3, noise=0.05), "abc")


@pytest.fixture
def second():
    return Attempt(noisy_work(30, 3, noise=0.05, seed=1), "abd", first_step=30, at_s=600)


@pytest.mark.parametrize("order", [None, *itertools.permutations(range(3))][::2])
def test_profiles_take_the_tables_step_numbers_and_hosts(tmp_path, first, order):
    paths = [
        first.write_table(tmp_path / "steps.csv"),
        first.write_profile(tmp_path / "early", 5, 4, host="vm"),
        first.write_profile(tmp_path / "late", 20, 4, host="vm"),
    ]
    for given in [paths] if order is None else [[paths[index]] for index in order]:
        job = stored(*given)

    profile, profiled = job.recording("trace"), [*range(5, 9), *range(20, 24)]
    assert (job.recordings, job.attempts(), job.info.warnings) == (
        ("step_table", "trace"),
        [job],
        (),
    )
    assert (job.info.steps, profile.info.steps, hosts_of(profile)) == (40, 8, "abc")
    for table in ("steps", "events", "kernels", "collectives"):
        assert steps_of(profile, table) == profiled
    assert not job.recording("step_table").files("events")
    # Each profiled step began when the table's step of that number did.
    both = profile.read("steps").join(job.read("steps"), on=["rank", "step"])
    assert (both["start_ns"] - both["start_ns_right"]).abs().max() < 10**4
    counts = "SELECT (SELECT count(*) FROM steps), (SELECT count(*) FROM events)"
    assert laggard.sql(counts).row(0) == (40 * 3, 8 * 3 * 7)
    assert pl.read_parquet(f"{Lake().location}/steps/*/*.parquet").height == 40 * 3
    compact_lake()
    assert verify_lake().problems.is_empty()
    assert steps_of(Lake().job("run").recording("trace"), "steps") == profiled


def test_a_table_dated_by_the_ends_of_steps_or_sampled_still_places_a_profile(tmp_path, first):
    profile = first.write_profile(tmp_path / "profile", 20, 8)
    ends = pl.col("timestamp_us") + (1000 * pl.col("step_time_ms")).cast(pl.Int64)
    tables = {
        "ends": first.table().with_columns(ends),
        "sampled": first.table().filter(pl.col("step") % 10 == 0),
    }
    for name, rows in tables.items():
        rows.write_csv(tmp_path / name)
        laggard.ingest([tmp_path / name, profile], job=name)
        assert Lake().job(name).recording("trace").info.first_step == 20


def test_each_profile_joins_the_attempt_that_it_was_taken_in(tmp_path, first, second):
    first.write_profile(tmp_path / "run" / "1", 32, 4, host="vm")
    second.write_profile(tmp_path / "run" / "2", 33, 4, host="vm")
    first.write_table(tmp_path / "run" / "1.csv")
    second.write_table(tmp_path / "run" / "2.csv")

    profiles = stored(tmp_path / "run").recording("trace").attempts()

    assert [(each.attempt, hosts_of(each)) for each in profiles] == [(1, "abc"), (2, "abd")]
    assert [steps_of(each, "events") for each in profiles] == [[32, 33, 34, 35], [33, 34, 35, 36]]


@pytest.mark.parametrize("numbered_from", [0, 100])
def test_profiles_on_other_hosts_are_attempts(tmp_path, first, second, numbered_from):
    later = second.write_profile(tmp_path / "later", 40, 5, numbered_from=numbered_from)
    stored(later)
    job = stored(first.write_profile(tmp_path / "earlier", 10, 4))

    assert [(hosts_of(each), each.info.steps) for each in job.attempts()] == [
        ("abc", 4),
        ("abd", 5),
    ]
    assert [each.notes["matching"] for each in job.attempts()] == ["sound", "sound"]
    assert job.read("steps").height + job.read("redone_steps").height == 9 * 3
    assert job.read("steps").n_unique(["rank", "step"]) == job.read("steps").height


def test_hosts_file_wins_in_any_order_but_not_over_a_host_that_was_replaced(
    tmp_path, first, second
):
    (tmp_path / "hosts").write_text("rank,host\n0,x\n1,y\n2,z\n")
    stored(second.write_profile(tmp_path / "profile", 40, 4, host="vm"), hosts=tmp_path / "hosts")
    job = stored(first.write_table(tmp_path / "1.csv"), second.write_table(tmp_path / "2.csv"))

    assert [hosts_of(each) for each in job.attempts()] == ["xyc", "xyz"]
    assert hosts_of(job.recording("trace")) == "xyz"


def test_hosts_that_were_told_are_not_assumed_after_a_restart(tmp_path, first, second):
    (tmp_path / "hosts").write_text("rank,host\n0,x\n1,y\n2,z\n")
    for name, attempt in (("1", first), ("2", second)):
        attempt.table().drop("host").write_csv(tmp_path / name)
    stored(tmp_path / "1", hosts=tmp_path / "hosts")
    assert [hosts_of(each) for each in stored(tmp_path / "2").attempts()] == ["xyz", "???"]


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (Attempt(noisy_work(10, 2), "ab", at_s=1), "one has 2 ranks and the other 3"),
        (Attempt(noisy_work(10, 3), "abc", at_s=30 * 86_400), "recorded 30 days apart"),
        (Attempt(noisy_work(10, 3, base=300), "xyz"), "at the same time on different hosts"),
    ],
)
def test_another_jobs_profile_is_refused_and_changes_nothing(tmp_path, first, other, cause):
    before = stored(first.write_table(tmp_path / "steps.csv"))
    with pytest.raises(laggard.InputError, match=f"rank-0.json and .*two jobs are mixed.*{cause}"):
        stored(other.write_profile(tmp_path / "other", 0, 10))
    assert Lake().job("run").revision == before.revision


@pytest.mark.parametrize(
    ("hours", "base", "refused"), [(720, 100, True), (1, 150, True), (9, 100, False)]
)
def test_ranks_that_never_met_are_refused_unless_a_clock_explains_it(
    tmp_path, first, hours, base, refused
):
    other = Attempt(noisy_work(40, 3, base=base, noise=0.05), "abc", at_s=hours * 3600)
    first.table().filter(pl.col("rank") < 2).write_csv(tmp_path / "ours")
    other.table().filter(rank=2).write_csv(tmp_path / "theirs")
    if refused:
        with pytest.raises(laggard.InputError, match=r"ours and .*theirs: .*ran steps 0 to 39"):
            stored(tmp_path / "ours", tmp_path / "theirs")
    else:
        assert stored(tmp_path / "ours", tmp_path / "theirs").info.ranks_seen == 3
