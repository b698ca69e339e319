"""Input past a stated limit is refused, and input at one is read, in capped memory and time."""

import gzip
import json
import subprocess
import sys

import pytest
import zstandard

from laggard import limits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")

# One process runs every case, since starting it costs more than they do. The cap on time is in
# CPU seconds, which a loaded machine does not stretch, and leaves room to compile kernels.
CAPPED = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (240, 240))
from laggard.cli import main
runs = {}
for name in sys.argv[1:]:
    said = io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        runs[name] = main(["diagnose", name]), said.getvalue()
print(json.dumps(runs))
"""
# Libraries reserve memory for each thread, so more cores would need a higher cap.
FEW_THREADS = ("POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
HEADER = b"step,rank,step_time\n"
SPAN = b'{"ph":"X","cat":"kernel","name":"k","pid":0,"tid":7,"ts":1,"dur":5,"args":%b}'


def trace(args=b"{}", rank=0):
    return b'{"distributedInfo":{"rank":%d},"traceEvents":[%b]}' % (rank, SPAN % args)


def bomb(start, filler):
    """16 GiB of `filler`, in frames that follow each other."""
    return zstandard.compress(start) + zstandard.compress(filler * (2**24 // len(filler))) * 2**10


def long_text():
    return b"a" * (limits.MAX_RECORD_BYTES + 2**23)


# name: its content, and what the refusal says
REFUSED = {
    "rank.csv": (lambda: HEADER + b"1,%d,1\n" % (limits.MAX_RANK + 1), "16,777,215"),
    "step.csv": (lambda: HEADER + b"%d,0,1\n" % (limits.MAX_STEP * 2), "9,007,199,254,740,992"),
    "duration.csv": (lambda: HEADER + b"1,0,1e9\n", "30 days"),
    "line.csv.gz": (lambda: gzip.compress(HEADER + long_text(), 1), "64 MiB"),
    "rank.json": (lambda: trace(rank=10**12), "limit"),
    "nesting.json": (lambda: trace(b'{"a":' + b"[" * 10**6 + b"]" * 10**6 + b"}"), "256"),
    "event.json.gz": (lambda: gzip.compress(trace(b'{"a":"%b"}' % long_text()), 1), "64 MiB"),
    "trace-bomb.json.zst": (lambda: bomb(trace()[:-2], b" "), "500"),
    "reply-bomb.json.zst": (
        lambda: bomb(b'{"status":"success","data":{"resultType":"matrix","result":[', b" "),
        "500",
    ),
    "hosts.txt": (
        lambda: (
            b"JobID|State|Start|End|NodeList\n"
            b"1|COMPLETED|2026-01-01T00:00:00|2026-01-01T01:00:00|n[0-99999]x[0-99999]\n"
        ),
        "131,072",
    ),
}
FAR_APART = HEADER + b"".join(
    b"%d,%d,1\n" % (step, rank) for step in (0, 10**12, limits.MAX_STEP) for rank in (0, 1, 2)
)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    (folder / "far-apart.csv").write_bytes(FAR_APART)
    for name, (content, _) in REFUSED.items():
        (folder / name).write_bytes(content())
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("LAGGARD_LAKE", str(folder / "lake"))
        for name in FEW_THREADS:
            environment.setenv(name, "2")
        command = [sys.executable, "-c", CAPPED, "far-apart.csv", *REFUSED]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", REFUSED)
def test_past_a_limit_the_file_and_the_limit_are_named(runs, name):
    status, said = runs[name]
    assert status == 1 and name in said and REFUSED[name][1] in said, said


def test_steps_far_apart_cost_only_their_rows(runs):
    status, said = runs["far-apart.csv"]
    assert status == 0 and "3 ranks, 3 steps" in said, said
