"""A job's verdict with its charts: as one HTML file that works offline, or as text."""

from pathlib import Path

from laggard.analysis.overview_job import job_overview, overview_for
from laggard.analysis.results import Diagnosis
from laggard.api.diagnose import diagnose
from laggard.api.targets import Location, Target, resolve
from laggard.lake import Lake
from laggard.report.diagnosis_text import diagnosis_text
from laggard.report.files import write_whole
from laggard.report.overview_text import overview_text
from laggard.report.pages.job_page import job_page


def write_report(
    target: Target,
    out: Location,
    *,
    step: int | None = None,
    diagnosis: Diagnosis | None = None,
    lake: Lake | Location | None = None,
) -> Path:
    """Writes a job's page, opening on the timeline of `step` if one is given.

    The job is diagnosed with the default settings, unless `diagnosis` is passed.
    """
    job = resolve(target, lake=lake)
    return write_whole(out, job_page(job_overview(job, diagnosis or diagnose(job), step)))


def report_text(target: Target, *, lake: Lake | Location | None = None) -> str:
    """The verdict, a sparkline of step time and a small heatmap of lateness."""
    job = resolve(target, lake=lake)
    diagnosis = diagnose(job)
    seen = overview_for(job, diagnosis)
    return diagnosis_text(diagnosis) + (f"\n\n{overview_text(seen)}" if seen else "")
