import shutil

import pytest

import laggard
from support.cli import laggard as run
from support.lockstep import noisy_work, write_lockstep


@pytest.fixture
def folder(tmp_path):
    work = noisy_work(8, 4)
    work[:, 2] *= 1.4
    return write_lockstep(tmp_path / "run-17", work)


def files_of(lake):
    return {
        path: path.read_bytes() for path in lake.rglob("*") if path.suffix in (".parquet", ".json")
    }


def test_the_same_command_again_changes_nothing(folder, tmp_path):
    first = run("diagnose", folder, "--format", "json").json()
    before = files_of(tmp_path / "default-lake")

    assert run("diagnose", folder, "--format", "json").json() == first
    assert run("diagnose", "run-17", "--format", "json").json() == first
    assert run("ingest", folder, "--format", "json").json()["new_files"] == 0
    assert files_of(tmp_path / "default-lake") == before
    assert laggard.sql("SELECT job, cause, ranks FROM findings").rows() == [
        ("run-17", "slow_worker", [2])
    ]


def test_other_input_in_a_folder_of_the_same_name_is_another_job(folder):
    slow = laggard.diagnose(folder)
    healthy = laggard.diagnose(write_lockstep(folder, noisy_work(8, 4, seed=1)))
    assert (slow.verdict, healthy.verdict) == ("straggling", "healthy")
    assert healthy.job.startswith("run-17-")


def test_the_culprit_is_named_once_its_file_arrives(folder, tmp_path):
    shutil.move(folder / "rank-2.json", tmp_path)
    without = laggard.diagnose(folder)
    shutil.move(tmp_path / "rank-2.json", folder)
    whole = laggard.diagnose(folder)

    assert (without.verdict, without.findings, without.coverage.missing_ranks) == (
        "inconclusive",
        [],
        [2],
    )
    assert whole == laggard.diagnose(folder, lake=tmp_path / "fresh")
    assert whole.findings[0].ranks == [2]


def test_a_whole_file_replaces_its_truncated_copy(folder, tmp_path):
    path = folder / "rank-1.json"
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])
    assert any("rank-1.json" in warning for warning in laggard.ingest(folder, job="j").warnings)

    path.write_bytes(content)
    assert laggard.ingest(folder, job="j").warnings == []

    counts = laggard.sql("SELECT count(*) FROM events GROUP BY rank")
    assert counts.to_series().to_list() == [8 * 7] * 4


@pytest.mark.parametrize("markers", [True, False])
def test_several_windows_of_each_rank_are_one_job(tmp_path, markers):
    for first, name in ((50, "a"), (10, "b")):
        work = noisy_work(5, 4, seed=first)
        work[:, 1] *= 1.5
        write_lockstep(
            tmp_path / "t",
            work,
            first_step=first,
            start_us=first * 1e6,
            name=f"{name}-{{rank}}.json",
            keep=lambda rank, step, event: markers or "Profiler" not in event["name"],
        )

    diagnosis = laggard.diagnose(tmp_path / "t")

    [finding] = diagnosis.findings
    assert (diagnosis.steps, finding.ranks) == (10, [1])
    assert (finding.first_step, finding.last_step) == ((10, 54) if markers else (0, 10))
    assert finding.lost_fraction == pytest.approx(49 / 152, abs=0.01)


def test_strays_and_copies_are_named_and_left_out(folder):
    shutil.copy(folder / "rank-0.json", folder / "rank-0 (copy).json")
    (folder / "notes.txt").write_text("ask about the cooling")
    (folder / "empty.json").touch()
    (folder / "config.json").write_text('{"lr": 0.1}')

    diagnosis = laggard.diagnose(folder)

    warnings = " ".join(diagnosis.coverage.warnings)
    assert all(name in warnings for name in ("(copy)", "notes.txt", "empty.json", "config.json"))
    assert diagnosis.findings[0].ranks == [2]
    assert laggard.sql("SELECT count(*) FROM steps").item() == 32


@pytest.mark.parametrize("other", [{"world_size": 8}, {"start_us": 10**9}, {"start_us": 5}])
def test_two_jobs_in_one_folder_are_refused(folder, other):
    write_lockstep(folder, noisy_work(8, 4, seed=5), name="other-{rank}.json", **other)

    result = run("diagnose", folder)

    assert result.status == 1
    assert "two jobs" in result.stderr
    assert laggard.Lake().job_ids() == []


def test_ranks_of_two_jobs_that_fit_one_world_name_nobody(folder, tmp_path):
    other = write_lockstep(tmp_path / "other", noisy_work(8, 4, seed=5, base=70))
    for name in ("rank-0.json", "rank-1.json"):
        shutil.copy(other / name, folder)

    diagnosis = laggard.diagnose(folder)

    assert (diagnosis.verdict, diagnosis.findings) == ("inconclusive", [])
    assert "two jobs" in " ".join(diagnosis.coverage.warnings)


def test_hosts_come_from_the_hosts_file_and_are_never_guessed(folder, tmp_path):
    assert laggard.diagnose(folder).findings[0].hosts == []
    (tmp_path / "hosts.csv").write_text("rank,host\n0,a\n1,a\n2,b\n3,b\n")
    [finding] = laggard.diagnose("run-17", hosts=tmp_path / "hosts.csv").findings
    assert finding.hosts == ["b"]
    assert "b (rank 2)" in finding.action


def test_a_file_of_no_known_format_is_named_and_described(tmp_path):
    (tmp_path / "poem.txt").write_text("no traces here")
    result = run("ingest", tmp_path / "poem.txt")
    assert result.status == 1
    assert "poem.txt" in result.stderr
    assert "plain text" in result.stderr and "docs/inputs.md" in result.stderr


def test_a_mistyped_job_gets_a_suggestion(folder):
    laggard.ingest(folder)
    result = run("diagnose", "run-71")
    assert result.status == 1
    assert "run-17" in result.stderr


@pytest.mark.parametrize("content", ["step,rank,loss\n1,0,2.5\n", '{"step": 1, "rank": 0}\n'])
def test_a_table_without_step_times_is_told_so(tmp_path, content):
    (tmp_path / "table").write_text(content)
    with pytest.raises(laggard.InputError, match="needs a step_time column"):
        laggard.ingest(tmp_path / "table")
