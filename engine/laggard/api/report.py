"""A job as one HTML file that works offline."""

from pathlib import Path

from laggard.analysis.overview_job import job_overview
from laggard.analysis.results import Diagnosis
from laggard.api.diagnose import diagnose
from laggard.api.targets import Location, Target, resolve
from laggard.lake import Lake
from laggard.report.files import write_whole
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
    return write_whole(out, job_page(job_overview(job, diagnosis or diagnose(job), step), []))
