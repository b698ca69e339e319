"""One step as the terminal shows it."""

import polars as pl

from laggard.analysis.step.story import StepStory
from laggard.report.text.tables import table_text
from laggard.report.text.terminal import paint, wrap
from laggard.units import counted, duration, moment, ranges

_ROWS = 8
_READINGS = 16
_HEAVY_STAGE = 1.1


def step_text(story: StepStory) -> str:
    blocks = [
        _headline(story),
        _section("Critical path", _longest_links(story.critical_path), _ROWS * 2),
        _section("Who waited for whom", _waits(story.waits), _ROWS),
        _section("Ranks, by how much longer they worked than their peers", story.ranks, _ROWS),
        _section("Telemetry", story.telemetry, _READINGS),
        _section("Events", story.events, _READINGS),
        "\n".join(wrap(warning, "Note  ") for warning in story.warnings),
    ]
    return "\n\n".join(block for block in blocks if block)


def _headline(story: StepStory) -> str:
    text = f"Step {story.step} of {story.job} took {duration(story.step_ns)}"
    if story.normal_step_ns:
        ratio = story.step_ns / story.normal_step_ns
        text += (
            f", {ratio:.2f}x normal (step {story.normal_step}: {duration(story.normal_step_ns)})"
        )
    lines = [f"{text}." if story.start_ns is None else f"{text}, from {moment(story.start_ns)}."]
    lines += _heavy_stage(story.ranks)
    if story.slowest_rank is not None:
        host, excess = story.ranks.select("host", "excess_ns").row(0)
        where = f" on {host}" if host else ""
        lines.append(
            f"Rank {story.slowest_rank}{where} worked {duration(excess)} longer than its peers."
        )
    return "\n".join(wrap(line) for line in lines)


def _heavy_stage(ranks: pl.DataFrame) -> list[str]:
    """Ranks are compared within their stage, which hides a stage that is slow as a whole."""
    stages = ranks.drop_nulls(["stage", "work_ns"]).group_by("stage")
    work = stages.agg(pl.col("work_ns").quantile(0.5, "lower")).sort("work_ns", "stage")
    if work.height < 2:
        return []
    (stage, most), others = work.row(-1), work["work_ns"][(work.height - 2) // 2]
    if most <= _HEAVY_STAGE * others:
        return []
    return [f"Stage {stage} worked {duration(most)}, against {duration(others)} in other stages."]


def _longest_links(path: pl.DataFrame) -> pl.DataFrame:
    """A path of many short links reads better as totals."""
    if path.height <= _ROWS * 2:
        return path.rename({"start_ns": "from_ns"})
    totals = path.group_by("rank", "activity").agg(
        stretches=pl.len(), first_from_ns=pl.min("start_ns"), duration_ns=pl.sum("duration_ns")
    )
    return totals.sort("duration_ns", "rank", "activity", descending=[True, False, False])


def _waits(waits: pl.DataFrame) -> pl.DataFrame:
    spelled = pl.Series([ranges(ranks, 3) for ranks in waits["waiting_ranks"]], dtype=pl.String)
    return waits.with_columns(waiting_ranks=spelled)


def _section(title: str, rows: pl.DataFrame, limit: int) -> str:
    if rows.is_empty():
        return ""
    shown = rows.head(limit)
    shown = shown.select(column for column in shown if column.null_count() < shown.height)
    lines = [paint(title, "bold"), table_text(shown)]
    if rows.height > limit:
        lines.append(paint(f"{counted(rows.height - limit, 'more row')} in --format json", "dim"))
    return "\n".join(lines)
