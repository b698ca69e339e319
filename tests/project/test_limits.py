"""Input past a stated limit is refused, and input at one is read, in capped memory and time."""

import gzip
import json
import subprocess
import sys
from functools import partial

import pytest
import zstandard

from laggard import limits
from laggard.api.ingest import ingest
from laggard.errors import InputError
from laggard.readers.registry import READERS
from support import floods

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")

# One process runs every case, since starting it costs more than they do. The cap on time is in
# CPU seconds, which a loaded machine does not stretch, and leaves room to compile kernels.
# The cap on memory also counts nearly 2 GiB that allocators reserve and never touch. It only stops
# a runaway; the memory really used is tested below.
CAPPED = """
import contextlib, io, json, resource, sys, time
resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (240, 240))
from laggard.cli import main
runs = {}
for name in sys.argv[1:]:
    said = io.StringIO()
    command = "qualify" if "node test" in name else "ingest" if name.endswith("gz") else "diagnose"
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        began = time.process_time()
        status = main([command, name])
    runs[name] = status, said.getvalue(), time.process_time() - began
with open("/proc/self/status") as facts:
    runs["peak"] = next(int(line.split()[1]) * 1024 for line in facts if line.startswith("VmHWM"))
print(json.dumps(runs))
"""
# Libraries reserve memory for each thread, so more cores would need a higher cap.
FEW_THREADS = ("POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# For one refusal, which may have to compile a kernel first.
CPU_S = 30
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
VALUES, RANKS, ROW = "8,388,608 JSON values", "1,048,576", "KiB for a row"
TABLES = (
    "step table (CSV, TSV)",
    "nvidia-smi CSV",
    "time,host,metric,value table",
    "Slurm sacct table",
    "dcgmi dmon",
    "Prometheus text",
)
MANY_GROUPS = [
    {"pg_name": str(first), "pg_size": 10**6, "ranks": f"[{first}, {first + 1}, ..."}
    for first in range(100)
]
SACCT_ROW = b"%d|COMPLETED|2026-01-01T00:00:00|2026-01-01T01:00:00|n[0-99999]\n"
REFUSED |= {
    **{f"{r}.json.gz": (partial(floods.flooded_document, r), VALUES) for r in floods.DOCUMENTS},
    **{f"{r}.gz": (partial(floods.wide_line, r, 2**21), ROW) for r in TABLES},
    "commas.csv.gz": (lambda: gzip.compress(HEADER + b"," * 48 * 2**20), "500"),
    "one-step.csv.gz": (lambda: floods.flood(HEADER.decode(), "0,0,1\n", size=2**25), "4,194,304"),
    "junk.csv.gz": (lambda: floods.flood(HEADER.decode(), "0\n"), "524,288 lines"),
    "malformed.json.gz": (
        lambda: floods.flooded_document("Prometheus API reply", size=2**20),
        "10,000 malformed",
    ),
    "world.json": (lambda: floods.trace_of(world_size=2**24), RANKS),
    "high-rank.json": (lambda: floods.trace_of(rank=2**24 - 1), RANKS),
    "group.json": (lambda: floods.trace_of(pg_config=[{"pg_name": "0", "pg_size": 2**24}]), RANKS),
    "groups.json": (lambda: floods.trace_of(pg_config=MANY_GROUPS), "8,388,608 members"),
    "entries_0.gz": (lambda: floods.repeated_dump_entries(10**6), "262144"),
    "host-lists.txt": (
        lambda: b"JobID|State|Start|End|NodeList\n" + b"".join(SACCT_ROW % n for n in range(1000)),
        "8,388,608 hosts",
    ),
    "op log.parquet": (lambda: floods.op_log(5 * 10**6), "500"),
    "op-log-world.parquet": (lambda: floods.op_log(1, stage=[2**24 - 1]), RANKS),
    "step table (Parquet).parquet": (
        lambda: floods.parquet(
            **dict.fromkeys(("step", "rank", "step_time"), [1] * 10**5),
            host=floods.repeated("a" * 10**6, 10**5),
        ),
        "1,024 bytes",
    ),
    "metrics.parquet": (
        lambda: floods.parquet(time=[1], host=["a"], metric=["m"], value=[[0] * 10**5]),
        "holds lists",
    ),
    "XLA XPlane.pb.gz": (lambda: floods.empty_xplane_events(10**7), "more than a genuine"),
    "nsight.sqlite": (floods.endless_nsight_export, "no kernel"),
}
# These pass over any amount of foreign text, a block at a time.
LOGS = [reader for reader in floods.TEXTS if reader not in TABLES]
READ = {f"{reader}.gz": partial(floods.wide_line, reader, 2**23) for reader in LOGS}
for events in ("TensorBoard events.gz", "TensorBoard events of one rank.rank0/events.gz"):
    READ[events] = partial(floods.repeated_tensorboard_scalar, 400_000)
READ["largest-world.json"] = lambda: floods.trace_of(world_size=limits.MAX_WORLD_SIZE)
FAR_APART = HEADER + b"".join(
    b"%d,%d,1\n" % (step, rank) for step in (0, 10**12, limits.MAX_STEP) for rank in (0, 1, 2)
)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    (folder / "far-apart.csv").write_bytes(FAR_APART)
    for name, (content, _) in REFUSED.items():
        (folder / name).write_bytes(content())
    for name, content in READ.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content())
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("LAGGARD_LAKE", str(folder / "lake"))
        for name in FEW_THREADS:
            environment.setenv(name, "2")
        command = [sys.executable, "-c", CAPPED, "far-apart.csv", *READ, *REFUSED]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    manifests = (folder / "lake" / "_manifests").iterdir()
    return json.loads(done.stdout) | {"manifest": max(path.stat().st_size for path in manifests)}


@pytest.mark.parametrize("name", REFUSED)
def test_past_a_limit_the_file_and_the_limit_are_named(runs, name):
    status, said, cpu_s = runs[name]
    assert status == 1 and name in said and REFUSED[name][1] in said, said
    assert cpu_s < CPU_S


@pytest.mark.parametrize("name", READ)
def test_within_the_limits_a_flood_is_read(runs, name):
    status, said, _ = runs[name]
    assert status == 0, said


def test_no_flood_takes_much_memory_or_makes_a_large_manifest(runs):
    assert runs["peak"] < 1.5 * 2**30
    assert runs["manifest"] < 2**15


def test_every_reader_meets_a_flood():
    tried = {name.split(".")[0] for name in (*REFUSED, *READ)}
    assert {reader.name for reader in READERS} <= tried


@pytest.mark.parametrize(
    ("reader", "limit"),
    [
        ("kernel log with Xid lines", "MAX_HELD_ROWS"),
        ("Slurm sacct table", "MAX_HELD_ROWS"),
        ("Prometheus text", "MAX_HELD_SAMPLES"),
    ],
)
def test_rows_that_wait_for_the_end_of_their_file_are_limited(tmp_path, monkeypatch, reader, limit):
    monkeypatch.setattr(limits, limit, 1)
    (tmp_path / "input").write_text(floods.TEXTS[reader])
    with pytest.raises(InputError, match="input: holds over 1 "):
        ingest(tmp_path / "input")


def test_steps_far_apart_cost_only_their_rows(runs):
    status, said, _ = runs["far-apart.csv"]
    assert status == 0 and "3 ranks, 3 steps" in said, said
