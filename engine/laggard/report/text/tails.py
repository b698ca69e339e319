"""The summary of `laggard tails` for a terminal."""

import math

import polars as pl

from laggard.analysis.series.changes import Change
from laggard.analysis.series.tails import Tails
from laggard.report.text.tables import table_text
from laggard.report.text.terminal import paint, wrap
from laggard.units import counted, duration

_MOST_ROWS = 10


def tails_text(tails: Tails) -> str:
    sampled = f", sampling one step in {tails.every:,}" if tails.every > 1 else ""
    ranks = tails.ranks.sort("worst_p99_ns", descending=True, nulls_last=True, maintain_order=True)
    ranks = ranks.with_columns(pl.col("variance_ns2").sqrt()).rename({"variance_ns2": "std_ns"})
    window = counted(min(tails.window, tails.steps), "step")
    lines = [
        paint(
            wrap(f"{tails.job}: {tails.metric} time over {counted(tails.steps, 'step')}"), "bold"
        ),
        wrap(
            f"Slowest rank of each step{sampled}: p50 {duration(tails.p50_ns)}, "
            f"p95 {duration(tails.p95_ns)}, p99 {duration(tails.p99_ns)}, "
            f"standard deviation {duration(math.sqrt(tails.variance_ns2))}"
        ),
        *(map(_change, tails.changes[-_MOST_ROWS:]) if tails.changes else ["No change found."]),
        *_more(len(tails.changes), "earlier change"),
        "",
        wrap(f"Each rank's last {window} and worst window:"),
        table_text(ranks.head(_MOST_ROWS)),
        *_more(ranks.height, "more rank"),
    ]
    if tails.metric == "step" and ranks.height > 1:
        lines.append(
            paint(
                wrap(
                    "Ranks wait for each other, so their step times are alike; use --metric "
                    "work to tell them apart."
                ),
                "dim",
            )
        )
    return "\n".join(lines)


def _change(change: Change) -> str:
    what = "median" if change.kind == "level" else "scatter about the median"
    return wrap(
        f"Changed at step {change.step}: {what} from {duration(change.before_ns)} "
        f"to {duration(change.after_ns)}"
    )


def _more(count: int, noun: str) -> list[str]:
    left_out = count - _MOST_ROWS
    return [paint(f"{counted(left_out, noun)}: use --format json", "dim")] if left_out > 0 else []
