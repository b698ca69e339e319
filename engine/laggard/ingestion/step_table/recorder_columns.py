"""Takes in the recorder's two columns of text: waits by group, and why a step is unmeasured."""

import polars as pl

from laggard.lake import JobWriter
from laggard.readers.text.problems import shown
from laggard.recorder.settings import LEFT_UNTIMED

_KEY = ["rank", "step", "start_ns"]
_ENTRY = r"^(?<comm>[\w.+-]{1,64}):(?<us>[0-9]{1,13})$"
_MOST_REASONS = 5


def add_group_waits(writer: JobWriter, rows: pl.DataFrame, *, all_new: bool) -> None:
    """`group_waits_us` holds entries such as "0:1200 3:45"."""
    if not {"group_waits", "start_ns"} <= set(rows.columns) or "unfinished" in rows:
        return
    rows = rows.select(pl.col("rank").cast(pl.Int32), "step", "start_ns", "group_waits")
    if writer.previous is not None and not all_new:
        span, ranks = rows.select(pl.min("step"), last=pl.max("step")).row(0), rows["rank"].unique()
        held = writer.previous.read("group_waits", _KEY, steps=span, ranks=ranks)
        rows = rows.join(held, on=_KEY, how="anti")
    entries = rows.with_columns(pl.col("group_waits").str.split(" ")).explode("group_waits")
    entries = entries.with_columns(pl.col("group_waits").str.extract_groups(_ENTRY))
    entries = entries.unnest("group_waits").drop_nulls("comm")
    comm_ns = pl.col("us").cast(pl.Int64) * 1000
    writer.append("group_waits", entries.select(*_KEY, "comm", comm_ns=comm_ns))


def unmeasured_reasons(rows: pl.DataFrame) -> set[str]:
    if "unmeasured" not in rows or "unfinished" in rows:
        return set()
    reasons = set(rows["unmeasured"].unique().drop_nulls().head(100))
    return reasons - set(LEFT_UNTIMED)


def unmeasured_warnings(reasons: set[str]) -> list[str]:
    printable = (r if r.isprintable() and len(r) < 200 else shown(r) for r in sorted(reasons))
    return [
        f"The recorder left some steps' waits unmeasured: {reason}. A profile (laggard capture) "
        "can show them."
        for reason in printable
    ][:_MOST_REASONS]
