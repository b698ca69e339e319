"""Puts the times of every rank on the job's reference clock."""

import polars as pl

from laggard.lake import StoredJob


def on_one_clock(job: StoredJob, rows: pl.DataFrame, column: str = "start_ns") -> pl.DataFrame:
    """The same rows, with `column` moved from the clock of each row's `rank` to the reference.

    Ranks whose clock could not be estimated keep their times. A clock that jumped is followed if
    the rows have a `step`.
    """
    clocks = job.read("ranks", ["rank", "clock_offset_ns", "clock_drift_ppm"])

    def of_rank(name: str) -> pl.Expr:
        known = clocks.drop_nulls(name)
        return pl.col("rank").replace_strict(
            known["rank"], known[name], default=0, return_dtype=known[name].dtype
        )

    shifted = pl.col(column) - of_rank("clock_offset_ns")
    jumps = job.notes.get("clock_jumps") if "step" in rows.columns else None
    if jumps:
        shifted = shifted - _jumped(rows, jumps)
    origin = job.notes.get("clock_origin_ns")
    if isinstance(origin, int):
        # Only the small correction is a float: a Unix time in nanoseconds does not fit in one.
        drift = of_rank("clock_drift_ppm") * 1e-6 * (shifted - origin)
        shifted = shifted - drift.round().cast(pl.Int64)
    return rows.with_columns(shifted.alias(column))


def _jumped(rows: pl.DataFrame, jumps: list[list[int]]) -> pl.Series:
    """How far each row's clock had jumped by its step."""
    known = pl.DataFrame(jumps, dict.fromkeys(("rank", "since", "ns"), pl.Int64), orient="row")
    cells = rows.select(pl.col("rank", "step").cast(pl.Int64))
    past = cells.unique().join(known, on="rank").filter(pl.col("step") >= pl.col("since"))
    totals = past.group_by("rank", "step").agg(pl.sum("ns"))
    return cells.join(totals, on=["rank", "step"], how="left", maintain_order="left")[
        "ns"
    ].fill_null(0)
