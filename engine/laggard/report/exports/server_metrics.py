"""What a server knows of jobs and hosts, as Prometheus metrics. No series is about one rank."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from laggard.operations.fleet.live import JOB_STATES, JobRow
from laggard.report.exports.prometheus import gauge, gauges, labelled
from laggard.report.pages.links import SiteLinks

# A job keeps its series for this long after its last change, so that they do not pile up.
_LISTED_FOR_S = 86_400


def server_metrics(rows: Sequence[JobRow], healthy: bool, lag_s: float, unsent: int) -> str:
    states = Counter(row.state for row in rows)
    by_state: dict[str, float] = {state: states[state] for state in JOB_STATES}
    return (
        gauge("server_healthy", "1 while the server keeps up.", int(healthy))
        + gauge("server_ingest_lag_seconds", "How long the oldest new files have waited.", lag_s)
        + gauge("server_unsent_alerts", "Alerts that wait for the webhook.", unsent)
        + gauges("server_jobs", "Jobs in each state.", "state", by_state)
    )


def recent_jobs(rows: Sequence[JobRow], now_s: float) -> list[JobRow]:
    return [row for row in rows if now_s - row.changed_s < _LISTED_FOR_S or row.state == "running"]


def job_metrics(rows: Sequence[JobRow], links: SiteLinks) -> str:
    def figures(name: str, meaning: str, of: Callable[[JobRow], float | None]) -> str:
        return labelled(name, meaning, (({"training_job": row.job}, of(row)) for row in rows))

    def flags(name: str, meaning: str, label: str, of: Callable[[JobRow], str | None]) -> str:
        samples = (
            ({"training_job": row.job, label: value, "page": links.job(row.job)}, 1)
            for row in rows
            if (value := of(row))
        )
        return labelled(name, meaning, samples)

    return "".join(
        [
            flags("job_state", "1 for the job's state.", "state", lambda r: r.state),
            flags("job_verdict", "1 for the job's verdict.", "verdict", lambda r: r.verdict),
            flags(
                "job_alert",
                "1 for the trouble that the job is in now.",
                "trouble",
                lambda r: r.alert.state if r.alert else None,
            ),
            figures("job_lost_ratio", "Share of its time that is lost.", lambda r: r.lost_fraction),
            figures(
                "job_lost_gpu_seconds",
                "GPU time that fixes would have saved.",
                lambda r: r.lost_gpu_hours and 3600 * r.lost_gpu_hours,
            ),
            figures("job_steps", "Steps in the lake.", lambda r: r.info.steps if r.info else None),
            figures(
                "job_ranks", "Ranks with data.", lambda r: r.info.ranks_seen if r.info else None
            ),
            figures(
                "job_last_change_timestamp_seconds",
                "When its files last changed.",
                lambda r: r.changed_s or None,
            ),
        ]
    )


def host_metrics(
    hosts: Iterable[Mapping[str, Any]], rows: Sequence[JobRow], links: SiteLinks
) -> str:
    """`hosts` are rows of `laggard nodes`. One that nothing points to has no series."""
    findings = (f for row in rows if row.diagnosis for f in row.diagnosis.findings)
    named = {host for finding in findings for host in finding.hosts}
    shown = [h for h in hosts if h["state"] != "healthy" or h["slow_jobs"] or h["host"] in named]
    states = (
        ({"host": h["host"], "state": h["state"], "page": links.host(h["host"])}, 1) for h in shown
    )
    slowdowns = (({"host": h["host"]}, h["slowdown_fraction"]) for h in shown)
    return labelled("host_state", "1 for the host's state.", states) + labelled(
        "host_slowdown_ratio", "How much longer it makes its job's steps.", slowdowns
    )
