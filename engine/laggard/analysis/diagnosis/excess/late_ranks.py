"""Ranks whose own work keeps their peers waiting, step after step.

Own time leaves out all waiting. So a rank that is late only because it waited for another, in a
tensor-parallel group or behind a pipeline neighbour, never stands out here.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.diagnosis.excess import statistics
from laggard.analysis.diagnosis.excess.lasting import LateRanks, Search, find_late_ranks
from laggard.analysis.diagnosis.excess.shapes import Cells, Doubt, Excess, Sample, Shape
from laggard.analysis.diagnosis.excess.statistics import Peers
from laggard.analysis.diagnosis.excess.unclaimed import Unclaimed
from laggard.analysis.diagnosis.uneven_input import uneven_input
from laggard.analysis.replay.profile import Part, column_medians, median, robust_sigma, row_medians
from laggard.timeline.columns import Floats, Integers, number_groups, split_rows

# A rank can be slow over several separate stretches, and each round finds one.
_ROUNDS = 3
_MOST_PEERS = 128


def late_ranks(left: Unclaimed) -> list[Excess]:
    found: list[Excess] = []
    parts = list(left.parts)
    has_room = len(left.evidence.profile.steps) >= thresholds.FEWEST_TO_RULE_OUT
    for _ in range(_ROUNDS):
        new = [excess for part in parts for excess in _late_in(left, part)]
        found, left = found + new, left.without(new)
        # Given enough steps, even a rank that is late throughout may hide the stretches of others.
        hiding = [e.part for e in new if has_room or not e.slow.rows.all()]
        parts = [part for part in parts if part in hiding]
    return found


def slow_devices(left: Unclaimed) -> list[Excess]:
    """Ranks that take longer over equal work.

    Uneven input cannot hide them here, and they need no peer in their own stage.
    """
    evidence, found = left.evidence, list[Excess]()
    slowness = evidence.kernels.slowness if evidence.kernels else _slowness_per_token(evidence)
    if slowness is None or Part.COMPUTE not in left.parts:
        return []
    compute = evidence.level(
        left.parts[Part.COMPUTE], Sample(evidence.every_rank, evidence.every_step)
    )
    search = _search(evidence, evidence.least_ns / max(compute, 1), 1.0)
    for columns in split_rows(evidence.gpu_kind, int(evidence.gpu_kind.max()) + 1):
        peers = Peers(np.ascontiguousarray(slowness[:, columns]))
        groups = find_late_ranks(peers, search)
        for late in [] if _passing(evidence, columns, peers, groups) else groups:
            slow, rows = columns[late.slow], late.rows(len(slowness))
            for stage in np.unique(evidence.profile.workers.stage[slow]):
                own = Sample(slow[evidence.profile.workers.stage[slow] == stage], rows)
                found += _slow_device(left, own, columns[late.sound], late, slowness)
    return found


def all_but_a_few(left: Unclaimed) -> list[Excess]:
    """Nearly all ranks are slow, which only a few far faster ones show."""
    evidence, part, found = left.evidence, left.evidence.work_part, []
    for columns, peers in left.groups(part):
        levels = evidence.levels(left.parts[part], Sample(columns, evidence.every_step))
        luck = statistics.wander(peers.noise, len(peers.values))
        fast = levels < median(levels) - max(2 * thresholds.CLEAR_GAP * median(levels), luck)
        if not 0 < fast.sum() < thresholds.SOUND_SHARE * len(columns):
            continue
        slow = Sample(
            columns[levels >= (median(levels) + levels[fast].max()) / 2], evidence.every_step
        )
        excess = _against_peers(left, part, slow, columns[fast])
        if evidence.is_a_symptom(excess) or not _arrives_late(evidence, excess):
            continue
        if compared := evidence.compare_kernels(excess):
            found += (
                [excess] if (evidence.on_slow_devices(excess) & compared.conclusive).all() else []
            )
        elif fast.sum() > 1 and not evidence.more_tokens(excess).any():
            found.append(replace(excess, doubt=Doubt.FEW_FAST_RANKS))
    return found


def _search(evidence: Evidence, least: float, work: float) -> Search:
    return Search(least, work, len(evidence.every_rank), evidence.job.info.steps)


def _late_in(left: Unclaimed, part: Part) -> Iterator[Excess]:
    evidence = left.evidence
    for columns, peers in left.groups(part):
        work = evidence.level(evidence.profile.own, Sample(columns, evidence.every_step))
        groups = find_late_ranks(peers, _search(evidence, evidence.least_ns, work))
        turns = _passing(evidence, columns, peers, groups)
        lasting = [late for late in groups if not any(late is turn for turn in turns)]
        # Within a step or two, luck can do anything but set the latest ranks far apart.
        largest = max((late.excess for late in lasting), default=0.0)
        lasting = [a for a in lasting if a.beyond_chance or a.excess * thresholds.ALIKE >= largest]
        for late in lasting:
            rows = late.rows(len(peers.values))
            whole = _against_peers(
                left, part, Sample(columns[late.slow], rows), columns[late.sound]
            )
            for excess in _of_one_kind(left, replace(whole, error=late.spread / late.excess)):
                yield from _judged(left, excess, late)
        if turns:
            yield _taking_turns(evidence, part, columns, peers, turns, lasting)


def _against_peers(left: Unclaimed, part: Part, slow: Sample, sound: Integers) -> Excess:
    evidence, spent = left.evidence, left.parts[part]
    peers = Sample(sound[:: -(-len(sound) // _MOST_PEERS)], slow.rows).of(spent)
    extra = slow.of(spent) - row_medians(peers)[:, None]
    # A repaired rank keeps its noise, so only what is beyond noise is taken out step by step.
    level = column_medians(extra)
    extra = np.where(np.abs(extra - level) < 2 * statistics.step_noise(peers), level, extra)
    # Repaired ranks also go on differing from each other as sound ones do.
    spread = 2 * robust_sigma(column_medians(peers))
    extra -= np.clip(level - median(level), -spread, spread)
    return Excess(
        shape=Shape.LASTING,
        part=part,
        cells=Cells.block(slow.rows, slow.columns, extra),
        slow=slow,
        sound=Sample(sound, slow.rows),
        level_ns=evidence.level(spent, slow),
        usual_ns=evidence.level(spent, Sample(sound, slow.rows)),
        stage=evidence.stage_of(slow.columns),
    )


def _of_one_kind(left: Unclaimed, excess: Excess) -> Iterator[Excess]:
    """Each suspect is judged by itself: a slow GPU and a busy one can be late by as much."""
    evidence, slow = left.evidence, excess.slow
    if excess.part is not evidence.work_part or len(slow.columns) == 1:
        yield excess
        return
    kind, kinds = number_groups(evidence.on_slow_devices(excess), evidence.more_tokens(excess) > 0)
    for own in split_rows(kind, kinds):
        columns = slow.columns[own]
        cells = excess.cells.take(np.isin(excess.cells.column, columns))
        yield replace(excess, cells=cells, slow=Sample(columns, slow.rows))


def _judged(left: Unclaimed, excess: Excess, late: LateRanks) -> Iterator[Excess]:
    """The excess, unless it delays nobody, is a symptom of waiting, or is only bad luck."""
    evidence = left.evidence
    if not _arrives_late(evidence, excess) or evidence.is_a_symptom(excess):
        return
    steps, rows = len(evidence.profile.steps), excess.slow.rows
    few = min(rows.sum(), evidence.job.info.steps) < thresholds.FEWEST_TO_RULE_OUT
    if few and not rows[-1] and evidence.steps_are_inferred:
        return
    if late.beyond_chance or (few and rows.all() and _recurs_within_steps(evidence, excess)):
        yield replace(excess, doubt=_other_explanation(evidence, excess))
    elif steps < thresholds.FEWEST_TO_RULE_OUT and excess.extra_ns > 2 * evidence.least_ns:
        # Where the input is uneven, some rank always has a run of long batches.
        spent = left.parts[evidence.work_part]
        if excess.part is not evidence.work_part or not uneven_input(evidence, spent):
            yield replace(excess, doubt=Doubt.FEW_STEPS)


def _arrives_late(evidence: Evidence, excess: Excess) -> bool:
    """Time can move between parts, as when a slower device idles less, and delay nobody."""
    own, sound = evidence.profile.own, excess.sound
    if evidence.peer_group[sound.columns[0]] != evidence.peer_group[excess.slow.columns[0]]:
        return True
    lead = evidence.level(own, excess.slow) - evidence.level(own, sound)
    noise = statistics.step_noise(Sample(sound.columns[:_MOST_PEERS], sound.rows).of(own))
    return lead + 2 * noise / math.sqrt(sound.rows.sum()) >= thresholds.EXPLAINS * excess.extra_ns


def _recurs_within_steps(evidence: Evidence, excess: Excess) -> bool:
    """One step holds many operators and collectives, which can stand in for many steps."""
    if excess.part is Part.COMPUTE and evidence.on_slow_devices(excess).all():
        found = evidence.compare_kernels(excess)
        return bool(found and found.conclusive.all())
    assert excess.part is not None
    places = evidence.model.saving(excess.part, excess.cells.matrix(evidence.profile.own.shape))
    occasions = float(places.sum() ** 2 / max((places**2).sum(), 1)) / len(excess.slow.columns)
    return occasions >= max(thresholds.FEWEST_OCCASIONS, 2 * len(evidence.profile.steps))


def _other_explanation(evidence: Evidence, excess: Excess) -> Doubt | None:
    alone = len(excess.sound.columns) == 1 < len(excess.slow.columns)
    if alone and excess.part is evidence.work_part and not evidence.on_slow_devices(excess).all():
        return Doubt.FEW_FAST_RANKS
    if not evidence.job.info.missing_ranks:
        return None
    # Do not blame a rank that may be waiting for an unrecorded one.
    # All but one stage's share of a pipeline's waiting is its bubble.
    wait = evidence.level(evidence.waits, excess.slow) / len(evidence.profile.workers.stages)
    return Doubt.MISSING_RANKS if wait > 2 * excess.extra_ns else None


def _passing(
    evidence: Evidence, columns: Integers, peers: Peers, groups: list[LateRanks]
) -> list[LateRanks]:
    """The brief stretches, if they fall on most ranks or fill the job. No machine breaks so."""
    steps, ranks = peers.values.shape
    clear = (late for late in groups if 2 * late.excess > thresholds.FAR_OUT * peers.noise)
    brief = [late for late in clear if 2 * (late.last + 1 - late.first) < steps]
    size = median(np.array([late.excess for late in brief]))
    brief = [late for late in brief if late.excess < thresholds.ALIKE**2 * size]
    if len({late.first for late in brief}) < thresholds.FEWEST_TURNS:
        return []
    hit = np.unique(np.concatenate([late.slow for late in brief]))
    filled = np.any([late.rows(steps) for late in brief], axis=0).mean()
    # The GPUs of one hot machine may well throttle one after another.
    one_machine = len(evidence.hosts(columns[hit])) == 1 < len(evidence.hosts(columns))
    everywhere = 2 * len(hit) > ranks or filled > thresholds.NEARLY_ALWAYS
    return brief if everywhere and not one_machine else []


def _taking_turns(
    evidence: Evidence,
    part: Part,
    columns: Integers,
    peers: Peers,
    turns: list[LateRanks],
    lasting: list[LateRanks],
) -> Excess:
    size, extra = median(np.array([t.excess for t in turns])), peers.values - peers.typical[:, None]
    for late in lasting:
        extra[late.first : late.last + 1, late.slow] = 0
    cells = Cells.of(np.where(extra > max(size / 2, 2 * peers.noise), extra, 0))
    cells, usual = replace(cells, column=columns[cells.column]), median(peers.typical)
    return Excess(
        shape=Shape.TURNS,
        part=part,
        cells=cells,
        slow=Sample(np.unique(cells.column), cells.rows(len(extra))),
        sound=Sample(columns, evidence.every_step),
        level_ns=usual + size,
        usual_ns=usual,
    )


def _slow_device(
    left: Unclaimed, slow: Sample, sound: Integers, late: LateRanks, slowness: Floats
) -> Iterator[Excess]:
    evidence, compute = left.evidence, left.parts[Part.COMPUTE]
    peers = sound[evidence.peer_group[sound] == evidence.peer_group[slow.columns[0]]]
    level, others = evidence.level(compute, slow), Sample(peers if len(peers) else sound, slow.rows)
    if not (usual := evidence.level(slowness, others)) > 0:
        return
    ratio = evidence.levels(slowness, slow) / usual
    excess = Excess(
        shape=Shape.LASTING,
        part=Part.COMPUTE,
        cells=Cells.block(slow.rows, slow.columns, np.zeros(1)),
        slow=slow,
        sound=others,
        level_ns=level,
        usual_ns=level / median(ratio),
        error=late.spread / late.excess,
        stage=evidence.stage_of(slow.columns),
    )
    if found := evidence.compare_kernels(excess):
        kept = evidence.on_slow_devices(excess) & (found.overall_ratio >= 1 + thresholds.CLEAR_GAP)
        if not len(peers):
            # A heavy stage must be ruled out, and several machines do not fail along its lines.
            kept &= found.conclusive & evidence.may_be_one_machine(slow.columns)
        slow, ratio = Sample(slow.columns[kept], slow.rows), found.overall_ratio[kept]
    elif evidence.kernels:
        return
    if not len(slow.columns):
        return
    extra = slow.of(compute) * (1 - 1 / ratio)
    cells = Cells.block(slow.rows, slow.columns, extra)
    excess = replace(excess, cells=cells, slow=slow, usual_ns=level / median(ratio))
    if len(peers):
        direct = _against_peers(left, Part.COMPUTE, slow, peers)
        # The difference from peers also holds the operators that could not be compared.
        even = statistics.step_noise(
            compute[:, evidence.peer_group == evidence.peer_group[peers[0]]]
        )
        agrees = direct.extra_ns < thresholds.ALIKE * excess.extra_ns
        if even < thresholds.ORDINARY_NOISE * level and agrees:
            excess = replace(direct, error=excess.error)
    if excess.extra_ns > 0:
        yield from _judged(left, excess, late)


def _slowness_per_token(evidence: Evidence) -> Floats | None:
    """Compute over what that many tokens take within the stage, if tokens change between steps."""
    tokens, compute = evidence.profile.tokens, evidence.profile.parts.get(Part.COMPUTE)
    if tokens is None or compute is None:
        return None
    rows = statistics.sampled_rows(compute)
    if statistics.step_noise(tokens) < thresholds.SOUND_SPREAD * max(median(tokens[rows]), 1):
        return None
    slowness = np.empty_like(compute)
    for columns in evidence.peer_groups:
        count, time = tokens[rows][:, columns], compute[rows][:, columns]
        more, longer = (np.nan_to_num(each - column_medians(each)) for each in (count, time))
        slope = float((more * longer).sum() / max((more**2).sum(), 1))
        expected = median(time) + slope * (tokens[:, columns] - median(count))
        slowness[:, columns] = compute[:, columns] / np.maximum(expected, 1)
    return slowness
