"""Joins the components of a heterogeneous Slurm job, which sacct lists as 123+0 and 123+1."""

import polars as pl

_COMPONENT = r"\+\d+$"


def join_components(allocations: pl.DataFrame) -> pl.DataFrame:
    """One allocation for each attempt of such a job, with the hosts and GPUs of all its parts."""
    if allocations.is_empty():
        return allocations
    job, state, end = pl.col("scheduler_job"), pl.col("state"), pl.col("end_ns")
    is_component = job.str.contains(_COMPONENT)
    parts = allocations.filter(is_component).cast({"hosts": pl.List(pl.String), "state": pl.String})
    if parts.is_empty():
        return allocations
    # When one component fails Slurm cancels the others, so the failure tells how the job ended.
    telling = state.replace_strict({"CANCELLED": 1, "COMPLETED": 2}, default=0)
    joined = (
        parts.with_columns(attempt=pl.col("time_ns").rank("dense").over(job))
        .unique(["scheduler_job", "attempt"], keep="last")
        .sort("scheduler_job")
        .group_by(job.str.replace(_COMPONENT, ""), "attempt", maintain_order=True)
        .agg(
            pl.col("time_ns", "submit_ns", "start_ns").min(),
            pl.when(~end.has_nulls()).then(end.max()).alias("end_ns"),
            pl.col("scheduler", "name").first(),
            pl.col("state", "exit_code", "exit_signal").get(telling.arg_min()),
            pl.col("hosts").explode().drop_nulls().unique(maintain_order=True),
            pl.when(pl.col("gpus").count() > 0).then(pl.col("gpus").sum()).alias("gpus"),
        )
    )
    return pl.concat(
        [allocations.filter(~is_component), joined.drop("attempt")], how="diagonal_relaxed"
    )
