"""Gathers everything that a job's page shows."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import polars as pl

from laggard.analysis.correlate import culprit_telemetry
from laggard.analysis.diagnosis.results import Diagnosis
from laggard.analysis.goodput import Goodput, goodput
from laggard.analysis.overview.summary import Overview, Zoom, overview
from laggard.analysis.replay.whatif import whatif
from laggard.analysis.series.bubbles import idle_time
from laggard.analysis.step.lateness import doubted_columns, work_is_measured
from laggard.analysis.step.timeline import RANKS_SHOWN, StepTimeline, step_timelines
from laggard.analysis.views import at_step, attempts_of, in_detail, measuring, profiles
from laggard.errors import InputError, UsageError
from laggard.lake import StoredJob

_MOST_TIMELINES = 24
_SPANS_FOR_TIMELINES = 2**21
_METRICS_SHOWN = 6

T = TypeVar("T")


@dataclass(frozen=True)
class WorkerGrid:
    """[stage][replica]: the slowdown that the worker there causes, and its rank."""

    stages: list[int]
    replicas: list[int]
    slowdown: list[list[float | None]]
    rank: list[list[int | None]]


@dataclass(frozen=True)
class JobCharts:
    """What one pass over a job's steps gives."""

    diagnosis: Diagnosis
    overview: Overview | None
    work_is_measured: bool

    @property
    def culprits(self) -> list[int]:
        return culprits(self.diagnosis)

    @property
    def culprit_stage(self) -> int | None:
        return culprit_stage(self.diagnosis)

    @property
    def no_lateness(self) -> str | None:
        """Why lateness cannot be drawn, if it cannot: a pale map would read as an all-clear."""
        if self.diagnosis.coverage.ranks_seen < 2:
            return "One rank was recorded, so there are no peers to compare it with."
        if self.work_is_measured or self.culprits:
            return None
        return (
            "The input does not tell a rank's own time from its waiting, and a late rank's step "
            "is as long as its peers'. Record wait or compute time to see who is late."
        )


@dataclass(frozen=True)
class JobCosts:
    """What takes a replay, the events or telemetry, and so is slower to have."""

    whatif: WorkerGrid | None
    bubbles: pl.DataFrame | None
    # A frame per metric, as `culprit_telemetry` gives them.
    telemetry: list[pl.DataFrame]
    goodput: Goodput | None


@dataclass(frozen=True)
class JobOverview:
    job: StoredJob
    charts: JobCharts
    costs: JobCosts
    # The first is the one to show at once.
    timelines: list[StepTimeline]


def job_overview(job: StoredJob, diagnosis: Diagnosis, step: int | None = None) -> JobOverview:
    """`step` is the step whose timeline comes first; else one that shows the costliest finding."""
    charts = job_charts(job, diagnosis)
    steps = telling_steps(charts.overview, diagnosis) if charts.overview else []
    steps = list(dict.fromkeys([*profiled_step(job, diagnosis), *steps]))
    if step is not None:
        if at_step(job, step).read("steps", ["step"], steps=(step, step)).is_empty():
            raise UsageError(f"job {job.id} has no step {step}")
        steps = list(dict.fromkeys([step, *steps]))
    timelines = timelines_of(job, diagnosis, steps[: _timelines_affordable(job)], replay=True)
    return JobOverview(job, charts, job_costs(job, diagnosis), timelines)


def job_charts(job: StoredJob, diagnosis: Diagnosis, zoom: Zoom | None = None) -> JobCharts:
    measured = measuring(job, "work_ns")
    seen = overview(
        measured,
        featured=culprits(diagnosis),
        # Where a whole stage is at fault, only a comparison across stages shows it.
        within_stage=culprit_stage(diagnosis) is None,
        doubted=doubted_columns(measured, diagnosis),
        zoom=zoom,
    )
    return JobCharts(diagnosis, seen, sees_own_time(job, diagnosis))


def timelines_of(
    job: StoredJob,
    diagnosis: Diagnosis,
    steps: Sequence[int],
    chosen_rank: int | None = None,
    *,
    replay: bool,
) -> list[StepTimeline]:
    """They show the culprits, and as much of each step as the diagnosis believed."""
    return step_timelines(
        job,
        steps,
        [*([] if chosen_rank is None else [chosen_rank]), *culprits(diagnosis)],
        within_stage=culprit_stage(diagnosis) is None,
        doubted=doubted_columns(job, diagnosis),
        replay=replay and is_priced(diagnosis) and sees_own_time(job, diagnosis),
    )


def sees_own_time(job: StoredJob, diagnosis: Diagnosis) -> bool:
    job = measuring(job, "work_ns")
    return work_is_measured(job, doubted_columns(job, diagnosis))


def job_costs(job: StoredJob, diagnosis: Diagnosis) -> JobCosts:
    named = next((finding for finding in diagnosis.findings if finding.ranks), None)
    telemetry = culprit_telemetry(job, named).partition_by("metric") if named else []
    has_steps = bool(job.info.steps and job.files("steps"))
    replay = _if_possible(lambda: whatif(job)) if has_steps and is_priced(diagnosis) else None
    return JobCosts(
        whatif=_worker_grid(job, replay.by_rank) if replay else None,
        bubbles=_pipeline_bubbles(job),
        telemetry=telemetry[:_METRICS_SHOWN],
        goodput=_if_possible(lambda: goodput(job, diagnosis)) if has_steps else None,
    )


def is_priced(diagnosis: Diagnosis) -> bool:
    """Input that cannot support a verdict cannot support prices either."""
    return diagnosis.verdict in ("healthy", "straggling")


def culprit_stage(diagnosis: Diagnosis) -> int | None:
    """The stage at fault, if the costliest finding blames one and no rank."""
    top = next(iter(diagnosis.findings), None)
    return top.stage if top and not top.ranks else None


def culprits(diagnosis: Diagnosis) -> list[int]:
    return list(dict.fromkeys(rank for finding in diagnosis.findings for rank in finding.ranks))


def telling_steps(seen: Overview, diagnosis: Diagnosis) -> list[int]:
    """Steps worth a timeline: one that shows the costliest finding, spikes, then the slowest."""
    points = seen.points.drop_nulls("step_ms").sort("step_ms", descending=True)
    top = next(iter(diagnosis.findings), None)
    during = points
    if top and top.first_step is not None and top.last_step is not None:
        during = points.filter(pl.col("step").is_between(top.first_step, top.last_step))
    # A lasting fault is best seen in an ordinary step, and a passing one at its worst.
    position = len(during) // 2 if top is None or top.pattern == "persistent" else 0
    spikes = seen.columns[seen.spikes].sort("late_ms", descending=True)["step"]
    steps = [*during["step"].slice(position, 1), *spikes.head(8), points["step"][-1]]
    return list(dict.fromkeys([*steps, *points["step"]]))


def profiled_step(job: StoredJob, diagnosis: Diagnosis) -> list[int]:
    """Beside a longer history, the profiled step that best shows the costliest finding, if any."""
    top = next(iter(diagnosis.findings), None)
    views = profiles(attempts_of(job, top)[0] if top else job) if len(job.recordings) > 1 else []
    if not views or (seen := overview(views[-1])) is None:
        return []
    step = telling_steps(seen, diagnosis)[0]
    if top is None or top.first_step is None or top.last_step is None:
        return [step]
    return [step] if top.first_step <= step <= top.last_step else []


def _if_possible(analysis: Callable[[], T]) -> T | None:
    """A page leaves out the section that its input cannot fill, and says why."""
    try:
        return analysis()
    except InputError as error:
        logging.getLogger("laggard").warning("the page lacks a section: %s", error)
        return None


def _timelines_affordable(job: StoredJob) -> int:
    job = in_detail(job)
    spans = sum(file.rows for file in job.files("events"))
    each = spans * min(RANKS_SHOWN / max(job.info.ranks_seen, 1), 1) / max(job.info.steps, 1)
    return min(max(int(_SPANS_FOR_TIMELINES / max(each, 1)), 1), _MOST_TIMELINES)


def _pipeline_bubbles(job: StoredJob) -> pl.DataFrame | None:
    job = in_detail(job)
    if job.info.layout.get("pipeline", 1) < 2 or not job.files("events") or not job.files("steps"):
        return None
    return idle_time(job, ["stage"], device="cpu")


def _worker_grid(job: StoredJob, slowdowns: dict[int, float]) -> WorkerGrid | None:
    costs = pl.DataFrame(
        {"rank": list(slowdowns), "slowdown": list(slowdowns.values())},
        {"rank": pl.Int32, "slowdown": pl.Float64},
    )
    costs = costs.with_columns(pl.col("slowdown").round(3))
    ranks = job.read("ranks", ["rank", "stage", "replica"]).join(costs, on="rank")
    if ranks.is_empty():
        return None
    ranks = ranks.with_columns(pl.col("stage").fill_null(0))
    if ranks["replica"].has_nulls():
        ranks = ranks.with_columns(replica=pl.col("rank").rank("dense").over("stage") - 1)
    # The ranks of a tensor-parallel group share a cell, which shows the costliest.
    ordered = ranks.sort("slowdown", nulls_last=False).select(
        "stage", "replica", "slowdown", "rank"
    )
    cells = {(stage, replica): rest for stage, replica, *rest in ordered.iter_rows()}
    stages, replicas = (ranks[name].unique().sort().to_list() for name in ("stage", "replica"))
    slowdown, rank = (
        [[cells.get((s, r), (None, None))[field] for r in replicas] for s in stages]
        for field in (0, 1)
    )
    return WorkerGrid(stages, replicas, slowdown, rank)
