"""Single steps in which ranks stop, or have far more to do."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.diagnosis.excess import spikes, statistics
from laggard.analysis.diagnosis.excess.shapes import Cells, Doubt, Excess, Sample, Shape
from laggard.analysis.diagnosis.excess.unclaimed import Unclaimed
from laggard.analysis.replay.profile import Part, median
from laggard.timeline.columns import Floats, Integers

# Spikes are sorted into so many classes by size, from the largest down, so that small ones are
# neither named along with large ones nor hide them.
_SIZE_CLASSES = 3
_MOST_TESTED_FOR_A_BEAT = 16
_NAMED = (Part.GC, Part.DATALOAD)


def saves(left: Unclaimed) -> list[Excess]:
    """A save needs no baseline: all the time for which it holds a step up is lost."""
    evidence = left.evidence
    if Part.CHECKPOINT not in left.parts:
        return []
    spent = left.parts[Part.CHECKPOINT]
    rows = np.fmax.reduce(spent, axis=1, initial=0.0) >= evidence.least_ns
    if not rows.any():
        return []
    cells = Cells.of(spent * rows[:, None])
    return [_excess(left, Part.CHECKPOINT, cells, Shape.TOGETHER)]


def evaluations(left: Unclaimed) -> list[Excess]:
    """What is left of an evaluation, beyond the part that all ranks share, makes peers wait."""
    if Part.EVALUATION not in left.parts:
        return []
    spent = np.nan_to_num(left.parts[Part.EVALUATION])
    cells = Cells.of(spent * (spent >= left.evidence.least_ns))
    if not len(cells):
        return []
    few = 2 * len(np.unique(cells.column)) <= spent.shape[1]
    return [_excess(left, Part.EVALUATION, cells, Shape.RECURRING if few else Shape.TOGETHER)]


def pauses(left: Unclaimed) -> list[Excess]:
    found: list[Excess] = []
    for part in left.parts:
        rest, every_size = _spikes(left, part)
        for _ in range(_SIZE_CLASSES):
            if not len(rest):
                break
            # Collections are all one thing, however much of each the device's queue hides.
            largest = (rest.ns >= rest.ns.max() / thresholds.SIZE_CLASS) | (part is Part.GC)
            found += _by_rank(left, part, rest.take(largest), every_size)
            rest = rest.take(~largest)
    return found


def _spikes(left: Unclaimed, part: Part) -> tuple[Cells, Floats]:
    """The spikes, and the sizes of all delays that could be worth pricing."""
    evidence, found, sizes = left.evidence, [], []
    for columns, peers in left.groups(part):
        if part is Part.COMPUTE and len(columns) > 1:
            level, noise = peers.typical, peers.noise_of_most
        else:
            # Against the usual level, not the step's, so that a pause of all ranks at once shows.
            level = np.full(len(peers.values), median(peers.typical))
            noise = statistics.noise_below(peers.values)
        level = np.where(evidence.warm | (part is Part.GC), level, np.inf)
        own = spikes.find_spikes(peers, level, noise, evidence.least_ns)
        found.append(replace(own, column=columns[own.column]))
        small = len(own) and noise * thresholds.FAR_OUT > evidence.least_ns
        sizes.append(spikes.find_spikes(peers, level, 0, own.ns.min() / 3).ns if small else own.ns)
    return Cells.join(found), np.concatenate(sizes)


def _by_rank(left: Unclaimed, part: Part, cells: Cells, every_size: Floats) -> Iterator[Excess]:
    evidence = left.evidence
    frequent = _frequent(left, part, cells)
    sizes = np.array([median(cells.ns[cells.column == column]) for column in frequent])
    while len(frequent):
        alike = sizes * thresholds.ALIKE >= sizes.max()
        own = np.isin(cells.column, frequent[alike])
        rows = cells.row[own]
        if cells.ns[own].sum() >= evidence.least_ns * (rows.max() + 1 - rows.min()):
            excess = _excess(left, part, cells.take(own), Shape.RECURRING)
            if not evidence.is_a_symptom(excess):
                yield excess
            cells = cells.take(~own)
        frequent, sizes = frequent[~alike], sizes[~alike]
    if len(cells) and (shape := _shape_of_the_rest(evidence, part, cells, every_size)):
        yield _excess(left, part, cells, shape)


def _frequent(left: Unclaimed, part: Part, cells: Cells) -> Integers:
    evidence = left.evidence
    ranks, counts = len(evidence.every_rank), np.bincount(cells.column)
    chance = thresholds.FALSE_ALARM_LENIENT if part in _NAMED else thresholds.FALSE_ALARM
    false_alarm = np.full(ranks, chance / ranks)
    false_alarm[np.flatnonzero(counts < thresholds.FEWEST_STEPS)] = 0
    # Being late already, or keeping an exact beat, is evidence of its own.
    for excess in left.claimed:
        if excess.shape is Shape.LASTING and excess.part is part:
            false_alarm[excess.slow.columns] = thresholds.FALSE_ALARM_WITH_OTHER_EVIDENCE
    for column in np.argsort(-counts)[: min(ranks // 2, _MOST_TESTED_FOR_A_BEAT)]:
        rows = cells.take(cells.column == column).rows(len(evidence.every_step))
        if spikes.exact_interval(evidence.profile.steps, rows):
            false_alarm[column] = thresholds.FALSE_ALARM_WITH_OTHER_EVIDENCE
    return spikes.frequent_ranks(cells, evidence.peer_group, false_alarm)


def _shape_of_the_rest(
    evidence: Evidence, part: Part, cells: Cells, every_size: Floats
) -> Shape | None:
    """None if they may be the tail of ordinary noise."""
    ranks, size = len(evidence.every_rank), spikes.usual_size(cells)
    at_once = np.bincount(cells.row)
    together = 2 * np.median(at_once[at_once > 0]) > ranks
    if not together and spikes.come_in_rounds(cells.take(cells.ns > size / 2), ranks):
        return Shape.ROUNDS
    ordinary = statistics.ordinary_excess(ranks)
    if part is Part.GC or (
        size > ordinary * evidence.step_ns and spikes.stand_apart(every_size, size)
    ):
        return Shape.TOGETHER if together else Shape.SCATTERED
    return None


def _excess(left: Unclaimed, part: Part, cells: Cells, shape: Shape) -> Excess:
    evidence = left.evidence
    rows, columns = cells.rows(len(evidence.every_step)), np.unique(cells.column)
    peers = np.flatnonzero(np.isin(evidence.peer_group, evidence.peer_group[columns]))
    calm = np.setdiff1d(peers, columns)
    sound = Sample(calm, rows) if len(calm) else Sample(peers, ~rows if not rows.all() else rows)
    usual = evidence.level(left.parts[part], sound)
    size = spikes.usual_size(cells)
    # One pause may be an accident, unless it is named or outlasts a whole step.
    speaks_for_itself = (
        part in (Part.GC, Part.CHECKPOINT, Part.EVALUATION) or size > evidence.step_ns
    )
    return Excess(
        shape=shape,
        part=part,
        cells=cells,
        slow=Sample(columns, rows),
        sound=sound,
        level_ns=usual + size,
        usual_ns=usual,
        doubt=None if rows.sum() > 1 or speaks_for_itself else Doubt.HAPPENED_ONCE,
        stage=evidence.stage_of(columns) if shape is Shape.RECURRING else None,
    )
