import gzip
import json
import random
import shutil

import msgspec
import pytest

from laggard.operations.watch import tail
from support.live_job import HEADER, LiveJob

FOUND = [("straggling", [2])]


@pytest.fixture
def job(tmp_path):
    return LiveJob(tmp_path / "run", ranks=4)


def interleaved(lines):
    return "".join(line for step in zip(*lines, strict=True) for line in step)


def test_a_file_cut_at_any_byte_gives_the_same_alert(job, tmp_path, caplog):
    text = HEADER + interleaved(job.lines(50)) + interleaved(job.lines(50, slow=[2]))
    cuts = [0, 9, len(HEADER), len(HEADER) + 5]
    cuts += sorted(random.Random(0).sample(range(200, len(text)), 20))
    alerts = []
    for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True):
        job.write("steps.csv", text[start:end], header="")
        alerts += job.poll()
    whole = LiveJob(tmp_path / "whole")
    whole.write("steps.csv", text, header="")
    assert [(a.step, a.message) for a in alerts] == [(a.step, a.message) for a in whole.poll()]
    assert len(alerts) == 1
    assert not caplog.records


@pytest.mark.parametrize("how", ["rename", "copy and truncate", "rename and compress"])
def test_rotation_neither_loses_rows_nor_repeats_them(job, how):
    live, old = job.folder / "steps.csv", job.folder / "steps.csv.1"
    job.write("steps.csv", interleaved(job.lines(40)))
    assert job.changes() == []
    job.write("steps.csv", interleaved(job.lines(20)))
    if how == "copy and truncate":
        shutil.copy2(live, old)
        live.write_text("")
    else:
        live.rename(old)
    header = "" if how == "copy and truncate" else HEADER
    job.write("steps.csv", interleaved(job.lines(40)), header)
    assert job.changes() == []
    if how == "rename and compress":
        old.with_name("steps.csv.1.gz").write_bytes(gzip.compress(old.read_bytes()))
        old.unlink()
    job.write("steps.csv", interleaved(job.lines(10)))
    assert job.changes() == []
    # All but the window of 40 have passed into the history.
    assert len(job.memory.trend.history_ns) == 70


def test_json_lines(job):
    names = HEADER.strip().split(",")
    lines = interleaved(job.lines(60, slow=[2])).split()
    rows = (dict(zip(names, line.split(","), strict=True)) for line in lines)
    job.write("steps.jsonl", "".join(json.dumps(row) + "\n" for row in rows) + '{"ste', header="")
    assert job.changes() == FOUND


def test_a_restart_from_an_earlier_step_is_still_watched(job):
    assert job.run(500).changes() == []
    job.step = 100
    assert job.run(60, piece="b", slow=[2]).changes() == FOUND
    job.step = 0
    assert job.run(60, piece="b").changes() == [("healthy", [])]


def test_a_backlog_of_pieces_is_read_in_order_and_in_small_batches(job, monkeypatch):
    monkeypatch.setattr(tail, "BATCH_LINES", 280)
    job.run(200, piece="-9").run(100, piece="-10", slow=[2])
    job.step = 250
    job.run(200, piece="-11")
    alerts = job.poll()
    assert [(a.state, a.ranks) for a in alerts] == [*FOUND, ("healthy", [])]
    assert 200 < alerts[0].step < 250


def test_a_rank_whose_rows_stop_does_not_blind_the_watcher(job, caplog):
    assert job.run(50).changes() == []
    assert job.run(200, slow=[2], silent=[0]).changes() == FOUND
    assert job.run(200, slow=[2], silent=[0]).changes() == []
    assert [message[:24] for message in caplog.messages] == ["going on without rank 0,"]


def test_two_jobs_below_one_folder_get_one_warning(job, caplog):
    jobs = [LiveJob(job.folder / name, seed=seed) for seed, name in enumerate("ab")]
    for _ in range(2):
        for each in jobs:
            each.run(10)
        job.poll()
    assert ["if those are two jobs" in message for message in caplog.messages] == [True]


def test_the_state_does_not_grow_with_the_run(job):
    sizes = []
    for _ in range(3):
        job.run(1100).poll()
        sizes.append(len(msgspec.msgpack.encode(job.memory)))
    assert sizes[2] < 1.05 * sizes[0]


def test_a_bad_line_is_reported_with_its_file_and_the_rest_is_read(job, caplog):
    job.run(20)
    job.write("rank-1.csv", "20,1,no\n" + "x" * 3 * 2**20 + "\n")
    (job.folder / "notes.txt").write_text("rank 2 looks odd\n")
    assert job.run(60, slow=[2]).changes() == FOUND
    assert caplog.messages
    assert all("rank-1.csv" in message for message in caplog.messages)


def test_damaged_bytes_never_stop_the_watcher(job):
    chance = random.Random(1)
    junk = ["", "-", "9" * 17, "nan", ",", '"', "\0", "\n", "e99", HEADER, "\n0,900,h,1,1,1,1,1\n"]
    for _ in range(25):
        text = interleaved(job.lines(10))
        at = chance.randrange(len(text))
        job.write("steps.csv", text[:at] + chance.choice(junk) + text[at + chance.randrange(4) :])
        assert job.changes() == []
    job.step += 10**6
    job.write("steps.csv", "\n" + interleaved(job.lines(200, slow=[2])))
    assert job.changes() == FOUND
