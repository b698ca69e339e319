"""Real gloo jobs in which rank 1 hangs or dies, as `diagnose` and `watch` then see them."""

import inspect
import json
import shutil

import pytest

pytest.importorskip("torch")

import laggard
from benchmarks.unchanged_jobs import faults, jobs
from benchmarks.unchanged_jobs.jobs import Job
from laggard.analysis.diagnosis.hang.standstill import has_stalled
from laggard.readers.rank_status import rank_state, read_status, status_files
from support.recordings import eventually, rows
from support.unchanged_jobs import PATIENCE_S, ended, launched

SOON = {"LAGGARD_HANG_AFTER": "3"}
HANGS = {
    "stuck": Job("fsdp2", "stuck", environment=SOON, layer_s=0),
    "holds_gil": Job("ddp", "holds_gil", environment=SOON, layer_s=0),
    "receives_from_nobody": Job("ddp", "receives_from_nobody", environment=SOON, layer_s=0),
    "frozen": Job("ddp", "frozen", environment=SOON, layer_s=0.03),
    "at_the_start": Job("ddp", "stuck", at_step=0, environment=SOON, layer_s=0),
}
DEATHS = {
    "times_out": Job("ddp", "stuck", timeout_s=8, layer_s=0),
    **{fault: Job("ddp", fault) for fault in ("raises", "exits", "killed", "segfaults")},
    "restarted": Job("ddp", "killed", at_step=8, layer_s=0.02),
    "restarted+again": Job("ddp", resumes=True, environment={"LAGGARD_HOST": "spare"}),
}


def stalled_at(folder, step):
    found = [(path, read_status(path)) for path in status_files(folder)]
    states = [rank_state(path, status) for path, status in found if status]
    reached = max((-1 if state.step is None else state.step for state in states), default=-2)
    return len(states) == 3 and reached == step - 1 and has_stalled(states)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Each hung job is copied to NAME-live before it is ended."""
    root = tmp_path_factory.mktemp("stopped")
    with launched(HANGS | DEATHS, root):
        for name, job in HANGS.items():
            folder = root / name
            eventually(lambda: stalled_at(folder, job.at_step), PATIENCE_S)  # noqa: B023
            eventually((folder / "dumps" / "rank-00000.pickle").exists)
            shutil.copytree(folder, root / f"{name}-live", ignore=shutil.ignore_patterns("*.part"))
            jobs.stop(name, root)
        ended("restarted+again", root)
    return root


def last_line_of(function):
    lines, first = inspect.getsourcelines(function)
    return first + len(lines) - 1


def watched(folder, tmp_path):
    [poll] = laggard.watch(folder, once=True, state=tmp_path / "state")
    return poll.alerts[-1]


@pytest.mark.parametrize(
    "name", ["stuck-live", "stuck", "holds_gil-live", "receives_from_nobody-live", "times_out"]
)
def test_a_hang_names_the_odd_rank_and_its_line(root, name, tmp_path):
    function = getattr(faults, (HANGS | DEATHS)[name.removesuffix("-live")].fault)
    diagnosis = laggard.diagnose(root / name)
    finding, frame = diagnosis.findings[0], diagnosis.findings[0].frames[0]
    assert (diagnosis.verdict, diagnosis.failure) == ("hung", None)
    assert (finding.cause, finding.ranks, finding.hosts) == ("hang", [1], ["node-1"])
    assert (frame.function, frame.line) == (function.__name__, last_line_of(function))
    assert frame.file.endswith("faults.py")
    assert any(line.startswith("ranks 0, 2: waiting for peers") for line in finding.evidence)
    assert function.__name__ in laggard.sql(finding.sql)["function"]
    alert = watched(root / name, tmp_path)
    assert (alert.state, alert.ranks) == ("hung", [1])
    assert f"faults.py:{frame.line}" in alert.message


def test_a_job_that_hangs_before_its_first_step_is_diagnosed(root):
    assert not rows(root / "at_the_start-live")
    diagnosis = laggard.diagnose(root / "at_the_start-live")
    assert (diagnosis.verdict, diagnosis.findings[0].ranks) == ("hung", [1])


def test_a_frozen_rank_is_named_by_its_silence(root):
    finding = laggard.diagnose(root / "frozen-live").findings[0]
    assert (finding.cause, finding.ranks, finding.frames) == ("hang", [1], [])


def test_the_flight_recorder_s_dumps_join_the_job(root):
    laggard.ingest(root / "stuck")
    assert 0 in laggard.sql("SELECT DISTINCT rank FROM flight_records")["rank"]


@pytest.mark.parametrize(
    ("name", "error", "code"),
    [
        ("raises", "FloatingPointError: the loss is nan after 16 tries, in raises (", 1),
        ("exits", "SystemExit: 7", 7),
        ("killed", "killed", -9),
        ("segfaults", "Segmentation fault, in segfaults", -11),
    ],
)
def test_the_first_rank_to_die_is_named_and_not_its_survivors(root, name, error, code, tmp_path):
    assert ended(name, root).exit_codes[1] == code
    diagnosis = laggard.diagnose(root / name)
    assert (diagnosis.failure.rank, diagnosis.failure.host) == (1, "node-1")
    assert error in diagnosis.failure.error
    assert diagnosis.verdict != "hung"
    alert = watched(root / name, tmp_path)
    assert (alert.state, alert.ranks, alert.hosts) == ("failed", [1], ["node-1"])


def test_sigterm_still_ends_a_rank_as_sigterm(root):
    assert ended("stuck", root).exit_codes[1] == -15


def test_a_restart_resumes_the_count_and_keeps_the_failure(root, tmp_path):
    assert [int(row["step"]) for row in rows(root / "restarted")][-12:] == list(range(8, 20))
    failure = laggard.diagnose(root / "restarted").failure
    assert (failure.rank, failure.host) == (1, "node-1")
    hosts = laggard.sql("SELECT host FROM attempts WHERE rank = 1 ORDER BY attempt")["host"]
    assert list(hosts) == ["node-1", "spare"]
    assert watched(root / "restarted", tmp_path).state == "finished"


def test_no_variable_or_environment_is_recorded(root):
    for name in ("raises", "stuck", "segfaults"):
        for path in filter(lambda path: path.is_file(), (root / name).rglob("*")):
            for secret in (b"a local variable", b"GLOO_SOCKET_IFNAME", b"layer_s"):
                assert secret not in path.read_bytes(), path


def test_the_first_release_s_statuses_name_a_killed_rank_too(root, tmp_path):
    folder = shutil.copytree(root / "killed", tmp_path / "old")
    for rank, (state, step, waits) in enumerate(
        [("failed", 4, 1), ("running", None, 0), ("failed", 4, 1)]
    ):
        status = {"rank": rank, "state": state, "step": step, "waits": waits}
        status |= {"phase": "compute", "cuda": False}
        (folder / f".rank-{rank:05d}.status").write_text(json.dumps(status))
    failure = laggard.diagnose(folder).failure
    assert (failure.rank, failure.host) == (1, "node-1")
    assert watched(folder, tmp_path).ranks == [1]
