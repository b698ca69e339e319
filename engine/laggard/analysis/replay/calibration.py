"""Prices a step table's long history with the dependency graph of a short profile."""

from functools import cached_property

import numpy as np

from laggard.analysis.replay.barrier import PAUSE, WORK, BarrierModel
from laggard.analysis.replay.graph import GraphModel
from laggard.analysis.replay.model import Gain, Model, Saving
from laggard.analysis.replay.profile import Part, column_medians, lower_quartiles, sample
from laggard.analysis.replay.step_shapes import Shape
from laggard.kernels.graph import table_steps
from laggard.timeline.columns import Floats

# How many of the table's steps are replayed in the graph, and the most replays that this may take.
_STEPS, _ROUNDS = 24, 6
# The profile is used only if its ranks account for this share of the saving.
_COVERED = 0.9
# If the gain is below this share of the time taken out, the correction is added, not multiplied.
_LITTLE = 0.25
# The error margin: this share of the gain, plus this share of the correction to the table's price.
_MARGIN, _MARGIN_OF_CORRECTION = 0.08, 0.06


def calibrated(table: Model, graph: Model) -> Model:
    """The table's model, corrected by the graph if the two have at least two ranks in common."""
    if not isinstance(table, BarrierModel) or not isinstance(graph, GraphModel):
        return table
    shared = np.intersect1d(table.profile.workers.rank, graph.profile.workers.rank)
    return Calibrated(table, graph, shared) if len(shared) > 1 else table


class Calibrated(BarrierModel):
    """Replays one saving in both the graph and the table's shape, and corrects by the difference.

    The graph's ranks are given the work of some of the table's steps, and only the pauses that are
    to be removed. So the profile need not have caught the fault: it only has to show how a delay
    spreads between ranks.
    """

    def __init__(self, table: BarrierModel, graph: GraphModel, ranks: np.ndarray) -> None:
        vars(self).update(vars(table))
        self._graph = graph
        self._in_table = table.profile.workers.rank.searchsorted(ranks)
        self._in_graph = graph.profile.workers.rank.searchsorted(ranks)

    def gain(self, saving: Saving, given: Saving | None = None) -> Gain:
        from_table, fit = self._gain_and_fit(saving, given)
        amounts = np.abs(saving[:, :, :-1]).sum(axis=0)
        # Transfers and unequal microbatches have no counterpart among the ranks' own times.
        if saving[:, :, -1].any() or amounts[:, self._in_table].sum() <= _COVERED * amounts.sum():
            return from_table
        size, length = amounts.max(axis=1), len(self._graph.profile.steps)
        struck = np.flatnonzero(size >= np.average(size, weights=size) / 10)
        # The graph cannot say where in a step the table's pauses fell. The table shows what they
        # cost if they come and go, or if it has found that they do not open the step.
        if saving[PAUSE].any() and (2 * len(struck) < len(size) or not fit.shape.pauses_first):
            return from_table
        count = length * min(-(-min(_STEPS, len(struck)) // length), _ROUNDS)
        rows = np.resize(struck[sample(len(struck), count)], count)
        work = self.profile.parts[self._work_part][rows] + self._steady_host_time
        work = np.where(np.isnan(work), np.nan_to_num(column_medians(work)), work)
        if given is not None:
            work -= given[WORK, rows, :-1]
        level = lower_quartiles(work[:, self._in_table])[:, None]
        pause = np.maximum(saving[PAUSE, rows, :-1], 0)
        fixed = work - saving[WORK, rows, :-1]
        by_graph = self._total_in_graph(work - level, pause)
        by_graph -= self._total_in_graph(fixed - level, 0 * pause)
        by_shape = self._total_in_shape(fit.shape, work, pause)
        by_shape -= self._total_in_shape(fit.shape, fixed, 0 * pause)
        if by_shape > _LITTLE * size[rows].sum():
            correction = (by_graph / by_shape - 1) * from_table.saved
        else:
            correction = (by_graph - by_shape) / size[rows].sum() * size
        saved = from_table.saved + correction
        total = float(saved.sum())
        margin = _MARGIN * abs(total) + _MARGIN_OF_CORRECTION * abs(float(correction.sum()))
        return Gain(saved, total - margin, total + margin)

    def _total_in_shape(self, shape: Shape, work: Floats, pause: Floats) -> float:
        alone = np.zeros(len(work), np.bool_)
        peaks, _ = table_steps.stage_peaks(
            work + pause, work, np.empty((0, 0, 0)), np.empty((0, 0)), alone, *self._stage_index
        )
        return float(shape.lengths(peaks).sum())

    def _total_in_graph(self, work: Floats, pause: Floats) -> float:
        """The graph's total time with this `work`, counted above the faster ranks' level."""
        graph, total = self._graph, 0.0
        part = Part.COMPUTE if Part.COMPUTE in graph.profile.parts else Part.UNEXPLAINED
        recorded = _lateness(graph.profile.parts[part][:, self._in_graph])
        less, paused = np.zeros((2, *graph.profile.own.shape))
        for rows in np.arange(len(work)).reshape(-1, len(recorded)):
            less[:, self._in_graph] = recorded - work[rows][:, self._in_table]
            paused[:, self._in_graph] = pause[rows][:, self._in_table]
            change = graph.saving(part, less, evenly=True) + graph.pausing(paused)
            total += float(graph.step_times(change + self._calming).sum())
        return total

    @cached_property
    def _calming(self) -> Saving:
        """A saving that removes the profile's own pauses, down to the level of the faster ranks."""
        parts = self._graph.profile.parts
        return sum(
            (
                self._graph.saving(part, np.maximum(_lateness(parts[part]), 0))
                for part in parts
                if part not in (Part.COMPUTE, Part.UNEXPLAINED)
            ),
            np.zeros(len(self._graph.graph.duration)),
        )


def _lateness(spent: Floats) -> Floats:
    """Time above the faster ranks' level. Unlike that level, it is the same in both recordings."""
    return np.asarray(spent - lower_quartiles(spent)[:, None])
