"""Generates jobs, diagnoses them from their files and marks the answers."""

import logging
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.accuracy import scoring
from benchmarks.accuracy.cache import prepared
from benchmarks.accuracy.draws import Case
from benchmarks.accuracy.scoring import Mark
from laggard.analysis.diagnosis.results import Diagnosis, Finding
from laggard.api.synth import synth
from laggard.simulate.synthetic.truth import TrueFault, Truth
from laggard.units import ranges

FAILED = "failed"


@dataclass(frozen=True)
class Trial:
    case: Case
    # The diagnosis's verdict, or FAILED.
    verdict: str
    marks: list[Mark] = field(default_factory=list)
    # The confidence of each finding that names an innocent rank or calls a sound machine slow.
    wrong_blames: list[str] = field(default_factory=list)
    invented_causes: list[str] = field(default_factory=list)
    # Whether its faults cost next to nothing, and whether one of them costs enough to be scored.
    healthy: bool = False
    sick: bool = False
    # One line each, for the list of misses.
    planted: str = ""
    found: str = ""
    seconds: float = 0.0

    @property
    def input(self) -> str:
        return "Kineto" if self.case.recording.kind == "kineto" else "step table"

    @property
    def failed(self) -> bool:
        return self.verdict == FAILED

    @property
    def errors(self) -> list[str]:
        scored = [mark for mark in self.marks if mark.scored]
        checks = {
            "failed": self.failed,
            "wrong blame": self.wrong_blames,
            "confirmed wrong blame": "confirmed" in self.wrong_blames,
            "called healthy": self.sick and self.verdict == "healthy",
            "not called healthy": self.healthy and self.verdict != "healthy",
            "culprit": not all(mark.culprit for mark in scored),
            "cause": not all(mark.named_cause for mark in scored),
            "cost": not all(mark.priced for mark in scored),
            "range": not all(mark.in_range for mark in scored),
            "invented cause": self.invented_causes,
        }
        return [name for name, wrong in checks.items() if wrong]


def run_trial(case: Case, cache: Path | None = None, **how: bool) -> Trial:
    """Diagnoses afresh, whatever the lake has stored. `how` goes to `prepared`."""
    from laggard.analysis.diagnosis.diagnose import diagnose

    began = time.process_time()
    with tempfile.TemporaryDirectory(prefix="laggard-accuracy-") as scratch:
        truth = None
        try:
            with prepared(case, cache or Path(scratch), **how) as (truth, job):
                diagnosis = diagnose(job)
        except Exception as error:
            found = describe_error(error)
            return judge(case, truth or _truth_alone(case, Path(scratch)), None, found=found)
    found = describe_diagnosis(diagnosis)
    return judge(case, truth, diagnosis, found=found, seconds=time.process_time() - began)


def judge(case: Case, truth: Truth, diagnosis: Diagnosis | None, **notes: Any) -> Trial:
    marks = [] if case.decoy else scoring.mark_faults(truth, diagnosis)
    return Trial(
        case=case,
        verdict=diagnosis.verdict if diagnosis else FAILED,
        marks=marks,
        wrong_blames=[finding.confidence for finding in scoring.wrongly_blamed(truth, diagnosis)],
        invented_causes=[] if case.decoy else scoring.invented_causes(truth, diagnosis),
        healthy=1 - truth.healthy_step_s / truth.step_s < scoring.HARMLESS_COST,
        sick=any(fault.lost_fraction >= scoring.SCORED_COST for fault in truth.faults),
        planted="; ".join(map(_describe, truth.faults)) or "nothing",
        **notes,
    )


def run_trials(
    cases: Sequence[Case], workers: int, cache: Path | None = None, **how: bool
) -> Iterator[Trial]:
    run = partial(run_trial, cache=cache, **how)
    if workers == 1:
        yield from map(run, cases)
        return
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, initializer=prepare_worker) as pool:
        yield from pool.map(run, cases)


def prepare_worker() -> None:
    """Jobs run side by side, so each keeps to one thread; and their warnings are expected."""
    os.environ["LAGGARD_THREADS"] = "1"
    logging.getLogger("laggard").setLevel(logging.ERROR)


def describe_diagnosis(diagnosis: Diagnosis) -> str:
    suspects = [f"suspects {_describe(suspect)}" for suspect in diagnosis.suspects]
    return "; ".join([diagnosis.verdict, *map(_describe, diagnosis.findings), *suspects])


def describe_error(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{error!r:.300} at {Path(place.filename).name}:{place.lineno}"


def _truth_alone(case: Case, scratch: Path) -> Truth:
    """For a job whose files were refused, as its faults still count as missed."""
    return synth(scratch / "refused", recording=case.recording, **vars(case.sized()))


def _describe(fault: TrueFault | Finding) -> str:
    parts = [
        fault.cause,
        f"ranks {ranges(fault.ranks)}" if fault.ranks else "",
        f"on {'+'.join(fault.hosts[:3])}" if fault.hosts else "",
        f"involving {ranges(fault.involved_ranks)}" if fault.involved_ranks else "",
        f"stage {fault.stage}" if fault.stage is not None else "",
        f"steps {fault.first_step}-{fault.last_step}",
        f"{fault.lost_fraction or 0:.1%}",
    ]
    if isinstance(fault, Finding):
        span = fault.lost_fraction_range
        parts += [f"({span[0]:.1%} to {span[1]:.1%})" if span else "", fault.confidence]
    return " ".join(filter(None, parts))
