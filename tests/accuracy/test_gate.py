"""No answer may change unnoticed. See benchmarks/accuracy/gate.py."""

import pytest

from benchmarks.accuracy.gate import agree, load_job, read_pins
from benchmarks.accuracy.real_jobs import REAL_JOBS

PINS = read_pins()


@pytest.mark.parametrize("name", PINS)
def test_the_answer_is_the_pinned_one(name, tmp_path, request):
    if name in REAL_JOBS and REAL_JOBS[name].needs_samples:
        request.getfixturevalue("samples")
    answer = load_job(name, tmp_path).answer()
    assert agree(answer, PINS[name]), f"was {PINS[name]}\nnow {answer}"
