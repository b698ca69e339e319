"""Machine or work? Compares equal operators between ranks, or with a rank's own past.

A slow device slows most different operators on equal work. More work slows a few of them, or
changes their shapes. So each suspect is judged by the spread of its operators' ratios, and not by
their sum.
"""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.excess.shapes import Sample
from laggard.analysis.diagnosis.excess.statistics import sampled_rows
from laggard.analysis.diagnosis.results import Operator
from laggard.analysis.replay.profile import Profile, column_medians, robust_sigma
from laggard.lake import StoredJob
from laggard.timeline.columns import Floats, Integers, Mask

# The time of these follows the data, even where their shapes are equal.
_FOLLOWS_DATA = re.compile(r"attn|attention|fmha|flash|sdpa|grouped|moe|expert|embedding", re.I)
# Memory bandwidth bounds these, so a GPU whose clock is down may run them at full speed.
_MEMORY_BOUND = re.compile(
    r"elementwise|norm|multi_tensor|adam|softmax|reduce|copy|fill|dropout|triton_(poi|red|per)",
    re.I,
)
_SAMPLED_RANKS = 32
_SAMPLED_STEPS = 32
_RANKS_AT_ONCE = 256
_MOST_OPERATORS = 48
_MOST_VALUES = 2**23
_MOST_LISTED = 8
# An operator is listed if it holds one part in so many of the extra time.
_SMALLEST_LISTED = 25
_KEY = ["name", "shape"]


@dataclass(frozen=True)
class Comparison:
    """Arrays with an entry for each suspect."""

    # How much longer the typical operator takes there than on sound ranks.
    ratio: Floats
    # How much longer all its compute takes than a sound device would need for the same work.
    overall_ratio: Floats
    # The share of its compute that could be compared.
    compared: Floats
    # Whether most of its different operators are slower.
    broadly_slower: Mask
    # Whether input sizes show that what was compared is equal work.
    sized: Mask
    # Whether nothing else could explain that: the work is known to be equal, or all are slower.
    conclusive: Mask


@dataclass(frozen=True)
class OperatorTimes:
    """The operators that take most time, each with one shape. Arrays are [step, rank, operator]."""

    names: list[str]
    # Whether its input sizes are known, and not only its name or its launch grid.
    sized: Mask
    # Whether `per_call` comes from calls that ran beside no communication.
    clear: Mask
    per_call: NDArray[np.float32]
    total: NDArray[np.float32]
    # [step, rank]: the time of all operators, these and others.
    everything: Floats

    @cached_property
    def slowness(self) -> Floats:
        """[step, rank]: how long equal operators take there, against the job's median."""
        ratios = self.per_call / np.maximum(_over_cells(self.per_call), 1)
        weight = np.nan_to_num(_over_cells(self.total)) * self._reliability
        if weight[self.clear].sum() >= thresholds.ENOUGH_COMPARED * weight.sum():
            weight = weight * self.clear
        weight = weight.astype(np.float32)
        present = (ratios == ratios) @ weight
        # An operator or two cannot speak for a rank that mostly ran others.
        present[present < thresholds.ENOUGH_COMPARED * weight.sum()] = np.nan
        with np.errstate(invalid="ignore"):
            return np.asarray(np.nan_to_num(ratios) @ weight / present, np.float64)

    def compare(self, slow: Sample, sound: Sample, *, clear_only: bool = False) -> Comparison:
        usual = _over_cells(_cells(self.per_call, sound))
        rows = np.flatnonzero(slow.rows)
        own = np.ix_(rows[:: -(-len(rows) // _SAMPLED_STEPS)], slow.columns)
        ratios = _over_steps(self.per_call[own]) / np.maximum(usual, 1)
        whole = np.maximum(_over_steps(self.everything[own][:, :, None]), 1)
        share = np.nan_to_num(np.nan_to_num(self.total[own]).mean(axis=0) / whole)
        usable = (ratios > 0) & (self.clear | (not clear_only))
        share, ratios = share * usable, np.where(usable, ratios, 1.0)
        typical = _weighted_medians(ratios, share / ratios * self._reliability)
        margin = 2 * self._noise / np.sqrt(len(own[0]))
        # What could not be measured well is taken to run as the typical operator does.
        steady = share * (margin < thresholds.EXPLAINS * np.abs(typical - 1)[:, None])
        # Nor is more than that put down to the device where the data may be the reason.
        most = np.where(_matching(_FOLLOWS_DATA, self.names), typical[:, None], np.inf)
        at_sound_speed = (steady / np.minimum(ratios, most)).sum(axis=1)
        at_sound_speed += (1 - steady.sum(axis=1)) / typical
        slowdown = np.maximum(typical - 1, thresholds.MOST_OPERATORS * (1 / at_sound_speed - 1))
        broad, unanimous = self._vote(ratios, share, margin, slowdown)
        sized = (share * self.sized).sum(axis=1) > share.sum(axis=1) / 2
        enough = share.sum(axis=1) >= thresholds.ENOUGH_COMPARED
        # Kernels that only the suspect runs may be what slows its others.
        of_sound = np.nan_to_num(_over_cells(_cells(self.total, sound))) * usable
        whole_of_sound = _over_cells(_cells(self.everything[:, :, None], sound))
        alike = share.sum(axis=1) * whole_of_sound >= thresholds.MOST_OPERATORS * of_sound.sum(
            axis=1
        )
        conclusive = enough & alike & (sized | unanimous)
        return Comparison(typical, 1 / at_sound_speed, share.sum(axis=1), broad, sized, conclusive)

    def unusual_work(self, row: Integers, column: Integers) -> tuple[Floats, Floats]:
        """For each place, two times beyond the rank's usual ones.

        One is in shapes that it seldom runs, and the other in operators that follow their data.
        """
        usual = 2 * np.count_nonzero(self.total > 0, axis=0) > len(self.total)
        seldom = self.everything - np.nansum(self.total * usual, axis=2)
        with_data = np.nansum(self.total[:, :, _matching(_FOLLOWS_DATA, self.names)], axis=2)
        other_shapes, data = (
            time[row, column] - column_medians(time.astype(np.float64))[column]
            for time in (seldom, with_data)
        )
        return other_shapes, data

    @property
    def variation_with_data(self) -> float:
        """How much the operators that follow their data vary, if that is far more than the rest."""
        time, follows = np.nan_to_num(_over_cells(self.total)), _matching(_FOLLOWS_DATA, self.names)
        if not time[follows].any() or not time[~follows].any():
            return 0.0
        own, rest = (np.average(self._noise[k], weights=time[k]) for k in (follows, ~follows))
        return float(own) if own > thresholds.ORDINARY_NOISE + 2 * rest else 0.0

    def _vote(
        self, ratios: Floats, share: Floats, margin: Floats, slowdown: Floats
    ) -> tuple[Mask, Mask]:
        """Whether most different operators are slower, and whether all are."""
        names, index = np.unique(self.names, return_inverse=True)
        of_name = np.eye(len(names))[index]
        time = share @ of_name
        ratio, margin = ((share * x) @ of_name / np.maximum(time, 1e-12) for x in (ratios, margin))
        bar = 1 + thresholds.EXPLAINS * np.maximum(slowdown[:, None], thresholds.SOUND_SPREAD)
        # The root of its time lets neither one large operator nor many small ones decide.
        voice = np.sqrt(time) * (time >= thresholds.VOTING_OPERATOR * time.sum(axis=1)[:, None])
        slower, not_slower = ratio - margin > bar, ratio + margin < bar
        against = not_slower & ~_matching(_MEMORY_BOUND, names.tolist())
        yes, no = (voice * slower).sum(axis=1), (voice * against).sum(axis=1)
        voters = np.count_nonzero(voice, axis=1)
        several = np.count_nonzero(voice * slower, axis=1) >= np.minimum(voters, 2)
        fixed_work = ~_matching(_FOLLOWS_DATA, names.tolist())
        witness = (voice * slower * fixed_work).any(axis=1)
        broad = several & witness & (yes >= thresholds.MOST_OPERATORS * (yes + no))
        unaffected = (time > 0) & (ratio + margin < 1 + (bar - 1) / 2)
        # A coarse trace, with only a forward and a backward span, has no operator to disagree.
        unanimous = ~unaffected.any(axis=1) & (voters > 2)
        return broad, np.asarray(unanimous)

    @cached_property
    def _noise(self) -> Floats:
        """By what share each operator's time varies from step to step on one rank."""
        sample = self.per_call[:_SAMPLED_STEPS, :: -(-self.per_call.shape[1] // _SAMPLED_RANKS)]
        if len(sample) < 2:
            return np.zeros(len(self.names))
        changes = np.diff(np.log(np.maximum(sample, 1), dtype=np.float64), axis=0)
        return np.array([robust_sigma(each) / 2**0.5 for each in np.moveaxis(changes, 2, 0)])

    @cached_property
    def _reliability(self) -> Floats:
        """How far each operator's time can be trusted to show its device and not its data."""
        steadiness = 1 / (1 + (self._noise / thresholds.ORDINARY_NOISE) ** 2)
        follows = _matching(_FOLLOWS_DATA, self.names)
        return steadiness if follows.all() else np.where(follows, 0.0, steadiness)


def read_operator_times(job: StoredJob, table: str, profile: Profile) -> OperatorTimes | None:
    """`table` is `kernels` or `copies`. None if it has nothing for these steps."""
    if not job.files(table):
        return None
    steps, ranks = profile.steps, profile.workers.rank
    span = int(steps[0]), int(steps[-1])
    most = max(1, min(_MOST_OPERATORS, _MOST_VALUES // profile.own.size))
    sample = job.read(table, steps=span, ranks=_spread(ranks, _SAMPLED_RANKS).tolist())
    keys = _largest_operators(sample, most)
    if keys.is_empty():
        return None
    per_call, total = np.full((2, *profile.own.shape, keys.height), np.nan, np.float32)
    everything = np.zeros(profile.own.shape)
    for first in range(0, len(ranks), _RANKS_AT_ONCE):
        batch = ranks[first : first + _RANKS_AT_ONCE].tolist()
        rows = sample if len(ranks) <= _SAMPLED_RANKS else job.read(table, steps=span, ranks=batch)
        rows = rows.filter(pl.col("step").is_in(pl.Series(steps).implode()))
        np.add.at(everything, _places(rows, profile), rows["total_ns"].to_numpy())
        rows = rows.join(keys, on=_KEY, nulls_equal=True)
        place = (*_places(rows, profile), rows["key"].to_numpy())
        clear = pl.col("clear_ns") / pl.col("clear_calls")
        each = pl.when("clear").then(clear).otherwise(pl.col("total_ns") / pl.col("calls"))
        per_call[place] = rows.select(each).to_series().to_numpy()
        total[place] = rows["total_ns"].to_numpy()
    unknown = np.isnan(profile.own)
    per_call[unknown], total[unknown], everything[unknown] = np.nan, np.nan, np.nan
    sized, ran_clear = keys["sized"].to_numpy(), keys["clear"].to_numpy()
    return OperatorTimes(keys["name"].to_list(), sized, ran_clear, per_call, total, everything)


def share_in_changing_shapes(job: StoredJob, profile: Profile, sample: Sample) -> float:
    """The share of the compute that is in shapes which a rank does not run in most steps."""
    rows = read_sample(job, profile, sample)
    usual = 2 * pl.len().over("rank", *_KEY) > pl.col("step").n_unique().over("rank")
    changing = rows.filter(pl.col("shape").is_not_null() & ~usual)["total_ns"].sum()
    return float(changing) / max(float(rows["total_ns"].sum()), 1)


def read_sample(
    job: StoredJob, profile: Profile, sample: Sample, table: str = "kernels"
) -> pl.DataFrame:
    """The table's rows for some of the sample's ranks and steps."""
    steps = profile.steps[sample.rows][-_SAMPLED_STEPS:].tolist() or [-1]
    ranks = _spread(profile.workers.rank[sample.columns], _SAMPLED_RANKS).tolist()
    rows = job.read(table, steps=(steps[0], steps[-1]), ranks=ranks)
    return rows.filter(pl.col("step").is_in(steps))


def _largest_operators(rows: pl.DataFrame, most: int) -> pl.DataFrame:
    sized = pl.col("shape").is_not_null() & ~pl.col("shape").str.starts_with("grid")
    # Without a shape, the calls that ran clear may be others, and of another size, on each rank.
    clear = pl.when(pl.col("shape").is_null()).then(pl.col("calls")).otherwise(1)
    nearly_always = (pl.col("clear_calls") >= clear).mean() >= thresholds.NEARLY_ALWAYS
    cells = rows.select(pl.struct("rank", "step").n_unique()).item()
    return (
        rows.group_by(_KEY)
        .agg(time=pl.sum("total_ns"), cells=pl.len(), clear=nearly_always)
        .filter(pl.col("cells") >= max(2, thresholds.VOTING_OPERATOR * cells))
        .sort("time", *_KEY, descending=True)
        .head(most)
        .select(*_KEY, "clear", sized=sized)
        .with_row_index("key")
    )


def _places(rows: pl.DataFrame, profile: Profile) -> tuple[Integers, Integers]:
    return profile.steps.searchsorted(rows["step"]), profile.workers.rank.searchsorted(rows["rank"])


def _cells(values: NDArray[np.floating], sample: Sample) -> NDArray[np.floating]:
    rows = _spread(np.flatnonzero(sample.rows), _SAMPLED_STEPS)
    return np.asarray(values[np.ix_(rows, _spread(sample.columns, 4 * _SAMPLED_RANKS))])


def _over_cells(values: NDArray[np.floating]) -> Floats:
    """Each operator's median."""
    flat = values.reshape(-1, values.shape[2])
    if not len(flat):
        return np.full(values.shape[2], np.nan)
    return column_medians(flat[sampled_rows(flat)].astype(np.float64))


def _over_steps(values: NDArray[np.floating]) -> Floats:
    """Each rank's median for each operator."""
    flat = values.reshape(len(values), -1).astype(np.float64)
    return column_medians(flat).reshape(values.shape[1:])


def _weighted_medians(values: Floats, weights: Floats) -> Floats:
    order = np.argsort(values, axis=1)
    passed = np.cumsum(np.take_along_axis(weights, order, axis=1), axis=1)
    middle = np.argmax(passed >= passed[:, -1:] / 2, axis=1)
    rows = np.arange(len(values))
    return np.asarray(np.where(passed[:, -1] > 0, values[rows, order[rows, middle]], 1.0))


def _matching(pattern: re.Pattern[str], names: list[str]) -> Mask:
    return np.array([bool(pattern.search(name)) for name in names])


def _spread(values: NDArray[np.integer], most: int) -> NDArray[np.integer]:
    """An odd stride, so that it does not keep to one position within the hosts."""
    return values if len(values) <= most else values[:: len(values) // most | 1]


def compare_by_name(own: pl.DataFrame, peers: pl.DataFrame) -> pl.DataFrame:
    """From rows of `kernels` and `copies`: name, own_ns and peers_ns a step, ratio and extra_ns."""

    def by_name(rows: pl.DataFrame, column: str) -> pl.DataFrame:
        cells = max(rows.select(pl.struct("rank", "step").n_unique()).item(), 1)
        return rows.group_by("name").agg((pl.sum("total_ns") / cells).alias(column))

    both = by_name(own, "own_ns").join(by_name(peers, "peers_ns"), on="name", how="left")
    here, elsewhere = pl.col("own_ns"), pl.col("peers_ns")
    extra = (here - elsewhere.fill_null(0)).round().cast(pl.Int64)
    return both.with_columns(ratio=here / elsewhere.replace(0, None), extra_ns=extra)


def extra_operators(
    job: StoredJob, profile: Profile, slow: Sample, sound: Sample
) -> list[Operator]:
    """The kernels and copies that hold the extra time of `slow`, most first."""

    def calls(sample: Sample) -> pl.DataFrame:
        return pl.concat(read_sample(job, profile, sample, name) for name in ("kernels", "copies"))

    rows = compare_by_name(calls(slow), calls(sound)).select("name", "ratio", "extra_ns")
    rows = rows.filter(pl.col("extra_ns") > pl.col("extra_ns").clip(0).sum() / _SMALLEST_LISTED)
    rows = rows.sort("extra_ns", "name", descending=True).head(_MOST_LISTED)
    return [Operator(**row) for row in rows.iter_rows(named=True)]
