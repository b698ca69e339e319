"""A billion rank-steps: skew from the lake against its peers, memory, and growth with the input."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from polars.testing import assert_frame_equal

from benchmarks.harness import Figure, Process, Race, Setting, Timing, benchmark, measure
from laggard.kernels.threads import run_parallel
from laggard.lake import Lake
from laggard.lake.info import JobInfo
from laggard.lake.step_files import FILE_ROWS, encode_steps

MAX_MIB = 2048
MAX_GROWTH = 12
SLOW_RANK = 5
WORK_NS, TRANSFER_NS = 300_000_000, 50_000_000

# The peers work a file at a time, which is faster for them than one query and keeps memory flat.
POLARS = """
import pathlib, sys
import polars as pl
work = pl.col("work_ns")
def skew(path):
    rows = pl.scan_parquet(path).set_sorted("step").group_by("step", maintain_order=True)
    found = rows.agg(median_ns=work.median(), max_ns=work.max(),
                     slowest_rank=pl.col("rank").get(work.arg_max()))
    return found.with_columns(skew_ns=pl.col("max_ns") - pl.col("median_ns")).collect()
pl.concat(map(skew, sorted(pathlib.Path(sys.argv[1]).iterdir()))).write_parquet(sys.argv[2])
print(sys.argv[2])
"""
DUCKDB = """
import pathlib, sys
import duckdb
query = '''SELECT *, max_ns - median_ns AS skew_ns FROM (
    SELECT step, median(work_ns) AS median_ns, max(work_ns) AS max_ns,
           arg_max(rank, work_ns) AS slowest_rank
    FROM read_parquet(?) GROUP BY step)'''
first, *rest = sorted(map(str, pathlib.Path(sys.argv[1]).iterdir()))
duckdb.execute("CREATE TABLE skew AS " + query, [first])
for path in rest:
    duckdb.execute("INSERT INTO skew " + query, [path])
duckdb.sql("FROM skew ORDER BY step").write_parquet(sys.argv[2])
print(sys.argv[2])
"""
# The command would reuse its stored answer from the second run on, unless this setting changes.
DIAGNOSE = """
import os, sys
from laggard.cli import main
sys.argv[1:] = ["diagnose", "job", "--lake", sys.argv[1], "--format=json",
                f"--min-loss={0.03 + os.getpid() / 1e12}"]
main()
"""


class Run:
    """A job whose `SLOW_RANK` is 30% slower over its last two fifths."""

    def __init__(self, steps: int, ranks: int) -> None:
        self.steps, self.ranks, self.onset = steps, ranks, steps * 3 // 5
        self.per_file = min(steps, FILE_ROWS // ranks)
        self.starts = range(0, steps, self.per_file)
        # Files take different windows of one pool, as drawing a billion values would take longest.
        noise = np.random.default_rng(0).normal(WORK_NS, WORK_NS / 50, 2 * self.per_file * ranks)
        # Each place in a step ends in its own digits, so no two ranks tie for the slowest.
        self._pool = noise.astype(np.int64) // ranks * ranks + np.arange(len(noise)) % ranks

    def rows(self, start: int) -> pl.DataFrame:
        steps = np.arange(start, min(start + self.per_file, self.steps))
        offset = np.random.default_rng(start).integers(len(self._pool) // 2)
        work = self._pool[offset : offset + len(steps) * self.ranks].reshape(-1, self.ranks).copy()
        work[steps >= self.onset, SLOW_RANK] += WORK_NS * 3 // 10 // self.ranks * self.ranks
        slowest = work.max(axis=1, keepdims=True)
        wait = (slowest - work).ravel()
        return pl.DataFrame(
            {
                "step": np.repeat(steps, self.ranks),
                "rank": np.tile(np.arange(self.ranks, dtype=np.int32), len(steps)),
                "step_ns": np.repeat(slowest + TRANSFER_NS, self.ranks),
                "work_ns": work.ravel(),
                "wait_ns": wait,
                "comm_ns": wait + TRANSFER_NS,
            }
        )

    def store(self, lake: Lake, job: str) -> None:
        with lake.write(job) as writer:
            for path in run_parallel(
                lambda s: encode_steps(self.rows(s), writer.scratch), self.starts
            ):
                writer.adopt("steps", path)
            writer.append("ranks", pl.DataFrame({"rank": range(self.ranks)}))
            writer.info = JobInfo(
                source="step_table",
                world_size=self.ranks,
                ranks_seen=self.ranks,
                steps=self.steps,
                first_step=0,
                last_step=self.steps - 1,
                measured=("comm_ns", "wait_ns"),
            )

    def save(self, folder: Path, *columns: str | pl.Expr) -> Path:
        """As ordinary Parquet files: Polars' own, at zstd's fastest level."""
        folder.mkdir()

        def write(start: int) -> None:
            rows = self.rows(start).select("step", "rank", *columns)
            rows.write_parquet(folder / f"{start:09}.parquet", compression_level=1)

        run_parallel(write, self.starts)
        return folder


@benchmark
def lake(setting: Setting) -> Iterator[Race | Figure]:
    steps, ranks = setting.size((1_000_000, 1024), quick=(1000, 16))
    size, folder = f"{steps:,} steps x {ranks:,} ranks", setting.scratch
    runs = {"tenth": Run(steps // 10, ranks), "whole": Run(steps, ranks)}
    # A first run compiles the kernels, which is no part of any figure.
    for job, run in {**runs, "warm-up": Run(300, ranks)}.items():
        run.store(Lake(folder / "lake"), job)

    def laggard(command: str, job: str) -> Process:
        output = ("--out", folder / "ours.parquet") if command == "skew" else ("--format", "json")
        return Process.laggard(command, job, "--lake", folder / "lake", *output)

    def same_skew(_: str, theirs: str) -> None:
        expected = pl.read_parquet(theirs.strip())
        ours = pl.read_parquet(folder / "ours.parquet", columns=expected.columns)
        assert_frame_equal(ours, expected, check_dtypes=False, check_exact=True)

    ordinary = runs["whole"].save(folder / "ordinary", "work_ns")
    yield Race(
        f"skew from the lake, {size}",
        ours=laggard("skew", "whole"),
        peers={
            "Polars": Process.python(POLARS, ordinary, folder / "polars.parquet"),
            "DuckDB": Process.python(DUCKDB, ordinary, folder / "duckdb.parquet"),
        },
        check=same_skew,
        target=4,
        aim=10,
        max_bytes=MAX_MIB * 2**20,
        runs=3,
    )
    for command in ("skew", "tails", "diagnose"):
        if not setting.quick:
            measure(laggard(command, "warm-up"))
        timings = {job: measure(laggard(command, job)) for job in runs}
        for job, timing in timings.items():
            _check(command, timing.result, runs[job])
        yield from _figures(f"{command}, {size}", timings["tenth"], timings["whole"])


@benchmark
def skew(setting: Setting) -> Iterator[Race]:
    """A tenth of `lake`, where start-up is most of our time."""
    steps, ranks = setting.size((100_000, 1024), quick=(100, 16))
    run, folder = Run(steps, ranks), setting.scratch
    run.store(Lake(folder / "lake"), "job")
    ours = folder / "ours.parquet"

    def same_skew(_: str, theirs: str) -> None:
        expected = pl.read_parquet(theirs.strip())
        found = pl.read_parquet(ours, columns=expected.columns)
        assert_frame_equal(found, expected, check_dtypes=False, check_exact=True)

    peers = {"DuckDB": Process.python(DUCKDB, run.save(folder / "raw", "work_ns"), folder / "d")}
    yield Race(
        f"skew from the lake, {steps:,} steps x {ranks:,} ranks",
        ours=Process.laggard("skew", "job", "--lake", folder / "lake", "--out", ours),
        peers=peers,
        check=same_skew,
        target=6,
        aim=10,
    )
    yield Race(
        f"diagnose, against that query, {steps:,} steps x {ranks:,} ranks",
        ours=Process.python(DIAGNOSE, folder / "lake"),
        peers=peers,
        check=lambda output, _: _check("diagnose", output, run),
        target=1 / 0.7,
        aim=1 / 0.3,
    )


@benchmark
def ingest(setting: Setting) -> Iterator[Figure]:
    steps, ranks = setting.size((40_000, 1024), quick=(200, 16))
    lake, timings = setting.scratch / "ingested", []
    times = pl.col("step_ns").alias("step_time_ns"), pl.col("comm_ns").alias("wait_time_ns")
    for run in Run(steps // 10, ranks), Run(steps, ranks):
        job = f"steps-{run.steps}"
        folder = run.save(setting.scratch / job, *times)
        timings.append(measure(Process.laggard("ingest", folder, "--job", job, "--lake", lake)))
        first, stored = run.rows(0), Lake(lake).job(job)
        assert stored.info.steps == run.steps
        assert stored.read("steps", first.columns, steps=(0, run.per_file - 1)).equals(first)
    yield from _figures(f"ingest of a step table, {steps:,} steps x {ranks:,} ranks", *timings)


def _check(command: str, output: str, run: Run) -> None:
    if command == "tails":
        assert [change["step"] for change in json.loads(output)["changes"]] == [run.onset]
    elif command == "diagnose":
        assert [finding["ranks"] for finding in json.loads(output)["findings"]] == [[SLOW_RANK]]


def _figures(name: str, tenth: Timing, whole: Timing) -> Iterator[Figure]:
    yield Figure(f"{name}: time", whole.seconds, "s")
    yield Figure(f"{name}: peak memory", (whole.peak_bytes or 0) / 2**20, "MiB", at_most=MAX_MIB)
    growth = whole.seconds / tenth.seconds
    yield Figure(f"{name}: time over that of a tenth", growth, "x", at_most=MAX_GROWTH)
