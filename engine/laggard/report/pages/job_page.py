"""The page of one job."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from laggard.analysis.overview.job import JobOverview
from laggard.analysis.overview.summary import Overview
from laggard.analysis.step.timeline import StepTimeline
from laggard.report.pages.page import render_page
from laggard.report.text import advice as advice_text
from laggard.simulate.advice.ranking import Advice
from laggard.units import duration

_SCRIPTS = ("timeline.js", "job_figures.js", "job.js")
_FINDINGS_SHOWN = 20
_BARS = 10
_SMALLEST_SHARE = 0.0005
# Beyond this many ranks, only those that a click can reach keep their detail.
_RANKS_IN_FULL = 20_000


@dataclass(frozen=True)
class _WorkBar:
    rank: int
    label: str
    # Shares of the longest bar.
    work: float
    rest: float
    value: str
    culprit: bool


def job_page(page: JobOverview, advice: Advice) -> bytes:
    data = {
        "steps": page.diagnosis.steps,
        "ideal_step_s": page.ideal_step_s,
        "ranks_seen": page.diagnosis.coverage.ranks_seen,
        "culprits": page.culprits,
        "culprit_stage": page.culprit_stage,
        "overview": page.overview and _overview_data(page.overview),
        "timelines": [_timeline_data(timeline) for timeline in page.timelines],
        "whatif": page.whatif and vars(page.whatif),
        "telemetry": [_metric_data(metric) for metric in page.telemetry],
    }
    return render_page(
        "job.html",
        _SCRIPTS,
        data,
        page=page,
        advice=advice,
        advice_text=advice_text,
        findings_shown=_FINDINGS_SHOWN,
        work_bars=_work_bars(page),
        goodput_bars=_goodput_bars(page),
    )


def _columns(frame: pl.DataFrame) -> dict[str, list[Any]]:
    return frame.to_dict(as_series=False)


def _overview_data(overview: Overview) -> dict[str, Any]:
    ranks = overview.ranks
    if len(ranks) > _RANKS_IN_FULL:
        drawn = [*overview.heat_rank.ravel().tolist(), *overview.columns["rank"]]
        ranks = ranks.filter(pl.col("rank").is_in([*drawn, *overview.history_ms]))
    return {
        "points": _columns(overview.points),
        "change_steps": overview.change_steps,
        "full_heat_ms": overview.full_heat_ms,
        "ranks": _columns(ranks),
        "columns": _columns(overview.columns),
        "rows": overview.rows.tolist(),
        "heat_ms": overview.heat_ms.tolist(),
        "heat_rank": overview.heat_rank.tolist(),
        "spikes": overview.spikes,
        "history_ms": {rank: late.tolist() for rank, late in overview.history_ms.items()},
    }


def _timeline_data(timeline: StepTimeline) -> dict[str, Any]:
    def in_ms(segments: pl.DataFrame) -> dict[str, list[Any]]:
        times = {
            f"{n}_ms": (pl.col(f"{n}_ns") / 1e6).round_sig_figs(4) for n in ("start", "duration")
        }
        return _columns(segments.select("rank", "activity", **times))

    return {
        "step": timeline.step,
        "one_clock": timeline.one_clock,
        "schematic": timeline.schematic,
        "recorded": in_ms(timeline.segments),
        "ideal": None if timeline.ideal is None else in_ms(timeline.ideal),
    }


def _metric_data(metric: pl.DataFrame) -> dict[str, Any]:
    curves = metric.select(pl.col(pl.Float64), time_ms=pl.col("time_ns") // 10**6)
    return {"unit": metric["unit"][0] or "", **_columns(curves)}


def _waiting_is_known(overview: Overview) -> bool:
    """Step times alone would show every rank as busy throughout."""
    return bool((overview.ranks["work_ms"] < overview.ranks["step_ms"]).any())


def _work_bars(page: JobOverview) -> list[_WorkBar]:
    """The culprits and the latest ranks, then ranks spread over the rest for comparison."""
    if page.overview is None or not _waiting_is_known(page.overview):
        return []
    blamed = pl.col("rank").is_in(page.culprits) | (
        pl.col("stage").eq_missing(page.culprit_stage) & pl.col("stage").is_not_null()
    )
    ranks = (
        page.overview.ranks.drop_nulls(["work_ms", "step_ms"])
        .with_columns(blamed=blamed)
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
            work=row["work_ms"] / longest,
            rest=max(row["step_ms"] - row["work_ms"], 0) / longest,
            value=duration(row["work_ms"] * 1e6),
            culprit=row["blamed"],
        )
        for row in ranks.iter_rows(named=True)
    ]


def _goodput_bars(page: JobOverview) -> list[tuple[str, float]]:
    if page.goodput is None or not page.goodput.allocated_gpu_hours:
        return []
    if page.overview is None or not _waiting_is_known(page.overview):
        return []
    whole = page.goodput.allocated_gpu_hours
    shares = [(kind, hours / whole) for kind, hours in page.goodput.gpu_hours.items()]
    visible = [(kind, share) for kind, share in shares if share >= _SMALLEST_SHARE]
    return sorted(visible, key=lambda pair: (pair[0] != "productive", -pair[1]))
