"""Keeps a job's diagnosis in the lake, so that unchanged data is not analysed twice.

The diagnosis depends on the job alone. What telemetry adds to it is redone separately, and only
when telemetry has arrived that could be about the job.
"""

import dataclasses
import hashlib
import logging
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from laggard.analysis.correlate.telemetry_marks import TelemetryMarks
from laggard.analysis.diagnosis.results import DEFAULT_MIN_LOSS, Diagnosis, Finding
from laggard.errors import LakeError
from laggard.lake import StoredJob
from laggard.lake.tables import TABLES
from laggard.result import Result
from laggard.version import VERSION

_NOTE = "diagnosis"
# The packages whose code decides what is stored: a job's diagnosis, and what it shows of hosts.
_DECIDING = ("analysis", "kernels", "lake", "timeline", "operations/fleet", "operations/nodes")


@cache
def code_version() -> str:
    """A digest of that code. A version number would stay the same through most changes to it."""
    root, digest = Path(__file__).parents[2], hashlib.sha256()
    for path in sorted(path for name in _DECIDING for path in (root / name).rglob("*.py")):
        digest.update(path.read_bytes())
    return f"{VERSION}+{digest.hexdigest()[:16]}"


@dataclass(frozen=True)
class Assessment(Result):
    """A diagnosis, and what it was made from."""

    version: str
    revision: str
    min_loss: float
    result: Diagnosis
    # The marks of the telemetry that was looked at.
    telemetry: dict[str, str]
    # The diagnosis before telemetry, if that changed it.
    plain: Diagnosis | None = None
    # Older lakes hold only the findings of that diagnosis.
    plain_findings: list[Finding] | None = None

    @property
    def before_telemetry(self) -> Diagnosis:
        if self.plain_findings is not None:
            return dataclasses.replace(self.result, findings=self.plain_findings)
        return self.plain or self.result


def diagnosis_of(job: StoredJob, min_loss: float = DEFAULT_MIN_LOSS) -> Diagnosis:
    """The stored diagnosis, brought up to date."""
    marks, stored = TelemetryMarks(job.lake.cluster()), stored_assessment(job)
    if stored and is_current(job, stored, min_loss, marks):
        return stored.result
    found = assess(job, min_loss, marks.near(job))
    # What was concluded from detail that has since expired could never be had again.
    if not (job.expired and stored and stored.min_loss != min_loss):
        store_assessment(job, found)
    return found.result


def stored_assessment(job: StoredJob) -> Assessment | None:
    """The one made from the job's present data, if this version would not make a better one."""
    try:
        stored = msgspec.convert(job.notes.get(_NOTE), Assessment)
    except msgspec.ValidationError:
        return None
    usable = stored.revision == job.revision and (stored.version == code_version() or job.expired)
    return stored if usable else None


def is_current(job: StoredJob, stored: Assessment, min_loss: float, marks: TelemetryMarks) -> bool:
    # Marks that have gone stand for expired telemetry, whose details are worth keeping.
    return stored.min_loss == min_loss and marks.near(job).items() <= stored.telemetry.items()


def assess(job: StoredJob, min_loss: float, telemetry: dict[str, str]) -> Assessment:
    """Reuses the stored diagnosis where it can, and writes nothing."""
    from laggard.analysis.correlate import with_telemetry
    from laggard.analysis.diagnosis.diagnose import diagnose

    stored = stored_assessment(job)
    if stored and stored.min_loss == min_loss:
        version, plain = stored.version, stored.before_telemetry
    else:
        version, plain = code_version(), diagnose(job, min_loss)
    found = with_telemetry(job, plain)
    changed = None if found == plain else plain
    return Assessment(version, job.revision, min_loss, found, telemetry, changed)


def store_assessment(job: StoredJob, found: Assessment, **notes: Any) -> None:
    """Stores it, and other `notes`, in one commit; unless the job has changed meanwhile."""
    if job.is_partial:
        return
    note = found.to_dict()
    findings = pl.DataFrame(note["result"]["findings"], pl.Schema(TABLES["findings"].schema))
    try:
        with job.lake.write(job.id) as writer:
            if writer.previous is None or writer.previous.revision != found.revision:
                return
            writer.notes.update({_NOTE: note, **notes})
            writer.drop("findings")
            writer.append("findings", findings)
    except LakeError as error:
        # Someone who may only read the lake still gets their answer.
        logging.getLogger("laggard").warning("The findings were not stored: %s", error)
