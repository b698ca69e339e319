"""Adds up a survey of the lake into the fleet report."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

import polars as pl

from laggard.operations.fleet.costs import Span
from laggard.operations.fleet.results import Fleet
from laggard.operations.fleet.survey import Survey
from laggard.operations.nodes.collector import collector_paused
from laggard.operations.nodes.health import Health, frame_of
from laggard.operations.nodes.job_evidence import JobEvidence
from laggard.operations.nodes.states import STATES

_TREND_POINTS = 14
_TEXT, _NUMBER, _COUNT = pl.String(), pl.Float64(), pl.Int64()
_HOURS = {"gpu_hours": _NUMBER, "lost_gpu_hours": _NUMBER, "waste_fraction": _NUMBER}
_JOB_COLUMNS = {
    "job": _TEXT,
    "verdict": _TEXT,
    "gpus": _COUNT,
    "slowdown": _NUMBER,
    **_HOURS,
    "cause": _TEXT,
    "hosts": pl.List(_TEXT),
    "end_ns": _COUNT,
    "lost_fraction": _NUMBER,
    "unmeasured_fraction": _NUMBER,
}
_OFFENDER_COLUMNS = {
    "host": _TEXT,
    "state": _TEXT,
    "slow_jobs": _COUNT,
    "lost_gpu_hours": _NUMBER,
    "causes": pl.List(_TEXT),
}


@collector_paused()
def summarise(survey: Survey, health: Health, since_ns: int | None, until_ns: int) -> Fleet:
    diagnosed = survey.diagnosed
    earliest = min((seen.start_ns for seen in diagnosed), default=until_ns)
    span = Span(min(earliest, until_ns) - 1 if since_ns is None else since_ns, until_ns)
    before = Span(2 * span.start_ns - span.end_ns, span.start_ns)
    jobs, nodes = span.jobs(diagnosed), health.rows()
    states = Counter(nodes["state"])
    return Fleet(
        period=span.totals(jobs),
        previous=None if since_ns is None else before.totals(diagnosed),
        trend=_trend(span if since_ns is not None else _busy_part(span, jobs), jobs),
        jobs=_job_rows(span, jobs),
        repeat_offenders=_repeat_offenders(span, health),
        node_states={state: states[state] for state in STATES},
        unhealthy_nodes=nodes.filter(pl.col("state") != "healthy"),
        node_changes=health.history().filter(pl.col("time_ns") > span.start_ns),
        broken_jobs=survey.broken,
        jobs_outside_period=len(diagnosed) - len(jobs),
        undated_jobs=sum(not seen.job.info.has_wall_clock for seen in jobs),
        jobs_analysed=survey.analysed,
    )


def _busy_part(span: Span, jobs: Sequence[JobEvidence]) -> Span:
    last = max((seen.end_ns for seen in jobs), default=span.end_ns)
    return Span(span.start_ns, min(last, span.end_ns))


def _trend(span: Span, jobs: Sequence[JobEvidence]) -> pl.DataFrame:
    length = span.end_ns - span.start_ns
    edges = {span.start_ns + length * i // _TREND_POINTS for i in range(_TREND_POINTS + 1)}
    schema = {"start_ns": _COUNT, "end_ns": _COUNT, **_HOURS}
    periods = [Span(*pair).totals(jobs) for pair in pairwise(sorted(edges))]
    return pl.DataFrame({name: [getattr(p, name) for p in periods] for name in schema}, schema)


def _job_rows(span: Span, jobs: Sequence[JobEvidence]) -> pl.DataFrame:
    rows = []
    for seen in jobs:
        top = max(seen.diagnosis.findings, key=lambda f: span.lost_to(seen, f), default=None)
        used, lost = span.gpu_hours(seen), span.lost(seen)
        rows.append(
            (
                seen.job.id,
                seen.diagnosis.verdict,
                seen.job.info.world_size,
                span.slowdown(seen) if seen.judged else None,
                used,
                lost if seen.judged else None,
                min(lost / used, 1.0) if seen.judged and used else None,
                top and top.cause,
                top.hosts if top else [],
                seen.end_ns,
                span.lost_fraction(seen),
                seen.diagnosis.coverage.unmeasured_fraction,
            )
        )
    return frame_of(rows, _JOB_COLUMNS).sort(
        pl.col("verdict") == "hung",
        "lost_gpu_hours",
        "job",
        descending=[True, True, False],
        nulls_last=True,
    )


def _repeat_offenders(span: Span, health: Health) -> pl.DataFrame:
    by_host = defaultdict(list)
    for blame in health.blames:
        seen = blame.job_evidence
        if blame.on == "host" and span.share_of(seen.start_ns, blame.end_ns):
            by_host[blame.host].append(blame)
    rows = [
        (
            host,
            health.nodes[host].state,
            len({blame.job_evidence.job.id for blame in own}),
            sum(
                span.lost_to(b.job_evidence, b.finding) * b.job_evidence.share_of_cost(b.period)
                for b in own
            ),
            sorted({blame.finding.detail or blame.finding.cause for blame in own}),
        )
        for host, own in by_host.items()
    ]
    offenders = frame_of(rows, _OFFENDER_COLUMNS).filter(pl.col("slow_jobs") > 1)
    return offenders.sort("lost_gpu_hours", "host", descending=[True, False])
