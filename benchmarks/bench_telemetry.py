"""Joining telemetry to a large job."""

import json
from collections.abc import Iterator

import numpy as np
import polars as pl

from benchmarks.harness import Figure, Process, Race, Setting, benchmark, measure
from laggard.lake import Lake
from laggard.lake.info import JobInfo
from laggard.lake.step_files import write_steps

SECOND_NS = 10**9
START_NS = 1_780_000_000 * SECOND_NS
STEP_NS = 10 * SECOND_NS
GIB = 2**30
CULPRIT = 5
# What each metric reads on a healthy GPU, and on the culprit once it is slow.
METRICS = {
    "sm_clock_mhz": (1980, 1200),
    "gpu_temperature_c": (65, 88),
    "power_w": (640, 480),
    "gpu_utilization_percent": (98, 98),
    "memory_used_mib": (70_000, 70_000),
}

OURS = """
import sys, laggard.lake
rows = laggard.lake.Lake(sys.argv[1]).query("rank_telemetry", job="run")
print(rows.select("rank", "metric", "samples", "mean", "correlation").write_json())
"""
# The hosts' names are equal here, so the peer is spared matching short ones to full ones.
PEER = """
import sys, duckdb
table = lambda name: f"read_parquet('{sys.argv[1]}/{name}/*/*.parquet', hive_partitioning=false)"
duckdb.sql(f"SET enable_progress_bar = false; SET temp_directory = '{sys.argv[1]}-spill'")
print(duckdb.sql(f'''
    WITH samples AS (FROM {table("telemetry")} t JOIN {table("ranks")} r USING (host, gpu))
    SELECT s.rank, metric, count(*) AS samples, avg(value) AS mean, min(value), max(value),
        corr(value, work_ns) AS correlation
    FROM samples ASOF JOIN {table("steps")} s ON samples.rank = s.rank AND time_ns >= start_ns
    GROUP BY ALL ORDER BY 1, 2
''').pl().select("rank", "metric", "samples", "mean", "correlation").write_json())
"""
DETAIL = """
import sys, laggard.lake
from laggard.analysis.correlate import add_details
from laggard.analysis.diagnosis.results import Finding
job = laggard.lake.Lake(sys.argv[1]).job("run")
finding = Finding(cause="slow_worker", ranks=[int(sys.argv[2])], pattern="persistent",
    first_step=job.info.steps // 2, last_step=job.info.last_step, lost_fraction=0.1,
    lost_gpu_hours=1, evidence=[], sql="", action="")
print(add_details(job, [finding])[0].detail)
"""


@benchmark
def join(setting: Setting) -> Iterator[Race | Figure]:
    ranks, steps = setting.size((1024, 2000), quick=(16, 20))
    lake = setting.scratch / "lake"
    _store_job(Lake(lake), ranks, steps)
    count = _store_telemetry(Lake(lake), ranks, steps)
    yield Race(
        f"{count:,} samples to the steps of {ranks:,} ranks",
        ours=Process.python(OURS, lake),
        peers={"DuckDB as-of join": Process.python(PEER, lake)},
        check=_same_rows,
        target=1 / 1.5,
        items=count,
        unit="samples",
        max_bytes=2 * GIB,
        runs=1,
    )
    detail = measure(Process.python(DETAIL, lake, str(CULPRIT)))
    assert detail.result.strip() == "thermal_throttle"
    yield Figure("explaining a finding from them", detail.seconds, "s")
    yield Figure("its peak memory", (detail.peak_bytes or 0) / GIB, "GiB", at_most=2)


def _places(ranks: int) -> pl.DataFrame:
    rank = pl.int_range(ranks, dtype=pl.Int32)
    return pl.select(rank=rank, host=pl.format("node-{}", rank // 8), gpu=rank % 8)


def _store_job(lake: Lake, ranks: int, steps: int) -> None:
    step, rank = np.divmod(np.arange(steps * ranks), ranks)
    work = np.random.default_rng(0).normal(0.7, 0.01, len(step))
    work[(rank == CULPRIT) & (step >= steps // 2)] += 0.2
    columns = {"step": step, "rank": rank, "start_ns": START_NS + step * STEP_NS}
    rows = pl.DataFrame(columns | {"work_ns": (work * STEP_NS).astype(np.int64)})
    with lake.write("run") as writer:
        write_steps(writer, rows.with_columns(step_ns=pl.lit(STEP_NS)))
        writer.append("ranks", _places(ranks))
        end = START_NS + steps * STEP_NS
        writer.info = JobInfo("step_table", ranks, ranks, steps, 0, steps - 1, START_NS, end)


def _samples(ranks: int, seconds: range, slow_from: int) -> Iterator[pl.DataFrame]:
    """One reading a second of each metric and GPU, in the order in which ingest stores them."""
    random = np.random.default_rng(seconds.start)
    second = pl.int_range(seconds.start, seconds.stop, eager=True).to_frame("second")
    grid = _places(ranks).join(second, how="cross")
    slow = (pl.col("rank") == CULPRIT) & (pl.col("second") >= slow_from)
    for metric, (usual, throttled) in METRICS.items():
        noise = pl.Series(random.integers(-2, 3, grid.height), dtype=pl.Float64)
        yield grid.select(
            time_ns=START_NS + pl.col("second") * SECOND_NS,
            host="host",
            gpu="gpu",
            metric=pl.lit(metric),
            value=pl.when(slow).then(throttled).otherwise(usual) + noise,
        )


def _store_telemetry(lake: Lake, ranks: int, steps: int) -> int:
    seconds = steps * STEP_NS // SECOND_NS
    with lake.write_cluster() as writer:
        for first in range(0, seconds, 3600):
            for rows in _samples(ranks, range(first, min(first + 3600, seconds)), seconds // 2):
                writer.append("telemetry", rows)
    return seconds * ranks * len(METRICS)


def _same_rows(ours: str, theirs: str) -> None:
    one, other = (pl.DataFrame(json.loads(text)) for text in (ours, theirs))
    assert one.height and one[:, :3].equals(other[:, :3])
    np.testing.assert_allclose(one[:, 3:].to_numpy(), other[:, 3:].to_numpy(), atol=1e-6)
