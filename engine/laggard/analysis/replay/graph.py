"""The model of a trace or an op log: a dependency graph, replayed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from laggard.analysis.replay.contention import Contention
from laggard.analysis.replay.model import Link, Model, Saving, Transfers, Variation
from laggard.analysis.replay.profile import (
    Part,
    Profile,
    Workers,
    mean,
    median,
    row_medians,
    weighted_median,
)
from laggard.kernels.graph.replay import Dag, Taps, finish_times, replay_mixtures
from laggard.timeline.columns import (
    Floats,
    Integers,
    Mask,
    group_max,
    group_median,
    number_groups,
    split_rows,
)


@dataclass(frozen=True)
class Work:
    """The first nodes of a graph: stretches of a rank's own time."""

    parts: dict[Part, NDArray[np.floating]]
    # Nodes with the same `piece` in one step and rank form a unit of work. A piece is the same work
    # on every rank of a stage.
    piece: Integers
    # Units with the same `pair` in a step and rank are a forward pass and its backward pass.
    forward: Mask
    pair: Integers


@dataclass(frozen=True)
class Messages:
    """The nodes after the work: one for each member of each communication."""

    # Index into `links`, or -1 if the transfer cannot be told from waiting.
    link: Integers
    links: list[Link]
    # Communications of one class move the same amount of data between the same number of ranks.
    size_class: Integers
    match: Integers


@dataclass(frozen=True)
class Graph:
    steps: Integers
    workers: Workers
    dag: Dag
    # How to compute each step's length from the nodes' finish times; a slot is a step.
    taps: Taps
    duration: Floats
    # For each work and message node: its cell (step index * ranks + rank index), and an index into
    # `types`.
    cell: Integers
    type: NDArray[np.int8]
    types: list[str]
    work: Work
    messages: Messages
    # [step, rank], as recorded.
    step_ns: Floats
    # [step, rank]: recorded too poorly to say where the time went.
    blind: Mask | None = None


class GraphModel(Model):
    """A saving has one entry for each node."""

    def __init__(self, graph: Graph, contention: Contention | None = None) -> None:
        self.graph = graph
        self._work = slice(0, len(graph.work.piece))
        self._messages = slice(self._work.stop, len(graph.cell))
        self._cell = graph.cell[self._work]
        self._contention, self._parts = contention, dict(graph.work.parts)
        if contention:
            self._parts[Part.COMPUTE] = self._parts[Part.COMPUTE] - contention.recorded
        self._spent = {part: self._totals(ns) for part, ns in self._parts.items()}
        parts = {part: self._known(part) for part in graph.work.parts}
        own = np.asarray(sum(parts.values()))
        self.profile = Profile(graph.steps, graph.workers, graph.step_ns, own, parts)

    @property
    def baseline(self) -> Floats:
        """The durations that the ideal job is measured against."""
        return self.graph.duration

    def step_times(self, saving: Saving | None = None) -> Floats:
        if saving is None:
            return self.times_of(self.graph.duration)
        durations = np.maximum(self.graph.duration - saving, 0)
        return self.times_of(self._contention.settled(durations) if self._contention else durations)

    def times_of(self, durations: Floats) -> Floats:
        taps, tapped = self.graph.taps, self._tapped
        finish = finish_times(self.graph.dag, durations)[tapped]
        return np.asarray(np.bincount(taps.slot[tapped], finish * taps.weight[tapped], taps.slots))

    def saving(self, part: Part, amounts: Floats, *, evenly: bool = False) -> Saving:
        amounts = self._guess_unknown(part, amounts)
        above = np.zeros(len(self._cell)) if evenly else self._above_peers(part, amounts == 0)
        excess = self._totals(above)
        located, usual = np.clip(amounts, 0, excess), self._spent[part] - excess
        saving = np.zeros(len(self.graph.duration))
        saving[self._work] = above * _ratio(located, excess)[self._cell]
        spread = _ratio(amounts - located, usual)[self._cell]
        saving[self._work] += (self._parts[part] - above) * spread
        return saving

    def pausing(self, amounts: Floats) -> Saving:
        """Opens each step of each rank with a new pause of `amounts[step, rank]`."""
        # A cell's first node only marks when its step begins.
        nodes = np.flatnonzero(np.diff(self._cell, prepend=-1)) + 1
        nodes = nodes[nodes < len(self._cell)]
        saving = np.zeros(len(self.graph.duration))
        saving[nodes] = -amounts.ravel()[self._cell[nodes]]
        return saving

    def evening(self, compute: Floats) -> Saving:
        spent, (unit, owner) = self._shares_of(compute), self._units(self._microbatch)
        units = np.bincount(unit, spent)
        step, rank = np.divmod(self._cell[owner], len(self.graph.workers.rank))
        piece = self._microbatch[owner]
        stage = self.graph.workers.stage[rank]
        # A piece's usual time comes from all steps, but work moves only within its step and stage.
        alike, _ = number_groups(stage, self._kind_of(piece))
        usual = _ratio(np.bincount(alike, units), np.bincount(alike))[alike]
        shared, _ = number_groups(step, stage)
        even = _ratio(np.bincount(shared, units), np.bincount(shared, usual))[shared] * usual
        moved = _ratio(units - even, units)
        saving = np.zeros(len(self.graph.duration))
        saving[self._work] = spent * moved[unit]
        return saving

    def variation(self, compute: Floats) -> Variation | None:
        work = self.graph.work
        spread = self._deviations(compute, self._microbatch)[1]
        deviation, _, owner = self._deviations(compute, 2 * self._microbatch + work.forward)
        pair, pairs = number_groups(self._cell[owner], work.pair[owner])
        forward = np.bincount(pair, deviation * work.forward[owner], pairs)
        backward = np.bincount(pair, deviation * ~work.forward[owner], pairs)
        scale = float(np.sqrt((forward**2).sum() * (backward**2).sum()))
        return Variation(spread, float(forward @ backward) / scale if scale else 0.0)

    def _deviations(self, compute: Floats, piece: Integers) -> tuple[Floats, float, Integers]:
        """Each unit's distance from its rank's usual time, the spread, and a node of each."""
        spent, (unit, owner) = self._shares_of(compute), self._units(piece)
        units, rank = np.bincount(unit, spent), self._cell[owner] % len(self.graph.workers.rank)
        alike, _ = number_groups(rank, self._kind_of(piece[owner]))
        usual = group_median(alike, units, int(alike.max()) + 1)[alike]
        deviation = units - usual
        # A weighted median, so that no spike and no single rank sets the spread.
        middle = weighted_median(np.abs(_ratio(deviation, usual)), usual)
        return np.clip(deviation, -4 * middle * usual, 4 * middle * usual), 1.4826 * middle, owner

    def transfers(self) -> Transfers:
        messages, steps = self.graph.messages, len(self.graph.steps)
        rows, cell = self._link_cells
        if not len(rows):
            return Transfers([], *np.empty((2, steps, 0)))
        match, matches = number_groups(messages.match[rows])
        moving = self.graph.duration[self._messages][rows]
        actual = np.bincount(match, moving) / np.bincount(match)
        cell = group_max(match, cell, matches)
        size_class, classes = number_groups(group_max(match, messages.size_class[rows], matches))
        usual = np.empty(matches)
        for own in split_rows(size_class, classes):
            # A low quantile, since half of the links or of the time may be the slow ones.
            cells, _ = number_groups(cell[own])
            usual[own] = np.quantile(np.bincount(cells, actual[own]) / np.bincount(cells), 0.25)
        size = steps * len(messages.links)
        absent = np.where(np.bincount(cell, minlength=size) > 0, 0, np.nan)
        tables = np.array([np.bincount(cell, ns, size) + absent for ns in (actual, usual)])
        return Transfers(messages.links, *tables.reshape(2, steps, -1))

    def transfer_saving(self, slow: Mask, transfers: Transfers) -> Saving:
        rows, cell = self._link_cells
        rows, cell = rows[slow.ravel()[cell]], cell[slow.ravel()[cell]]
        actual, usual = transfers.actual.ravel()[cell], transfers.usual.ravel()[cell]
        nodes = rows + self._messages.start
        saving = np.zeros(len(self.graph.duration))
        saving[nodes] = self.graph.duration[nodes] * (1 - usual / np.maximum(actual, usual + 1))
        return saving

    def recorded_times(self) -> Floats:
        step_ns = self.graph.step_ns
        return np.asarray(np.nansum(step_ns, axis=1) / np.count_nonzero(step_ns == step_ns, axis=1))

    def ideal_times(self) -> Floats:
        return self.times_of(self.ideal)

    def mixed_totals(self, label: Integers, as_recorded: Mask) -> Floats:
        return self._mixtures(label[self.graph.cell % len(label)], as_recorded)

    def lone_totals(self, label: Integers) -> Floats:
        return self.mixed_totals(label, np.eye(int(label.max()) + 1, dtype=np.bool_))

    def type_totals(self) -> dict[str, float]:
        types = self.graph.types
        used = np.flatnonzero(np.bincount(self.graph.type, minlength=len(types)))
        totals = self._mixtures(self.graph.type, np.eye(len(types), dtype=np.bool_)[used])
        return {types[index]: float(total) for index, total in zip(used, totals, strict=True)}

    def ideal_saving(self, ranks: Mask) -> Saving:
        saving = np.zeros(len(self.graph.duration))
        nodes = np.flatnonzero(ranks[self.graph.cell % len(ranks)])
        saving[nodes] = self.baseline[nodes] - self.ideal[nodes]
        return saving

    @cached_property
    def ideal(self) -> Floats:
        """Each node's duration in the ideal job."""
        ideal = self.graph.duration.copy()
        ideal[self._work] = self._average_work()
        size_class, classes = number_groups(self.graph.messages.size_class)
        for own in split_rows(size_class, classes):
            ideal[self._messages][own] = median(self.graph.duration[self._messages][own])
        return np.maximum(ideal, 0)

    def _average_work(self) -> Floats:
        """Each unit takes the mean of its kind, with the work shared equally between stages."""
        pauses = (Part.DATALOAD, Part.GC, Part.CHECKPOINT)
        parts, workers = self.graph.work.parts, self.graph.workers
        # A pause has no place of its own in the ideal step; its time is spread over the rest.
        recorded = np.asarray(sum(ns for part, ns in parts.items() if part not in pauses), float)
        unit, owner = self._units(self.graph.work.piece)
        stage = workers.stage[self._cell[owner] % len(workers.rank)]
        alike, _ = number_groups(stage, self.graph.work.piece[owner])
        average = (np.bincount(alike, np.bincount(unit, recorded)) / np.bincount(alike))[alike]
        unknown = np.isnan(self.profile.own)
        own = mean(np.where(unknown, np.nan, sum(self._totals(ns) for ns in parts.values())))
        steady = np.where(unknown, np.nan, self._totals(recorded))
        for number, columns in workers.stages.items():
            average[stage == number] *= own / max(mean(steady[:, columns]), 1)
        return np.asarray((recorded + 1) * (average / np.bincount(unit, recorded + 1))[unit])

    def _kind_of(self, piece: Integers) -> Integers:
        """Pieces of one kind should take equally long."""
        return piece

    def _mixtures(self, label: NDArray[np.integer], as_recorded: Mask) -> Floats:
        labels = np.full(len(self.graph.duration), as_recorded.shape[1], np.int32)
        labels[: len(label)] = label
        chosen = np.pad(as_recorded, ((0, 0), (0, 1)))
        taps = self.graph.taps._replace(slot=np.minimum(self.graph.taps.slot, 0), slots=1)
        return replay_mixtures(self.graph.dag, taps, self.ideal, self.baseline, labels, chosen)[
            :, 0
        ]

    def _known(self, part: Part) -> Floats:
        """A part's time by step and rank. NaN where lost records would make it misleading."""
        spent = np.where(np.isnan(self.graph.step_ns), np.nan, self._spent[part])
        if self.graph.blind is not None:
            spent[self.graph.blind] = np.nan
        return spent

    def _guess_unknown(self, part: Part, amounts: Floats) -> Floats:
        """Fills in a saving for poorly recorded steps, from neighbouring steps and from peers."""
        amounts = np.nan_to_num(amounts)
        if self.graph.blind is None or not self.graph.blind.any():
            return amounts
        known = self.profile.parts[part]
        unknown = self.graph.blind & np.isnan(known)
        if part in (Part.GC, Part.CHECKPOINT):
            # The host's own spans show these, whatever became of the device's records.
            guess = self._spent[part] * amounts[~unknown].sum() / max(np.nansum(known), 1)
        else:
            around = np.pad(amounts, ((1, 1), (0, 0)), mode="reflect")
            guess = np.minimum(around[:-2], around[2:])
            for columns in self.graph.workers.stages.values():
                shared = row_medians(np.where(unknown, np.nan, amounts)[:, columns])[:, None]
                own = guess[:, columns]
                guess[:, columns] = np.where(np.abs(shared) > np.abs(own), shared, own)
        return np.where(unknown, guess, amounts)

    def _totals(self, spent: NDArray[np.floating]) -> Floats:
        shape = self.graph.step_ns.shape
        return np.asarray(np.bincount(self._cell, spent, shape[0] * shape[1]), float).reshape(shape)

    def _units(self, piece: Integers) -> tuple[Integers, Integers]:
        """Each node's unit, and one node of each unit."""
        unit, units = number_groups(self._cell, piece)
        owner = np.empty(units, np.int64)
        owner[unit] = np.arange(len(unit))
        return unit, owner

    def _shares_of(self, compute: Floats) -> Floats:
        """Each node's share of its cell's `compute`."""
        recorded = self._spent[Part.COMPUTE]
        share = _ratio(np.where(np.isnan(compute), recorded, compute), recorded)
        return np.asarray(self._parts[Part.COMPUTE] * share[self._cell])

    def _above_peers(self, part: Part, sound: Mask) -> Floats:
        """How much of each node's time in a part is more than its stage spends on that piece.

        The cells that are `sound` set the standard, since half or more of a stage may be slow.
        """
        spent, piece = self._parts[part], self.graph.work.piece
        unit, owner = self._units(piece)
        units, workers = np.bincount(unit, spent), self.graph.workers
        stage = workers.stage[self._cell[owner] % len(workers.rank)]
        alike, kinds = number_groups(stage, self._kind_of(piece[owner]))
        counted = sound.ravel()[self._cell[owner]]
        counted |= np.bincount(alike, counted, kinds)[alike] == 0
        above = np.maximum(units - group_median(alike[counted], units[counted], kinds)[alike], 0)
        return np.asarray(spent * _ratio(above, units)[unit])

    @cached_property
    def _microbatch(self) -> Integers:
        """Each work node's piece in a pipeline. Without one, a rank's step is a single piece."""
        piece = self.graph.work.piece
        return piece if len(self.graph.workers.stages) > 1 else np.zeros_like(piece)

    @cached_property
    def _tapped(self) -> Integers:
        return np.flatnonzero(self.graph.taps.slot >= 0)

    @cached_property
    def _link_cells(self) -> tuple[Integers, Integers]:
        messages = self.graph.messages
        rows = np.flatnonzero(messages.link >= 0)
        step = self.graph.cell[self._messages][rows] // len(self.graph.workers.rank)
        return rows, step * len(messages.links) + messages.link[rows]


def _ratio(part: NDArray[np.number], whole: NDArray[np.number]) -> Floats:
    """`part / whole` as a flat array, with zero where `whole` is zero."""
    return np.asarray(np.divide(part, whole, out=np.zeros(whole.shape), where=whole > 0)).ravel()
