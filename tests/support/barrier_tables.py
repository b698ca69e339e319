"""Step tables of a job in which every step waits for its slowest rank."""

import numpy as np
import polars as pl

import laggard


def barrier_table(path, *, transfer_ms=10.0, unlisted_ms=0.0, drop=(), extra=None, **parts_ms):
    """Parts are [step, rank] matrices named as columns are: compute=..., dataload=..., gc=..."""
    work = sum(parts_ms.values()) + unlisted_ms
    steps, ranks = work.shape
    length = np.broadcast_to((work.max(axis=1) + transfer_ms)[:, None], work.shape)
    columns = {f"{name}_time_ms": ms for name, ms in parts_ms.items()}
    columns |= {"step_time_ms": length, "wait_time_ms": length - work} | (extra or {})
    frame = pl.DataFrame(
        {"step": np.repeat(np.arange(steps), ranks), "rank": np.tile(np.arange(ranks), steps)}
        | {name: np.broadcast_to(values, work.shape).ravel() for name, values in columns.items()}
    )
    frame.drop(drop).write_parquet(path)
    return path


def diagnose_table(folder, **settings):
    return laggard.diagnose(barrier_table(folder / "steps.parquet", **settings))


def summary(diagnosis):
    return [(finding.cause, finding.ranks) for finding in diagnosis.findings]
