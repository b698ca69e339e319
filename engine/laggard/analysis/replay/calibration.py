"""Prices a step table's long history with the dependency graph of a short profile."""

import numpy as np

from laggard.analysis.replay.barrier import PAUSE, WORK, BarrierModel
from laggard.analysis.replay.graph import GraphModel
from laggard.analysis.replay.model import Gain, Model, Saving
from laggard.analysis.replay.profile import Part, Profile, lower_quartiles, sample
from laggard.timeline.columns import Floats, Integers

# So many of the table's steps are replayed in the graph, in at most so many rounds.
_STEPS, _ROUNDS = 24, 6
# The graph must be able to take this share of a saving, or the table prices it.
_COVERED = 0.9
# The truth lies within these shares of the gain, and of the correction to the table's price.
_MARGIN, _MARGIN_OF_CORRECTION = 0.06, 0.15


def calibrated(table: Model, graph: Model) -> Model:
    """The table's model with the graph's prices, or as it is if they share too few ranks."""
    if not isinstance(table, BarrierModel) or not isinstance(graph, GraphModel):
        return table
    shared = np.intersect1d(table.profile.workers.rank, graph.profile.workers.rank)
    return _Calibrated(table, graph, shared) if len(shared) > 1 else table


class _Calibrated(BarrierModel):
    """Gives the graph's ranks the lateness of some of the table's steps, and fixes it there.

    So the profile need not have caught the fault: it supplies only how lateness travels.
    """

    def __init__(self, table: BarrierModel, graph: GraphModel, ranks: np.ndarray) -> None:
        vars(self).update(vars(table))
        self._graph = graph
        self._in_table = table.profile.workers.rank.searchsorted(ranks)
        self._in_graph = graph.profile.workers.rank.searchsorted(ranks)
        pauses = set(table.profile.parts) - {self._work_part}
        self._layers = {
            WORK: set(Part) - pauses,
            PAUSE: pauses,
        }

    def gain(self, saving: Saving, given: Saving | None = None) -> Gain:
        from_table = super().gain(saving, given)
        amounts = np.abs(saving[:, :, :-1]).sum(axis=0)
        size = amounts.max(axis=1)
        # Transfers and unequal microbatches have no counterpart among the ranks' own times.
        if saving[:, :, -1].any() or amounts[:, self._in_table].sum() <= _COVERED * amounts.sum():
            return from_table
        length = len(self._graph.profile.steps)
        struck = np.flatnonzero(size >= np.average(size, weights=size) / 10)
        count = length * min(-(-min(_STEPS, len(struck)) // length), _ROUNDS)
        rounds = np.resize(struck[sample(len(struck), count)], count).reshape(-1, length)
        before = np.zeros_like(saving) if given is None else given
        from_graph = sum(
            self._total_in_graph(rows, before[:, rows])
            - self._total_in_graph(rows, before[:, rows] + saving[:, rows])
            for rows in rounds
        )
        if np.isnan(from_graph):
            return from_table
        correction = (from_graph - from_table.saved[rounds].sum()) / size[rounds].sum() * size
        saved = from_table.saved + correction
        total = float(saved.sum())
        margin = _MARGIN * abs(total) + _MARGIN_OF_CORRECTION * abs(float(correction.sum()))
        return Gain(saved, total - margin, total + margin)

    def _total_in_graph(self, rows: Integers, saved: Floats) -> float:
        """The graph's time if its steps were these less `saved`; NaN if it cannot be made so."""
        graph = self._graph
        change = np.zeros(len(graph.graph.duration))
        for layer, parts in self._layers.items():
            wanted = _lateness(self.profile, parts, rows, self._in_table)
            recorded = _lateness(graph.profile, parts, np.arange(len(rows)), self._in_graph)
            amounts = np.zeros(graph.profile.own.shape)
            amounts[:, self._in_graph] = recorded - wanted + saved[layer][:, self._in_table]
            change += graph.placed(parts, np.nan_to_num(amounts))
        lacking = np.maximum(change - graph.graph.duration, 0).sum()
        if lacking > (1 - _COVERED) * np.abs(change).sum():
            return np.nan
        return float(graph.step_times(change).sum())


def _lateness(profile: Profile, parts: set[Part], rows: Integers, columns: Integers) -> Floats:
    """Time in these parts beyond the faster ranks'. Recordings differ in the level, not in this."""
    spent = np.zeros((len(rows), len(columns)))
    for part in profile.parts:
        if part in parts:
            spent += profile.parts[part][np.ix_(rows, columns)]
    return np.asarray(spent - lower_quartiles(spent)[:, None])
