"""The simulator's results in a terminal."""

import math
from collections.abc import Callable, Sequence

import polars as pl

from laggard.report.text.tables import table_text
from laggard.report.text.terminal import paint, sparkline, width, wrap
from laggard.result import Result
from laggard.simulate import (
    AsyncResult,
    BarrierResult,
    HierarchicalResult,
    NtpResult,
    PipelineResult,
)
from laggard.units import counted, duration, number, percent

_LABEL_WIDTH = 24
_CURVE_WIDTH = 40
_SHOWN_STAGES = 32
_SHOWN_STEPS = 12
_PASS_GLYPHS = {"forward": "Ff", "backward": "Bb", "weight": "Ww", "optimizer": "OO"}
_CONVERGENCE = "This changes convergence, so compare the training loss as well as the speed."


def rows_of(parts: Sequence[Result], *columns: str) -> pl.DataFrame:
    """A row for each part: the given fields, or all that hold one value, and intervals' ends."""
    rows = [_flat(part) for part in parts]
    frame = pl.DataFrame(rows, infer_schema_length=None)
    return frame.select(columns) if columns else frame


def _flat(part: Result) -> dict[str, object]:
    row: dict[str, object] = {}
    for name, value in part.to_dict().items():
        if "_interval" in name:
            row[name.replace("_interval", "_low")], row[name.replace("_interval", "_high")] = value
        elif not isinstance(value, list | dict):
            row[name] = value
    return row


def barrier_text(result: BarrierResult) -> str:
    lost = f"{number(result.lost_gpu_hours_per_day)} a day, "
    facts = {
        "GPUs": f"{result.gpus:,}, of which {result.slow_gpus:,} slow",
        "Step": _with_interval(result.step_s, result.step_interval_s, _seconds)
        + f"; ideally {_seconds(result.ideal_step_s)}",
        "Efficiency": _with_interval(result.efficiency, result.efficiency_interval, percent),
        "Useful compute": percent(result.useful_compute),
        "Reported utilisation": f"{percent(result.reported_utilization)}, waiting included",
        "GPU-hours lost": f"{lost}{number(result.lost_gpu_hours_per_month)} a month",
    }
    if result.lost_cost_per_day is not None:
        facts["Money lost"] = (
            f"{result.lost_cost_per_day:,.0f} a day, {result.lost_cost_per_month:,.0f} a month"
        )
    return "\n\n".join([_facts(facts), _barrier_timeline(result), _size_curve(result)])


def _barrier_timeline(result: BarrierResult) -> str:
    room = max(width() - 22, 10)
    lines = [_title("One step", "░ load  █ compute  · wait  ▒ all-reduce")]
    for gpu in result.timeline:
        parts = (gpu.load_s, gpu.compute_s, gpu.wait_s, gpu.allreduce_s)
        bar, elapsed = "", 0.0
        for seconds, glyph in zip(parts, "░█·▒", strict=True):
            elapsed += seconds
            bar = bar.ljust(round(room * elapsed / (sum(parts) or 1)), glyph)
        lines.append(f"GPU {gpu.gpu:>8} {bar}{paint(' slow', 'bad') if gpu.slow else ''}")
    return "\n".join(lines)


def _size_curve(result: BarrierResult) -> str:
    room = max(min(_CURVE_WIDTH, width() - 36), 4)
    lines = [_title("By cluster size", "GPUs, efficiency, GPU-hours lost a day")]
    for point in result.curve:
        bar = "█" * round(room * min(point.efficiency, 1))
        here = " <" if point.gpus == result.gpus else ""
        lines.append(
            f"{point.gpus:>12,} {bar:·<{room}} {percent(point.efficiency):>6} "
            f"{number(point.lost_gpu_hours_per_day):>10}{here}"
        )
    return "\n".join(lines)


def pipeline_text(result: PipelineResult) -> str:
    facts = {
        "Step": _with_interval(result.step_s, result.step_interval_s, _seconds)
        + f"; ideally {_seconds(result.ideal_step_s)}",
        "Efficiency": percent(result.efficiency),
        "Idle": f"{percent(result.idle_fraction)}; "
        f"{percent(result.unavoidable_idle_fraction)} is unavoidable under {result.schedule}",
        "First steps": ", ".join(map(_seconds, result.by_step_s[:_SHOWN_STEPS])),
    }
    blocks = [_facts(facts), _pipeline_timeline(result), table_text(rows_of(result.stages))]
    if result.remedies:
        columns = ("adapt_warmup", "host_transfers", "step_s", "speedup", "peak_activations")
        table = table_text(rows_of(result.remedies, *columns))
        blocks.append(f"{_title('Remedies for the slow link')}\n{table}")
    return "\n\n".join(blocks)


def _pipeline_timeline(result: PipelineResult) -> str:
    room = max(width() - 12, 10)
    scale = room / max((bar.end_s for bar in result.timeline), default=1)
    cells = [["·"] * room for _ in result.stages]
    for bar in result.timeline:
        first, last = round(bar.start_s * scale), round(bar.end_s * scale)
        # The case alternates, so that neighbouring microbatches can be told apart.
        glyph = _PASS_GLYPHS[bar.kind][(bar.microbatch or 0) % 2]
        cells[bar.stage][first:last] = glyph * (last - first)
    lines = [f"stage {stage:>3} {''.join(row)}" for stage, row in enumerate(cells[:_SHOWN_STAGES])]
    if len(cells) > _SHOWN_STAGES:
        lines.append(f"and {counted(len(cells) - _SHOWN_STAGES, 'more stage')}")
    legend = "F forward  B backward  W weights  O optimizer  · idle"
    return "\n".join([_title("One step", legend), *lines])


def hierarchical_text(result: HierarchicalResult) -> str:
    levels = (f"{size:,} every {counted(period, 'step')}" for period, size in result.levels.items())
    together = (result.synchronous_step_s, result.synchronous_step_interval_s)
    facts = {
        "GPUs that average": ", ".join(levels),
        "Synchronous step": _with_interval(*together, _seconds),
        "Hierarchical step": _with_interval(result.step_s, result.step_interval_s, _seconds),
        "Speed-up": _with_interval(result.speedup, result.speedup_interval, "{:.2f}x".format),
    }
    return f"{_facts(facts)}\n\n{wrap(_CONVERGENCE)}"


def async_text(result: AsyncResult) -> str:
    pace = ("method", "k", "update_s", "update_low_s", "update_high_s", "discarded_fraction")
    error = ("method", "time_to_target_s", "final_error", "final_error_low", "final_error_high")
    room = max(min(width() - 34, 40), 4)
    stale = [
        f"{method.method:>8} {sparkline(method.staleness[: method.p99_staleness + 1], room)}  "
        f"mean {number(method.mean_staleness)}, p99 {method.p99_staleness}"
        for method in result.methods
        if method.mean_staleness
    ]
    blocks = [
        table_text(rows_of(result.methods, *pace)),
        "\n".join([_title("Staleness", "in updates, from 0"), *stale]) if stale else "",
        _error_curves(result),
        f"The target is {percent(result.target_error)} of the first loss.\n"
        + table_text(rows_of(result.methods, *error)),
    ]
    return "\n\n".join(filter(None, blocks))


def _error_curves(result: AsyncResult) -> str:
    lines = [_title("Error against time", f"log scale, over {_seconds(result.times_s[-1])}")]
    logs = [[math.log(min(max(e, 1e-12), 1)) for e in method.errors] for method in result.methods]
    stride = math.ceil(len(result.times_s) / max(width() - 19, 4))
    logs = [row[::stride] for row in logs]
    # Drawn as one line and cut up, so that all share a scale.
    joined = [value for row in logs for value in row]
    bars, points = sparkline(joined, len(joined)), len(logs[0])
    for place, method in enumerate(result.methods):
        note = "  diverged" if method.final_error > 1 else ""
        lines.append(f"{method.method:>8} {bars[place * points : (place + 1) * points]}{note}")
    return "\n".join(lines)


def ntp_text(result: NtpResult) -> str:
    summary = (
        f"On average {number(result.failed_gpus)} of {counted(result.gpus, 'GPU')} are down, in "
        f"{percent(result.broken_groups_fraction)} of the tensor-parallel groups."
    )
    table = rows_of(
        result.strategies, "strategy", "lost_fraction", "lost_gpu_hours_per_day", "boosted_gpus"
    )
    throughputs = [
        _with_interval(each.throughput, each.throughput_interval, "{:.2%}".format)
        for each in result.strategies
    ]
    table = table.insert_column(1, pl.Series("throughput", throughputs))
    return f"{wrap(summary)}\n\n{table_text(table)}"


def _seconds(seconds: float) -> str:
    return duration(seconds * 1e9)


def _with_interval(mean: float, interval: tuple[float, float], show: Callable[[float], str]) -> str:
    low, high = map(show, interval)
    return show(mean) if low == high else f"{show(mean)} ({low} to {high})"


def _facts(facts: dict[str, str]) -> str:
    return "\n".join(wrap(value, label.ljust(_LABEL_WIDTH)) for label, value in facts.items())


def _title(text: str, legend: str = "") -> str:
    line = wrap(legend, f"{text}   ", "  ") if legend else text
    return line.replace(text, paint(text, "bold"), 1)
