"""The peers of the three kernels, each in the fastest form we found for it.

Input is converted to the peer's own layout before timing, and its results only after. Libraries
with no threads of their own are given ours. Each function returns the call to be timed. The
`usual_` ones are what most people would write, and are there for scale.
"""

import bottleneck
import duckdb
import numpy as np
import pandas as pd
import polars as pl
from scipy import ndimage

from laggard.kernels.threads import run_parallel, thread_count


def _duckdb(frame, query):
    connection = duckdb.connect(config={"threads": thread_count()})
    connection.execute("SET enable_progress_bar = false")
    connection.from_arrow(frame.to_arrow()).create("input")
    return lambda: connection.sql(query).pl()


def _long(x):
    rows, columns = np.indices(x.shape, np.int32).reshape(2, -1)
    return pl.DataFrame({"i": rows, "j": columns, "x": x.ravel()}, nan_to_null=True)


def polars_rolling(x, window, levels):
    frame = pl.DataFrame(list(x), nan_to_null=True)
    rolled = [
        pl.all().rolling_quantile(level, "linear", window, min_samples=1).name.suffix(f" {level}")
        for level in levels
    ]
    return lambda: frame.select(rolled).get_columns()


def scipy_rolling(x, window, level):
    """It does less: no interpolation, no NaN, and no short windows."""
    rank, origin = int((window - 1) * level), (window - 1) // 2
    return lambda: run_parallel(
        lambda row: ndimage.rank_filter(row, rank, window, origin=origin), x
    )


def pandas_rolling(x, window, level):
    rows = [pd.Series(row, dtype=np.float64) for row in x]
    return lambda: run_parallel(
        lambda row: row.rolling(window, min_periods=1).quantile(level), rows
    )


def duckdb_rolling(x, window, levels):
    frame = f"PARTITION BY i ORDER BY j ROWS {window - 1} PRECEDING"
    return _duckdb(
        _long(x), f"SELECT i, j, quantile_cont(x, {list(levels)}) OVER ({frame}) AS q FROM input"
    )


def _by_blocks(x, summarise):
    """Apply `summarise` to blocks of rows that fit the cache, on all threads."""
    rows = max(1, 2**17 // x.shape[1])
    blocks = [x[first : first + rows] for first in range(0, len(x), rows)]
    return lambda: np.concatenate(run_parallel(summarise, blocks), axis=1)


def _skew_and_rank(block, median, slowest):
    return np.stack([block[np.arange(len(block)), slowest] - median, slowest])


def numpy_skew(x):
    """One partition, or for short rows a sort, is several times as fast as `numpy.median`."""
    ranks = x.shape[1]

    def with_holes(block):
        ordered, count = np.sort(block), ranks - np.isnan(block).sum(axis=1)
        rows = np.arange(len(block))
        median = (ordered[rows, (count - 1) // 2] + ordered[rows, count // 2]) / 2
        top = ordered[rows, count - 1]
        return _skew_and_rank(block, median, (block == top[:, None]).argmax(axis=1))

    def complete(block):
        if ranks <= 256:
            ordered = np.sort(block)
            lower = ordered[:, (ranks - 1) // 2]
        else:
            ordered = np.partition(block, ranks // 2)
            lower = ordered[:, : (ranks + 1) // 2].max(axis=1)
        return _skew_and_rank(block, (lower + ordered[:, ranks // 2]) / 2, block.argmax(axis=1))

    return _by_blocks(x, with_holes if np.isnan(x).any() else complete)


def usual_numpy_skew(x):
    return lambda: _skew_and_rank(x, np.median(x, axis=1), x.argmax(axis=1))


def bottleneck_skew(x):
    def summarise(block):
        slowest = bottleneck.nanargmax(block, axis=1)
        return _skew_and_rank(block, bottleneck.nanmedian(block, axis=1), slowest)

    return _by_blocks(x, summarise)


def polars_skew(x):
    frame = _long(x).drop("j").set_sorted("i").lazy()
    times = pl.col("x")
    query = frame.group_by("i").agg(skew=times.max() - times.median(), slowest=times.arg_max())
    return query.collect


def duckdb_skew(x):
    return _duckdb(
        _long(x),
        "SELECT i, max(x) - median(x) AS skew, arg_max(j, x) AS slowest FROM input GROUP BY i",
    )


def _gaps(starts, reach):
    gaps = np.flatnonzero(starts[1:] > reach[:-1])
    return {"idle_from": reach[gaps], "idle_until": starts[1:][gaps]}


def numpy_bubbles(start, end):
    """Sorting starts and ends apart is far quicker than `argsort`, and finds the same gaps."""

    def find():
        if (start[1:] >= start[:-1]).all():
            starts, reach = start, np.maximum.accumulate(end)
        else:
            starts, reach = run_parallel(np.sort, (start, end))
        return _gaps(starts, reach)

    return find


def usual_numpy_bubbles(start, end):
    def find():
        order = np.argsort(start)
        return _gaps(start[order], np.maximum.accumulate(end[order]))

    return find


def polars_bubbles(start, end):
    def find():
        frame = pl.DataFrame({"start": start, "end": end})
        starts, ends, ordered = pl.col("start"), pl.col("end"), frame["start"].is_sorted()
        starts, reach = (starts, ends.cum_max()) if ordered else (starts.sort(), ends.sort())
        pairs = frame.lazy().select(idle_from=reach.shift(), idle_until=starts)
        return pairs.filter(pl.col("idle_until") > pl.col("idle_from")).collect()

    return find


def duckdb_bubbles(start, end):
    ordered = (start[1:] >= start[:-1]).all()
    earlier = "ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING"
    return _duckdb(
        pl.DataFrame({"s": start, "e": end}),
        f"""SELECT max(e) OVER ({"" if ordered else "ORDER BY s"} {earlier}) AS idle_from,
            s AS idle_until FROM input QUALIFY idle_until > idle_from""",
    )
