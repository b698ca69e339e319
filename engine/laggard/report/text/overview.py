"""A job's step time and lateness as the terminal shows them."""

from laggard.analysis.overview.summary import Overview
from laggard.report.text.terminal import heatmap, paint, sparkline, width, wrap
from laggard.units import duration


def overview_text(overview: Overview, no_lateness: str | None = None) -> str:
    times, columns = overview.points["step_ms"], overview.columns
    known = times.drop_nulls().to_list()
    steps = f"steps {columns['first_step'][0]} to {columns['last_step'][-1]}"
    span = f"{duration(min(known) * 1e6)} to {duration(max(known) * 1e6)}"
    return "\n".join(
        [
            paint("Step time", "bold") + f", {steps}: {span}",
            sparkline(times.to_list(), width(), low=0),
            "",
            wrap(no_lateness) if no_lateness else _lateness(overview),
        ]
    )


def _lateness(overview: Overview) -> str:
    columns, darkest, late = overview.columns, overview.full_heat_ms, overview.heat_ms.copy()
    for column in overview.spikes:
        row = overview.rows[:, 1].searchsorted(columns["rank"][column])
        late[row, column] = columns["late_ms"][column]
    title = paint("Lateness", "bold") + f" by rank and step; █ is {duration(darkest * 1e6)}"
    return f"{title}\n{heatmap(late.tolist(), overview.rows.tolist(), darkest)}"
