"""Finds slow ranks and a slow job in the latest 40 steps, looking again every 10.

A rank is flagged when its extra work costs enough, stands out from the noise of steps, and stands
out from how much healthy ranks differ. The job is flagged when its median step has grown over its
own history. Each clears at half the level that set it, so that a borderline job does not flap.
"""

import math
from collections.abc import Iterator

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from laggard.operations.watch.alerts import Condition
from laggard.operations.watch.steps import BLOCK_STEPS
from laggard.units import duration, ranks_named

Floats = NDArray[np.float64]

_WINDOW_BLOCKS = 4
_WINDOW_STEPS = _WINDOW_BLOCKS * BLOCK_STEPS
_HISTORY_STEPS, _LEAST_HISTORY_STEPS = 1000, 20
# As shares of the slowdown that must be caught. A rank's work is only part of the step.
_RANK_LEVEL, _JOB_LEVEL = 0.5, 0.6
# One step counts as at most this share of a step late, so a few spikes flag nobody.
_CLIP = 0.2
_MAD_TO_SIGMA, _MEDIAN_ERROR = 1.4826, 1.2533
# What is kept of each rank in each block, as shares of the step.
_MEASURES = ("late", "late_unclipped", "late_loading", "late_collecting", "slack")


class Block(msgspec.Struct, array_like=True):
    first_step: int
    # float64 [measure, rank].
    measures: bytes
    variance: float
    step_ns: list[float]
    tokens: list[float]


class Trend(msgspec.Struct):
    ranks: list[int] = []
    stages: list[int] = []
    world_size: int | None = None
    window: list[Block] = []
    history_ns: list[float] = []
    history_tokens: list[float] = []
    stragglers: list[int] = []
    # For how many blocks in a row the job has looked slow.
    slow_blocks: int = 0
    # The time from one row of a rank to the next: usual, and the longest after the warm-up.
    usual_gap_ns: float = 0.0
    longest_gap_ns: float = 0.0
    condition: Condition = Condition("healthy", "")


def follow(trend: Trend, rows: pl.DataFrame, slowdown: float) -> Iterator[Condition]:
    """Takes in whole blocks of steps, and yields each change of state or of culprits."""
    steps = _by_step(rows)
    _note_layout(trend, rows)
    _note_gaps(trend, steps)
    measures, variances = _by_block(trend, rows, steps)
    numbers, times, tokens = (
        steps[name].to_numpy().reshape(-1, BLOCK_STEPS) for name in ("step", "time", "tokens")
    )
    for index, block in enumerate(measures):
        trend.window.append(
            Block(
                int(numbers[index, 0]),
                block.tobytes(),
                float(variances[index]),
                times[index].tolist(),
                tokens[index].tolist(),
            )
        )
        if len(trend.window) > _WINDOW_BLOCKS:
            _remember(trend, trend.window.pop(0))
        if len(trend.window) == _WINDOW_BLOCKS and _judge(trend, int(numbers[index, -1]), slowdown):
            yield trend.condition


def _own_time(name: str) -> pl.Expr:
    return (pl.col(name) - pl.col("checkpoint_ns").fill_null(0)).clip(lower_bound=1)


def _by_step(rows: pl.DataFrame) -> pl.DataFrame:
    steps = rows.group_by("step").agg(
        time=_own_time("step_ns").median(),
        longest=pl.col("step_ns").max(),
        tokens=pl.col("tokens").mean().fill_null(0.0),
    )
    return steps.sort("step").with_columns(block=pl.int_range(pl.len()) // BLOCK_STEPS)


def _note_layout(trend: Trend, rows: pl.DataFrame) -> None:
    stages = dict(zip(trend.ranks, trend.stages, strict=True))
    stages.update(rows.group_by("rank").agg(pl.col("stage").max().fill_null(0)).rows())
    world_size = rows.sort("step")["world_size"][-1] if rows["world_size"].count() else None
    if world_size and world_size != trend.world_size:
        # Another number of ranks has another pace.
        trend.world_size, trend.slow_blocks = world_size, 0
        trend.window, trend.history_ns, trend.history_tokens = [], [], []
    if len(stages) > len(trend.ranks):
        trend.window = []
    trend.ranks = sorted(stages)
    trend.stages = [stages[rank] for rank in trend.ranks]


def _note_gaps(trend: Trend, steps: pl.DataFrame) -> None:
    # A table may hold only every n-th step.
    stride = float(np.median(np.diff(steps["step"].to_numpy())))
    trend.usual_gap_ns = float(np.median(steps["time"].to_numpy()[-BLOCK_STEPS:])) * stride
    settled = steps["longest"].to_numpy()[0 if trend.window else BLOCK_STEPS :]
    trend.longest_gap_ns = max(trend.longest_gap_ns, float(settled.max(initial=0)))


def _by_block(trend: Trend, rows: pl.DataFrame, steps: pl.DataFrame) -> tuple[Floats, Floats]:
    """[block, measure, rank], and each block's variance of a rank's lateness in one step."""

    def of_peers(value: pl.Expr) -> pl.Expr:
        return value.quantile(0.5, "lower").over("step", "stage")

    def beyond_peers(value: pl.Expr) -> pl.Expr:
        return (value - of_peers(value)) / pl.col("time")

    work = _own_time("work_ns")
    rows = rows.join(steps.select("step", "time", "block"), on="step").with_columns(
        late_unclipped=beyond_peers(work),
        late_loading=beyond_peers(pl.col("dataload_ns").fill_null(0)),
        late_collecting=beyond_peers(pl.col("gc_ns").fill_null(0)),
        stage_work=of_peers(work),
    )
    stage_work = pl.col("stage_work")
    rows = rows.with_columns(
        late=pl.col("late_unclipped").clip(-_CLIP, _CLIP),
        # A light pipeline stage can lose this much before it delays anyone.
        slack=(stage_work.max().over("step") - stage_work) / pl.col("time"),
    )
    cells = rows.group_by("block", "rank").agg(
        pl.col(_MEASURES).mean(), variance=pl.col("late").var()
    )
    measures = np.full((len(steps) // BLOCK_STEPS, len(_MEASURES), len(trend.ranks)), np.nan)
    columns = np.searchsorted(trend.ranks, cells["rank"].to_numpy())
    measures[cells["block"].to_numpy(), :, columns] = cells.select(_MEASURES).to_numpy()
    noise = cells.group_by("block").agg(pl.col("variance").mean().fill_null(0.0)).sort("block")
    return measures, noise["variance"].to_numpy()


def _remember(trend: Trend, block: Block) -> None:
    if not (trend.stragglers or trend.slow_blocks):
        trend.history_ns = (trend.history_ns + block.step_ns)[-_HISTORY_STEPS:]
        trend.history_tokens = (trend.history_tokens + block.tokens)[-_HISTORY_STEPS:]


def _judge(trend: Trend, step: int, slowdown: float) -> bool:
    """Brings the trend's condition up to date, and says whether it has changed."""
    window = np.stack([np.frombuffer(block.measures) for block in trend.window])
    window = window.reshape(_WINDOW_BLOCKS, len(_MEASURES), -1)
    before, flagged = trend.stragglers, _stragglers(trend, window, slowdown * _RANK_LEVEL)
    trend.stragglers = [trend.ranks[index] for index in np.flatnonzero(flagged)]
    ratio, usual_ns, is_slow = _pace(trend, slowdown * _JOB_LEVEL)
    # Waiting a block lets a straggler be found first, so that one fault gives one alert.
    trend.slow_blocks = trend.slow_blocks + 1 if is_slow and not trend.stragglers else 0
    state = "straggling" if trend.stragglers else "slow" if trend.slow_blocks > 1 else "healthy"
    if (state, trend.stragglers) == (trend.condition.state, before):
        return False
    if trend.stragglers:
        trend.condition = _straggling(trend, window[:, :, flagged], step)
    elif state == "slow":
        message = (
            f"steps take {duration(ratio * usual_ns)}, up from {duration(usual_ns)}, "
            "and no rank stands out; profile a few steps"
        )
        trend.condition = Condition("slow", message, step, slowdown=ratio)
    elif is_slow:
        # The straggler has gone and the job is still slow: the next block will tell.
        return False
    else:
        trend.condition = Condition("healthy", "no rank is late and the pace is normal", step)
    return True


def _stragglers(trend: Trend, window: Floats, level: float) -> NDArray[np.bool_]:
    late, slack = window[:, 0].mean(axis=0), window[:, -1].mean(axis=0)
    seen, stages = ~np.isnan(late), np.array(trend.stages)
    was = np.isin(trend.ranks, trend.stragglers) if trend.stragglers else np.zeros_like(seen)
    if seen.sum() < 2:
        return np.zeros(len(seen), dtype=bool)
    for stage in set(stages[seen].tolist()):
        peers = seen & (stages == stage)
        late[peers] -= _low_median(late[peers])
    # The greatest of n normal values is about this many deviations up.
    extreme = math.sqrt(2 * math.log(seen.sum()))
    error = math.sqrt(
        sum(block.variance for block in trend.window) / _WINDOW_BLOCKS / _WINDOW_STEPS
    )
    spread = _MAD_TO_SIGMA * _low_median(np.abs(late[seen])) if seen.sum() >= 8 else 0.0
    bar = min(max(level, (extreme + 3) * error, (extreme + 1.5) * spread), 0.9 * _CLIP)
    cost = np.where(late > 0.9 * _CLIP, np.maximum(late, window[:, 1].mean(axis=0)), late) - slack
    new = (late >= bar) & (cost >= min(level, bar)) & ~was
    if new.any():
        # Ranks that fell behind together, as those of one host do, go in one alert.
        new = (late >= 0.75 * bar) & (cost >= 0.75 * min(level, bar))
    flagged: NDArray[np.bool_] = new | (was & (late >= min(level, bar) / 2))
    return flagged


def _low_median(values: Floats) -> float:
    """Of two ranks, or two equal halves, this is the faster."""
    middle = (len(values) - 1) // 2
    return float(np.partition(values, middle)[middle])


def _pace(trend: Trend, level: float) -> tuple[float, float, bool]:
    """The window's median step over the usual one, the usual one, and whether that is slow."""
    if len(trend.history_ns) < _LEAST_HISTORY_STEPS:
        return 1.0, 0.0, False
    recent = np.array([block.step_ns for block in trend.window]).ravel()
    history = np.array(trend.history_ns)
    usual = _low_median(history)
    ratio = _low_median(recent) / usual
    level = level / 2 if trend.condition.state == "slow" else level
    if ratio < 1 + level:
        return ratio, usual, False
    # A larger batch may take longer.
    tokens = float(np.median([block.tokens for block in trend.window]))
    growth = max(1.0, tokens / (float(np.median(trend.history_tokens)) or math.inf))
    noise = _MAD_TO_SIGMA * _low_median(np.abs(history / usual - 1))
    error = _MEDIAN_ERROR * noise * math.sqrt(1 / _WINDOW_STEPS + 1 / len(history))
    needed = level if trend.condition.state == "slow" else max(level, 3.5 * error)
    return ratio, usual, ratio / growth >= 1 + needed


def _straggling(trend: Trend, window: Floats, step: int) -> Condition:
    worst = window[:, :, window[:, 1].mean(axis=0).argmax()]
    onset = int((worst[:, 0] >= worst[:, 0].max() / 3).argmax())
    # The block in which it began is partly healthy.
    _, late, loading, collecting, _ = worst[min(onset + 1, _WINDOW_BLOCKS - 1) :].mean(0).tolist()
    where = {"loading data": loading, "garbage collection": collecting}
    part = next((f", mostly in {name}" for name, share in where.items() if share > late / 2), "")
    message = (
        f"{ranks_named(trend.stragglers)} late by {late:.0%} of a step{part}, "
        f"since about step {trend.window[onset].first_step}"
    )
    return Condition(
        "straggling", message, step, trend.stragglers, slowdown=1 / max(1 - late, 0.01)
    )
