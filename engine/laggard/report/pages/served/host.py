"""One host: its state, the command that drains it, its jobs, history and telemetry."""

from collections.abc import Sequence

import polars as pl

from laggard.analysis.correlate.host_chart import host_charts, host_events
from laggard.analysis.correlate.hosts import match_hosts
from laggard.analysis.diagnosis.results import Finding
from laggard.lake.cluster import Cluster
from laggard.lake.layout import DAY_NS
from laggard.operations.fleet.live import JobRow
from laggard.operations.nodes.remedies import commands_for_host
from laggard.operations.nodes.states import OUT_OF_SERVICE, TO_REPLACE, Node
from laggard.report.pages.job_sections import columns
from laggard.report.pages.served.frame import Site

_JOBS_SHOWN = 100


def host_page(site: Site, node: Node, tested: bool, jobs: Sequence[JobRow], version: str) -> bytes:
    """`tested` says whether any of its jobs could have shown it slow."""
    latest = sorted(jobs, key=lambda row: (row.state != "running", -_end_ns(row)))
    return site.page(
        "host.html",
        node=node,
        tested=tested,
        unfit=node.state in (*TO_REPLACE, *OUT_OF_SERVICE),
        commands=commands_for_host(node.host, node.state),
        jobs=[(row, _findings_about(node.host, row)) for row in latest[:_JOBS_SHOWN]],
        job_count=len(jobs),
        version=version,
    )


def host_telemetry(
    site: Site, cluster: Cluster, host: str, jobs: Sequence[JobRow], now_ns: int
) -> bytes:
    """The last day; or, if that has no sample, the day in which its last job ended."""
    ends = [now_ns, *sorted((_end_ns(row) + DAY_NS // 24 for row in jobs), reverse=True)[:1]]
    found = (host_charts(cluster, host, (max(end - DAY_NS, 0), end)) for end in ends)
    charts = next(filter(None, found), [])
    data = [
        {
            "unit": chart.unit,
            "lines": [
                {"name": name, **columns(line.select("value", time_ms=pl.col("time_ns") // 10**6))}
                for (name,), line in chart.points.group_by("line", maintain_order=True)
            ],
        }
        for chart in charts
    ]
    events = host_events(cluster, host).with_columns(pl.col("time_ns") // 10**9 * 10**9)
    return site.part("served/host_telemetry.html", data, charts=charts, events=events.to_dicts())


def _end_ns(row: JobRow) -> int:
    if row.info is None:
        return 0
    return (row.info.has_wall_clock and row.info.end_ns) or row.info.ingested_ns


def _findings_about(host: str, row: JobRow) -> list[Finding]:
    findings = row.diagnosis.findings if row.diagnosis else []
    return [finding for finding in findings if match_hosts([host], finding.hosts)]
