"""The model of a step table: a step is its slowest rank's work, and then a transfer."""

import math
from functools import cached_property

import numpy as np

from laggard.analysis.replay.model import Link, Model, Saving, Transfers
from laggard.analysis.replay.profile import Part, Profile, mean, median, of_ranks, row_medians
from laggard.timeline.columns import Floats, Integers, Mask, split_rows

# A rank whose step is this share longer than its peers' did not end it together with them.
_OUT_OF_STEP = 0.03


class BarrierModel(Model):
    """A saving has a column for each rank, and a last one for the transfer."""

    def __init__(self, profile: Profile, *, sees_transfers: bool) -> None:
        self.profile = profile
        self._sees_transfers = sees_transfers
        self._slowest = _row_max(profile.own)
        self._recorded = _step_lengths(profile, self._slowest)
        self._rest = self._recorded - self._slowest
        self._fill = self._fill_share()

    def step_times(self, saving: Saving | None = None) -> Floats:
        if saving is None:
            return self._slowest + self._rest
        own, rest = self.profile.own - saving[:, :-1], self._rest - saving[:, -1]
        if self._fill:
            rest += self._fill * (self._other_stages(own) - self._other_stages(self.profile.own))
        return _row_max(own) + np.maximum(rest, 0)

    @property
    def _relative_error(self) -> float:
        return 0.2 if self._fill else 0.08

    def saving(self, part: Part, amounts: Floats, *, evenly: bool = False) -> Saving:
        saving = self._nothing()
        np.copyto(saving[:, :-1], amounts, where=amounts == amounts)
        return saving

    def evening(self, compute: Floats) -> Saving:
        moved = np.empty_like(compute)
        for columns in self.profile.workers.stages.values():
            own = of_ranks(compute, columns)
            counts = np.maximum(np.count_nonzero(own == own, axis=1), 1)
            moved[:, columns] = own - (np.nansum(own, axis=1) / counts)[:, None]
        return self.saving(Part.COMPUTE, moved)

    def transfers(self) -> Transfers:
        whole = ~np.isnan(self.profile.own.sum(axis=1)) & self._sees_transfers
        if not whole.any():
            return Transfers([], *np.empty((2, len(whole), 0)))
        actual = np.where(whole, self._rest, np.nan)[:, None]
        return Transfers([Link()], actual, np.full_like(actual, np.nanquantile(actual, 0.25)))

    def transfer_saving(self, slow: Mask, transfers: Transfers) -> Saving:
        saving = self._nothing()
        saving[:, -1] = np.nansum(np.where(slow, transfers.actual - transfers.usual, 0), axis=1)
        return saving

    def recorded_times(self) -> Floats:
        return self._recorded

    def ideal_times(self) -> Floats:
        return np.full(len(self._rest), self._ideal_work + self._ideal_rest)

    def mixed_totals(self, label: Integers, as_recorded: Mask) -> Floats:
        return np.array([self._total(np.flatnonzero(kept[label])) for kept in as_recorded])

    def lone_totals(self, label: Integers) -> Floats:
        labels = int(label.max()) + 1
        if labels < len(label) or labels == 1:
            return np.array([self._total(columns) for columns in split_rows(label, labels)])
        work = np.fmax(self.profile.own, self._ideal_work).sum(axis=0)
        return np.asarray(work[np.argsort(label)] + len(self._rest) * self._ideal_rest)

    def type_totals(self) -> dict[str, float]:
        steps, totals = len(self._rest), {}
        for part, spent in self.profile.parts.items():
            work = _row_max(spent) + self._ideal_work - mean(spent)
            totals[part.name.lower()] = float(work.sum()) + steps * self._ideal_rest
        return totals | {"communication": steps * self._ideal_work + float(self._rest.sum())}

    def ideal_saving(self, ranks: Mask) -> Saving:
        return self.saving(Part.COMPUTE, np.where(ranks, self.profile.own - self._ideal_work, 0))

    @cached_property
    def _ideal_work(self) -> float:
        return mean(self.profile.own)

    @cached_property
    def _ideal_rest(self) -> float:
        if not self._fill:
            return median(self._rest)
        even = (len(self.profile.workers.stages) - 1) * self._ideal_work
        return max(
            median(self._rest + self._fill * (even - self._other_stages(self.profile.own))), 0
        )

    def _total(self, recorded: Integers) -> float:
        own = self.profile.own
        if len(recorded) == own.shape[1]:
            return float(self.replayed.sum())
        work = np.maximum(_row_max(own[:, recorded]), self._ideal_work)
        # Transfers belong to no one rank, so they stay as recorded while most ranks do.
        rest = self._rest if 2 * len(recorded) > own.shape[1] else self._ideal_rest
        return float((work + rest).sum())

    def _other_stages(self, own: Floats) -> Floats:
        """The work of all stages but the slowest, through which the pipeline fills and drains."""
        slowest = np.array(
            [_row_max(own[:, columns]) for columns in self.profile.workers.stages.values()]
        )
        return np.asarray(slowest.sum(axis=0) - slowest.max(axis=0))

    def _fill_share(self) -> float:
        """One over the microbatches, going by the slowest stage's idle time; 0 if no pipeline."""
        if len(self.profile.workers.stages) < 2 or not self._rest.any():
            return 0.0
        others = median(self._other_stages(self.profile.own))
        # Other communication inflates that idle time, and no pipeline runs on very few
        # microbatches.
        fewest = max(len(self.profile.workers.stages), 4)
        return 1 / max(math.ceil(others / max(median(self._rest), 1)), fewest)

    def _nothing(self) -> Saving:
        steps, ranks = self.profile.own.shape
        return np.zeros((steps, ranks + 1))


def _step_lengths(profile: Profile, slowest: Floats) -> Floats:
    """A pause after a step's last collective lengthens the next step of all other ranks.

    It is counted once, in the step of its cause, where it cannot pass for a slow transfer.
    """
    usual = row_medians(profile.step_ns)
    spills = _row_max(profile.step_ns) > (1 + _OUT_OF_STEP) * usual
    rows = np.flatnonzero(spills | np.append(False, spills[:-1]))
    least_wait = np.fmin.reduce(profile.step_ns[rows] - profile.own[rows], axis=1)
    usual[rows] = np.where(np.isnan(least_wait), usual[rows], slowest[rows] + least_wait)
    return np.asarray(np.fmax(usual, slowest))


def _row_max(matrix: Floats) -> Floats:
    return np.asarray(np.fmax.reduce(matrix, axis=1, initial=0.0))
