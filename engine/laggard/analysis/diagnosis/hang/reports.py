"""Joins what RAS reports and py-spy dumps show of a hang with the job's other evidence."""

from dataclasses import replace

import polars as pl

from laggard.analysis.diagnosis.hang.ras import hang_in_ras
from laggard.analysis.diagnosis.hang.stack_dumps import hang_in_dumps
from laggard.analysis.diagnosis.results import Finding
from laggard.lake import StoredJob
from laggard.lake.run import OWN_RANK_NUMBERS

_TOOLS = (
    ("ras_reports", "RAS reports", hang_in_ras),
    ("stack_dumps", "py-spy dumps", hang_in_dumps),
)
# A step's end and a file's date are on different clocks.
_CLOCK_SKEW_NS = 5 * 10**9


def with_reports(job: StoredJob, finding: Finding | None) -> tuple[Finding | None, list[str]]:
    """`finding` is the hang that other evidence shows. Also returns warnings."""
    warnings = []
    stepped_ns = job.info.end_ns if job.info.steps else None
    for table, name, examine in _TOOLS:
        if not job.files(table) or (rows := job.read(table)).is_empty():
            continue
        if stepped_ns and rows.select(pl.max("saved_ns")).item() + _CLOCK_SKEW_NS < stepped_ns:
            warnings.append(f"The job has finished steps since the {name} were saved.")
            continue
        found, doubts = examine(job, rows)
        is_numbered = table == "stack_dumps" and _has_own_numbers(job)
        if finding is None:
            finding = found
            warnings += doubts
        elif found and not is_numbered:
            finding = _joined(finding, found)
    return finding, warnings


def _has_own_numbers(job: StoredJob) -> bool:
    recording = job.recording("report")
    return bool(recording and recording.notes.get(OWN_RANK_NUMBERS))


def _joined(first: Finding, second: Finding) -> Finding:
    """The first keeps its culprits, if it has any. Two that agree confirm each other."""
    evidence = [*first.evidence, *second.evidence]
    if not (first.ranks or first.hosts):
        hang = replace(second, first_step=first.first_step, last_step=first.last_step)
        return replace(hang, evidence=evidence) if second.ranks else first
    if first.ranks != second.ranks:
        return replace(first, evidence=evidence) if second.ranks else first
    surer = second if second.frames and not first.frames else first
    hosts = first.hosts or second.hosts
    return replace(surer, evidence=evidence, hosts=hosts, confidence="confirmed")
