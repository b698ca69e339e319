"""Faults planted in real gloo jobs: is the verdict right, and is the predicted gain real?

Four processes run each job, so use an idle machine. The real gain comes from a rerun without the
fault, and has run-to-run noise of its own.
"""

from collections.abc import Iterator
from typing import Any

from benchmarks.gloo_jobs.jobs import STANDARD, Job
from benchmarks.harness import Figure, Setting, benchmark
from laggard.analysis.diagnosis.results import Diagnosis
from laggard.api.diagnose import diagnose

_QUICK = {"ddp-healthy": Job(steps=6), "ddp-slow-operators": Job(fault="slow_operators", steps=6)}


def _right_culprit(diagnosis: Diagnosis, truth: dict[str, Any]) -> bool:
    """A fault that visits every rank in turn, or lies in a stage, must name no rank."""
    named = sorted({rank for finding in diagnosis.findings for rank in finding.ranks})
    if not diagnosis.findings or named != truth["ranks"]:
        return False
    return truth["stage"] in (None, diagnosis.findings[0].stage)


@benchmark
def planted_faults(setting: Setting) -> Iterator[Figure]:
    from benchmarks.gloo_jobs.record import record

    step_s: dict[Job, float] = {}
    healthy, culprits, causes, errors = [], [], [], []
    # The set lists healthy jobs first.
    for name, job in setting.size(STANDARD, quick=_QUICK).items():
        truth = record(job, setting.scratch / name)
        diagnosis = diagnose(setting.scratch / name, lake=setting.scratch / "lake")
        step_s[job] = truth["step_s"]
        if truth["cause"] is None:
            healthy.append(diagnosis.verdict == "healthy")
            continue
        cause = diagnosis.findings[0].cause if diagnosis.findings else diagnosis.verdict
        culprits.append(_right_culprit(diagnosis, truth))
        causes.append(cause == truth["cause"])
        real = 100 * (1 - step_s[job.repaired()] / step_s[job])
        predicted = 100 * sum(finding.lost_fraction or 0 for finding in diagnosis.findings)
        errors.append(abs(predicted - real))
        verdict = cause + ("" if culprits[-1] else ", wrong culprit")
        yield Figure(f"{name} ({verdict}): the rerun gained {real:.1f}%; predicted", predicted, "%")
    for title, rights in (
        ("healthy jobs called healthy", healthy),
        ("right culprit", culprits),
        ("right cause", causes),
    ):
        yield Figure(f"{title}, of {len(rights)}", sum(rights), at_least=len(rights))
    yield Figure("mean error of the predicted gain", sum(errors) / len(errors), "points")
