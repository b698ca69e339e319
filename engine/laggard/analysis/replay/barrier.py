"""The model of a step table: a step is its slowest ranks' own time, and then a transfer."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.replay.model import Gain, Link, Model, Saving, Transfers
from laggard.analysis.replay.profile import (
    Part,
    Profile,
    column_medians,
    mean,
    median,
    of_ranks,
    robust_sigma,
    row_medians,
    sample,
    weighted_quantile,
)
from laggard.analysis.replay.step_shapes import Fit, fit_shapes
from laggard.analysis.replay.table_contention import without_cost_of_waiting
from laggard.kernels.graph import table_steps
from laggard.kernels.graph.table_steps import MOST_OWN, MOST_PAUSE, MOST_WORK, PAUSE_THERE
from laggard.timeline.columns import Floats, Integers, Mask

# If a rank's step is this share longer than its peers', it did not finish the step with them.
_OUT_OF_STEP = 0.02
# How many steps, and ranks of a stage, are sampled to learn how a job behaves.
_SAMPLE_STEPS, _SAMPLE_RANKS = 96, 32
# How many of the steps that a saving changes are sampled to compare the shapes' answers.
_COMPARED_STEPS = 512
# Work that varies less than this from step to step is no sign of unequal microbatches.
_EVEN = 0.015
# How far below and above the shapes' answers the truth can lie, as shares of the gain. It is more
# often above, as a table cannot always show that waiting slows a victim's kernels.
_MARGINS, _MARGINS_OF_A_PIPELINE = (0.08, 0.18), (0.12, 0.12)

# The first axis of a saving. After the ranks, each layer has one more column: in WORK the transfer
# time saved, and in PAUSE the share of the cost of unequal microbatches that is removed.
WORK, PAUSE = range(2)


class _Steps(NamedTuple):
    """The steps as they are once a saving is taken out. The last axis of each array is the step."""

    peaks: Floats
    # By how much pauses after the last collective lengthen each step. Peers wait for them in the
    # next one, but they count once, in the step of their cause, and cannot pass for a transfer.
    overrun: Floats
    transfer_saved: Floats
    share_evened: Floats

    def at(self, rows: Integers) -> "_Steps":
        return _Steps(*(np.take(values, rows, axis=-1) for values in self))


class BarrierModel(Model):
    """A saving is an array of [WORK or PAUSE, step, rank], with one extra column for the whole job.

    Work is spread over a step, and a pause falls in one place. The rule by which they add up over
    ranks and stages is the step's shape (see `step_shapes`). Several shapes may fit one table.
    """

    def __init__(
        self, profile: Profile, *, sees_transfers: bool, microbatches: int | None = None
    ) -> None:
        self.profile = without_cost_of_waiting(profile)
        self._sees_transfers, self._microbatches = sees_transfers, microbatches
        self._work_part = Part.COMPUTE if Part.COMPUTE in profile.parts else Part.UNEXPLAINED
        self._stages = list(profile.workers.stages.values())
        self._stage_index = np.concatenate(self._stages), np.cumsum([0, *map(len, self._stages)])
        self._follows = np.append(False, np.diff(profile.steps) == 1)
        usual = row_medians(profile.step_ns)
        self._late = np.empty((0, 0))
        if (_row_max(profile.step_ns) > (1 + _OUT_OF_STEP) * usual).any():
            self._late = table_steps.late_endings(
                profile.step_ns, usual, self.profile.own, self._follows, _OUT_OF_STEP
            )
        self._recorded = self._after(None)
        self._peaks = self._recorded.peaks
        self._slowest = self._peaks[MOST_OWN].max(axis=0)
        # The time from one step's last collective to the next step's.
        self._between = np.fmax(usual, self._slowest)

    def step_times(self, saving: Saving | None = None) -> Floats:
        recorded = self.recorded_times()
        return recorded if saving is None else recorded - self.gain(saving).saved

    def gain(self, saving: Saving, given: Saving | None = None) -> Gain:
        return self._gain_and_fit(saving, given)[0]

    def _gain_and_fit(self, saving: Saving, given: Saving | None) -> tuple[Gain, Fit]:
        """Prices the saving under every shape that fits, and takes the median answer."""
        before = self._recorded if given is None else self._after(given)
        after = self._after(saving if given is None else given + saving)
        changed = (after.peaks != before.peaks).any(axis=(0, 1)) | (saving[:, :, -1] != 0).any(0)
        rows = np.flatnonzero(changed | (after.overrun != before.overrun))
        saved = np.zeros(len(changed))
        if not len(rows):
            return Gain(saved, 0.0, 0.0), self._fits[0]
        some = rows[sample(len(rows), _COMPARED_STEPS)]
        totals = self._saved(self._fits, before, after, some).sum(axis=1) * len(rows) / len(some)
        weights = np.array([fit.weight for fit in self._fits])
        low, middle, high = (weighted_quantile(totals, weights, q) for q in (0.1, 0.5, 0.9))
        likeliest = self._fits[np.argmax(totals == middle)]
        saved[rows] = self._saved([likeliest], before, after, rows)[0]
        total = float(saved.sum())
        below, above = _MARGINS_OF_A_PIPELINE if len(self._stages) > 1 else _MARGINS
        low, high = low - below * abs(total), high + above * abs(total)
        return Gain(saved, total + low - middle, total + high - middle), likeliest

    def saving(self, part: Part, amounts: Floats, *, evenly: bool = False) -> Saving:
        saving = self._nothing()
        layer = WORK if part is self._work_part else PAUSE
        np.copyto(saving[layer, :, :-1], amounts, where=amounts == amounts)
        return saving

    def evening(self, compute: Floats) -> Saving:
        moved = np.empty_like(compute)
        for columns in self._stages:
            own = of_ranks(compute, columns)
            counts = np.maximum(np.count_nonzero(own == own, axis=1), 1)
            above = own - (np.nansum(own, axis=1) / counts)[:, None]
            # Even input leaves the GPUs as different as they were.
            moved[:, columns] = above - _differences_of_gpus(above, mean(own))
        saving = self.saving(self._work_part, moved)
        saving[PAUSE, :, -1] = 1
        return saving

    def transfers(self) -> Transfers:
        whole = ~np.isnan(self.profile.own.sum(axis=1)) & self._sees_transfers
        if not whole.any():
            return Transfers([], *np.empty((2, len(whole), 0)))
        actual = np.where(whole, self._exposed, np.nan)[:, None]
        return Transfers([Link()], actual, np.full_like(actual, np.nanquantile(actual, 0.25)))

    def transfer_saving(self, slow: Mask, transfers: Transfers) -> Saving:
        saving = self._nothing()
        excess = transfers.actual - transfers.usual
        # A step that lacks a rank may also have waited for it, so it costs no more than the others.
        unseen = np.minimum(self._exposed[:, None] - transfers.usual, median(excess[slow])).clip(0)
        excess = np.where(slow, np.where(np.isnan(excess), unseen, excess), 0)
        saving[WORK, :, -1] = np.nansum(excess, axis=1)
        return saving

    def recorded_times(self) -> Floats:
        return np.asarray(self._between + self._recorded.overrun)

    def ideal_times(self) -> Floats:
        ideal = np.full((len(self._stages), 1), self._ideal_work)
        return np.full(len(self._between), self._lengths_of_work(ideal)[0] + self._ideal_rest)

    def mixed_totals(self, label: Integers, as_recorded: Mask) -> Floats:
        return np.array([self._total(kept[label]) for kept in as_recorded])

    def lone_totals(self, label: Integers) -> Floats:
        labels = int(label.max()) + 1
        if labels < len(label) or labels == 1:
            return self.mixed_totals(label, np.eye(labels, dtype=np.bool_))
        work = np.fmax(self.profile.own, self._ideal_work)
        totals = np.empty(labels)
        # Replay each stage with a few amounts of work, and interpolate for each of its ranks.
        amounts = np.geomspace(max(self._ideal_work, 1), max(work.max(), 1) + 1, 64)
        for stage, columns in enumerate(self._stages):
            alone = np.full((len(self._stages), len(amounts)), self._ideal_work)
            alone[stage] = amounts
            lengths = np.interp(of_ranks(work, columns), amounts, self._lengths_of_work(alone))
            totals[label[columns]] = lengths.sum(axis=0)
        return totals + len(work) * self._ideal_rest

    def type_totals(self) -> dict[str, float]:
        steps, totals = len(self._between), {}
        for part, spent in self.profile.parts.items():
            most = np.array([_row_max(of_ranks(spent, columns)) for columns in self._stages])
            lengths = self._lengths_of_work(most + self._ideal_work - mean(spent))
            totals[part.name.lower()] = float(lengths.sum()) + steps * self._ideal_rest
        rest = float(self._rest.sum()) - steps * self._ideal_rest
        return totals | {"communication": float(self.ideal_times().sum()) + rest}

    def ideal_saving(self, ranks: Mask) -> Saving:
        saving = self._nothing()
        for part, spent in self.profile.parts.items():
            saving += self.saving(part, np.where(ranks, spent - mean(spent), 0))
        return saving

    @cached_property
    def _fits(self) -> list[Fit]:
        rows = sample(len(self._between), _SAMPLE_STEPS)
        own = self.profile.own[rows]
        # Leave out steps that lack the usually slowest rank, since nothing explains their length.
        whole = ~np.isnan(own[:, np.argmax(np.nan_to_num(np.fmin.reduce(own, axis=0)))])
        rows = rows[whole] if whole.any() else rows
        columns = sample(self.profile.own.shape[1], _SAMPLE_RANKS)
        work = self.profile.parts[self._work_part][np.ix_(rows, columns)]
        spread = robust_sigma(np.diff(work, axis=0)) / math.sqrt(2) / max(median(work), 1)
        return fit_shapes(
            np.ascontiguousarray(self._peaks[:, :, rows]),
            self._between[rows],
            median(work) + self._steady_host_time,
            spread if spread > _EVEN else 0.0,
            self._microbatches,
        )

    def _lengths_of_work(self, work: Floats) -> Floats:
        """Step lengths if each stage works for `work[stage, step]` and none pauses."""
        peaks = np.repeat(work[None], len(self._peaks), axis=0)
        peaks[[MOST_PAUSE, PAUSE_THERE]] = 0
        return self._fits[0].shape.lengths(peaks)

    def _saved(self, fits: list[Fit], before: _Steps, after: _Steps, rows: Integers) -> Floats:
        """The time saved, as [fit, row]."""
        recorded, between = self._recorded.at(rows), self._between[rows]

        def lengths(fit: Fit, steps: _Steps, rest: Floats) -> Floats:
            rest = rest - steps.transfer_saved - fit.cost_of_uneven_input * steps.share_evened
            slowest = steps.peaks[MOST_OWN].max(axis=0)
            between = np.maximum(fit.shape.lengths(steps.peaks) + rest, slowest)
            return np.asarray(between + steps.overrun)

        as_recorded, before, after = before is self._recorded, before.at(rows), after.at(rows)
        saved = np.empty((len(fits), len(rows)))
        for index, fit in enumerate(fits):
            rest = between - fit.shape.lengths(recorded.peaks)
            first = between + recorded.overrun if as_recorded else lengths(fit, before, rest)
            saved[index] = first - lengths(fit, after, rest)
        return saved

    def _after(self, saving: Saving | None) -> _Steps:
        peaks, latest = table_steps.stage_peaks(
            self.profile.own,
            self.profile.parts[self._work_part],
            np.empty((0, 0, 0)) if saving is None else saving,
            self._late,
            self._follows,
            *self._stage_index,
        )
        unseen = np.isinf(peaks)
        if unseen.any():
            # Where a stage did not record a step, assume its usual times.
            peaks[unseen] = np.nan
            usual = row_medians(peaks.reshape(-1, len(latest))).reshape(*peaks.shape[:2], 1)
            peaks = np.where(unseen, np.nan_to_num(usual), peaks)
        peaks[[MOST_WORK, table_steps.WORK_THERE]] += self._steady_host_time
        peaks[[MOST_PAUSE, PAUSE_THERE]] -= self._steady_host_time
        whole_job = np.zeros((2, len(latest))) if saving is None else saving[:, :, -1]
        return _Steps(peaks, latest - np.roll(latest, 1) * self._follows, *whole_job)

    @cached_property
    def _steady_host_time(self) -> float:
        """The gaps between launches, which every rank has all through a step."""
        if Part.HOST not in self.profile.parts:
            return 0.0
        host = self.profile.parts[Part.HOST]
        rows, columns = sample(len(host), _SAMPLE_STEPS), sample(host.shape[1], _SAMPLE_RANKS)
        levels = column_medians(host[np.ix_(rows, columns)])
        return max(float(np.quantile(np.nan_to_num(levels), 0.25)), 0.0)

    @cached_property
    def _rest(self) -> Floats:
        """The part of each step's length that its shape does not explain."""
        return np.asarray(self._between - self._fits[0].shape.lengths(self._peaks))

    @cached_property
    def _exposed(self) -> Floats:
        """The slowest rank's communication time, corrected for what other faults add or hide."""
        return np.maximum(self._rest + median(self._between - self._slowest - self._rest), 0)

    @cached_property
    def _ideal_work(self) -> float:
        return mean(self.profile.own)

    @cached_property
    def _ideal_rest(self) -> float:
        return median(self._rest) - self._fits[0].cost_of_uneven_input

    def _total(self, recorded: Mask) -> float:
        if recorded.all():
            return float(self.replayed.sum())
        work = np.empty(self._peaks.shape[1:])
        for stage, columns in enumerate(self._stages):
            kept = columns[recorded[columns]]
            work[stage] = _row_max(self.profile.own[:, kept])
            if len(kept) < len(columns):
                work[stage] = np.maximum(work[stage], self._ideal_work)
        # Transfers belong to no one rank, so they stay as recorded while most ranks do.
        rest = self._rest if recorded.mean() > 0.5 else self._ideal_rest
        return float((self._lengths_of_work(work) + rest).sum())

    def _nothing(self) -> Saving:
        steps, ranks = self.profile.own.shape
        return np.zeros((2, steps, ranks + 1))


def _differences_of_gpus(above: Floats, work: float) -> Floats:
    """Each rank's mean lead, less what luck explains and what is too much for a sound GPU."""
    steps = np.maximum(np.count_nonzero(above == above, axis=0), 1)
    lead = np.nansum(above, axis=0) / steps
    luck, seen = mean((above - lead) ** 2 / np.maximum(steps - 1, 1)), mean(lead**2)
    variance = min(seen - luck, (thresholds.SOUND_SPREAD * work) ** 2)
    return np.asarray(lead * (math.sqrt(variance / seen) if variance > 0 else 0))


def _row_max(matrix: Floats) -> Floats:
    return np.asarray(np.fmax.reduce(matrix, axis=1, initial=0.0))
