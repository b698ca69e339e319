"""Replays and comparisons, for the terminal."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from laggard.analysis.compare import Comparison
from laggard.analysis.replay.whatif import WhatIf
from laggard.report.text.tables import table_text
from laggard.report.text.terminal import wrap
from laggard.units import duration, percent, ranks_named

_WORST_SHOWN = 8
_VERDICTS = {
    "faster": "is faster than",
    "slower": "is slower than",
    "no_clear_change": "is within noise of",
    "inconclusive": "cannot be compared with",
}


def whatif_rows(result: WhatIf) -> pl.DataFrame:
    """A row for the job, and one for each stage, replica, rank and type of operation."""
    parts: dict[str, Mapping[Any, float]] = {
        "job": {result.job: result.slowdown},
        "stage": result.by_stage,
        "replica": result.by_replica,
        "rank": result.by_rank,
        "type": result.by_type,
    }
    rows = [(by, str(key), value) for by, found in parts.items() for key, value in found.items()]
    return pl.DataFrame(rows, ["by", "id", "slowdown"], orient="row")


def whatif_text(result: WhatIf) -> str:
    ideal, replayed = _seconds(result.ideal_step_s), _seconds(result.replayed_step_s)
    lost = (
        f"{percent(result.lost_fraction)} of the time is lost to the findings of `laggard diagnose`"
    )
    lines = {"Lost": lost} if result.lost_fraction else {}
    lines |= {
        "Slowdown": f"{result.slowdown:.3f}x: a step takes {replayed}, and would take {ideal} with "
        "the work spread evenly",
        "Replay": f"the replayed step is {percent(result.replay_error)} off the recorded "
        f"{_seconds(result.recorded_step_s)}",
    }
    if result.fixed_step_s is not None:
        saves = f"{_seconds(result.fixed_step_s)} a step, saving {percent(result.fixed_gain)}"
        if result.fixed_gain_range:
            saves += " ({} to {})".format(*map(percent, result.fixed_gain_range))
        lines["Fixed"] = f"{saves}, with {', '.join(result.fixes)}"
    if result.worst_workers_gain is not None:
        gain = percent(min(result.worst_workers_gain, 1))
        lines["Workers"] = (
            f"making {ranks_named(result.worst_workers)} ideal removes {gain} of the slowdown"
        )
    if result.last_stage_gain is not None:
        gain = percent(min(result.last_stage_gain, 1))
        lines["Stages"] = f"making the last stage ideal removes {gain} of the slowdown"
    rows = whatif_rows(result).filter(pl.len().over("by") > 1).sort("slowdown", descending=True)
    worst = rows.group_by("by", maintain_order=True).head(_WORST_SHOWN)
    table = table_text(worst)
    heading = wrap(
        "The slowdown that each part would cause alone, if all else were ideal (worst first):"
    )
    return "\n".join([*_labelled(lines), "", heading, table, *_warnings(result.warnings)])


def comparison_text(result: Comparison) -> str:
    change = f"{result.change:+.1%}"
    if result.change_low is not None and result.change_high is not None:
        change += f" (95% interval {result.change_low:+.1%} to {result.change_high:+.1%})"
    lines = {
        "Verdict": f"{result.after} {_VERDICTS[result.verdict]} {result.before}",
        "Step": f"{_seconds(result.before_step_s)} to {_seconds(result.after_step_s)}: {change}",
    }
    table = table_text(pl.DataFrame([shift.to_dict() for shift in result.moved]))
    heading = wrap("Where the time moved, as the mean of all ranks:")
    moved = [heading, table, *_operator_changes(result)]
    return "\n".join([*_labelled(lines), "", *moved, *_warnings(result.warnings)])


def _operator_changes(result: Comparison) -> list[str]:
    if not result.operators:
        return []
    rows = [
        {
            "operator": change.name,
            "before_s": change.before_s,
            "after_s": change.after_s,
            "change_s": change.change_s,
            "calls": f"{change.before_calls:,.0f} to {change.after_calls:,.0f}",
            "most_on_rank": change.rank,
            "change_there_s": change.rank_change_s,
        }
        for change in result.operators
    ]
    return ["", wrap("Operators whose time in a step changed:"), table_text(pl.DataFrame(rows))]


def _seconds(value: float) -> str:
    return duration(value * 1e9)


def _labelled(lines: dict[str, str]) -> list[str]:
    return [wrap(text, f"{label:<10}") for label, text in lines.items()]


def _warnings(warnings: list[str]) -> list[str]:
    return [wrap(warning, "Warning   ") for warning in warnings]
