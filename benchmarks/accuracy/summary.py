"""Rates over many trials, as Markdown tables and a list of misses."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any

from benchmarks.accuracy.scoring import SCORED_COST, Mark
from benchmarks.accuracy.trials import Trial


@dataclass(frozen=True)
class Rate:
    hits: int
    total: int

    @classmethod
    def of(cls, outcomes: Iterable[object]) -> "Rate":
        results = [bool(outcome) for outcome in outcomes]
        return cls(sum(results), len(results))

    @property
    def percent(self) -> float:
        return 100 * self.hits / self.total if self.total else math.nan

    def __str__(self) -> str:
        return f"{self.percent:.1f}% ({self.hits}/{self.total})" if self.total else "-"


def rates(trials: Sequence[Trial], cause: str | None = None) -> dict[str, Rate]:
    marks: list[Mark] = [
        mark
        for trial in trials
        for mark in trial.marks
        if mark.scored and cause in (None, mark.cause)
    ]
    return {
        "right culprit": Rate.of(mark.culprit for mark in marks),
        "right cause": Rate.of(mark.named_cause for mark in marks),
        "cost within a tenth": Rate.of(mark.priced for mark in marks),
        "healthy jobs with a rank named": Rate.of(t.wrongly_named for t in trials if t.innocent),
        "jobs with a cause invented": Rate.of(trial.invented_causes for trial in trials),
    }


def tables(trials: Sequence[Trial]) -> str:
    causes = sorted({mark.cause for trial in trials for mark in trial.marks})
    by_cause = {
        cause: rates([t for t in trials if any(mark.cause == cause for mark in t.marks)], cause)
        for cause in causes
    }
    by_cause["healthy or decoy"] = rates([trial for trial in trials if trial.innocent])
    failed = sum(trial.failed for trial in trials)
    return "\n\n".join(
        [
            f"{len(trials):,} jobs, of which {failed} could not be analysed. "
            f"Faults that cost {SCORED_COST:.0%} or more are scored.",
            _table("input", {"all": rates(trials)} | _grouped(trials, lambda t: t.input)),
            _table("cause", by_cause),
            _table("layout", _grouped(trials, lambda trial: trial.case.layout)),
            _table("ranks", _grouped(trials, lambda trial: trial.case.job.ranks)),
        ]
    )


def describe_miss(trial: Trial) -> str:
    case, job = trial.case, trial.case.job
    settings = [*_unusual(job.layout), *_unusual(case.recording)]
    settings += ["run_ahead"] * job.run_ahead
    settings += ["unmarked"] * any(not fault.marked for fault in job.faults)
    settings += [f"slow {fault.dimension} group" for fault in job.faults if fault.dimension]
    settings += ["slow first step"] * (job.noise.slow_first_step > 0)
    settings += [f"overlap_slowdown={job.noise.overlap_slowdown:.2f}"]
    return (
        f"seed {case.seed} [{', '.join(trial.errors) or 'right'}] {trial.input}, {case.layout}, "
        f"{job.ranks} ranks, {job.steps} steps; {' '.join(settings)}\n"
        f"  planted: {trial.planted}\n  found:   {trial.found}"
    )


def _unusual(settings: Any) -> list[str]:
    values = ((field, getattr(settings, field.name)) for field in fields(settings))
    return [f"{f.name}={value}" for f, value in values if f.default not in (value, MISSING)]


def _grouped(trials: Sequence[Trial], key: Callable[[Trial], Any]) -> dict[str, dict[str, Rate]]:
    return {
        str(value): rates([trial for trial in trials if key(trial) == value])
        for value in sorted({key(trial) for trial in trials})
    }


def _table(title: str, rows: dict[str, dict[str, Rate]]) -> str:
    columns = list(rates([]))
    lines = [[title, *columns], ["---", *["---:"] * len(columns)]]
    lines += [[name, *map(str, row.values())] for name, row in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
