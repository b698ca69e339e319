"""Goodput as the terminal shows it."""

import polars as pl

from laggard.analysis.goodput import Goodput
from laggard.analysis.goodput.accounts import NOTABLE_SHARE
from laggard.report.text.tables import table_text
from laggard.report.text.terminal import wrap
from laggard.report.wording import FEWEST_GPU_HOURS, gpu_time
from laggard.units import counted, number, percent

_MARGIN = 12
_BAR = 30


def goodput_rows(result: Goodput) -> pl.DataFrame:
    """A row for each kind of time."""
    rows = pl.DataFrame({"kind": list(result.gpu_hours), "gpu_hours": result.gpu_hours.values()})
    hours = pl.col("gpu_hours")
    rows = rows.with_columns(share=hours / result.allocated_gpu_hours)
    return rows if result.price is None else rows.with_columns(cost=hours * result.price)


def goodput_text(result: Goodput) -> str:
    rows = goodput_rows(result).filter(pl.col("share") > 1e-9)
    rows = rows.sort(pl.col("kind") == "productive", "gpu_hours", descending=True)
    bars = pl.Series("", ["#" * round(_BAR * share) for share in rows["share"]])
    if result.allocated_gpu_hours < FEWEST_GPU_HOURS:
        rows = rows.with_columns(pl.col("gpu_hours") * 3600).rename({"gpu_hours": "gpu_seconds"})
    notes = [("Note", warning) for warning in result.warnings]
    blocks = (_labelled(_headlines(result)), table_text(rows.hstack([bars])), _labelled(notes))
    return "\n\n".join(block for block in blocks if block)


def _headlines(result: Goodput) -> list[tuple[str, str]]:
    whole = "recorded" if result.allocation == "recording" else f"allocated by {result.allocation}"
    whole = f"of the {gpu_time(result.allocated_gpu_hours)} {whole}"
    unmeasured = result.gpu_hours["unmeasured"] / result.allocated_gpu_hours
    if result.goodput is None:
        share = f"unknown, since {percent(unmeasured)} {whole} is unmeasured"
    elif unmeasured > NOTABLE_SHARE:
        share = f"{percent(result.goodput)} to {percent(result.goodput + unmeasured)} {whole}"
    else:
        share = f"{percent(result.goodput)} {whole}"
    lines = [("Goodput", f"{result.job}: {share}")]
    if result.lost_fraction:
        lost = f"{percent(result.lost_fraction)} of the recorded time; `laggard diagnose` says why"
        lines.insert(0, ("Lost", lost))
    unobserved = result.gpu_hours["unobserved"] / result.allocated_gpu_hours
    if unobserved > NOTABLE_SHARE and result.observed_goodput is not None:
        lines.append(("", f"{percent(result.observed_goodput)} of the part that was observed"))
    if result.reported_utilization is not None:
        utilization = percent(result.reported_utilization)
        lines.append(
            ("Utilisation", f"{utilization} as the GPUs report it, which counts waiting as busy")
        )
    if result.useful_steps_per_hour is not None:
        tokens = result.tokens_per_hour
        also = "" if tokens is None else f" and {number(tokens)} tokens"
        lines.append(("Progress", f"{number(result.useful_steps_per_hour)} steps{also} an hour"))
    if result.restarts:
        nodes = result.node_replacements
        replaced = "" if nodes is None else f", with {counted(nodes, 'node')} replaced"
        lines.append(("Restarts", f"{result.restarts:,}{replaced}"))
    if result.energy_kwh is not None:
        metered = f"{percent(result.energy_coverage)} of the GPU time"
        lines.append(("Energy", f"{number(result.energy_kwh)} kWh, metered over {metered}"))
    if result.allocated_cost is not None and result.cost is not None:
        not_lost = sum(result.cost[kind] for kind in ("productive", "unmeasured", "unobserved"))
        seen = max(result.allocated_cost - not_lost, 0)
        lines.append(
            (
                "Cost",
                f"{result.allocated_cost:,.2f}, of which {seen:,.2f} is known to have been lost",
            )
        )
    return lines


def _labelled(lines: list[tuple[str, str]]) -> str:
    return "\n".join(wrap(text, f"{label:<{_MARGIN}}") for label, text in lines)
