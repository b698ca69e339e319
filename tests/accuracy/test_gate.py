"""No job may get an answer wrong that it once got right. See benchmarks/accuracy/gate.py."""

import pytest

from benchmarks.accuracy.gate import load_job, read_pins
from benchmarks.accuracy.real_jobs import REAL_JOBS

PINS = read_pins()


@pytest.mark.parametrize("name", PINS)
def test_no_answer_has_got_worse(name, tmp_path, request):
    if name in REAL_JOBS and REAL_JOBS[name].needs_samples:
        request.getfixturevalue("samples")
    misses, found = load_job(name, tmp_path).run()
    assert misses <= PINS[name], found
