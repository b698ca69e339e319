"""Finds slow ranks and a slow job in the latest 40 steps, looking again every 10.

Ranks are found late as the diagnosis finds them, and flagged once that has lasted. The job is
flagged when its median step has grown over its own history. Each clears at half the level that set
it, so that a borderline job does not flap.
"""

import logging
import math
from collections.abc import Iterator

import msgspec
import numpy as np
import polars as pl

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.excess.lasting import LateRanks, Search, find_late_ranks
from laggard.analysis.diagnosis.excess.statistics import Peers, wander
from laggard.analysis.replay.profile import column_medians, mean, median, robust_sigma
from laggard.operations.watch.alerts import Condition
from laggard.operations.watch.blocks import NAMED_PARTS, Block, Window, checked_blocks
from laggard.operations.watch.episodes import Episode, ranks_take_turns, remember, steps_to_last
from laggard.operations.watch.steps import BLOCK_STEPS
from laggard.timeline.columns import Floats, Integers, split_rows
from laggard.units import duration, ranks_named

_WINDOW_BLOCKS = 4
_WINDOW_STEPS = _WINDOW_BLOCKS * BLOCK_STEPS
_HISTORY_STEPS, _LEAST_HISTORY_STEPS = 1000, 20
# As shares of the slowdown that must be caught. A rank's work is only part of the step.
_RANK_LEVEL, _JOB_LEVEL = 0.5, 0.6
_log = logging.getLogger("laggard")


class Trend(msgspec.Struct):
    ranks: list[int] = []
    stages: list[int] = []
    world_size: int | None = None
    # Older saved states have blocks of another form under "window". Those are passed over.
    window: list[Block] = msgspec.field(default_factory=list, name="blocks")
    judged_steps: int = 0
    history_ns: list[float] = []
    history_tokens: list[float] = []
    episodes: list[Episode] = []
    stragglers: list[int] = []
    # For how many blocks in a row the job has looked slow.
    slow_blocks: int = 0
    # The time from one row of a rank to the next: usual, and the longest after the warm-up.
    usual_gap_ns: float = 0.0
    longest_gap_ns: float = 0.0
    warned: list[str] = []
    condition: Condition = Condition("healthy", "")


def follow(trend: Trend, rows: pl.DataFrame, slowdown: float) -> Iterator[Condition]:
    """Takes in whole blocks of steps, and yields each change of state or of culprits."""
    _note_layout(trend, rows)
    blocks, warnings = checked_blocks(rows, trend.ranks, trend.stages)
    _note_gaps(trend, rows, blocks[-1])
    for warning in warnings:
        if warning not in trend.warned:
            trend.warned.append(warning)
            _log.warning("%s", warning)
    for block in blocks:
        trend.window.append(block)
        trend.judged_steps += BLOCK_STEPS
        if len(trend.window) > _WINDOW_BLOCKS:
            _add_to_history(trend, trend.window.pop(0))
        if len(trend.window) == _WINDOW_BLOCKS and _judge(trend, Window.of(trend.window), slowdown):
            yield trend.condition


def _note_layout(trend: Trend, rows: pl.DataFrame) -> None:
    stages = dict(zip(trend.ranks, trend.stages, strict=True))
    stages.update(rows.group_by("rank").agg(pl.col("stage").max().fill_null(0)).rows())
    world_size = rows.sort("step")["world_size"][-1] if rows["world_size"].count() else None
    if world_size and world_size != trend.world_size:
        # With a different number of ranks, the earlier step times no longer apply.
        trend.world_size, trend.slow_blocks = world_size, 0
        trend.window, trend.history_ns, trend.history_tokens = [], [], []
    if len(stages) > len(trend.ranks):
        trend.window = []
    trend.ranks = sorted(stages)
    trend.stages = [stages[rank] for rank in trend.ranks]


def _note_gaps(trend: Trend, rows: pl.DataFrame, latest: Block) -> None:
    # A table may hold only every n-th step.
    trend.usual_gap_ns = float(np.median(latest.step_ns) * np.median(np.diff(latest.steps)))
    longest = rows.group_by("step").agg(pl.max("step_ns")).sort("step")["step_ns"].to_numpy()
    settled = longest[0 if trend.window else BLOCK_STEPS :]
    trend.longest_gap_ns = max(trend.longest_gap_ns, float(settled.max(initial=0)))


def _add_to_history(trend: Trend, block: Block) -> None:
    if not (trend.stragglers or trend.slow_blocks):
        trend.history_ns = (trend.history_ns + block.step_ns)[-_HISTORY_STEPS:]
        trend.history_tokens = (trend.history_tokens + block.tokens)[-_HISTORY_STEPS:]


def _judge(trend: Trend, window: Window, slowdown: float) -> bool:
    """Brings the trend's condition up to date, and says whether it has changed."""
    step, before = int(window.steps[-1]), trend.stragglers
    least_ns = slowdown * _RANK_LEVEL * float(np.quantile(window.step_ns, 0.25))
    trend.stragglers = sorted(
        _still_late(trend, window, least_ns / 2) | _newly_late(trend, window, least_ns)
    )
    level = slowdown * _JOB_LEVEL / (2 if trend.condition.state == "slow" else 1)
    slow = _taking_turns(trend, window, level) or _slow_pace(trend, window, level)
    # Waiting a block lets a straggler be found first, so that one fault gives one alert.
    trend.slow_blocks = trend.slow_blocks + 1 if slow and not trend.stragglers else 0
    state = "straggling" if trend.stragglers else "slow" if trend.slow_blocks > 1 else "healthy"
    if (state, trend.stragglers) == (trend.condition.state, before):
        return False
    if trend.stragglers:
        trend.condition = _straggling(trend, window)
    elif slow and state == "slow":
        trend.condition = slow
    elif slow:
        # The straggler has gone and the job is still slow: the next block will tell.
        return False
    else:
        trend.condition = Condition("healthy", "no rank is late and the pace is normal", step)
    return True


def _stages(trend: Trend) -> list[Integers]:
    numbers, index = np.unique(trend.stages, return_inverse=True)
    return split_rows(index, len(numbers))


def _late_groups(
    trend: Trend, window: Window, least_ns: float
) -> Iterator[tuple[list[int], LateRanks]]:
    stages = [(c, Peers(np.ascontiguousarray(window.own[:, c]))) for c in _stages(trend)]
    work = [median(peers.typical) for _, peers in stages]
    for (columns, peers), own in zip(stages, work, strict=True):
        # A light pipeline stage can lose this much before it delays anyone.
        slack = max(work) - own
        search = Search(least_ns + slack, max(own, 1), len(trend.ranks), _HISTORY_STEPS)
        for late in find_late_ranks(peers, search):
            # One rank that is faster than all the others may have less to do.
            if late.beyond_chance and not len(late.sound) == 1 < len(late.slow):
                yield [trend.ranks[column] for column in columns[late.slow]], late


def _newly_late(trend: Trend, window: Window, least_ns: float) -> set[int]:
    start, ongoing = trend.judged_steps - _WINDOW_STEPS, []
    for ranks, late in _late_groups(trend, window, least_ns):
        seen = Episode(ranks, start + late.first, start + late.last, int(window.steps[late.first]))
        for episode in remember(trend.episodes, seen):
            fresh = set(ranks).intersection(episode.ranks).difference(trend.stragglers)
            # Noise may hide its last step or two.
            if fresh and late.last + thresholds.FEWEST_STEPS >= _WINDOW_STEPS:
                ongoing.append((fresh, episode))
    to_go = [steps_to_last(trend.episodes, episode) - episode.length for _, episode in ongoing]
    if min(to_go, default=1) > 0:
        return set()
    # Ranks that fell behind together, as those of one host do, go in one alert.
    together = (r for (r, _), steps in zip(ongoing, to_go, strict=True) if steps < BLOCK_STEPS)
    return {rank for ranks in together for rank in ranks}


def _still_late(trend: Trend, window: Window, least_ns: float) -> set[int]:
    if not trend.stragglers:
        return set()
    late = column_medians(_lateness(trend, window.own))
    return {rank for rank, ns in zip(trend.stragglers, late, strict=True) if ns >= least_ns}


def _lateness(trend: Trend, times: Floats) -> Floats:
    """[step, straggler]: its time beyond that of the rest of its stage."""
    flagged, late = np.isin(trend.ranks, trend.stragglers), np.zeros_like(times)
    for columns in _stages(trend):
        own, sound = columns[flagged[columns]], columns[~flagged[columns]]
        if len(own) and len(sound):
            usual = Peers(np.ascontiguousarray(times[:, sound])).typical
            late[:, own] = times[:, own] - usual[:, None]
    return late[:, flagged]


def _lost_fraction(window: Window, repaired: Floats, rows: slice) -> float:
    """A step waits for its latest rank, so a repair saves only what the next latest allows."""
    saved = np.fmax.reduce(window.own[rows], axis=1) - np.fmax.reduce(repaired[rows], axis=1)
    return min(max(mean(saved) / mean(window.step_ns[rows]), 0.0), 1.0)


def _straggling(trend: Trend, window: Window) -> Condition:
    late, start = _lateness(trend, window.own), trend.judged_steps - _WINDOW_STEPS
    worst = int(np.nan_to_num(column_medians(late[-BLOCK_STEPS:])).argmax())
    own = [each for each in trend.episodes if trend.stragglers[worst] in each.ranks]
    episode = max(own, key=lambda each: each.last, default=None)
    rows = slice(max(episode.first - start, 0) if episode else 0, None)
    levels, repaired = np.nan_to_num(column_medians(late[rows])), window.own.copy()
    repaired[:, np.isin(trend.ranks, trend.stragglers)] -= levels
    lost = _lost_fraction(window, repaired, rows)
    share = float(levels[worst]) / median(window.step_ns[rows])
    where = (
        f", mostly in {name}"
        for name, times in zip(NAMED_PARTS.values(), window.parts, strict=True)
        if median(_lateness(trend, times)[rows, worst]) > levels[worst] / 2
    )
    message = (
        f"{ranks_named(trend.stragglers)} late by {duration(levels[worst])} a step"
        f"{next(where, '')}, costing {lost:.0%} of the time since about step "
        f"{episode.first_step if episode else window.steps[0]}"
    )
    slowdown, step = 1 / max(1 - share, 0.01), int(window.steps[-1])
    return Condition(
        "straggling", message, step, trend.stragglers, slowdown=slowdown, lost_fraction=lost
    )


def _taking_turns(trend: Trend, window: Window, level: float) -> Condition | None:
    if not ranks_take_turns(trend.episodes, trend.judged_steps):
        return None
    even = np.empty_like(window.own)
    for columns in _stages(trend):
        even[:, columns] = Peers(np.ascontiguousarray(window.own[:, columns])).typical[:, None]
    lost = _lost_fraction(window, even, slice(None))
    why = "ranks take turns at being late"
    return _slow(window, lost, why, "no machine is to blame") if lost >= level else None


def _slow_pace(trend: Trend, window: Window, level: float) -> Condition | None:
    """Whether the window's median step is above the usual one, beyond noise."""
    if len(trend.history_ns) < _LEAST_HISTORY_STEPS:
        return None
    history, was_slow = np.array(trend.history_ns), trend.condition.state == "slow"
    now, usual = median(window.step_ns), median(history)
    # A larger batch may take longer.
    growth = median(window.tokens) / (median(np.array(trend.history_tokens)) or math.inf)
    excess = now / usual / max(growth, 1.0) - 1
    if excess < level:
        return None
    if not was_slow and excess < wander(robust_sigma(history) / usual, _WINDOW_STEPS) / 2:
        return None
    why = f"steps take {duration(now)}, up from {duration(usual)}"
    return _slow(window, 1 - usual / now, why, "no rank stands out; profile a few steps")


def _slow(window: Window, lost: float, why: str, who: str) -> Condition:
    message, step = f"{why}, costing {lost:.0%} of the time, and {who}", int(window.steps[-1])
    return Condition("slow", message, step, slowdown=1 / max(1 - lost, 0.01), lost_fraction=lost)
