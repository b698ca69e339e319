import json
import random

import numpy as np
import polars as pl
import pytest

from laggard.analysis.diagnosis.diagnose import diagnose
from laggard.api.targets import resolve
from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.traces.inspector import read_inspector_log
from support.chrome_events import read_content
from support.health_files import inspector_line, write_inspector_job

WORLD = {"world": list(range(8))}
TENSOR = {f"tensor{first}": [first, first + 1] for first in range(0, 8, 2)}
DATA = {f"data{first}": list(range(first, 8, 2)) for first in (0, 1)}
LINES = [inspector_line(1, "c", [0, 1], sn, 50 + sn, sn) for sn in range(3)]


def work(slow=(), *, ranks=8, steps=80, since=0, noise=0.01, seed=0):
    times = np.random.default_rng(seed).normal(100_000, 100_000 * noise, (steps, ranks))
    times[since:, list(slow)] += 25_000
    return times.tolist()


def outcome(target, **options):
    diagnosis = diagnose(resolve(target, **options))
    return diagnosis.verdict, [rank for finding in diagnosis.findings for rank in finding.ranks]


def read_records(folder, content):
    frames, warnings = read_content(folder, content)
    return pl.concat(frames), warnings


@pytest.fixture
def constructed(samples):
    return samples / "telemetry" / "nccl-inspector-constructed"


def test_the_verbose_sample(constructed):
    job = resolve(constructed / "nccl-2.30-verbose")
    assert job.read("ranks")["host"].to_list() == ["node01", "node01", "node02", "node02"]
    rows = job.read("collectives", ranks=[2]).sort("start_ns")
    assert rows.height == 24
    assert rows.select("op", "bytes", "start_ns", "duration_ns").row(0) == (
        "all_gather",
        4 * 16_777_216,
        1_780_000_000_010_104_000,
        1_304_000,
    )
    [finding] = diagnose(job).findings
    assert (finding.ranks, finding.hosts, finding.pattern) == ([2], ["node02"], "persistent")
    assert finding.lost_fraction == pytest.approx(8 * 8 / 1200, rel=0.1)


@pytest.mark.parametrize(
    ("name", "records", "dropped"),
    [
        ("nccl-inspector-constructed/nccl-2.28-latest-only", 23, False),
        ("nccl-inspector-constructed/nccl-2.30-p2p", 2, False),
        ("nccl-inspector-constructed/later-v4.1-dump-stats", 2, True),
        ("nccl-inspector-constructed/proposed-v4.4-marker-context", 2, True),
        ("nccl-inspector-doc-examples/normal.json", 1, False),
        ("nccl-inspector-doc-examples/verbose.json", 1, False),
    ],
)
def test_samples_too_thin_for_a_verdict(samples, name, records, dropped):
    job = resolve(samples / "telemetry" / name)
    assert job.read("collectives").height == records
    assert any("dropped 3 records" in warning for warning in job.info.warnings) == dropped
    assert diagnose(job).verdict == "inconclusive"


def test_waits_need_every_member_and_a_collective_that_synchronises(tmp_path):
    durations = {
        ("AllReduce", 0): [30, 10, 20],
        ("AllGather", 0): [5, 7, 6],
        ("AllReduce", 1): [9, 8],
    }
    durations["Broadcast", 0] = [1, 2, 3]
    for (op, sn), times in durations.items():
        for rank, duration in enumerate(times):
            with (tmp_path / f"{rank}.log").open("a") as log:
                log.write(inspector_line(rank, "c", [0, 1, 2], sn, duration, 0, op))
    job = resolve(sorted(tmp_path.glob("*.log")))
    own = job.read("collectives", ranks=[0]).sort("seq")
    assert own.select("op", "wait_ns", "transfer_ns").rows() == [
        ("all_reduce", 20_000, 10_000),
        ("all_gather", 0, 5000),
        ("broadcast", None, None),
        ("all_reduce", None, None),
    ]
    assert job.read("communicators").rows() == [("c", "other", 3, [0, 1, 2])]


def test_a_late_rank_is_named_and_priced(tmp_path):
    job = resolve(write_inspector_job(tmp_path / "run", work([5]), [WORLD]))
    [finding] = diagnose(job).findings
    assert (finding.ranks, finding.hosts, finding.cause) == ([5], ["node1"], "unknown")
    assert finding.lost_fraction == pytest.approx(25 / 126, rel=0.05)
    assert job.lake.sql(finding.sql)["rank"][0] == 5


@pytest.mark.parametrize(
    ("times", "phases", "keep", "expected"),
    [
        pytest.param(work(), [TENSOR, WORLD], None, ("healthy", []), id="healthy"),
        pytest.param(work(noise=0.1), [WORLD], None, ("inconclusive", []), id="noise alone"),
        pytest.param(work([5]), [TENSOR, WORLD], None, ("straggling", [5]), id="with a victim"),
        pytest.param(work([1, 6]), [TENSOR, WORLD], None, ("straggling", [1, 6]), id="two"),
        pytest.param(work([2], since=70), [WORLD], None, ("straggling", [2]), id="recent"),
        pytest.param(
            work([5]),
            [TENSOR, WORLD],
            lambda rank, comm: rank != 5,
            ("inconclusive", []),
            id="the culprit's log is missing",
        ),
        pytest.param(
            work([5]),
            [TENSOR, WORLD],
            lambda rank, comm, rng=random.Random(0): rng.random() < 0.5,  # noqa: B008
            ("straggling", [5]),
            id="half the records dropped",
        ),
    ],
)
def test_who_is_named(tmp_path, times, phases, keep, expected):
    options = {"keep": keep} if keep else {}
    assert outcome(write_inspector_job(tmp_path / "run", times, phases, **options)) == expected


def test_a_group_that_is_late_as_a_whole_is_not_picked_from(tmp_path):
    assert outcome(write_inspector_job(tmp_path / "run", work([4, 5]), [TENSOR, WORLD])) == (
        "straggling",
        [],
    )


def test_without_a_communicator_of_everyone_hosts_still_tell(tmp_path):
    diagnosis = diagnose(resolve(write_inspector_job(tmp_path / "run", work([5]), [TENSOR, DATA])))
    [finding] = diagnosis.findings
    assert (len(finding.ranks), finding.hosts) == (1, ["node1"])
    assert "may not be the job's own" in diagnosis.coverage.warnings[0]


def test_logs_written_at_exit_cannot_be_priced(tmp_path):
    job = resolve(write_inspector_job(tmp_path / "run", work([5]), [WORLD], timed=False))
    diagnosis = diagnose(job)
    assert (diagnosis.verdict, diagnosis.findings) == ("inconclusive", [])
    assert diagnosis.suspects[0].evidence[0].startswith("Rank 5 reaches all_reduce")


def test_further_and_grown_logs_join_the_job(tmp_path):
    early = write_inspector_job(tmp_path / "early", work([5])[:9], [WORLD], keep=lambda r, _: r < 3)
    assert outcome(early, job="run") == ("inconclusive", [])
    job = resolve(write_inspector_job(tmp_path / "late", work([5]), [WORLD]), job="run")
    assert (job.read("collectives").height, job.info.missing_ranks) == (8 * 80, ())
    assert diagnose(job).findings[0].ranks == [5]


def test_logs_of_two_runs_are_refused(tmp_path):
    (tmp_path / "both.log").write_text(LINES[0] + LINES[1].replace("8999", "77"))
    with pytest.raises(InputError, match="two processes claim rank 1"):
        resolve(tmp_path / "both.log")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n\r\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace('"nan"', "-nan").replace(": 51", ": 51.0"),
        lambda text: text.replace(": 52", ': "52"'),
        lambda text: "\n".join(
            json.dumps(json.loads(line), indent=2) for line in text.splitlines()
        ),
    ],
)
def test_the_way_it_was_saved_makes_no_difference(tmp_path, save):
    records, warnings = read_records(tmp_path, save("".join(LINES)))
    assert (records["duration_ns"].to_list(), warnings) == ([50_000, 51_000, 52_000], [])


@pytest.mark.parametrize(
    "line",
    [
        LINES[1][:90] + "\n",
        LINES[1].replace(": 51", ': "nan"'),
        LINES[1].replace(": 51", ": -51"),
        LINES[1].replace('"rank": 1', '"rank": 2'),
        LINES[1].replace('"coll_sn"', '"other"'),
        '{"x": ' + "[" * 100_000 + "}\n",
    ],
    ids=range(6),
)
def test_a_bad_line_is_reported_with_its_place(tmp_path, line):
    records, [warning] = read_records(tmp_path, LINES[0] + line + LINES[2])
    assert records["sn"].to_list() == [0, 2]
    assert "1 line skipped" in warning
    assert "(line 2" in warning


def test_fuzzed_lines_never_cost_their_neighbours(tmp_path):
    rng, path = random.Random(0), tmp_path / "fuzzed.log"
    pieces = [b'"', b"{", b"}", b"[", b",", b"null", b"9" * 20, b"\\ud800", b"\xff", b"}{", b""]
    lines = []
    for _ in range(300):
        line = bytearray(LINES[1].encode())
        at = rng.randrange(len(line) - 1)
        line[at : at + 1] = rng.choice(pieces)
        lines += [LINES[0].replace(": 50", ": 777").encode(), line]
    path.write_bytes(b"".join(lines))
    records = pl.concat(read_inspector_log(InputFile(path), ReadContext()))
    assert (records["duration_ns"] == 777_000).sum() == 300
