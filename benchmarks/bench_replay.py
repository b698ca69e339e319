"""The what-if analysis with every attribution, once the op log is in memory."""

import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import polars as pl

import laggard
from benchmarks.harness import Figure, Setting, benchmark
from laggard.analysis.replay.op_log_graph import model_of_ops
from laggard.analysis.replay.profile import Workers
from laggard.analysis.replay.whatif import analyse

_PUBLISHED_SLOWDOWN = 1.97305


@benchmark
def whatif(setting: Setting) -> Iterator[Figure]:
    samples = os.environ.get("LAGGARD_SAMPLES")
    assert samples, "set LAGGARD_SAMPLES to the folder that holds osdi25-whatif/AR"
    lake = laggard.Lake(setting.scratch / "lake")
    job = lake.job(laggard.ingest(Path(samples) / "osdi25-whatif" / "AR", job="AR", lake=lake).job)
    ops, workers = job.read("logged_ops"), Workers.of(job)

    def seconds(rows: pl.DataFrame) -> float:
        times = []
        for _ in range(setting.runs + 1):
            began = time.perf_counter()
            models = [model_of_ops(rows, workers)]
            result = analyse(job, models.copy)
            times.append(time.perf_counter() - began)
            assert abs(result.slowdown - _PUBLISHED_SLOWDOWN) < 1e-5
        return statistics.median(times[1:])

    once = seconds(ops)
    yield Figure(
        f"AR, {ops.height:,} ops: graph, replay and all attributions", once, "s", at_most=0.2
    )
    step, match = pl.col("step"), pl.col("match")
    longer = pl.concat(
        ops.with_columns(step + n * (step.max() + 1), match + n * (match.max() + 1) * (match >= 0))
        for n in range(setting.size(10, quick=2))
    )
    times = longer.height // ops.height
    yield Figure(f"{times} times the ops", seconds(longer) / once, "x", at_most=1.2 * times)
