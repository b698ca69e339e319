"""A job's verdict with its charts: as one HTML file that works offline, or as text."""

from pathlib import Path

from laggard.analysis.diagnosis.results import DEFAULT_MIN_LOSS
from laggard.analysis.overview.job import job_charts, job_overview
from laggard.api.diagnose import diagnose
from laggard.api.targets import Location, Target, resolve
from laggard.lake import Lake
from laggard.report.exports.files import write_whole
from laggard.report.pages.job_page import job_page
from laggard.report.text.diagnosis import diagnosis_text
from laggard.report.text.overview import overview_text
from laggard.simulate.advice.ranking import advise
from laggard.simulate.advice.remedy import Facts


def write_report(
    target: Target,
    out: Location,
    *,
    step: int | None = None,
    min_loss: float = DEFAULT_MIN_LOSS,
    lake: Lake | Location | None = None,
) -> Path:
    """Writes a job's page, opening on the timeline of `step` if one is given."""
    job = resolve(target, lake=lake)
    diagnosis = diagnose(job, min_loss=min_loss)
    page = job_page(job_overview(job, diagnosis, step), advise(job, diagnosis, Facts(), min_loss))
    return write_whole(out, page)


def report_text(target: Target, *, lake: Lake | Location | None = None) -> str:
    """The verdict, a sparkline of step time and a small heatmap of lateness."""
    job = resolve(target, lake=lake)
    diagnosis = diagnose(job)
    charts = job_charts(job, diagnosis)
    drawn = f"\n\n{overview_text(charts.overview, charts.no_lateness)}" if charts.overview else ""
    return diagnosis_text(diagnosis) + drawn
