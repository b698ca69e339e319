"""Extra time between groups of ranks: pipeline stages, and models of GPU."""

from collections.abc import Iterator

import numpy as np

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.excess.shapes import Cells, Doubt, Excess, Sample, Shape
from laggard.analysis.diagnosis.excess.unclaimed import Unclaimed
from laggard.analysis.replay.profile import Part, mean, median, of_ranks


def gpu_models(left: Unclaimed) -> list[Excess]:
    """Ranks on a model of GPU that is slower than another in the job."""
    evidence, found = left.evidence, []
    kind, rows = evidence.gpu_kind, evidence.every_step
    if not kind.any() or evidence.kernels is None:
        return []
    models = [Sample(np.flatnonzero(kind == k), rows) for k in range(int(kind.max()) + 1)]
    common = [m for m in models if len(m.columns) >= thresholds.SOUND_SHARE * len(kind)] or models
    slowness, compute = evidence.kernels.slowness, left.parts[Part.COMPUTE]
    claimed = compute / np.maximum(evidence.profile.parts[Part.COMPUTE], 1)
    fastest = min(common, key=lambda model: evidence.level(slowness * claimed, model))
    for model in (model for model in models if model is not fastest):
        ratios = evidence.kernels.compare(model, fastest).overall_ratio
        ratio, level = (
            median(ratios * evidence.levels(claimed, model)),
            evidence.level(compute, model),
        )
        if level * (1 - 1 / max(ratio, 1)) >= evidence.least_ns:
            excess = Excess(
                shape=Shape.GPU_MODEL,
                part=Part.COMPUTE,
                cells=Cells.block(rows, model.columns, compute[:, model.columns] * (1 - 1 / ratio)),
                slow=model,
                sound=fastest,
                level_ns=level,
                usual_ns=level / ratio,
            )
            found.append(excess)
    return found


def stages(left: Unclaimed) -> list[Excess]:
    if len(left.evidence.profile.workers.stages) < 2:
        return []
    pausing = (part for part in (Part.DATALOAD, Part.HOST, Part.GC) if part in left.parts)
    stalled = [excess for part in pausing for excess in _stalled_stage(left, part)]
    return [*stalled, *_heavy_stage(left, left.evidence.work_part)]


def _stalled_stage(left: Unclaimed, part: Part) -> Iterator[Excess]:
    """A stage without replicas has no peers but the other stages."""
    evidence, spent, rows = left.evidence, left.parts[part], left.evidence.every_step
    members = list(evidence.profile.workers.stages.values())
    levels = np.array([evidence.level(spent, Sample(columns, rows)) for columns in members])
    columns, others = members[np.argmax(levels)], median(np.delete(levels, np.argmax(levels)))
    least = max(thresholds.STAGE_ROLE * evidence.step_ns, evidence.least_ns)
    if not evidence.has_replicas(columns) and levels.max() - others >= least:
        yield Excess(
            shape=Shape.LASTING,
            part=part,
            cells=Cells.block(rows, columns, np.maximum(spent[:, columns] - others, 0)),
            slow=Sample(columns, rows),
            sound=Sample(np.setdiff1d(evidence.every_rank, columns), rows),
            level_ns=float(levels.max()),
            usual_ns=others,
            doubt=None if len(rows) > 1 else Doubt.FEW_STEPS,
            stage=evidence.stage_of(columns),
        )


def _heavy_stage(left: Unclaimed, part: Part) -> Iterator[Excess]:
    evidence, spent, rows = left.evidence, left.parts[part], left.evidence.every_step
    members = list(evidence.profile.workers.stages.values())
    # Work is only moved, so the mean is what every stage would get.
    levels = np.array([mean(of_ranks(spent, columns)) for columns in members])
    heavy, even = Sample(members[np.argmax(levels)], rows), float(levels.mean())
    above = np.mean(evidence.levels(spent, heavy) > even)
    if levels.max() - even < evidence.least_ns or above < 1 - thresholds.SOUND_SHARE:
        return
    moved = np.zeros(len(evidence.every_rank))
    for columns, level in zip(members, levels, strict=True):
        moved[columns] = 1 - even / level if level > 0 else 0
    yield Excess(
        shape=Shape.STAGE,
        part=part,
        cells=Cells.of(spent * moved),
        slow=heavy,
        sound=Sample(np.setdiff1d(evidence.every_rank, heavy.columns), rows),
        level_ns=float(levels.max()),
        usual_ns=float(np.delete(levels, np.argmax(levels)).mean()),
        stage=evidence.stage_of(heavy.columns),
    )
