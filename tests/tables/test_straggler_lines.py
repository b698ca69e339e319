import random

import polars as pl
import pytest

import laggard
from laggard.lake.snapshot import frame_schema
from support.fuzzing import outcomes
from support.megatron_logs import SETTINGS, iteration

FLAT = SETTINGS.replace("pipeline-model-parallel size: 2", "pipeline-model-parallel size: 1")


def log(slow=(), settings=FLAT, *, hot=None, starved=None, steps=True, reports=20, by=1.25):
    """`slow` gives the ranks that take `by` times as long in each report."""
    noise, text = random.Random(0), settings
    for report in range(reports):
        late = slow(report) if callable(slow) else slow
        forward = [1000 * noise.gauss(by if r in late else 1, 0.01) for r in range(16)]
        figures = {
            "Rtt": (forward, "ms"),
            "Pwr": ([600_000 + r for r in range(16)], "W"),
            "Clk": ([1830 if r == hot else 1980 for r in range(16)], "MHz"),
            "DRtt": ([noise.gauss(9e5 if r == starved else 900, 90) for r in range(16)], "us"),
        }
        fields = [
            f"{end}{name}/Rnk: {pick(values):.2f}{unit}/{values.index(pick(values))}"
            for name, (values, unit) in figures.items()
            for end, pick in (("Mn", min), ("Mx", max))
        ]
        if steps:
            text += iteration(report + 1, 3 * max(forward) + max(figures["DRtt"][0]) / 1000)
        text += f"[2026-01-01 00:00:{report:02}] | {' | '.join(fields)} | MnEtpt/Rnk: 296.02TF/0\n"
    return text


def diagnosed(tmp_path, text, name="train.log"):
    (tmp_path / name).write_text(text)
    return laggard.diagnose(tmp_path / name)


@pytest.mark.parametrize(("settings", "steps"), [(FLAT, True), ("", True), ("", False)])
def test_a_group_that_stays_the_slowest(tmp_path, settings, steps):
    result = diagnosed(tmp_path, log((6, 7), settings, steps=steps))
    [found] = result.findings
    assert (result.verdict, found.cause, found.ranks) == ("straggling", "slow_worker", [6, 7])
    assert found.confidence == "likely" and found.lost_fraction == pytest.approx(0.2, rel=0.15)
    assert result.slowdown > 1.2 and "not the slow GPU" in " ".join(result.coverage.warnings)
    watts = laggard.sql("SELECT DISTINCT least FROM rank_extremes WHERE figure = 'power_w'")
    assert watts.item() == 600


@pytest.mark.parametrize("slow", [(), lambda report: (report * 2 % 16,)], ids=["none", "in turn"])
def test_some_rank_is_always_the_slowest(tmp_path, slow):
    result = diagnosed(tmp_path, log(slow))
    assert (result.verdict, result.findings, result.suspects) == ("inconclusive", [], [])


def test_in_a_pipeline_it_takes_a_low_clock_to_rule_out_a_heavy_stage(tmp_path):
    result = diagnosed(tmp_path, log((14, 15), SETTINGS))
    assert (result.findings, result.suspects[0].ranks) == ([], [14, 15])
    found = diagnosed(tmp_path, log((14, 15), SETTINGS, hot=15), "other.log").findings[0]
    assert found.ranks == [14, 15] and "Rank 15 had the lowest clock" in found.evidence[-1]


@pytest.mark.parametrize(
    ("reports", "by", "named"),
    [(3, 1.25, []), (5, 1.25, [6, 7]), (20, 1.03, []), (20, 1.11, [6, 7])],
)
def test_it_takes_a_few_reports_and_a_clear_gap(tmp_path, reports, by, named):
    findings = diagnosed(tmp_path, log((6, 7), reports=reports, by=by)).findings
    assert [rank for found in findings for rank in found.ranks] == named


def test_a_group_of_unknown_size_may_fill_a_node(tmp_path):
    [found] = diagnosed(tmp_path, log(range(8), settings="", reports=60)).findings
    assert found.ranks == list(range(8))


def test_a_slow_fetch(tmp_path):
    [found] = diagnosed(tmp_path, log(starved=4)).findings
    assert (found.cause, found.ranks) == ("data_loading", [4, 5])


def test_a_log_that_grows_counts_each_report_once(tmp_path):
    for reports in (3, 20):
        (tmp_path / "train.log").write_text(log((6, 7), reports=reports))
        laggard.ingest(tmp_path / "train.log", job="run")
    assert (
        laggard.sql("SELECT count(*) FROM rank_extremes WHERE figure = 'forward_ms'").item() == 20
    )


def test_fuzzed_lines_are_read_or_refused(tmp_path):
    for reports, _ in outcomes(tmp_path / "fuzzed", log(steps=False, reports=4).encode(), 40):
        assert (
            pl.DataFrame(reports[0].rows, frame_schema("rank_extremes"))["most"].null_count() == 0
        )
