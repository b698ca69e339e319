"""Keeps a job's diagnosis in the lake, so that unchanged data is not analysed twice."""

import dataclasses
import logging

import msgspec
import polars as pl

from laggard.analysis.correlate import add_details
from laggard.analysis.results import DEFAULT_MIN_LOSS, Diagnosis
from laggard.errors import LakeError
from laggard.lake import StoredJob
from laggard.lake.tables import TABLES
from laggard.version import VERSION

_NOTE = "diagnosis"


def diagnosis_of(job: StoredJob, min_loss: float = DEFAULT_MIN_LOSS) -> Diagnosis:
    """The stored diagnosis if data, telemetry and settings are unchanged; else a new one."""
    stored = stored_diagnosis(job, min_loss)
    if stored is not None:
        return stored
    from laggard.analysis.diagnose import diagnose

    basis = _basis(job, min_loss)
    found = diagnose(job, min_loss)
    found = dataclasses.replace(found, findings=add_details(job, found.findings))
    _store(job, found, basis)
    return found


def stored_diagnosis(job: StoredJob, min_loss: float = DEFAULT_MIN_LOSS) -> Diagnosis | None:
    note = job.notes.get(_NOTE)
    if note is None or note["basis"] != _basis(job, min_loss):
        return None
    return msgspec.convert(note["result"], Diagnosis)


def _basis(job: StoredJob, min_loss: float) -> list[object]:
    return [VERSION, job.revision, job.lake.cluster().revision, min_loss]


def _store(job: StoredJob, found: Diagnosis, basis: list[object]) -> None:
    result = found.to_dict()
    try:
        with job.lake.write(job.id) as writer:
            if writer.previous is None or writer.previous.revision != job.revision:
                return
            writer.notes[_NOTE] = {"basis": basis, "result": result}
            writer.drop("findings")
            writer.append(
                "findings", pl.DataFrame(result["findings"], pl.Schema(TABLES["findings"].schema))
            )
    except LakeError as error:
        # Someone who may only read the lake still gets their answer.
        logging.getLogger("laggard").warning("The findings were not stored: %s", error)
