"""Finds which operations of an op log start together."""

import polars as pl

FORWARD, BACKWARD = "forward-compute", "backward-compute"
ALL_GATHER = "params-all-gather"
OVERLAPPED_REDUCTION = "separate-grads-all-reduce"
GC, OPTIMIZER = "gc", "optimizer"
# What follows the last compute of a step, in order.
CLOSING = (
    GC,
    "layernorm-grads-all-reduce",
    "embedding-grads-all-reduce",
    "grads-reduce-scatter",
    "optimizer-clip-main-grad",
    OPTIMIZER,
)
MESSAGES = ("forward-send", "forward-recv", "backward-send", "backward-recv")
# The `op` of each type of communication.
OPS = {
    ALL_GATHER: "all_gather",
    OVERLAPPED_REDUCTION: "all_reduce",
    "layernorm-grads-all-reduce": "all_reduce",
    "embedding-grads-all-reduce": "all_reduce",
    "grads-reduce-scatter": "reduce_scatter",
    "optimizer-clip-main-grad": "all_reduce",
} | {name: name.split("-")[1] for name in MESSAGES}
KNOWN = (FORWARD, BACKWARD, GC, OPTIMIZER, *OPS)

_TYPE = pl.col("optype")
_END = pl.col("start_ns") + pl.col("duration_ns")


def match_ops(ops: pl.DataFrame, stages: int, chunks: int) -> pl.DataFrame:
    """Adds `comm`, `match` (-1 for none) and `wait_ns`."""
    is_message, sends = _TYPE.is_in(MESSAGES), _TYPE.str.ends_with("send")
    towards = pl.when(_TYPE.str.starts_with("forward")).then(1).otherwise(-1)
    sender = (pl.col("stage") - pl.when(sends).then(0).otherwise(towards)) % stages
    comm = (
        pl.when(is_message)
        .then(pl.format("pipeline-{}", "replica"))
        .when(_TYPE.is_in((ALL_GATHER, OVERLAPPED_REDUCTION, "grads-reduce-scatter")))
        .then(pl.format("data-{}", "stage"))
        .when(_TYPE == "embedding-grads-all-reduce")
        .then(pl.format("embedding-{}", "replica"))
        .when(_TYPE == "optimizer-clip-main-grad")
        .then(pl.lit("world"))
    )
    ops = ops.with_columns(comm=comm, moves=~_moves_nothing(ops, stages, chunks))
    ops = ops.with_columns(
        nth=pl.col("seq").rank("ordinal").over("rank", "step", "optype", "moves"),
        route=pl.when(is_message).then(towards * (sender + 1)).otherwise(0),
        family=pl.when(is_message).then(pl.lit("message")).otherwise(_TYPE),
    )
    # With a message missing, the ones after it would meet the wrong partners.
    route = ("step", "comm", "family", "route", "moves")
    balanced = ~is_message | (2 * sends.sum().over(route) == pl.len().over(route))
    key = pl.when(pl.col("comm").is_not_null() & pl.col("moves") & balanced).then(
        pl.struct("step", "comm", "family", "route", "nth").rank("dense")
    )
    ops = ops.with_columns(match=key.cast(pl.Int64))
    ops = ops.with_columns(match=pl.when(pl.len().over("match") > 1).then("match"))
    waited = pl.col("start_ns").max().over("match") - pl.col("start_ns")
    return ops.with_columns(
        wait_ns=pl.when(pl.col("match").is_not_null()).then(
            pl.min_horizontal(waited, "duration_ns")
        ),
        match=pl.col("match").fill_null(-1),
    ).drop("moves", "nth", "route", "family")


def _moves_nothing(ops: pl.DataFrame, stages: int, chunks: int) -> pl.Expr:
    """With interleaving, the model's two ends log sends and receives that have no partner."""
    if chunks == 1:
        return pl.lit(False)
    computes = ops.filter(_TYPE.is_in((FORWARD, BACKWARD))).select(
        "rank", "step", "seq", direction=_TYPE.str.slice(0, 4), of_compute="chunk"
    )
    chunk = ops.select("rank", "step", "seq", direction=_TYPE.str.slice(0, 4)).join(
        computes, on=["rank", "step", "seq", "direction"], how="left", maintain_order="left"
    )["of_compute"]
    place = pl.lit(chunk) * stages + pl.col("stage")
    at_start = (place == 0) & _TYPE.is_in(("forward-recv", "backward-send"))
    at_end = (place == stages * chunks - 1) & _TYPE.is_in(("forward-send", "backward-recv"))
    counts = ops.group_by("optype").len()
    logged = dict(counts.iter_rows())
    # A log that leaves them out has fewer sends than computes.
    if logged.get("forward-send", 0) < logged.get(FORWARD, 0):
        return pl.lit(False)
    return (at_start | at_end).fill_null(False)
