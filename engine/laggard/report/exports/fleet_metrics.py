"""The fleet report as Prometheus metrics.

Labels come only from fixed lists, never from job or host names, so the number of series is fixed.
"""

from laggard.analysis.diagnosis import causes
from laggard.operations.fleet.results import Fleet
from laggard.report.exports.prometheus import gauge, gauges


def fleet_metrics(report: Fleet, now_s: float) -> str:
    period, before = report.period, report.previous
    by_cause = period.lost_gpu_hours_by_cause
    lost = {cause.name: 3600 * by_cause.get(cause.name, 0) for cause in causes.CAUSES}
    return "".join(
        [
            gauge("fleet_last_run_timestamp_seconds", "When the report was made.", now_s),
            gauge(
                "fleet_period_seconds",
                "Length of the period.",
                (period.end_ns - period.start_ns) / 1e9,
            ),
            gauges("fleet_jobs", "Jobs in the period.", "verdict", period.verdicts),
            gauge("fleet_broken_jobs", "Jobs that could not be read.", len(report.broken_jobs)),
            gauge("fleet_gpu_seconds", "GPU time of the judged jobs.", 3600 * period.gpu_hours),
            gauges("fleet_lost_gpu_seconds", "GPU time that fixes would save.", "cause", lost),
            gauge(
                "fleet_unmeasured_gpu_seconds",
                "GPU time that may be work or waiting, in jobs of any verdict.",
                3600 * period.unmeasured_gpu_hours,
            ),
            gauge("fleet_waste_ratio", "Lost over recorded GPU time.", period.waste_fraction),
            gauge(
                "fleet_previous_waste_ratio",
                "The same, a period earlier.",
                before.waste_fraction if before else None,
            ),
            gauge("fleet_slow_job_ratio", "Share of jobs 10% slow or more.", period.slow_job_share),
            gauge(
                "fleet_repeat_offenders",
                "Hosts slow in several jobs.",
                report.repeat_offenders.height,
            ),
            gauges("nodes", "Hosts in each state.", "state", report.node_states),
        ]
    )
