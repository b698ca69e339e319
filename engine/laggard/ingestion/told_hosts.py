"""Applies what --hosts says, which wins over any recording, to the attempts that it is true of.

It describes the latest attempt at the time when it is given. It also holds for earlier attempts,
unless a recording shows that the rank moved. It holds for a later attempt only if a recording
shows that the rank stayed, because a restart may put a rank on any machine.
"""

from collections.abc import Mapping

import polars as pl

from laggard.ingestion.request import Placement
from laggard.lake.attempts import Period, periods_of, with_schema

_WHEN = ["start_ns", "step"]


def placements_frame(hosts: Mapping[int, Placement]) -> pl.DataFrame:
    rows = [(rank, place.host, place.gpu) for rank, place in sorted(hosts.items())]
    return pl.DataFrame(rows, {"rank": pl.Int32, "host": pl.String, "gpu": pl.Int32}, orient="row")


def told_with(told: pl.DataFrame, hosts: Mapping[int, Placement], latest: Period) -> pl.DataFrame:
    """The `told_hosts` table with one more telling."""
    if not hosts:
        return told
    new = placements_frame(hosts).with_columns(step=latest.first_step, start_ns=latest.start_ns)
    rows = pl.concat([told, with_schema(new, "told_hosts")])
    return rows.unique(["rank", *_WHEN], keep="last", maintain_order=True)


def with_told_hosts(recorded: pl.DataFrame, told: pl.DataFrame) -> pl.DataFrame:
    """`recorded` is the `attempts` table as the recordings have it."""
    if told.is_empty():
        return recorded
    periods = periods_of(recorded)
    tellings = told.partition_by(_WHEN, as_dict=True, maintain_order=True)
    told = pl.concat(
        rows.select(
            "rank",
            told_host="host",
            told_gpu="gpu",
            attempt=pl.lit(_then(periods, *when), pl.Int32),
        )
        for when, rows in tellings.items()
    ).unique(["attempt", "rank"], keep="last")
    host, facts = pl.col("host"), pl.col("told_host", "told_gpu")
    rows = recorded.join(told, on=["attempt", "rank"], how="left").sort("attempt", "rank")
    rows = rows.with_columns(stay=host.rle_id().over("rank"))
    rows = rows.with_columns(facts.backward_fill().over("rank", "stay"))
    rows = rows.with_columns(
        pl.when(host.is_not_null()).then(facts.forward_fill().over("rank", "stay")).otherwise(facts)
    )
    rows = rows.with_columns(
        host=pl.coalesce("told_host", host), gpu=pl.coalesce("told_gpu", "gpu")
    )
    return with_schema(rows, "attempts")


def _then(periods: dict[int, Period], start_ns: int | None, step: int | None) -> int:
    """The attempt that had begun at that time or step. Files that arrive late renumber attempts."""
    begun = [
        number
        for number, period in periods.items()
        if (
            period.start_ns <= start_ns
            if start_ns is not None and period.start_ns is not None
            else step is None or period.first_step is None or period.first_step <= step
        )
    ]
    return max(begun, default=min(periods))
