"""Derives work and wait from the times that a step table gives."""

import polars as pl

_PARTS = ("compute_ns", "dataload_ns", "gc_ns", "checkpoint_ns", "evaluation_ns")


def with_work_and_wait(rows: pl.DataFrame, ranks: pl.DataFrame) -> pl.DataFrame:
    """Work is the step less its communication, else the sum of its parts, else the step.

    All ranks of a step get the same rule. A rank that lacks what the rule needs has no work: its
    whole step, set beside the work of its peers, would make it look like the straggler.
    """
    work = pl.col("step_ns")
    if parts := [name for name in _PARTS if name in rows]:
        # A blank checkpoint or collection is one that did not happen.
        total = pl.when(pl.any_horizontal(pl.col(parts).is_not_null())).then(
            pl.sum_horizontal(parts)
        )
        # Where other steps give both compute and waiting, one with neither was left untimed.
        untimed = {"compute_ns", "comm_ns"} <= set(rows.columns)
        work = _where_given(rows, total, pl.lit(None, pl.Int64) if untimed else total, work)
        if "compute_ns" in rows:
            compute = pl.col("compute_ns")
            work = _where_given(rows, compute, pl.when(compute.is_not_null()).then(total), work)
    if "comm_ns" not in rows:
        return rows.with_columns(work_ns=work)
    comm, peers = pl.col("comm_ns"), [pl.col("step")]
    if ranks["stage"].n_unique() > 1:
        peers.append(pl.col("rank").replace_strict(ranks["rank"], ranks["stage"]))
    return rows.with_columns(
        work_ns=_where_given(rows, comm, pl.col("step_ns") - comm, work),
        wait_ns=comm - comm.min().over(peers),
    )


def _where_given(rows: pl.DataFrame, needed: pl.Expr, then: pl.Expr, otherwise: pl.Expr) -> pl.Expr:
    """`then` in the steps where some rank has `needed`."""
    given = needed.is_not_null()
    if rows.select(given.all()).item():
        return then
    return pl.when(given.any().over("step")).then(then).otherwise(otherwise)
