"""A job of any size, reduced in one pass to what a page can draw.

Steps are cut into bins. Nothing is sampled: a bin keeps its slowest step, and a group of ranks its
latest member, so one spike or one slow rank survives any amount of reduction.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from laggard import kernels
from laggard.analysis.series.change_points import find_change_points
from laggard.analysis.step.lateness import lateness, peer_groups, work_columns
from laggard.analysis.step_matrix import StepMatrix, read_steps
from laggard.lake import StoredJob

Floats = NDArray[np.float64]

POINTS = 1500
HEAT_COLUMNS = 200
HEAT_ROWS = 128
_HELD_CELLS = 2**22
_LEVELS = 2**20
_RANKS_WITH_HISTORY = 64
_SPIKES = 24


@dataclass(frozen=True)
class Zoom:
    """Inclusive ranges of steps and ranks; None for all of them."""

    steps: tuple[int, int] | None = None
    ranks: tuple[int, int] | None = None


@dataclass(frozen=True)
class Overview:
    """Times are in milliseconds. Lateness is a rank's work less the median of its peers'."""

    steps: int
    # Per bin, at its slowest step: step, step_ms, latest_rank, late_ms; and the bin's highest
    # rolling p50_ms, p95_ms and p99_ms.
    points: pl.DataFrame
    window: int
    change_steps: list[int]
    # Per rank: rank, host, gpu, stage, replica, mean step_ms, work_ms and late_ms, its
    # worst_late_ms at worst_step, and the unmeasured_fraction of its steps whose work is unknown.
    ranks: pl.DataFrame
    # Whether peers are the ranks of one stage, not the whole job.
    within_stage: bool
    # Per heatmap column: first_step, last_step, and its worst lateness (step, rank, late_ms).
    columns: pl.DataFrame
    # The first and last rank of each row.
    rows: NDArray[np.int32]
    # [row, column]: the highest mean lateness among the row's ranks, and whose it is.
    heat_ms: Floats
    heat_rank: NDArray[np.int32]
    # The lateness that deserves the strongest colour.
    full_heat_ms: float
    # Columns whose worst single lateness stands far out, though their mean may not.
    spikes: list[int]
    # Mean lateness in each column, for the ranks most worth a look.
    history_ms: dict[int, Floats]


def overview(
    job: StoredJob,
    *,
    featured: Sequence[int] = (),
    within_stage: bool = True,
    doubted: frozenset[str] = frozenset(),
    zoom: Zoom | None = None,
    steps_per_chunk: int | None = None,
) -> Overview | None:
    """None if there are no step times. `featured` ranks always get a history.

    The ranks of a `zoom` are still compared with all their peers.
    """
    zoom = zoom or Zoom()
    ranks = job.read("ranks", ["rank", "host", "gpu", "stage", "replica"]).sort("rank")
    if not job.files("steps") or ranks.is_empty() or not job.info.steps:
        return None
    peers, work = peer_groups(ranks, within_stage), work_columns(job, doubted)
    shown = _positions(ranks["rank"], zoom.ranks)
    ranks, steps = ranks[shown], _steps_in(job, zoom.steps)
    if ranks.is_empty() or not steps:
        return None
    series, by_rank = _StepSeries(steps), _Lateness(steps, ranks["rank"].to_numpy())
    seen = 0
    for whole in read_steps(
        job, ["step_ns", *work], steps=zoom.steps, steps_per_chunk=steps_per_chunk
    ):
        values = {
            "step_ns": whole.values["step_ns"],
            "work_ns": _summed([whole.values[name] for name in work]),
        }
        late = lateness(values["work_ns"], peers)[:, shown]
        chunk = StepMatrix(
            whole.steps, whole.ranks[shown], {name: of[:, shown] for name, of in values.items()}
        )
        filled = np.where(np.isnan(late), -np.inf, late)
        latest = filled.argmax(axis=1)
        worst = (chunk.ranks[latest], late[np.arange(len(late)), latest])
        series.add(seen, whole, *worst)
        by_rank.add(seen, chunk, filled, *worst)
        seen += len(chunk.steps)
    points = series.points()
    if points["step_ms"].is_null().all():
        return None
    ranks = ranks.hstack(by_rank.totals())
    rows, heat, owner = by_rank.heatmap()
    columns = by_rank.columns()
    hottest = np.nan_to_num(np.fmax.reduce(heat, axis=0))
    typical_step_ms = series.typical_ns() / 1e6
    return Overview(
        steps=seen,
        points=points,
        window=series.window,
        change_steps=series.change_steps(),
        ranks=ranks,
        within_stage=len(peers) > 1,
        columns=columns,
        rows=rows,
        heat_ms=heat,
        heat_rank=owner,
        full_heat_ms=_full_heat(hottest, typical_step_ms),
        spikes=_spikes(columns, hottest, typical_step_ms),
        history_ms=by_rank.histories(featured),
    )


def _summed(parts: list[Floats]) -> Floats:
    if len(parts) == 1:
        return parts[0]
    return np.where(np.isnan(parts).all(axis=0), np.nan, np.nansum(parts, axis=0))


def _positions(ranks: pl.Series, wanted: tuple[int, int] | None) -> slice:
    if wanted is None:
        return slice(None)
    ordered = ranks.to_numpy().astype(np.int64)
    return slice(
        int(ordered.searchsorted(wanted[0])), int(ordered.searchsorted(wanted[1], "right"))
    )


def _steps_in(job: StoredJob, wanted: tuple[int, int] | None) -> int:
    if wanted is None:
        return job.info.steps
    return sum(len(chunk.steps) for chunk in read_steps(job, [], steps=wanted))


def _bins(seen: int, count: int, size: int) -> Iterator[tuple[int, slice]]:
    """The bins of `size` steps that the `count` steps after the first `seen` fall in."""
    for index in range(seen // size, (seen + count - 1) // size + 1):
        yield index, slice(max(index * size - seen, 0), min((index + 1) * size - seen, count))


def _peak_at(values: Floats) -> int:
    return int(np.where(np.isnan(values), -np.inf, values).argmax())


def _ms(nanoseconds: NDArray[np.floating]) -> Floats:
    return np.round(np.where(np.isfinite(nanoseconds), nanoseconds, np.nan) / 1e6, 3)


def _with_ms(frame: pl.DataFrame) -> pl.DataFrame:
    """Turns each `_ns` column into an `_ms` one, with null for what is missing."""
    return pl.DataFrame(
        pl.Series(f"{column.name[:-3]}_ms", _ms(column.to_numpy()), nan_to_null=True)
        if column.name.endswith("_ns")
        else column
        for column in frame
    )


class _StepSeries:
    """The step time: that of the slowest rank, since the others wait for it."""

    def __init__(self, steps: int) -> None:
        self.window = min(max(steps // 10, 5), 1000)
        self._size, self._stride = math.ceil(steps / POINTS), math.ceil(steps / _LEVELS)
        self._recent = np.empty(0)
        self._slowest: dict[int, tuple[int, float, int, float]] = {}
        self._tails: dict[int, Floats] = {}
        self._levels: list[tuple[NDArray[np.int64], Floats]] = []

    def add(self, seen: int, chunk: StepMatrix, latest: NDArray[np.int32], late: Floats) -> None:
        time = np.fmax.reduce(chunk.values["step_ns"], axis=1)
        history = np.concatenate([self._recent, time])
        tails = kernels.rolling_quantiles(history, self.window, device="cpu")[:, -len(time) :]
        self._recent = history[-self.window :]
        # A lasting level, unlike a spike, shows in every nth step.
        kept = slice(-seen % self._stride, None, self._stride)
        self._levels.append((chunk.steps[kept].copy(), time[kept].copy()))
        for index, part in _bins(seen, len(time), self._size):
            at = part.start + _peak_at(time[part])
            held = self._slowest.get(index)
            if held is None or time[at] > held[1] or math.isnan(held[1]):
                self._slowest[index] = (chunk.steps[at], time[at], latest[at], late[at])
            highest = np.fmax.reduce(tails[:, part], axis=1)
            self._tails[index] = np.fmax(highest, self._tails.get(index, np.nan))

    def points(self) -> pl.DataFrame:
        schema = {"step": int, "step_ns": float, "latest_rank": int, "late_ns": float}
        slowest = pl.DataFrame(list(self._slowest.values()), schema, orient="row")
        tails = np.array(list(self._tails.values())).reshape(-1, 3)
        return _with_ms(
            slowest.hstack(pl.DataFrame(tails, ["p50_ns", "p95_ns", "p99_ns"], orient="row"))
        )

    def change_steps(self) -> list[int]:
        steps, times = map(np.concatenate, zip(*self._levels, strict=True))
        return [int(steps[index]) for index in find_change_points(times)]

    def typical_ns(self) -> float:
        return float(np.nanmedian(np.concatenate([times for _, times in self._levels])))


class _Lateness:
    def __init__(self, steps: int, ranks: NDArray[np.int32]) -> None:
        self._ranks = ranks
        self._size = math.ceil(steps / max(min(HEAT_COLUMNS, _HELD_CELLS // len(ranks)), 1))
        # By column: each rank's summed lateness and count of steps.
        self._sums: dict[int, Floats] = {}
        self._spans: dict[int, tuple[int, int]] = {}
        self._worst: dict[int, tuple[int, int, float]] = {}
        self._totals = {name: np.zeros((2, len(ranks))) for name in ("step_ns", "work_ns")}
        self._peak = np.full(len(ranks), -np.inf)
        self._peak_step = np.zeros(len(ranks), np.int64)

    def add(
        self, seen: int, chunk: StepMatrix, late: Floats, latest: NDArray[np.int32], worst: Floats
    ) -> None:
        """`late` is minus infinity where a rank has no value."""
        for name, total in self._totals.items():
            total += _sum_and_count(chunk.values[name])
        peak = late.max(axis=0)
        higher = np.flatnonzero(peak > self._peak)
        self._peak[higher] = peak[higher]
        self._peak_step[higher] = chunk.steps[late[:, higher].argmax(axis=0)]
        for index, part in _bins(seen, len(late), self._size):
            self._sums[index] = _sum_and_count(late[part]) + self._sums.get(index, 0)
            first = self._spans.get(index, (chunk.steps[part.start],))[0]
            self._spans[index] = (first, chunk.steps[part.stop - 1])
            at = part.start + _peak_at(worst[part])
            held = self._worst.get(index)
            if held is None or worst[at] > held[2] or math.isnan(held[2]):
                self._worst[index] = (chunk.steps[at], latest[at], worst[at])

    def totals(self) -> pl.DataFrame:
        means = {name: _mean(total) for name, total in self._totals.items()}
        worst = {"worst_late_ns": self._peak, "worst_step": self._peak_step}
        timed, measured = (self._totals[name][1] for name in ("step_ns", "work_ns"))
        blind = {"unmeasured_fraction": 1 - measured / np.maximum(timed, np.maximum(measured, 1))}
        return _with_ms(pl.DataFrame({**means, "late_ns": self._overall(), **worst, **blind}))

    def columns(self) -> pl.DataFrame:
        schema = {"first_step": int, "last_step": int, "step": int, "rank": int, "late_ns": float}
        rows = [(*self._spans[index], *worst) for index, worst in self._worst.items()]
        return _with_ms(pl.DataFrame(rows, schema, orient="row"))

    def heatmap(self) -> tuple[NDArray[np.int32], Floats, NDArray[np.int32]]:
        count = len(self._ranks)
        size = math.ceil(count / HEAT_ROWS)
        first = np.arange(0, count, size)
        cells = np.full((len(first) * size, len(self._sums)), -np.inf)
        cells[:count] = np.nan_to_num(self._means(), nan=-np.inf)
        grouped = cells.reshape(len(first), size, -1)
        owner = self._ranks[first[:, None] + grouped.argmax(axis=1)]
        rows = self._ranks[np.stack([first, np.minimum(first + size, count) - 1], axis=1)]
        return rows, _ms(grouped.max(axis=1)), owner

    def histories(self, featured: Sequence[int]) -> dict[int, Floats]:
        chosen = np.isin(self._ranks, featured[:_RANKS_WITH_HISTORY])
        chosen[np.argsort(-self._overall())[:_RANKS_WITH_HISTORY]] = True
        chosen[np.argsort(-self._peak)[:_RANKS_WITH_HISTORY]] = True
        chosen |= len(chosen) <= HEAT_ROWS
        return dict(zip(self._ranks[chosen].tolist(), _ms(self._means()[chosen]), strict=True))

    def _means(self) -> Floats:
        return np.stack([_mean(sums) for sums in self._sums.values()], axis=1)

    def _overall(self) -> Floats:
        return _mean(np.sum(list(self._sums.values()), axis=0))


def _sum_and_count(values: Floats) -> Floats:
    present = np.isfinite(values)
    if present.all():
        return np.stack([values.sum(axis=0), np.full(values.shape[1], len(values))])
    return np.stack([np.where(present, values, 0).sum(axis=0), present.sum(axis=0)])


def _mean(sum_and_count: Floats) -> Floats:
    total, count = sum_and_count
    mean: Floats = total / np.where(count > 0, count, np.nan)
    return mean


def _full_heat(hottest: Floats, typical_step_ms: float) -> float:
    """Noise must look pale, and a few huge spikes must not wash out the rest."""
    high = np.quantile(hottest, 0.95, method="higher")
    return float(np.clip(high, 0.15 * typical_step_ms, typical_step_ms))


def _spikes(columns: pl.DataFrame, hottest: Floats, typical_step_ms: float) -> list[int]:
    worst = columns["late_ms"].fill_null(0).to_numpy()
    usual = max(float(np.median(worst)), 0.025 * typical_step_ms)
    far_out = np.flatnonzero(worst > 2 * np.maximum(hottest, usual))
    return sorted(far_out[np.argsort(-worst[far_out])[:_SPIKES]].tolist())
