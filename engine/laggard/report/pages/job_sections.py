"""The sections that a job's file and its served pages share."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from laggard.analysis.diagnosis.results import Diagnosis
from laggard.analysis.overview.job import JobCharts, JobCosts
from laggard.analysis.overview.summary import Overview
from laggard.analysis.step.timeline import StepTimeline
from laggard.report.text import advice as advice_text
from laggard.simulate.advice.ranking import Advice
from laggard.units import duration

_BARS = 10
_SMALLEST_SHARE = 0.0005
# Beyond this many ranks, only those that a click can reach keep their detail.
_RANKS_IN_FULL = 20_000


@dataclass(frozen=True)
class Section:
    """What a template needs, and what the scripts draw."""

    values: dict[str, Any]
    data: dict[str, Any]


@dataclass(frozen=True)
class _WorkBar:
    rank: int
    label: str
    # Pairs of a CSS class and a share of the longest bar.
    parts: list[tuple[str, float]]
    value: str
    culprit: bool


def charts(page: JobCharts) -> Section:
    diagnosis, seen = page.diagnosis, page.overview
    slowdown, step_s = diagnosis.slowdown, diagnosis.step_s
    data = {
        "ideal_step_s": step_s / slowdown if step_s and slowdown else None,
        "culprits": page.culprits,
        "culprit_stage": page.culprit_stage,
        "has_lateness": not page.no_lateness,
        "work_is_measured": page.work_is_measured,
        "has_percentiles": seen is not None and seen.steps >= 2 * seen.window,
        "overview": seen and _overview_data(seen),
    }
    values = {
        "charts": page,
        "diagnosis": diagnosis,
        "work_bars": _work_bars(page),
        "has_percentiles": data["has_percentiles"],
    }
    return Section(values, data)


def costs(page: JobCosts, diagnosis: Diagnosis, advice: Advice) -> Section:
    values = {
        "costs": page,
        "diagnosis": diagnosis,
        "advice": advice,
        "advice_text": advice_text,
        "goodput_bars": _goodput_bars(page),
    }
    data = {
        "whatif": page.whatif and vars(page.whatif),
        "telemetry": [_metric_data(metric) for metric in page.telemetry],
    }
    return Section(values, data)


def timeline_data(timeline: StepTimeline, page: JobCharts) -> dict[str, Any]:
    def in_ms(segments: pl.DataFrame) -> dict[str, list[Any]]:
        times = {
            f"{n}_ms": (pl.col(f"{n}_ns") / 1e6).round_sig_figs(6) for n in ("start", "duration")
        }
        return columns(segments.select("rank", "activity", **times))

    drawn = timeline.ranks.filter(pl.col("rank").is_in(timeline.segments["rank"].implode()))
    blamed = _is_blamed(page)
    return {
        "step": timeline.step,
        "facts": step_facts(timeline, page),
        "rows": drawn.sort("stage", "rank").select("rank", "stage", blamed=blamed).to_dicts(),
        "recorded": in_ms(timeline.segments),
        "ideal": None if timeline.ideal is None else in_ms(timeline.ideal),
    }


def step_facts(timeline: StepTimeline, page: JobCharts) -> str:
    ranks, shown = timeline.ranks, timeline.segments["rank"].n_unique()
    rank, late_ns = ranks.select("rank", "late_ns").row(0)
    facts = [f"It took {duration(ranks.select(pl.max('step_ns')).item())}."]
    if not page.no_lateness and (late_ns or 0) > 0:
        facts.append(f"Rank {rank} was the latest, by {duration(late_ns)}.")
    if shown < len(ranks):
        facts.append(f"{shown} of {len(ranks):,} ranks are shown.")
    if "unmeasured" in timeline.segments["activity"]:
        facts.append("Unmeasured time may be work or waiting: the input does not say.")
    if timeline.schematic and timeline.segments["activity"].n_unique() > 1:
        facts.append("Only totals were recorded, so the order of the parts is assumed.")
    elif not timeline.schematic and not timeline.one_clock and shown > 1:
        facts.append("Clocks are not aligned, so each rank is drawn from its own start.")
    return " ".join(facts)


def columns(frame: pl.DataFrame) -> dict[str, list[Any]]:
    return frame.to_dict(as_series=False)


def _is_blamed(page: JobCharts) -> pl.Expr:
    in_stage = pl.col("stage").eq_missing(page.culprit_stage) & pl.col("stage").is_not_null()
    return pl.col("rank").is_in(page.culprits) | in_stage


def _overview_data(overview: Overview) -> dict[str, Any]:
    ranks = overview.ranks
    if len(ranks) > _RANKS_IN_FULL:
        drawn = [*overview.heat_rank.ravel().tolist(), *overview.columns["rank"]]
        ranks = ranks.filter(pl.col("rank").is_in([*drawn, *overview.history_ms]))
    return {
        "steps": overview.steps,
        "points": columns(overview.points),
        "change_steps": overview.change_steps,
        "full_heat_ms": overview.full_heat_ms,
        "ranks": columns(ranks),
        "columns": columns(overview.columns),
        "rows": overview.rows.tolist(),
        "heat_ms": overview.heat_ms.tolist(),
        "heat_rank": overview.heat_rank.tolist(),
        "spikes": overview.spikes,
        "history_ms": {rank: late.tolist() for rank, late in overview.history_ms.items()},
    }


def _metric_data(metric: pl.DataFrame) -> dict[str, Any]:
    curves = metric.select(pl.col(pl.Float64), time_ms=pl.col("time_ns") // 10**6)
    return {"unit": metric["unit"][0] or "", **columns(curves)}


def _work_bars(page: JobCharts) -> list[_WorkBar]:
    """The culprits and the latest ranks, then ranks spread over the rest for comparison."""
    if page.overview is None or not page.work_is_measured or len(page.overview.ranks) < 2:
        return []
    ranks = (
        page.overview.ranks.drop_nulls(["work_ms", "step_ms"])
        .with_columns(blamed=_is_blamed(page))
        .sort("blamed", "late_ms", descending=True, nulls_last=True, maintain_order=True)
    )
    if len(ranks) > _BARS:
        half = _BARS // 2
        spread = [half + (len(ranks) - 1 - half) * i // (half - 1) for i in range(half)]
        ranks = ranks[[*range(half), *spread]]
    ranks = ranks.sort("blamed", "stage", "work_ms", descending=[True, False, True])
    longest = max([*ranks["step_ms"], *ranks["work_ms"], 1e-9])
    return [
        _WorkBar(
            rank=row["rank"],
            label=f"rank {row['rank']}"
            + ("" if row["stage"] is None else f", stage {row['stage']}"),
            parts=_bar_parts(row["work_ms"], row["step_ms"], row["unmeasured_fraction"], longest),
            value=duration(row["work_ms"] * 1e6),
            culprit=row["blamed"],
        )
        for row in ranks.iter_rows(named=True)
    ]


def _bar_parts(
    work_ms: float, step_ms: float, unmeasured: float, longest_ms: float
) -> list[tuple[str, float]]:
    parts = {
        "work": work_ms * (1 - unmeasured),
        "waiting": max(step_ms - work_ms, 0) * (1 - unmeasured),
        "unmeasured": step_ms * unmeasured,
    }
    return [(name, ms / longest_ms) for name, ms in parts.items()]


def _goodput_bars(page: JobCosts) -> list[tuple[str, float]]:
    if page.goodput is None or not page.goodput.allocated_gpu_hours:
        return []
    whole = page.goodput.allocated_gpu_hours
    shares = [(kind, hours / whole) for kind, hours in page.goodput.gpu_hours.items()]
    visible = [(kind, share) for kind, share in shares if share >= _SMALLEST_SHARE]
    return sorted(visible, key=lambda pair: (pair[0] != "productive", -pair[1]))
