"""Jobs made straight from a matrix of work times."""

import numpy as np
import polars as pl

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
