"""Rates over many trials, as Markdown tables and a list of misses."""

import math
import statistics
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


def rates(trials: Sequence[Trial]) -> dict[str, Rate]:
    """The first four are shares of the scored faults, and the rest shares of jobs."""
    marks = _scored(trials)
    return {
        "right culprit": Rate.of(mark.culprit for mark in marks),
        "right cause": Rate.of(mark.named_cause for mark in marks),
        "cost within a tenth": Rate.of(mark.priced for mark in marks),
        "cost in range": Rate.of(mark.in_range for mark in marks),
        "wrong blame": Rate.of(trial.wrong_blames for trial in trials),
        "confirmed wrong blame": Rate.of("confirmed" in trial.wrong_blames for trial in trials),
        "sick called healthy": Rate.of(t.verdict == "healthy" for t in trials if t.sick),
        "healthy called healthy": Rate.of(t.verdict == "healthy" for t in trials if t.healthy),
        "inconclusive": Rate.of(trial.verdict == "inconclusive" for trial in trials),
        "cause invented": Rate.of(trial.invented_causes for trial in trials),
    }


def median_range_width(trials: Sequence[Trial]) -> float | None:
    """As a share of the true cost."""
    widths = [mark.range_width for mark in _scored(trials) if mark.range_width is not None]
    return statistics.median(widths) if widths else None


def tables(trials: Sequence[Trial]) -> str:
    failed = sum(trial.failed for trial in trials)
    return "\n\n".join(
        [
            f"{len(trials):,} jobs, of which {failed} could not be analysed. "
            f"Faults that cost {SCORED_COST:.0%} or more are scored.",
            _table("scenario", _grouped(trials, lambda trial: trial.case.scenario)),
            _table("layout", _grouped(trials, lambda trial: trial.case.layout)),
            _table("ranks", _grouped(trials, lambda trial: trial.case.job.ranks)),
            _table("input", _grouped(trials, lambda trial: trial.input) | {"all": trials}),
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
        f"{case.name} [{', '.join(trial.errors) or 'right'}] {case.scenario}, {trial.input}, "
        f"{case.layout}, {job.ranks} ranks, {job.steps} steps; {' '.join(settings)}\n"
        f"  planted: {trial.planted}\n  found:   {trial.found}"
    )


def _unusual(settings: Any) -> list[str]:
    values = ((field, getattr(settings, field.name)) for field in fields(settings))
    return [f"{f.name}={value}" for f, value in values if f.default not in (value, MISSING)]


def _scored(trials: Sequence[Trial]) -> list[Mark]:
    return [mark for trial in trials for mark in trial.marks if mark.scored]


def _grouped(trials: Sequence[Trial], key: Callable[[Trial], Any]) -> dict[str, Sequence[Trial]]:
    return {
        str(value): [trial for trial in trials if key(trial) == value]
        for value in sorted({key(trial) for trial in trials})
    }


def _table(title: str, rows: dict[str, Sequence[Trial]]) -> str:
    columns = [*rates([]), "median range width"]
    lines = [[title, *columns], ["---", *["---:"] * len(columns)]]
    for name, trials in rows.items():
        width = median_range_width(trials)
        cells = [*map(str, rates(trials).values()), "-" if width is None else f"{width:.0%}"]
        lines.append([name, *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
