"""The fleet report as Prometheus metrics.

Labels come only from fixed lists, never from job or host names, so the number of series is fixed.
"""

from collections.abc import Mapping

from laggard.analysis.diagnosis.causes import CAUSES
from laggard.operations.fleet.results import Fleet


def fleet_metrics(report: Fleet, now_s: float) -> str:
    period, before = report.period, report.previous
    lost = {
        cause.name: 3600 * period.lost_gpu_hours_by_cause.get(cause.name, 0) for cause in CAUSES
    }
    return "".join(
        [
            _gauge("fleet_last_run_timestamp_seconds", "When the report was made.", now_s),
            _gauge(
                "fleet_period_seconds",
                "Length of the period.",
                (period.end_ns - period.start_ns) / 1e9,
            ),
            _gauges("fleet_jobs", "Jobs in the period.", "verdict", period.verdicts),
            _gauge("fleet_broken_jobs", "Jobs that could not be read.", len(report.broken_jobs)),
            _gauge("fleet_gpu_seconds", "GPU time of the judged jobs.", 3600 * period.gpu_hours),
            _gauges("fleet_lost_gpu_seconds", "GPU time that fixes would save.", "cause", lost),
            _gauge("fleet_waste_ratio", "Lost over recorded GPU time.", period.waste_fraction),
            _gauge(
                "fleet_previous_waste_ratio",
                "The same, a period earlier.",
                before.waste_fraction if before else None,
            ),
            _gauge(
                "fleet_slow_job_ratio", "Share of jobs 10% slow or more.", period.slow_job_share
            ),
            _gauge(
                "fleet_repeat_offenders",
                "Hosts slow in several jobs.",
                report.repeat_offenders.height,
            ),
            _gauges("nodes", "Hosts in each state.", "state", report.node_states),
        ]
    )


def _gauge(name: str, meaning: str, value: float | None) -> str:
    """What is unknown is absent, since zero would read as good news."""
    return "" if value is None else f"{_header(name, meaning)}laggard_{name} {value}\n"


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> str:
    lines = (f'laggard_{name}{{{label}="{key}"}} {value}\n' for key, value in values.items())
    return _header(name, meaning) + "".join(lines)


def _header(name: str, meaning: str) -> str:
    return f"# HELP laggard_{name} {meaning}\n# TYPE laggard_{name} gauge\n"
