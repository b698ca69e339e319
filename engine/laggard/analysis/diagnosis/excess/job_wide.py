"""Extra time that is no one rank's: slow periods, slow input everywhere, and uneven work."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.diagnosis.excess import periods, spikes, statistics
from laggard.analysis.diagnosis.excess.shapes import Cells, Doubt, Excess, Sample, Shape
from laggard.analysis.diagnosis.excess.statistics import Peers
from laggard.analysis.diagnosis.excess.unclaimed import Levels, Unclaimed
from laggard.analysis.diagnosis.uneven_input import uneven_input
from laggard.analysis.replay.profile import Part, mean, median, of_ranks, robust_sigma, row_medians
from laggard.timeline.columns import Floats, Integers, Mask

_TOKENS = "tokens"


def slow_periods(left: Unclaimed) -> list[Excess]:
    """Stretches in which a whole stage, or the whole job, is slower than it was."""
    found = []
    for part in left.parts:
        rises = [
            excess
            for index, (columns, peers) in enumerate(left.groups(part))
            for excess in _slow_period(left, part, index, columns, peers)
        ]
        found += [_of_one_stage(left.evidence, *rises)] if len(rises) == 1 else rises
    return found


def raised_level(
    left: Unclaimed, key: object, series: Floats, calm: Mask | None = None
) -> tuple[Mask, float] | None:
    """The steps in which a series stays above its level in `calm` steps, and that level."""
    evidence, fewest = left.evidence, left.evidence.fewest_steps
    if statistics.known(series) < fewest + 2:
        return None
    if calm is None or calm.sum() < 2 * fewest:
        calm = evidence.every_step
    # Start-up can hide part of a transfer, so a slow first step sets no level.
    settled = evidence.warm | (evidence.model.recorded_times() <= evidence.step_ns)
    lowest = periods.lowest_level(series[calm & settled], fewest)
    usual = min(lowest, left.earlier_levels.get(key, np.inf))
    least = max(evidence.least_ns, thresholds.DRIFT * usual)
    excess = np.where(evidence.warm, series - usual, np.nan)
    rows = periods.raised_rows(excess, least, fewest, evidence.unrest)
    # A slow start that passes is warming up.
    start = int(np.argmin(rows | ~evidence.warm))
    if not evidence.warm[0] and start <= max(
        fewest, thresholds.LOOSE_END * evidence.job.info.steps
    ):
        rows[:start] = False
    # Faster steps that come like clockwork are other work, such as evaluation, and set no level.
    faster = excess < median(excess[rows]) / 2
    if not rows.any() or spikes.exact_interval(evidence.profile.steps, faster):
        return None
    outside = series[~rows & calm]
    level = median(outside) if statistics.known(outside) >= fewest else usual
    return rows, level if level < (usual + median(series[rows])) / 2 else usual


def lowest_levels(everything: Unclaimed) -> Levels:
    """The lowest level of each series, against which later windows are measured."""
    evidence, transfers = everything.evidence, everything.evidence.transfers
    series: dict[object, Floats] = dict(zip(transfers.links, transfers.actual.T, strict=True))
    if (tokens := evidence.profile.tokens) is not None:
        series[_TOKENS] = row_medians(tokens[statistics.sampled_rows(tokens)])
    for part in everything.parts:
        series |= {(part, i): peers.typical for i, (_, peers) in enumerate(everything.groups(part))}
    return {
        key: periods.lowest_level(values, evidence.fewest_steps)
        for key, values in series.items()
        if statistics.known(values) >= 2 * evidence.fewest_steps
    }


def _slow_period(
    left: Unclaimed, part: Part, index: int, columns: Integers, peers: Peers
) -> Iterator[Excess]:
    evidence, rise = left.evidence, raised_level(left, (part, index), peers.typical)
    if rise is None:
        return
    rows, usual = rise
    extra = np.maximum(peers.typical[rows] - usual, 0)[:, None]
    excess = Excess(
        shape=Shape.PERIOD,
        part=part,
        cells=Cells.block(rows, columns, np.minimum(extra, np.maximum(peers.values[rows], 0))),
        slow=Sample(columns, rows),
        sound=Sample(columns, ~rows & evidence.warm),
        level_ns=median(peers.typical[rows]),
        usual_ns=usual,
    )
    equal = part is not evidence.work_part or _takes_longer_over_equal_work(left, excess)
    if equal is not False:
        # What has passed was no change of plan, and nor is what only one stage does.
        may_be_planned = equal is None and rows[-1] and len(columns) == len(evidence.every_rank)
        yield replace(excess, doubt=Doubt.MAY_BE_MORE_WORK if may_be_planned else None)


def slow_steps(left: Unclaimed) -> list[Excess]:
    """Single steps in which all ranks take far longer to compute as much as ever."""
    evidence, found = left.evidence, []
    for columns, peers in left.groups(Part.COMPUTE) if Part.COMPUTE in left.parts else ():
        usual, noise = median(peers.typical), statistics.noise_below(peers.typical[:, None])
        far_out = max(thresholds.FAR_OUT * noise, thresholds.BURST * evidence.step_ns)
        rows = evidence.warm & (peers.typical > usual + far_out)
        excess = Excess(
            shape=Shape.TOGETHER,
            part=Part.COMPUTE,
            cells=Cells.block(rows, columns, peers.typical[rows, None] - usual),
            slow=Sample(columns, rows),
            sound=Sample(columns, ~rows),
            level_ns=median(peers.typical[rows]),
            usual_ns=usual,
        )
        by_chance = not spikes.exact_interval(evidence.profile.steps, rows)
        if rows.sum() >= thresholds.FEWEST_STEPS and by_chance:
            found += [excess] if _takes_longer_over_equal_work(left, excess) else []
    return found


def _takes_longer_over_equal_work(left: Unclaimed, excess: Excess) -> bool | None:
    """None if the work is not known.

    A larger batch is no lost time, and kernels beside a long collective are only its symptom.
    """
    evidence, tokens = left.evidence, left.evidence.profile.tokens
    if evidence.kernels:
        found = evidence.kernels.compare(excess.slow, excess.sound, clear_only=True)
        slower = (median(found.overall_ratio) - 1) * excess.usual_ns
        return slower > thresholds.EXPLAINS * excess.extra_ns
    if tokens is None:
        return None
    before = evidence.level(tokens, excess.sound) or left.earlier_levels.get(_TOKENS, 0)
    more = evidence.level(tokens, excess.slow) / max(before, 1) - 1
    return more * excess.usual_ns <= thresholds.EXPLAINS * excess.extra_ns


def _of_one_stage(evidence: Evidence, excess: Excess) -> Excess:
    """With no replica to compare them with, a stage's ranks have their own past for a peer."""
    stage = evidence.stage_of(excess.slow.columns)
    if stage is None:
        return excess
    alone = evidence.may_be_one_machine(excess.slow.columns) and excess.part is not Part.DATALOAD
    lasting = alone or len(excess.slow.columns) == 1
    return replace(excess, stage=stage, shape=Shape.LASTING if lasting else Shape.PERIOD)


def starved_input(left: Unclaimed) -> list[Excess]:
    """A loader that is slow on every rank. Nobody is late, yet the devices starve."""
    evidence = left.evidence
    if Part.DATALOAD not in left.parts:
        return []
    spent = left.parts[Part.DATALOAD]
    columns, peers = max(left.groups(Part.DATALOAD), key=lambda group: median(group[1].typical))
    waiting = median(peers.typical)
    certain = evidence.loader_is_marked and evidence.shows_idle_device
    notable = mean(peers.values[evidence.warm]) >= thresholds.NOTABLE_LOADING * evidence.step_ns
    if waiting < evidence.least_ns or not (notable or evidence.loader_is_marked):
        return []
    doubt = None if certain or notable or _steps_follow(left, peers.highest) else Doubt.MAY_OVERLAP
    if not evidence.loader_is_marked:
        doubt = Doubt.UNMARKED_GAP
    # The first step also waits for the loader to start.
    lost = np.where(evidence.warm[:, None], spent, np.minimum(spent, waiting))
    excess = Excess(
        shape=Shape.SHARED,
        part=Part.DATALOAD,
        cells=Cells.of(lost),
        slow=Sample(columns, evidence.every_step),
        sound=Sample(columns[:0], evidence.every_step),
        level_ns=waiting,
        usual_ns=0.0,
        doubt=Doubt.FEW_STEPS if len(spent) < 2 else doubt,
    )
    return [excess]


def _steps_follow(left: Unclaimed, loading: Floats) -> bool:
    """Whether steps grow one for one with their loading, which they cannot while it overlaps work.

    A host that runs ahead makes the time up in the next step, so both steps count.
    """
    evidence, times = left.evidence, left.evidence.model.recorded_times()
    # A long load may outlast the queued work that hides the usual ones.
    usual = (
        evidence.warm & ~left.disturbed & (loading < median(loading) + 2 * robust_sigma(loading))
    )
    rows = 1 + np.flatnonzero(usual[1:] & usual[:-1] & (np.diff(evidence.profile.steps) == 1))
    if len(rows) < thresholds.FEWEST_TO_RULE_OUT:
        return False
    # With the loading before held at this distance, the slope is that of both steps together.
    slope, error = statistics.slope(times[rows], loading[rows], loading[rows - 1] - loading[rows])
    beyond_chance = slope > error * statistics.highest_of(1, thresholds.FALSE_ALARM)
    return beyond_chance and abs(slope - 1) < thresholds.EXPLAINS


def uneven_work(left: Unclaimed) -> list[Excess]:
    """Input of uneven size, which makes a different rank late in every step."""
    evidence, part = left.evidence, left.evidence.work_part
    compute = left.parts[part]
    if uneven_input(evidence, compute) is None:
        return []
    above = np.empty_like(compute)
    for columns in evidence.peer_groups:
        own = of_ranks(compute, columns)
        counts = np.maximum(np.count_nonzero(own == own, axis=1), 1)
        above[:, columns] = own - (np.nansum(own, axis=1) / counts)[:, None]
    return [_everywhere(evidence, Shape.UNEVEN, part, above, compute)]


def noise(left: Unclaimed) -> list[Excess]:
    """What is left, if the slowest rank of most steps trails by more than ordinary noise gives."""
    evidence, own = left.evidence, left.own
    ordinary = statistics.ordinary_excess(len(evidence.every_rank))
    groups = [(c, Peers(np.ascontiguousarray(of_ranks(own, c)))) for c in evidence.peer_groups]
    beyond = np.fmax.reduce([peers.highest - (1 + ordinary) * peers.typical for _, peers in groups])
    if median(beyond[evidence.warm]) < evidence.min_loss * evidence.step_ns:
        return []
    extra = np.empty_like(own)
    # Noise lies on both sides of the true median. The lower one would overstate its cost.
    for columns, peers in groups:
        extra[:, columns] = np.maximum(peers.values - row_medians(peers.values)[:, None], 0)
    rows = statistics.sampled_rows(own)
    slowest = np.argmax(np.nan_to_num(extra[rows]), axis=1)

    def held_by(part: Part) -> float:
        spent = left.parts[part][rows]
        return mean(spent[np.arange(len(spent)), slowest] - row_medians(spent))

    return [_everywhere(evidence, Shape.NOISE, max(left.parts, key=held_by), extra, None)]


def _everywhere(
    evidence: Evidence, shape: Shape, part: Part, extra: Floats, to_share: Floats | None
) -> Excess:
    everything = Sample(evidence.every_rank, evidence.every_step)
    usual = evidence.level(evidence.profile.parts[part], everything)
    brief = evidence.job.info.steps < thresholds.FEWEST_TO_RULE_OUT
    return Excess(
        shape=shape,
        part=part,
        cells=Cells.of(extra),
        slow=everything,
        sound=everything,
        level_ns=usual + mean(np.fmax.reduce(extra, axis=1)),
        usual_ns=usual,
        doubt=Doubt.FEW_STEPS if brief and shape is Shape.NOISE else None,
        to_share=to_share,
    )
