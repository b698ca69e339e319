"""The page of one job, as one file."""

import shlex

from laggard.analysis.expired import expiry_note
from laggard.analysis.overview.attempts import attempt_history
from laggard.analysis.overview.job import JobOverview
from laggard.lake import Lake, StoredJob
from laggard.report.pages import job_sections
from laggard.report.pages.page import render_page
from laggard.simulate.advice.ranking import Advice

_SCRIPTS = ("timeline.js", "heat_map.js", "job_figures.js", "job.js")


def job_page(page: JobOverview, advice: Advice) -> bytes:
    charts = job_sections.charts(page.charts)
    costs = job_sections.costs(page.costs, page.charts.diagnosis, advice)
    attempts = attempt_history(page.job)
    data = {
        "charts": charts.data | {"restarted": len(attempts) > 1},
        "costs": costs.data,
        "timelines": [job_sections.timeline_data(t, page.charts) for t in page.timelines],
        "report_arguments": _report_arguments(page.job),
    }
    return render_page(
        "job.html",
        _SCRIPTS,
        data,
        **(charts.values | costs.values),
        job=page.job,
        attempts=attempts,
        expiry_note=expiry_note(page.job),
    )


def _report_arguments(job: StoredJob) -> str:
    """What ends a `laggard report` command about this job."""
    lake = [] if job.lake.location == Lake().location else ["--lake", job.lake.location]
    return shlex.join([*lake, *(["--"] if job.id.startswith("-") else []), job.id])
