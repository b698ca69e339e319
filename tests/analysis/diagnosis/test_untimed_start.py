"""The recorder leaves a process's first step untimed, and it may compile for minutes."""

import numpy as np
import polars as pl
import pytest

import laggard
from support.barrier_tables import barrier_table


@pytest.mark.parametrize(("long_step", "verdict"), [(0, "healthy"), (50, "inconclusive")])
def test_only_the_first_step_may_be_long_and_untimed(tmp_path, long_step, verdict):
    work = np.random.default_rng(0).normal(100, 1, (100, 4))
    work[long_step] = 60_000
    path = barrier_table(tmp_path / "steps.parquet", compute=work)
    times = pl.when(pl.col("step") != long_step).then(pl.col("compute_time_ms", "wait_time_ms"))
    pl.read_parquet(path).with_columns(times).write_parquet(path)
    assert laggard.diagnose(path).verdict == verdict
