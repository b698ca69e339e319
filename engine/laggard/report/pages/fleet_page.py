"""The page of the fleet."""

from collections.abc import Mapping

import polars as pl

from laggard.operations.fleet.results import Fleet
from laggard.operations.nodes.states import TO_REPLACE
from laggard.report.pages.page import render_page
from laggard.report.text import fleet as fleet_text

_NODES_SHOWN = 200


def fleet_page(report: Fleet, top: int, links: Mapping[str, str]) -> bytes:
    """`links` gives the address of each job that has a page."""
    trend = report.trend.select(
        "waste_fraction",
        "lost_gpu_hours",
        start_ms=pl.col("start_ns") / 1e6,
        end_ms=pl.col("end_ns") / 1e6,
    )
    previous = report.previous and report.previous.waste_fraction
    changes = report.node_changes.reverse()
    offenders = report.repeat_offenders.with_columns(
        pl.col("causes").list.eval(pl.element().str.replace_all("_", " "))
    )
    return render_page(
        "fleet.html",
        ("fleet.js",),
        {"trend": trend.to_dict(as_series=False), "previous_waste": previous},
        report=report,
        text=fleet_text,
        job_pages=links,
        to_replace=sum(report.node_states[state] for state in TO_REPLACE),
        causes=fleet_text.cause_rows(report).to_dicts(),
        worst_jobs=report.worst_jobs(top).to_dicts(),
        offenders=offenders.head(top).to_dicts(),
        nodes=report.unhealthy_nodes.head(_NODES_SHOWN).to_dicts(),
        changes=changes.head(top).to_dicts(),
    )
