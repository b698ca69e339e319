"""Generates jobs, diagnoses them from their files and marks the answers."""

import logging
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.accuracy.cases import Case, make_case
from benchmarks.accuracy.scoring import DECOY, Mark, invented_causes, mark_faults, wrongly_named
from laggard.analysis.diagnosis.results import Diagnosis, Finding
from laggard.api.synth import synth
from laggard.simulate.synthetic.truth import TrueFault
from laggard.units import ranges


@dataclass(frozen=True)
class Trial:
    case: Case
    marks: list[Mark]
    wrongly_named: list[int]
    invented_causes: list[str]
    # One line each, for the list of misses.
    planted: str
    found: str
    failed: bool
    seconds: float

    @property
    def input(self) -> str:
        return "Kineto" if self.case.recording.kind == "kineto" else "step table"

    @property
    def innocent(self) -> bool:
        return self.case.scenario in ("healthy", DECOY)

    @property
    def errors(self) -> list[str]:
        scored = [mark for mark in self.marks if mark.scored]
        checks = {
            "failed": self.failed,
            "wrong rank": self.wrongly_named,
            "culprit": not all(mark.culprit for mark in scored),
            "cause": not all(mark.named_cause for mark in scored),
            "cost": not all(mark.priced for mark in scored),
            "invented cause": self.invented_causes,
        }
        return [name for name, wrong in checks.items() if wrong]


def run_trial(seed: int, keep: Path | None = None) -> Trial:
    """`keep` is a folder in which to leave the job's files, its truth and its lake."""
    from laggard.api.diagnose import diagnose

    began, case = time.process_time(), make_case(seed)
    job, diagnosis = case.sized(), None
    with tempfile.TemporaryDirectory(prefix="laggard-accuracy-") as scratch:
        root = keep or Path(scratch)
        truth = synth(root / f"seed-{seed}", recording=case.recording, **vars(job))
        try:
            diagnosis = diagnose(truth.path, lake=root / "lake")
            found = _describe_diagnosis(diagnosis)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            found = f"{error!r:.300} at {Path(place.filename).name}:{place.lineno}"
    return Trial(
        case=case,
        marks=mark_faults(truth, diagnosis),
        wrongly_named=wrongly_named(truth, diagnosis),
        invented_causes=invented_causes(truth, diagnosis),
        planted="; ".join(map(_describe, truth.faults)) or "nothing",
        found=found,
        failed=diagnosis is None,
        seconds=time.process_time() - began,
    )


def run_trials(seeds: Sequence[int], workers: int) -> Iterator[Trial]:
    if workers == 1:
        yield from map(run_trial, seeds)
        return
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, initializer=prepare_worker) as pool:
        yield from pool.map(run_trial, seeds)


def prepare_worker() -> None:
    """Jobs run side by side, so each keeps to one thread; and their warnings are expected."""
    os.environ["LAGGARD_THREADS"] = "1"
    logging.getLogger("laggard").setLevel(logging.ERROR)


def _describe_diagnosis(diagnosis: Diagnosis) -> str:
    return "; ".join([diagnosis.verdict, *map(_describe, diagnosis.findings)])


def _describe(fault: TrueFault | Finding) -> str:
    parts = [
        fault.cause,
        f"ranks {ranges(fault.ranks)}" if fault.ranks else "",
        f"stage {fault.stage}" if fault.stage is not None else "",
        f"steps {fault.first_step}-{fault.last_step}",
        f"{fault.lost_fraction or 0:.1%}",
    ]
    return " ".join(filter(None, parts))
