"""Small, untidy step tables with faults of any size, many of them near some threshold.

The generator's jobs are too clear to show where the diagnosis draws its lines. These have no known
cost and enter no score; the gate marks only whether a rank is blamed in which nothing was planted.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from benchmarks.accuracy.draws import Random, pick
from laggard.analysis.diagnosis.results import Diagnosis
from laggard.api.ingest import ingest
from laggard.lake import Lake, StoredJob

PREFIX = "edge-"
# The share of jobs whose last step ends in a long wait on every rank.
_HUNG = 0.05
Times = NDArray[np.float64]


@dataclass
class _Table:
    """Times in steps by ranks, in units of a sound rank's compute."""

    random: Random
    parts: dict[str, Times]
    stage: NDArray[np.int64]
    tokens: Times
    planted: set[int] = field(default_factory=set)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tokens.shape

    def between(self, low: float, high: float) -> float:
        return float(np.exp(self.random.uniform(np.log(low), np.log(high))))

    def part(self) -> Times:
        return self.parts[pick(self.random, ("compute", "compute", "dataload", "gc"))]

    def culprit(self) -> int:
        self.planted.add(rank := int(self.random.integers(self.shape[1])))
        return rank

    def stretch(self) -> slice:
        first, last = np.sort(self.random.integers(self.shape[0] + 1, size=2))
        return pick(self.random, (slice(None), slice(first, None), slice(first, last)))


def _slow_rank(table: _Table) -> None:
    table.part()[table.stretch(), table.culprit()] += table.between(0.02, 0.4)


def _spikes(table: _Table) -> None:
    chance = np.full(table.shape, table.between(0.001, 0.1))
    chance[:, table.culprit()] *= table.between(2, 30)
    hit = table.random.random(table.shape) < chance
    table.part()[hit] += table.between(0.1, 3)
    table.planted |= set(np.nonzero(hit)[1].tolist())


def _beat(table: _Table) -> None:
    interval, part, size = table.between(5, 40), table.part(), table.between(0.2, 3)
    wobble = table.between(0.01, 0.4)
    for rank in pick(table.random, ([table.culprit()], range(table.shape[1]))):
        steps = np.cumsum(interval * (1 + table.random.uniform(-wobble, wobble, 100))).astype(int)
        part[steps[steps < table.shape[0]], rank] += size


def _everyone_slows(table: _Table) -> None:
    table.part()[table.stretch()] += table.between(0.03, 0.6)


def _shared_bursts(table: _Table) -> None:
    steps = table.random.random(table.shape[0]) < table.between(0.03, 0.3)
    table.part()[steps] += table.between(0.1, 1)


def _turns(table: _Table) -> None:
    size = table.between(0.1, 0.6)
    for steps in np.array_split(np.arange(table.shape[0]), table.random.integers(2, 8)):
        table.parts["compute"][steps, table.culprit()] += size


def _long_inputs(table: _Table) -> None:
    longer = table.random.random(table.shape) < table.between(0.02, 0.7) / table.shape[1]
    for values in (table.tokens, table.parts["compute"]):
        values[longer] *= 2
    table.planted |= set(np.nonzero(longer)[1].tolist())


def _heavy_stage(table: _Table) -> None:
    table.stage[table.shape[1] // 2 :] = 1
    table.part()[:, table.stage == 1] += table.between(0.05, 0.5)
    table.planted |= set(np.flatnonzero(table.stage).tolist())


def _stuck(table: _Table) -> None:
    table.parts["compute"][-1, table.culprit()] += table.between(10, 80)


_FAULTS: tuple[Callable[[_Table], None], ...] = (
    _slow_rank, _slow_rank, _spikes, _spikes, _beat, _everyone_slows, _shared_bursts, _turns,
    _long_inputs, _heavy_stage, _stuck,
)  # fmt: skip


@dataclass(frozen=True)
class EdgeJob:
    name: str
    rows: pl.DataFrame
    planted: set[int]

    def stored(self, folder: Path) -> StoredJob:
        lake = Lake(folder / "lake")
        if not lake.has_job(self.name):
            folder.mkdir(parents=True, exist_ok=True)
            self.rows.write_csv(folder / "steps.csv", float_precision=6)
            ingest(folder / "steps.csv", job=self.name, lake=lake)
        return lake.job(self.name)

    def misses(self, diagnosis: Diagnosis) -> set[str]:
        named = {rank for finding in diagnosis.findings for rank in finding.ranks}
        return {"wrong blame"} if named - self.planted else set()


def edge_job(name: str) -> EdgeJob:
    random = np.random.default_rng(int(name.removeprefix(PREFIX)))
    shape = steps, ranks = pick(random, (4, 7, 12, 30, 80, 200)), pick(random, (2, 4, 8, 16))
    table = _Table(random, {}, np.zeros(ranks, np.int64), np.full(shape, 4096.0))
    noise = table.between(0.001, 0.06) * random.standard_t(pick(random, (4, 50)), shape)
    compute = np.exp(noise + random.normal(0, table.between(0.0005, 0.01), ranks))
    table.parts.update(compute=compute, dataload=np.full(shape, 0.005), gc=np.zeros(shape))
    for _ in range(random.integers(1, 3)):
        pick(random, _FAULTS)(table)
    own = np.sum(list(table.parts.values()), axis=0)
    step = np.broadcast_to(own.max(axis=1, keepdims=True) + table.between(0.003, 0.3), shape)
    if random.random() < _HUNG:
        step = np.vstack([step[:-1], step[-1] * table.between(10, 80)])
    # Some loops time only a call that returns at once, and so miss nearly all of the wait.
    wait = pick(random, (step - own, step - own, np.full(shape, table.between(0.002, 0.3))))
    optional = {f"{part}_time": times for part, times in table.parts.items()}
    optional |= {"wait_time": np.minimum(wait, step), "tokens": table.tokens}
    columns = {
        "step": np.arange(steps)[:, None],
        "rank": np.arange(ranks),
        "stage": table.stage,
        "step_time": step,
        **{column: values for column, values in optional.items() if random.random() < 0.7},
    }
    rows = {column: np.broadcast_to(values, shape).ravel() for column, values in columns.items()}
    return EdgeJob(name, pl.DataFrame(rows), table.planted)
