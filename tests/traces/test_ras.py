import polars as pl
import pytest

import laggard
from laggard.lake.snapshot import frame_schema
from support.fuzzing import damaged, outcomes
from support.ras_reports import as_json, as_text, stuck_on


def diagnosed(tmp_path, *reports):
    (tmp_path / "ras").mkdir(exist_ok=True)
    for number, text in enumerate(reports):
        (tmp_path / f"ras/report-{number}").write_bytes(
            text if isinstance(text, bytes) else text.encode()
        )
    return laggard.diagnose(tmp_path / "ras")


def culprits(result):
    return result.verdict, [(finding.ranks, finding.hosts) for finding in result.findings]


def in_the_world(counts):
    return lambda comm, rank: counts.get(rank, 640) if comm == 0 else 5


@pytest.mark.parametrize("one_file", [False, True])
def test_the_rank_that_is_behind_and_waits_for_nobody(tmp_path, one_file):
    reports = [as_json(stuck_on(10), minute) for minute in (0, 1)]
    result = diagnosed(tmp_path, *(["".join(reports)] if one_file else reports))
    assert culprits(result) == ("hung", [([10], ["10.0.0.2"])])
    assert "process 510" in result.findings[0].action
    assert laggard.sql(result.findings[0].sql).height > 100


@pytest.mark.parametrize(
    "reports",
    [
        pytest.param([as_json(stuck_on(10))], id="one report"),
        pytest.param([as_json(stuck_on(10))] * 2, id="a copy of it"),
        pytest.param([as_json(stuck_on(10)), as_json(stuck_on(10, 300), 1)], id="moving"),
        pytest.param([as_text(stuck_on(10)), as_text(stuck_on(10, 300))], id="moving, as text"),
        pytest.param([as_text(in_the_world({}))] * 2, id="text without counts"),
    ],
)
def test_a_mismatch_is_no_hang_until_it_stands_still(tmp_path, reports):
    assert culprits(diagnosed(tmp_path, *reports)) == ("inconclusive", [])


@pytest.mark.parametrize(
    ("launched", "expected"),
    [
        pytest.param(
            in_the_world({3: 639, 9: 639}), ([3, 9], ["10.0.0.1", "10.0.0.2"]), id="behind"
        ),
        pytest.param(in_the_world({12: 641, 13: 641}), ([], []), id="those named are ahead"),
        pytest.param(stuck_on(10), ([], ["10.0.0.2"]), id="only ranks within groups are known"),
    ],
)
def test_text_names_the_minority_whether_late_or_not(tmp_path, launched, expected):
    result = diagnosed(tmp_path, as_text(launched), as_text(launched))
    assert culprits(result) == ("hung", [expected])
    assert ("process 510" in result.findings[0].action) == (expected == ([], ["10.0.0.2"]))


def test_a_rank_that_called_another_operation(tmp_path):
    def report(minute):
        text = as_json(in_the_world({5: 639}), minute)
        return text.replace('0,\n            "AllReduce": 639', '1,\n            "AllReduce": 639')

    assert culprits(diagnosed(tmp_path, report(0), report(1))) == ("hung", [([5], ["10.0.0.1"])])


DEAD = (
    "DEAD\n  1 job process is considered dead (unreachable via the RAS network)\n"
    "  Process 513 on node 10.0.0.2 managing GPU 5\n\n"
    "#0-0 (0000000000000001) INCOMPLETE\n  Missing communicator data from 1 rank\n"
)


@pytest.mark.parametrize(
    ("report", "confidence"),
    [
        (as_json(stuck_on(2), missing=[13], dead=True), "confirmed"),
        (as_json(stuck_on(2), missing=[13]), "likely"),
        (as_text(stuck_on(2), DEAD + "  The missing rank: 13\n"), "confirmed"),
        (
            as_text(
                stuck_on(2), DEAD + "  Rank 13 -- GPU 5 managed by process 513 on node 10.0.0.2\n"
            ),
            "confirmed",
        ),
    ],
    ids=["dead", "silent", "early text", "later text"],
)
def test_a_process_that_is_gone_needs_one_report(tmp_path, report, confidence):
    result = diagnosed(tmp_path, report)
    assert culprits(result) == ("hung", [([13], ["10.0.0.2"])])
    assert result.findings[0].confidence == confidence


def test_a_report_that_is_overwritten_adds_to_the_job(tmp_path):
    for minute in (0, 1):
        (tmp_path / "ras.json").write_text(as_json(stuck_on(6), minute))
        laggard.ingest(tmp_path / "ras.json", job="run")
    assert laggard.diagnose("run").findings[0].ranks == [6]


@pytest.mark.parametrize("write", [as_json, as_text])
def test_fuzzed_reports_get_a_verdict_or_a_clear_error(tmp_path, write):
    content = (write(stuck_on(10)) + write(stuck_on(10)).replace("10:00", "10:01")).encode()
    verdicts = set()
    for seed in range(12):
        (tmp_path / f"ras-{seed}").write_bytes(damaged(content, seed))
        try:
            verdicts.add(laggard.diagnose(tmp_path / f"ras-{seed}").verdict)
        except laggard.InputError as error:
            assert f"ras-{seed}" in str(error)
    assert verdicts and verdicts <= {"hung", "inconclusive"}
    for reports, _ in outcomes(tmp_path / "fuzzed", content, 150):
        pl.DataFrame(reports[0].rows, frame_schema("ras_reports"))


def test_an_error_that_one_rank_reported(tmp_path):
    errors = (
        "#0-0 (0000000000000001) ERROR\n  Asynchronous error on 1 rank\n  Rank 9 reported "
        "System error -- GPU 1 managed by process 509 on node 10.0.0.2\n"
    )
    warnings = " ".join(diagnosed(tmp_path, as_text(in_the_world({}), errors)).coverage.warnings)
    assert "error on rank 9 (process 509" in warnings and "garbled" not in warnings


@pytest.mark.parametrize("prefix", ["0: ", "node-3: ", "2026-01-01T10:00:00.123456789Z "])
@pytest.mark.parametrize("form", ["text", "json"])
def test_reports_with_something_before_each_line(tmp_path, prefix, form):
    launched = in_the_world({10: 639})
    reports = [as_json(launched, n) if form == "json" else as_text(launched) for n in (0, 1)]
    text = "".join(prefix + line for line in "".join(reports).splitlines(keepends=True))
    assert culprits(diagnosed(tmp_path, text)) == ("hung", [([10], ["10.0.0.2"])])
