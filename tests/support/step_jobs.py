"""Small jobs made from a matrix of work times, or from step tables."""

import numpy as np
import polars as pl

from laggard.api.ingest import ingest
from laggard.lake import Lake
from laggard.lake.info import JobInfo
from laggard.lake.step_files import write_steps


def store_matrix(folder, work, *, steps=None, ranks=None, stages=None):
    """Stores `work[step, rank]` as job "run". A NaN is a missing row."""
    steps = np.arange(len(work)) if steps is None else steps
    ranks = np.arange(work.shape[1]) if ranks is None else np.array(ranks)
    rows, columns = np.nonzero(~np.isnan(work))
    frame = pl.DataFrame(
        {
            "step": steps[rows],
            "rank": ranks[columns],
            "step_ns": np.nanmax(work, axis=1)[rows],
            "work_ns": work[rows, columns],
        }
    )
    lake = Lake(folder)
    with lake.write("run") as writer:
        write_steps(writer, frame)
        writer.append("ranks", pl.DataFrame({"rank": ranks, "stage": stages}))
        writer.info = JobInfo("step_table", int(ranks.max()) + 1, len(ranks), len(steps))
    return lake.job("run")


def step_rows(steps, ranks, *, seconds=1.0, start=None, **columns):
    """A step table in which rank r waits 0.1 + r/100 s. `start` is the time of the first step."""
    frame = pl.DataFrame({"step": steps}).join(pl.DataFrame({"rank": ranks}), how="cross")
    frame = frame.with_columns(step_time=seconds, wait_time=0.1 + pl.col("rank") / 100, **columns)
    if start is None:
        return frame
    return frame.with_columns(timestamp=1.7e9 + start + (pl.col("step") - steps[0]) * seconds)


def ingested(folder, options=None, /, **files):
    """Saves each frame or text as a file, ingests them together as job "run", and returns it."""
    for name, content in files.items():
        content = content.write_csv() if isinstance(content, pl.DataFrame) else content
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    ingest([folder / name for name in files], job="run", lake=folder / "lake", options=options)
    return Lake(folder / "lake").job("run")


def warned(job):
    return " ".join(job.info.warnings)
