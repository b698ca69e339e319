"""Launches real jobs under `laggard run`, and follows them while they live."""

import contextlib

from benchmarks.unchanged_jobs import jobs
from support.recordings import eventually

PATIENCE_S = 300


@contextlib.contextmanager
def launched(plan, root):
    """The jobs run in turn. Any that is left at the end is stopped."""
    with jobs.start(plan, root) as process:
        try:
            yield
        finally:
            for name in plan:
                (root / "notes" / name).mkdir(parents=True, exist_ok=True)
                jobs.stop(name, root)
            assert process.wait(PATIENCE_S) == 0, (root / "log").read_text()[-3000:]


def ended(name, root):
    eventually((root / "notes" / name / "exit.json").exists, PATIENCE_S)
    return jobs.outcomes([name], root)[name]
