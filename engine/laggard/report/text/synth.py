"""What `laggard synth` wrote."""

import polars as pl

from laggard.report.text.tables import table_text
from laggard.report.text.terminal import wrap
from laggard.simulate.synthetic.truth import Truth, truth_path
from laggard.units import counted, duration

_COLUMNS = pl.Schema(
    {
        "cause": pl.String(),
        "ranks": pl.List(pl.Int64),
        "stage": pl.Int64(),
        "first_step": pl.Int64(),
        "last_step": pl.Int64(),
        "lost_fraction": pl.Float64(),
    }
)


def faults_table(truth: Truth) -> pl.DataFrame:
    return pl.DataFrame([fault.to_dict() for fault in truth.faults], _COLUMNS)


def truth_text(truth: Truth) -> str:
    size = f"{counted(truth.job.steps, 'step')} of {counted(truth.job.ranks, 'rank')}"
    lines = [
        wrap(f"Wrote {size} to {truth.path}, and the truth to {truth_path(truth.path)}."),
        f"A step takes {duration(truth.step_s * 1e9)}, and "
        f"{duration(truth.healthy_step_s * 1e9)} without faults.",
    ]
    return "\n".join([*lines, "", table_text(faults_table(truth))] if truth.faults else lines)
