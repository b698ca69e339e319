"""What `diagnose` leads with when a noisy job has hung or crashed."""

import json

import numpy as np

import laggard
from laggard.report.exports.markdown import diagnosis_markdown
from support import cli
from support.barrier_tables import barrier_table, summary

STEPS, RANKS, SECOND = 150, 8, 10**9
BEGAN = 1_700_000_000 * SECOND
FRAMES = [["train", "train.py", 7]]
STALL = {"stall": {"threads": [{"id": 1, "name": "MainThread", "frames": FRAMES}]}}
ERROR = {"state": "failed", "error": {"text": "KeyError: 3", "time_ns": BEGAN + 90 * SECOND}}


def noisy_run(folder, culprit, others, slow=1.0):
    """Rank 1 leaves the status `culprit`. Rank 2 computes `slow` times as long as the rest."""
    work = np.abs(np.random.default_rng(0).normal(100, 25, (STEPS, RANKS)))
    work[:, 2] *= slow
    barrier_table(folder / "steps.parquet", compute=work)
    for rank in range(RANKS):
        write_status(folder, rank, culprit if rank == 1 else others)
    return laggard.diagnose(folder)


def write_status(folder, rank, fields):
    status = {"rank": rank, "state": "running", "step": STEPS - 1, "waits": 0, "thread": 1}
    status |= {"phase": "compute", "cuda": False, "started_ns": BEGAN}
    status |= {"stepped_ns": BEGAN + 20 * SECOND, "time_ns": BEGAN + 90 * SECOND}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f".rank-{rank:05d}.status").write_text(json.dumps(status | fields))


def test_jitter_is_only_a_note_beside_a_hang(tmp_path):
    diagnosis = noisy_run(tmp_path, STALL, STALL | {"phase": "waiting"})
    assert (diagnosis.verdict, summary(diagnosis)) == ("hung", [("hang", [1])])
    assert "of its time to jitter" in " ".join(diagnosis.coverage.warnings)


def test_a_crash_comes_first_and_jitter_is_only_a_note(tmp_path):
    diagnosis = noisy_run(tmp_path, ERROR, {})
    assert (diagnosis.crashed, diagnosis.verdict, diagnosis.findings) == (True, "inconclusive", [])
    text = cli.laggard("diagnose", tmp_path).stdout
    assert text.startswith("Failure   rank 1 failed first: KeyError: 3")
    assert "of its time to jitter" in " ".join(text.split())
    title, failure, *_ = diagnosis_markdown(diagnosis).split("\n\n")
    assert (title.endswith(" crashed"), failure) == (True, "Rank 1 failed first: KeyError: 3")


def test_a_slow_rank_is_still_named_after_a_crash(tmp_path):
    assert summary(noisy_run(tmp_path, ERROR, {}, slow=3)) == [("slow_worker", [2])]


def test_jitter_stays_a_finding_once_the_job_has_restarted(tmp_path):
    write_status(tmp_path / ".laggard" / "earlier", 0, ERROR | {"started_ns": BEGAN - SECOND})
    diagnosis = noisy_run(tmp_path, {}, {})
    assert (diagnosis.failure.rank, diagnosis.crashed) == (0, False)
    assert summary(diagnosis) == [("jitter", [])]
