"""Holds rows that arrive rank by rank until every rank has given a step."""

import io
import logging
from collections.abc import Iterator

import msgspec
import polars as pl

from laggard.recorder.settings import LEFT_UNTIMED
from laggard.units import ranks_named

# Steps are judged this many at a time.
BLOCK_STEPS = 10
# A rank whose rows trail by this much of the job's time is no longer waited for.
_PATIENCE_NS = 120 * 10**9
_MAX_HELD_ROWS = 1_000_000
_COLUMNS = (
    *("step", "rank", "step_ns", "comm_ns", "compute_ns", "dataload_ns"),
    *("gc_ns", "checkpoint_ns", "tokens", "stage", "world_size", "start_ns"),
)
_SCHEMA = pl.Schema({**dict.fromkeys(_COLUMNS, pl.Int64), "host": pl.String})
_log = logging.getLogger("laggard")


class Progress(msgspec.Struct):
    last_step: dict[int, int] = {}
    # Where each rank is now, and where it ran the steps that were judged last.
    hosts: dict[int, str] = {}
    judged_hosts: dict[int, str] = {}
    # The ranks whose rows are waited for.
    expected: set[int] = set()
    judged: int = -1
    held: bytes = b""


def _as_judged(rows: pl.DataFrame) -> pl.DataFrame:
    """Treats evaluation like a checkpoint, and drops the length of steps that were not timed."""
    if "evaluation_ns" in rows:
        scheduled = pl.sum_horizontal(pl.col("^(checkpoint|evaluation)_ns$"))
        rows = rows.with_columns(checkpoint_ns=scheduled)
    if "unmeasured" in rows:
        timed = ~pl.col("unmeasured").is_in(LEFT_UNTIMED).fill_null(False)
        rows = rows.with_columns(pl.when(timed).then("step_ns"))
    return rows


class StepJoiner:
    """Yields frames of whole blocks of steps, in order.

    Within a frame, no rank changes its host.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        held = [pl.read_ipc(progress.held)] if progress.held else []
        self._held = pl.concat([pl.DataFrame(schema=_SCHEMA), *held], how="diagonal")

    def add(self, rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """`rows` must be in the order that each rank wrote them."""
        if rows.is_empty():
            return
        if "host" in rows:
            hosts = rows.drop_nulls("host").group_by("rank").agg(pl.col("host").last())
            self._progress.hosts.update(hosts.rows())
        rows = pl.concat([self._held.clear(), _as_judged(rows)], how="diagonal_relaxed")
        rows = rows.select(_SCHEMA.names())
        attempts = rows.with_columns(attempt=self._restarts().cum_sum().over("rank"))
        for (attempt,), part in sorted(attempts.partition_by("attempt", as_dict=True).items()):
            if attempt:
                yield from self._restart()
            self._hold(part.drop("attempt"))
        yield from self._release(everything=self._held.height > _MAX_HELD_ROWS)

    def settle(self, idle_s: float) -> Iterator[pl.DataFrame]:
        """Once all files are read: stops waiting for ranks that have fallen silent."""
        progress = self._progress
        times = self._held.group_by("step").agg(pl.col("step_ns").max()).sort("step")
        # The time since each step ended.
        later_ns = pl.col("step_ns").cast(pl.Float64).cum_sum(reverse=True) - pl.col("step_ns")
        since_ns = later_ns + idle_s * 1e9
        overdue = times.filter(since_ns > _PATIENCE_NS)["step"]
        if overdue.len():
            if silent := {r for r in progress.expected if progress.last_step[r] < overdue[-1]}:
                _log.warning(
                    "going on without %s, whose rows stop before step %d",
                    ranks_named(sorted(silent)),
                    overdue[-1],
                )
            progress.expected -= silent
            yield from self._release()
        buffer = io.BytesIO()
        self._held.write_ipc(buffer, compression="zstd")
        progress.held = buffer.getvalue()

    def _restarts(self) -> pl.Expr:
        """True where a rank goes back to a step that it has given before."""
        step = pl.col("step")
        known = pl.col("rank").replace_strict(
            self._progress.last_step, default=-1, return_dtype=pl.Int64
        )
        again = (step <= known) | ~pl.struct("rank", "step").is_first_distinct()
        return again & (step < step.shift().over("rank").fill_null(known))

    def _restart(self) -> Iterator[pl.DataFrame]:
        yield from self._release(everything=True)
        self._held = self._held.clear()
        self._progress.judged = -1
        self._progress.last_step = dict.fromkeys(self._progress.last_step, -1)

    def _hold(self, rows: pl.DataFrame) -> None:
        progress = self._progress
        latest: dict[int, int] = dict(rows.group_by("rank").agg(pl.col("step").max()).rows())
        progress.last_step |= {r: max(s, progress.last_step.get(r, -1)) for r, s in latest.items()}
        progress.expected |= latest.keys()
        if (sizes := rows["world_size"].drop_nulls()).len():
            size = sizes[-1]
            progress.last_step = {r: s for r, s in progress.last_step.items() if r < size}
            progress.expected &= progress.last_step.keys()
        fresh = rows.filter(pl.col("step") > progress.judged).drop_nulls("step_ns")
        self._held = pl.concat([self._held, fresh]).unique(["step", "rank"], keep="last")

    def _complete_step(self) -> int:
        last_step = self._progress.last_step
        return min((last_step[rank] for rank in self._progress.expected), default=-1)

    def _release(self, *, everything: bool = False) -> Iterator[pl.DataFrame]:
        steps = self._held["step"].unique().sort()
        if not everything:
            steps = steps.filter(steps <= self._complete_step())
        while len(steps):
            moved_at = self._first_move(steps[0], steps[-1])
            alike = steps if moved_at is None else steps.filter(steps < moved_at)
            if count := len(alike) - len(alike) % BLOCK_STEPS:
                yield self._take_through(alike[count - 1])
            if moved_at is None:
                return
            # Too few steps are left on the old hosts to fill a block.
            self._take_through(alike[-1])
            steps = steps[len(alike) :]

    def _first_move(self, first: int, last: int) -> int | None:
        """The first step in that range in which a rank is on another host than before."""
        rows = self._held.filter(pl.col("step").is_between(first, last)).drop_nulls("host")
        stays = rows.group_by("rank", "host").agg(pl.min("step")).sort("step")
        moves = stays.filter(~pl.col("rank").is_first_distinct())
        return moves["step"][0] if moves.height else None

    def _take_through(self, step: int) -> pl.DataFrame:
        self._progress.judged, ready = step, pl.col("step") <= step
        rows, self._held = self._held.filter(ready), self._held.filter(~ready)
        return rows
