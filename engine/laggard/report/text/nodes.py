"""Node health as the terminal shows it."""

import polars as pl

from laggard.operations.nodes.failure_rate import Failures
from laggard.report.text.fleet import tally, to_the_second
from laggard.report.text.tables import table_text
from laggard.report.text.terminal import paint, safe, wrap
from laggard.units import counted, duration, moment

_HOSTS_SHOWN = 10


def nodes_text(nodes: pl.DataFrame) -> str:
    if nodes.is_empty():
        return "No host is known yet. Ingest jobs that name their hosts, or give --hosts."
    states = dict(nodes.group_by("state", maintain_order=True).len().rows())
    # The time lost leads, as in every report. The reason gives the slowdown that sets the state.
    first = ("host", "state", "lost_fraction")
    left_out = ("slowdown_fraction", "slow_now", "since_ns", "evidence")
    rows = nodes.select(*first, pl.exclude(*first, *left_out))
    return f"{table_text(rows)}\n\n{tally(states)}. `laggard nodes history HOST` has the evidence."


def history_text(history: pl.DataFrame) -> str:
    blocks = []
    for change in to_the_second(history, "time_ns").iter_rows(named=True):
        title = f"{safe(change['host'])}: {change['previous_state']} -> {change['state']}"
        lines = [wrap(line, "  ") for line in (change["reason"], *change["evidence"])]
        blocks.append("\n".join([f"{moment(change['time_ns'])}  {paint(title, 'bold')}", *lines]))
    return "\n\n".join(blocks) or "No change of state is on record."


def failures_text(result: Failures) -> str:
    if not result.failures:
        return f"No failure is on record for {counted(result.hosts, 'host')}."
    hosts = f"{result.hosts_that_failed:,} of {counted(result.hosts, 'host')}"
    lines = [("Failures", f"{result.failures:,} on {hosts} in {duration(result.observed_s * 1e9)}")]
    for label, seconds, meaning in (
        ("Fleet", result.fleet_mtbf_s, "between failures anywhere"),
        ("One host", result.host_mtbf_s, "of running for each failure"),
        ("Repair", result.mean_repair_s, "on average"),
    ):
        if seconds is not None:
            lines.append((label, f"{duration(seconds * 1e9)} {meaning}"))
    lines += [("Note", warning) for warning in result.warnings]
    head = "\n".join(wrap(text, f"{label:<10}") for label, text in lines)
    return f"{head}\n\n{table_text(result.by_host.head(_HOSTS_SHOWN))}"
