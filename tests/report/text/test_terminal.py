import re
from contextlib import redirect_stderr

import polars as pl
import pytest

from laggard.api.synth import Recording, synth
from laggard.report.text import progress
from laggard.report.text.diagnosis import diagnosis_text
from laggard.report.text.tables import table_text
from laggard.report.text.terminal import Screen, drawing_on, heatmap, sparkline
from laggard.units import cell, ranges
from support.cli import Capture, laggard
from support.diagnoses import diagnosis, finding


@pytest.mark.parametrize(
    ("column", "value", "text"),
    [
        ("skew_ns", 12_345_678, "12.3 ms"),
        ("skew_ns", 999_700, "1.00 ms"),
        ("skew_ns", -1500, "-1.50 us"),
        ("step_s", 7200.0, "2.00 h"),
        ("start_ns", 1_768_435_200_000_123_456, "2026-01-15 00:00:00.000123Z"),
        ("start_ns", 1_500_000, "0.001500 s"),
        ("bytes", 3 * 2**20, "3.00 MiB"),
        ("idle_fraction", 0.6208, "62.1%"),
        ("tokens_per_s", 1234.0, "1234"),
        ("step", 1_000_000, "1000000"),
        ("wait_ns", None, "-"),
        ("ranks", [1, 2], "1, 2"),
    ],
)
def test_a_column_name_gives_the_unit(column, value, text):
    assert cell(column, value) == text


def test_long_lists_of_ranks_are_shortened_and_counted():
    assert ranges([8, 0, 1, 2]) == "0-2, 8"
    assert ranges(range(0, 100, 2), limit=2) == "0, 2 and 48 more"


def test_columns_line_up_whatever_the_text_holds():
    rows = pl.DataFrame({"host": ["節点", "a\nb\x1b"], "wait_ns": [5, 2_000_000]})
    assert table_text(rows).splitlines() == [
        "host      wait_ns",
        "節点         5 ns",
        "a\\nb\\x1b  2.00 ms",
    ]


def test_a_table_fits_a_terminal_and_says_what_it_left_out():
    rows = pl.DataFrame({"name": "k" * 200, "n": range(300), **{f"c{i}": 10**9 for i in range(9)}})
    with drawing_on(Screen(width=70)):
        *table, note = table_text(rows).splitlines()
    assert max(map(len, table)) <= 70
    assert table[1].split()[1:3] == ["0", "1000000000"]
    assert note.startswith("100 more rows and 7 more columns")
    piped = table_text(rows).splitlines()
    assert len(piped) == 301
    assert "k" * 200 in piped[1]


def test_sentences_fold_in_a_narrow_table_and_names_stay_whole():
    name, sentence = "llama-70b-pretrain-restart-3", "slows steps by 30% in three jobs this week"
    with drawing_on(Screen(width=52)):
        lines = table_text(pl.DataFrame({"job": name, "reason": sentence})).splitlines()
    assert lines[1:] == [f"{name}  slows steps by 30% in", f"{'':28}  three jobs this week"]


def test_a_short_recording_is_priced_in_time_and_not_in_gpus():
    brief = diagnosis(finding(lost_gpu_hours=64 * 0.5 / 3600))
    assert "23.0% of the recorded time, 500 ms in all" in diagnosis_text(brief)


@pytest.mark.parametrize(
    "command", ["tails t.csv", "whatif t.csv", "compare t.csv t.csv", "simulate async --steps 20"]
)
def test_prose_and_charts_fit_a_narrow_terminal(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "50")
    monkeypatch.setenv("NO_COLOR", "1")
    rows = (f"{step},{rank},1.5,{1 - rank / 4}" for step in range(20) for rank in range(4))
    (tmp_path / "t.csv").write_text("\n".join(["step,rank,step_time,wait_time", *rows]))
    assert 40 < max(map(len, laggard(*command.split(), terminal=True).stdout.splitlines())) <= 50


def test_colour_needs_a_terminal_and_no_no_color(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert laggard("sql", "SELECT 1 a", terminal=True).stdout == "\x1b[1ma\x1b[0m\n1\n"
    assert laggard("sql", "SELECT 1 a").stdout == "a\n1\n"
    monkeypatch.setenv("NO_COLOR", "1")
    assert laggard("sql", "SELECT 1 a", terminal=True).stdout == "a\n1\n"


def test_small_charts_keep_the_one_spike():
    values = [1.0] * 10_000
    values[7_777] = 9.0
    assert sparkline(values, 10) == "▁▁▁▁▁▁▁█▁▁"
    assert sparkline([1, None, float("nan"), 2]) == "▁  █"
    rows = [[0.0] * 500 for _ in range(64)]
    rows[37][250] = 1.0
    with drawing_on(Screen(width=40)):
        lines = heatmap(rows, [(rank, rank) for rank in range(64)], 1.0).splitlines()
    assert [line.split()[0] for line in lines if "█" in line] == ["36-39"]
    assert max(map(len, lines)) <= 40


def test_a_report_without_a_file_draws_the_culprit_in_the_terminal(tmp_path):
    faults = ["slow_worker:ranks=5,first_step=20"]
    synth(tmp_path / "job", ranks=8, steps=40, faults=faults, recording=Recording(kind="csv"))
    lines = laggard("report", tmp_path / "job").stdout.splitlines()
    assert lines[1].startswith("Culprit   rank 5")
    [dark] = [line for line in lines if line.endswith("|") and "█" in line]
    assert re.fullmatch(r"5 \|[·░]{40}[▓█]{40}\|", dark)


def test_the_verdict_comes_first_in_a_few_plain_lines():
    assert diagnosis_text(diagnosis(finding())).splitlines() == [
        "Verdict   run is straggling: it loses 23.0% of its time",
        "Culprit   rank 41 on gpu-0005: a slow worker (thermal throttling; likely)",
        "Since     step 120 to step 199, persistent",
        "Cost      23.0% of the recorded time, 3.40 GPU-hours",
        "Next      Drain gpu-0005.",
        "",
        "Evidence  - Its kernels take 31% longer.",
        "",
        "Coverage  63 of 64 ranks (missing: 12), 200 steps of 1.50 s",
        "Clocks    aligned to within 40.0 us",
    ]


def test_an_inconclusive_verdict_says_at_once_what_to_collect():
    lines = diagnosis_text(diagnosis(verdict="inconclusive", warnings=["Record more steps."]))
    assert lines.splitlines()[1] == "Note      Record more steps."


def test_a_host_name_cannot_forge_a_line_or_a_colour():
    screen = Screen(width=50, colour=True)
    with drawing_on(screen):
        shown = screen.finish(
            diagnosis_text(diagnosis(finding(hosts=["a\nVerdict \x1b[8m\ufdd1"])))
        )
    assert re.findall("\x1b[^m]*m", shown) == ["\x1b[1;31m", "\x1b[0m"]
    assert len(re.findall("^Verdict", shown, re.MULTILINE)) == 1
    assert max(len(line) for line in shown.splitlines()[1:]) <= 50


def test_progress_shows_only_on_a_terminal(monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE_S", 0)
    monkeypatch.setenv("TERM", "xterm")
    with redirect_stderr(Capture()), progress.progress_bar() as report:
        assert report is None
    with redirect_stderr(Capture(terminal=True)) as shown, progress.progress_bar() as report:
        report(2_000_000, 8_000_000)
    assert b"2.0/8.0 MB" in shown.buffer.getvalue()
