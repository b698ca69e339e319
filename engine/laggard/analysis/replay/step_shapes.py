"""The ways in which ranks' own times can add up to a step, and which of them fit a step table.

A table does not say how its job is parallelised. Every usual way is tried on a sample of its steps,
and is weighed by how common it is and by how closely it follows the recorded lengths.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from laggard.kernels.graph import table_steps
from laggard.kernels.graph.table_steps import (
    MOST_OWN,
    MOST_PAUSE,
    MOST_WORK,
    PAUSE_THERE,
    WORK_THERE,
)
from laggard.timeline import schedules
from laggard.timeline.columns import Floats, Integers

# A backward pass takes twice as long as its forward pass, and the optimizer follows them all.
_BACKWARD_SHARE = 2 / 3
_OPTIMIZER_SHARE = 0.03
_MICROBATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_USUAL_PER_STAGE = 2.5
# The latencies of a message between stages that are tried, as shares of a forward pass.
_LATENCIES = (0.02, 0.15)
# Limits on microbatches for each stage and on passes in all. More would hardly change a price.
_MOST_PER_STAGE, _MOST_PASSES = 16, 4096
# Communication that no shape explains takes about this share of a step.
_USUAL_REST = 0.15
# Steps of one job are not independent, so each counts as half an observation, up to this many.
_EVIDENCE = 24
# Differences below this share of a step are too small to choose between shapes.
_RESOLUTION = 0.001
# This many shapes are drawn, in proportion to their likelihood, and kept.
_DRAWS = 12


class Shape(ABC):
    pauses_first: bool = True

    @abstractmethod
    def lengths(self, peaks: Floats) -> Floats:
        """Each step's length without its last transfer, from `table_steps.stage_peaks`."""

    def uneven_steps(self, peaks: Floats, spread: float) -> Floats:
        """What unequal microbatches add to some steps, if a rank's work varies by `spread`."""
        return np.zeros(1)


@dataclass(frozen=True)
class DataParallel(Shape):
    # Ranks meet in every layer, as sharded and tensor-parallel ones do, so that one rank's pause
    # and another's slow work add up. Otherwise the longer hides the shorter.
    lockstep: bool = False
    # With less work than this, the backward pass ends before the gradients have been reduced.
    work_that_hides_transfer: float = 0.0

    def lengths(self, peaks: Floats) -> Floats:
        work, pause, own = (peaks[peak, 0] for peak in (MOST_WORK, MOST_PAUSE, MOST_OWN))
        exposed = _BACKWARD_SHARE * np.maximum(self.work_that_hides_transfer - work, 0)
        return np.asarray((work + pause if self.lockstep else own) + exposed)


class _Passes(NamedTuple):
    stage: Integers
    source: Integers
    share: Floats
    microbatch: Integers


@dataclass(frozen=True)
class Pipeline(Shape):
    microbatches: int
    chunks: int = 1
    # GPipe runs all forward passes first. The others alternate (1F1B).
    forwards_first: bool = False
    # The latency of one message between stages, in nanoseconds.
    latency: float = 0.0
    # A pause and slow work on different ranks add up, as they do within one replica.
    lockstep: bool = True
    # At the start of a step, a later stage can pause for free while the pipeline fills.
    pauses_first: bool = True
    # Unless all stages meet at the end of a step, as they do to clip gradients, a later stage can
    # also pause while the pipeline drains.
    stages_meet: bool = True

    def lengths(self, peaks: Floats) -> Floats:
        passes = self._passes(peaks)
        if self.lockstep:
            return self._run(passes, peaks[MOST_WORK], peaks[MOST_PAUSE])
        return np.maximum(
            self._run(passes, peaks[MOST_WORK], peaks[PAUSE_THERE]),
            self._run(passes, peaks[WORK_THERE], peaks[MOST_PAUSE]),
        )

    def uneven_steps(self, peaks: Floats, spread: float) -> Floats:
        if not spread:
            return np.zeros(1)
        passes, work = self._passes(peaks), np.median(peaks[MOST_WORK], axis=1, keepdims=True)
        # A step's work is the sum of its microbatches, so each of them varies more than it does.
        sigma = np.sqrt(np.log1p(spread**2 * self.microbatches))
        sizes = np.random.default_rng(0).lognormal(0, sigma, (_DRAWS * 2, self.microbatches))
        sizes /= sizes.mean(axis=1, keepdims=True)
        uneven = [passes._replace(share=passes.share * size[passes.microbatch]) for size in sizes]
        even, *others = (self._run(each, work, 0 * work)[0] for each in (passes, *uneven))
        return np.asarray(np.array(others) - even)

    def _passes(self, peaks: Floats) -> _Passes:
        return _passes(peaks.shape[1], self.microbatches, self.chunks, self.forwards_first)

    def _run(self, passes: _Passes, work: Floats, pause: Floats) -> Floats:
        first, later = (pause, 0.0) if self.pauses_first else (0 * pause, pause.max(axis=0))
        if not self.stages_meet:
            backward = _BACKWARD_SHARE * work / (self.microbatches * self.chunks)
            first = first - (backward.cumsum(axis=0) - backward)
        ends = table_steps.pipeline_lengths(*passes[:3], work, first, self.latency)
        return np.asarray(ends + later + _OPTIMIZER_SHARE * work.max(axis=0))


@dataclass(frozen=True)
class Fit:
    shape: Shape
    weight: float
    cost_of_uneven_input: float


def fit_shapes(
    peaks: Floats, recorded: Floats, typical_work: float, spread: float, microbatches: int | None
) -> list[Fit]:
    """The shapes that fit these steps, likeliest first. Their weights sum to one."""
    step = max(float(np.median(recorded)), 1.0)
    flat = peaks.shape[1] == 1
    tried = _data_parallel(peaks, typical_work) if flat else _pipelines(peaks, step, microbatches)
    shapes, priors = zip(*tried, strict=True)
    rest = (recorded - np.array([shape.lengths(peaks) for shape in shapes])) / step
    level = np.median(rest, axis=1)
    scatter = np.log(np.abs(rest - level[:, None]) + _RESOLUTION).mean(axis=1)
    uneven = np.array([shape.uneven_steps(peaks, spread) for shape in shapes]) / step
    # Unequal microbatches lengthen some steps more than others. The table shows by how much.
    seen = np.abs(rest - level[:, None]).mean(axis=1) + _RESOLUTION
    expected = np.abs(uneven - np.median(uneven, axis=1)[:, None]).mean(axis=1) + _RESOLUTION
    added = np.maximum(uneven.mean(axis=1), 0) * np.minimum(seen / expected, 1)
    level -= added
    # The unexplained rest is communication, so it may be large but cannot be negative.
    misfit = np.where(level >= 0, level / _USUAL_REST, (level / (10 * _RESOLUTION)) ** 2)
    score = np.log(priors) - misfit - min((len(recorded) - 1) / 2, _EVIDENCE) * scatter
    if uneven.any():
        score -= 2 * np.log(seen / expected) ** 2
    order = np.argsort(-score, kind="stable")
    chance = np.exp(score[order] - score.max()).cumsum()
    drawn = order[np.searchsorted(chance, (np.arange(_DRAWS) + 0.5) / _DRAWS * chance[-1])]
    counts = np.bincount(drawn, minlength=len(shapes))
    return [Fit(shapes[i], float(counts[i] / _DRAWS), added[i] * step) for i in order if counts[i]]


def _data_parallel(peaks: Floats, typical_work: float) -> Iterator[tuple[Shape, float]]:
    """Each data-parallel shape, with its prior weight."""
    yield DataParallel(), 1.0
    yield DataParallel(lockstep=True), 1.0
    for more in (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.45, 0.7):
        yield DataParallel(work_that_hides_transfer=typical_work * (1 + more)), 0.03


def _pipelines(peaks: Floats, step: float, known: int | None) -> Iterator[tuple[Shape, float]]:
    stages, work = peaks.shape[1], float(peaks[MOST_WORK].mean())
    most = min(_MOST_PER_STAGE * stages, max(_MOST_PASSES // (2 * stages), 1))
    counts = [min(known, most)] if known else [m for m in _MICROBATCHES if m <= most]
    placings: list[tuple[dict[str, Any], float]] = [({}, 1.0)]
    if np.ptp(peaks[MOST_PAUSE], axis=0).mean() > 5 * _RESOLUTION * step:
        placings += [({"pauses_first": False}, 0.3), ({"stages_meet": False}, 0.4)]
        placings += [(placing | {"lockstep": False}, weight) for placing, weight in placings]
    for count in counts:
        usual = math.exp(-(math.log(count / stages / _USUAL_PER_STAGE) ** 2) / 2)
        usual *= (1.0 if count & (count - 1) == 0 else 0.25) * (1.0 if count >= stages else 0.3)
        orders = [(Pipeline(count), 1.0), (Pipeline(count, forwards_first=True), 0.4)]
        if count % stages == 0 and 2 * count <= most:
            orders.append((Pipeline(count, chunks=2), 0.5))
        for (shape, common), share, (placing, weight) in product(orders, _LATENCIES, placings):
            forward = (1 - _BACKWARD_SHARE) * work / (count * shape.chunks)
            yield replace(shape, latency=share * forward, **placing), usual * common * weight


@cache
def _passes(stages: int, microbatches: int, chunks: int, forwards_first: bool) -> _Passes:
    warmups = (
        [microbatches] * stages if forwards_first else schedules.default_warmup(stages, chunks)
    )
    orders = [schedules.alternating(stages, microbatches, chunks, warmup) for warmup in warmups]
    passes = list(schedules.in_causal_order(orders, chunks))
    index = {each: number for number, each in enumerate(passes)}
    sources = (schedules.source_of(stage, work, stages, chunks) for stage, work in passes)
    backward = np.array([work.direction == "backward" for _, work in passes])
    share = np.where(backward, _BACKWARD_SHARE, 1 - _BACKWARD_SHARE) * (1 - _OPTIMIZER_SHARE)
    return _Passes(
        np.array([stage for stage, _ in passes]),
        np.array([index[source] if source else -1 for source in sources]),
        share / (microbatches * chunks),
        np.array([work.microbatch for _, work in passes]),
    )
