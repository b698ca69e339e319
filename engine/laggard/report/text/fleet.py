"""The fleet report in words, for the terminal and the page."""

import polars as pl

from laggard.operations.fleet.results import Fleet, Period
from laggard.report.text.tables import table_text
from laggard.report.text.terminal import paint, sparkline, wrap
from laggard.report.wording import FEWEST_GPU_HOURS, gpu_time
from laggard.units import counted, duration, moment, number, percent

_JOB_COLUMNS = ("job", "verdict", "lost_fraction", "lost_gpu_hours", "gpus", "cause", "hosts")


def fleet_text(report: Fleet, top: int = 10) -> str:
    period = report.period
    lines = [("Period", period_named(report)), ("Jobs", tally(period.verdicts) or "none")]
    if period.waste_fraction is not None:
        lost = lost_of_all(period)
        slow = f"{percent(period.slow_job_share)} of judged jobs ({period.slow_jobs:,})"
        lines += [
            ("Lost", f"{percent(period.waste_fraction)} of the time: {lost}"),
            ("Slow", f"{slow} took at least 10% longer because of stragglers"),
        ]
    if report.trend["waste_fraction"].count() > 1:
        lines.append(("Trend", sparkline(report.trend["waste_fraction"].to_list(), low=0)))
    lines += [("Change", change(report)), ("Nodes", tally(report.node_states))]
    lines += [("Note", note) for note in notes(report)]
    lines += [("Broken", f"{job.job}: {job.error}") for job in report.broken_jobs]
    changes = report.node_changes.reverse().select("time_ns", "host", "state", "reason")
    tables = {
        "Lost by cause": cause_rows(report),
        "Worst jobs": report.worst_jobs(top).select(_JOB_COLUMNS),
        "Repeat offenders": report.repeat_offenders.head(top),
        "Latest changes of state": to_the_second(changes.head(top), "time_ns"),
    }
    head = "\n".join(wrap(text, f"{label:<8}") for label, text in lines if text)
    blocks = (f"{paint(t, 'bold')}\n{table_text(rows)}" for t, rows in tables.items() if len(rows))
    return "\n\n".join([head, *blocks])


def lost_of_all(period: Period) -> str:
    """Both in the unit that suits the whole."""
    per_hour = 3600 if period.gpu_hours < FEWEST_GPU_HOURS else 1
    return f"{number(period.lost_gpu_hours * per_hour)} of {gpu_time(period.gpu_hours)}"


def to_the_second(rows: pl.DataFrame, column: str) -> pl.DataFrame:
    return rows.with_columns(pl.col(column) // 10**9 * 10**9)


def period_named(report: Fleet) -> str:
    start, end = (
        moment(t // 10**9 * 10**9) for t in (report.period.start_ns, report.period.end_ns)
    )
    return f"{start} to {end}"


def tally(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def cause_rows(report: Fleet) -> pl.DataFrame:
    now = report.period.lost_gpu_hours_by_cause
    before = report.previous.lost_gpu_hours_by_cause if report.previous else {}
    causes = list(now | before)
    rows = pl.DataFrame(
        {"cause": causes, "gpu_hours": [now.get(cause, 0.0) for cause in causes]}
    ).with_columns(share=pl.col("gpu_hours") / (report.period.lost_gpu_hours or 1))
    if not report.previous or not report.previous.jobs:
        return rows
    return rows.with_columns(previous_gpu_hours=pl.Series([before.get(c, 0.0) for c in causes]))


def change(report: Fleet) -> str:
    """What is different from the period before; empty if there is none."""
    now, before = report.period, report.previous
    if before is None:
        return ""
    earlier = f"the {duration(before.end_ns - before.start_ns)} before"
    if before.waste_fraction is None:
        return f"no job to compare with in {earlier}"
    text = (
        f"in {earlier}, waste was {percent(before.waste_fraction)} over "
        f"{counted(before.jobs, 'job')}, and {percent(before.slow_job_share)} of the jobs were "
        "slow"
    )
    if now.waste_fraction is None:
        return text
    return f"{100 * (now.waste_fraction - before.waste_fraction):+.1f} points of waste: {text}"


def notes(report: Fleet) -> list[str]:
    said, verdicts = [], report.period.verdicts
    if report.jobs_outside_period:
        outside = counted(report.jobs_outside_period, "job")
        said.append(f"Outside the period: {outside}. Use --since all to include every job.")
    if report.undated_jobs:
        undated = counted(report.undated_jobs, "job")
        said.append(
            "Counted from the time of ingest, because the input has no wall clock times: "
            f"{undated}."
        )
    if unjudged := verdicts["hung"] + verdicts["inconclusive"]:
        said.append(
            f"Hung or inconclusive, and so left out of the totals: {counted(unjudged, 'job')}."
        )
    if (unmeasured := report.period.unmeasured_gpu_hours) > 0.01 * report.period.gpu_hours:
        said.append(
            f"Unmeasured time, which may be either work or waiting: {gpu_time(unmeasured)}."
        )
    return said
