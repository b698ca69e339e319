"""Marks the findings that a drill planted. They are found as any other, with no help from this."""

from dataclasses import replace

import polars as pl

from laggard.analysis.diagnosis.results import Diagnosis, Finding
from laggard.lake import StoredJob
from laggard.units import counted, duration, ranks_named

# The delay is planted in compute, where a profile may see it as a stall of the host.
_NEVER_PLANTED = ("hang", "checkpoint", "gc_pause", "data_loading")
_ACTION = "This is the drill, so there is nothing to fix. Check that it names what you planted."


def with_drills_marked(job: StoredJob, diagnosis: Diagnosis) -> Diagnosis:
    if "drill_ns" not in job.info.measured:
        return diagnosis
    planted = pl.concat(
        rows.filter(pl.col("drill_ns") > 0)
        for table in ("steps", "redone_steps")
        for rows in job.read_in_pieces(table, ["rank", "step", "drill_ns"])
    )
    findings, suspects = (
        [_marked(finding, planted) for finding in found]
        for found in (diagnosis.findings, diagnosis.suspects)
    )
    warnings = list(diagnosis.coverage.warnings)
    if planted.height and not any(finding.drill for finding in findings):
        warnings.append(f"{_described(planted)} No finding shows it; try a longer delay.")
    coverage = replace(diagnosis.coverage, warnings=warnings)
    return replace(diagnosis, findings=findings, suspects=suspects, coverage=coverage)


def _marked(finding: Finding, planted: pl.DataFrame) -> Finding:
    """Any finding on the drilled rank during the drill is marked, so that no host pays for it."""
    if finding.cause in _NEVER_PLANTED or finding.first_step is None:
        return finding
    own = planted.filter(pl.col("step").is_between(finding.first_step, finding.last_step))
    if finding.ranks:
        own = own.filter(pl.col("rank").is_in(finding.ranks))
    elif finding.stage is None:
        return finding
    if own.is_empty():
        return finding
    evidence, action = [*finding.evidence, _described(own)], _ACTION
    span = (finding.last_step or 0) - finding.first_step + 1
    if 2 * own["step"].n_unique() < span or set(finding.ranks) - set(own["rank"]):
        action = "The drill explains only a part of this. Record without a drill to see the rest."
    return replace(finding, drill=True, evidence=evidence, action=action)


def _described(planted: pl.DataFrame) -> str:
    delay_ns, first, last = planted.select(
        pl.median("drill_ns"), first=pl.min("step"), last=pl.max("step")
    ).row(0)
    return (
        f"A drill delayed {ranks_named(sorted(set(planted['rank'])))} by {duration(delay_ns)} in "
        f"{counted(planted['step'].n_unique(), 'step')}, from step {first} to step {last}."
    )
