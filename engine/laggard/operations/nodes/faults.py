"""Failures of machines that logs report."""

from collections import defaultdict, deque

import polars as pl

from laggard.lake import Snapshot

# Those after which a GPU needs a reset or more: ECC, row remapping, NVLink, the bus, the GSP.
_FATAL_XIDS = (48, 62, 64, 74, 79, 95, 119, 120, 140)
# One failure writes many lines.
_ONE_FAILURE_NS = 3600 * 10**9


def read_faults(cluster: Snapshot) -> pl.DataFrame:
    """Columns time_ns, end_ns (null unless a recovery is logged), dated, host and what."""
    kind, time = pl.col("kind"), pl.col("time_ns")
    events = (
        cluster.read(
            "cluster_events", ["time_ns", "time_assumed", "host", "kind", "code", "message"]
        )
        .drop_nulls("host")
        .select(
            "time_ns",
            "host",
            "kind",
            "code",
            dated=~pl.col("time_assumed").fill_null(False),
            what=pl.coalesce("message", "kind"),
        )
        .sort(time, kind == "fault_end", maintain_order=True)
    )
    logged = events.filter(
        ((kind == "xid") & pl.col("code").is_in(_FATAL_XIDS)) | (kind == "NodeNotReady")
    ).filter((time.diff().over("host") > _ONE_FAILURE_NS).fill_null(True))
    starts = events.filter(kind == "fault_start")
    ends = _recoveries(events.filter(kind.is_in(("fault_start", "fault_end"))))
    both = pl.concat([starts.with_columns(end_ns=ends), logged], how="diagonal")
    return both.select("time_ns", "end_ns", "dated", "host", "what").sort("time_ns", "host")


def _recoveries(events: pl.DataFrame) -> pl.Series:
    """For each start, the first unclaimed end on its host. A host can have several faults open."""
    ends: list[int | None] = []
    waiting: dict[str, deque[int]] = defaultdict(deque)
    for time_ns, host, kind in events.select("time_ns", "host", "kind").iter_rows():
        if kind == "fault_start":
            waiting[host].append(len(ends))
            ends.append(None)
        elif waiting[host]:
            ends[waiting[host].popleft()] = time_ns
    return pl.Series(ends, dtype=pl.Int64)
