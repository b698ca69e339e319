"""Brings every job's diagnosis and host measurements up to date, analysing only what is new."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import msgspec
from polars.exceptions import PanicException

from laggard.analysis.correlate.telemetry_marks import TelemetryMarks
from laggard.analysis.diagnosis.results import DEFAULT_MIN_LOSS
from laggard.analysis.diagnosis.stored import (
    Assessment,
    assess,
    is_current,
    store_assessment,
    stored_assessment,
)
from laggard.errors import LaggardError
from laggard.lake import Lake, StoredJob, layout, manifest
from laggard.operations.fleet.results import BrokenJob
from laggard.operations.nodes.job_evidence import JobEvidence, SlowPeriod, Stretch
from laggard.units import listed


@dataclass(frozen=True)
class Survey:
    diagnosed: list[JobEvidence]
    broken: list[BrokenJob]
    # Jobs on which this run had work to do.
    analysed: int


@dataclass(frozen=True)
class _Machines:
    """The note kept beside a diagnosis."""

    basis: str
    hosts: list[str]
    untested_hosts: list[str]
    periods: list[SlowPeriod]
    stretches: list[Stretch]

    def job_evidence(self, job: StoredJob, found: Assessment) -> JobEvidence:
        return JobEvidence(
            job, found.result, self.hosts, self.untested_hosts, self.periods, self.stretches
        )


@dataclass(frozen=True)
class _Task:
    """All that a worker needs. It only reads the lake; the caller stores what it returns."""

    lake: str
    job: str
    min_loss: float
    telemetry: dict[str, str]
    logs: dict[str, str]


_Outcome = tuple[Assessment, _Machines] | BrokenJob


def survey(lake: Lake, scheduler: str | None = None, only: list[StoredJob] | None = None) -> Survey:
    jobs, marks = lake.stored_jobs() if only is None else only, TelemetryMarks(lake.cluster())
    diagnosed, broken, stale = [], list(_unreadable(lake, jobs) if only is None else ()), []
    for job in jobs:
        stored, logs = stored_assessment(job), marks.logs_of(job)
        # Once a job's detail has expired, any diagnosis from before is better than a new one.
        min_loss = stored.min_loss if stored and job.expired else DEFAULT_MIN_LOSS
        machines = _stored_machines(job)
        if (
            stored
            and machines
            and machines.basis == _basis(stored, logs)
            and is_current(job, stored, min_loss, marks)
        ):
            diagnosed.append(machines.job_evidence(job, stored))
        else:
            stale.append((job, _Task(lake.location, job.id, min_loss, marks.near(job), logs)))
    current = len(diagnosed)
    outcomes = _outcomes([task for _, task in stale], scheduler)
    for (job, _), outcome in zip(stale, outcomes, strict=True):
        if isinstance(outcome, BrokenJob):
            broken.append(outcome)
            continue
        found, machines = outcome
        store_assessment(job, found, hosts=msgspec.to_builtins(machines))
        diagnosed.append(machines.job_evidence(job, found))
    diagnosed.sort(key=lambda seen: seen.job.id)
    if only is None:
        _warn_of_copies(diagnosed)
    return Survey(diagnosed, sorted(broken, key=lambda b: b.job), len(diagnosed) - current)


def _warn_of_copies(diagnosed: list[JobEvidence]) -> None:
    """One run under two names would double its cost, and make its slow host a repeat offender."""
    names = defaultdict(list)
    for seen in diagnosed:
        if files := frozenset(source.digest for source in seen.job.sources):
            names[files, frozenset(seen.hosts)].append(seen.job.id)
    if copies := [" = ".join(same[:3]) for same in names.values() if len(same) > 1]:
        logging.getLogger("laggard").warning(
            "some jobs were made from the same files, so one run counts more than once (%s); "
            "remove the extra names with laggard lake remove",
            listed(copies, limit=3),
        )


def _outcomes(tasks: list[_Task], scheduler: str | None) -> Iterator[_Outcome]:
    from laggard.ingestion.dask_mapper import dask_mapper

    with nullcontext(map) if scheduler is None else dask_mapper(scheduler) as mapper:
        yield from mapper(_analyse, tasks)


def _analyse(task: _Task) -> _Outcome:
    lake = Lake(task.lake)
    if not lake.exists():
        raise LaggardError(
            f"a worker cannot see the lake at {task.lake}; put it on a shared file system or on S3"
        )
    try:
        job = lake.job(task.job)
        found = assess(job, task.min_loss, task.telemetry)
        machines = _stored_machines(job)
        if machines is None or machines.basis != _basis(found, task.logs):
            machines = _measure_machines(job, found, task.logs)
    except LaggardError as error:
        return BrokenJob(task.job, str(error))
    except (Exception, PanicException) as error:
        # Even a bug that one job's data sets off must not cost the report on all the others.
        return BrokenJob(task.job, f"{type(error).__name__}: {error}")
    return found, machines


def _basis(found: Assessment, logs: dict[str, str]) -> str:
    causes = [finding.cause for finding in found.result.findings]
    return f"{found.version} {found.revision} {found.min_loss} {logs.get('placements')} {causes}"


def _stored_machines(job: StoredJob) -> _Machines | None:
    try:
        return msgspec.convert(job.notes.get("hosts"), _Machines)
    except msgspec.ValidationError:
        return None


def _measure_machines(job: StoredJob, found: Assessment, logs: dict[str, str]) -> _Machines:
    from laggard.operations.fleet.stretches import stretches_of
    from laggard.operations.nodes.slow_periods import hosts_of, slow_periods

    hosts, untested = hosts_of(job)
    periods = slow_periods(job, found.result)
    return _Machines(_basis(found, logs), hosts, untested, periods, stretches_of(job, found.result))


def _unreadable(lake: Lake, jobs: list[StoredJob]) -> Iterator[BrokenJob]:
    """Jobs whose manifest is damaged, which the lake leaves out of its listing."""
    readable = {job.id for job in jobs}
    for job in map(layout.job_of, manifest.scopes(lake.store)):
        if job is not None and job not in readable:
            try:
                lake.has_job(job)
            except manifest.DamagedError as error:
                yield BrokenJob(job, str(error))
