"""What a report says, and leaves unsaid, to someone who was not there."""

import shutil
from pathlib import Path

import pytest

from laggard.api.synth import Layout, synth
from laggard.report.wording import forwarded_notes
from support.cli import laggard
from support.diagnoses import diagnosis

EXAMPLE = Path(__file__).parents[3] / "data" / "gloo-slow-rank"


@pytest.mark.parametrize(
    ("note", "forwarded"),
    [
        ("/home/ann/my runs/a.log: line 3: 1/2 cut", "a.log: line 3: 1/2 cut"),
        ("/x/a.csv and 2 more: no zone", "a.csv and 2 more: no zone"),
        ("/x/a.json is a copy of /x/y/b.json: left out", "a.json is a copy of b.json: left out"),
        ("Left out (/x/a.json), 5 GB/s and/or 1 / 2", "Left out (a.json), 5 GB/s and/or 1 / 2"),
    ],
)
def test_notes_lose_their_folders_and_nothing_else(note, forwarded):
    told = diagnosis()
    told.coverage.warnings[:] = [note]
    assert forwarded_notes(told) == [forwarded]


def test_the_page_and_the_ticket_name_no_folder(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "private place" / "run")
    (folder / "rank-9.json").touch()
    assert laggard("report", folder, "--out", tmp_path / "page.html").status == 0
    for text in (
        (tmp_path / "page.html").read_text(),
        laggard("export", "markdown", folder).stdout,
    ):
        assert "rank-9.json" in text and "private place" not in text


def test_expired_events_are_mentioned_wherever_they_would_have_shown(tmp_path):
    synth(tmp_path / "old", ranks=4, steps=8, faults=["slow_worker:ranks=1"])
    page, said = tmp_path / "page.html", "have expired"
    assert laggard("diagnose", tmp_path / "old", "--job", "old").status == 0
    assert said not in laggard("bubbles", "old").stderr
    assert laggard("lake", "expire", "--older-than", "1d").status == 0
    assert said in laggard("step", "old", 3, "--format", "json").json()["warnings"][0]
    for command in (["bubbles"], ["export", "trace", "--out", tmp_path / "trace.json"]):
        run = laggard(*command, "old")
        assert run.status == 0 and said in run.stderr
    assert laggard("report", "old", "--out", page).status == 0 and said in page.read_text()


@pytest.mark.parametrize("faults", [[], ["stage_imbalance:stage=1,size=0.5"]])
def test_a_step_names_a_stage_that_is_slow_as_a_whole(tmp_path, faults):
    synth(tmp_path / "job", ranks=8, steps=6, layout=Layout(pipeline=4), faults=faults)
    run = laggard("step", tmp_path / "job", 3)
    assert run.status == 0 and ("Stage 1 worked" in run.stdout) == bool(faults)
    assert run.stdout.count("in other stages") == len(faults)


def test_plain_text_is_never_saved_as_a_page(tmp_path):
    run = laggard("simulate", "barrier", "--out", tmp_path / "page.html")
    assert run.status == 2 and "--html" in run.stderr and not (tmp_path / "page.html").exists()


def test_step_times_alone_give_no_goodput_and_no_picture_of_who_waits(tmp_path):
    rows = (f"{step},{rank},1.5" for step in range(9) for rank in range(2))
    (tmp_path / "t.csv").write_text("\n".join(["step,rank,step_time", *rows]))
    page = laggard("report", tmp_path / "t.csv", "--out", "-").stdout
    assert "<h2>Step time" in page
    assert "Goodput is an unknown share" in page
    assert "Who works" not in page
