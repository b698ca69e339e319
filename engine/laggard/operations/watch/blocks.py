"""Turns a watched job's rows into blocks of steps, checked as the diagnosis checks a table."""

from dataclasses import dataclass

import msgspec
import numpy as np
import polars as pl

from laggard.analysis.diagnosis.checks import check_times
from laggard.analysis.replay.profile import MEASURED_PARTS, Part, Workers, row_medians
from laggard.analysis.step_matrix import StepMatrix
from laggard.operations.watch.steps import BLOCK_STEPS
from laggard.timeline.columns import Floats, Integers

# The parts of a rank's own time that an alert can name.
NAMED_PARTS = {Part.DATALOAD: "loading data", Part.GC: "garbage collection"}


class Block(msgspec.Struct, array_like=True):
    """`BLOCK_STEPS` steps. Time spent saving is left out of all of it."""

    steps: list[int]
    step_ns: list[float]
    tokens: list[float]
    # float32 [own time and then each of `NAMED_PARTS`, step, rank].
    times: bytes


@dataclass(frozen=True)
class Window:
    """The latest blocks together."""

    steps: Integers
    step_ns: Floats
    tokens: Floats
    # [step, rank], and that for each of `NAMED_PARTS`.
    own: Floats
    parts: Floats

    @classmethod
    def of(cls, blocks: list[Block]) -> "Window":
        shape = (1 + len(NAMED_PARTS), BLOCK_STEPS, -1)
        each = [np.frombuffer(block.times, np.float32).reshape(shape) for block in blocks]
        times = np.concatenate(each, axis=1, dtype=np.float64)
        steps, step_ns, tokens = (
            np.array([getattr(block, name) for block in blocks]).ravel()
            for name in ("steps", "step_ns", "tokens")
        )
        return cls(steps, step_ns, tokens, times[0], times[1:])


def checked_blocks(
    rows: pl.DataFrame, ranks: list[int], stages: list[int]
) -> tuple[list[Block], tuple[str, ...]]:
    """`rows` hold whole blocks. Also gives what the checks warn of."""
    matrix = _matrix(rows, ranks)
    values, nobody = matrix.values, np.full(len(ranks), -1)
    workers = Workers(matrix.ranks, np.array(stages), nobody, [None] * len(ranks))
    blank = np.full(values["step_ns"].shape, np.nan)
    checked = check_times(matrix, workers, lambda: values.get("start_ns", blank))
    profile, times = checked.profile, np.full((1 + len(NAMED_PARTS), *blank.shape), np.nan, "f4")
    timed = matrix.steps.searchsorted(profile.steps)
    times[0, timed] = profile.own - profile.parts.get(Part.CHECKPOINT, 0.0)
    for index, part in enumerate(NAMED_PARTS, 1):
        times[index, timed] = profile.parts.get(part, 0.0)
    saving = np.nan_to_num(values.get(Part.CHECKPOINT, 0.0))
    step_ns = row_medians(np.maximum(values["step_ns"] - saving, 1))
    tokens = np.nan_to_num(row_medians(values.get("tokens", blank)))
    spans = (slice(first, first + BLOCK_STEPS) for first in range(0, len(step_ns), BLOCK_STEPS))
    blocks = [
        Block(
            matrix.steps[s].tolist(), step_ns[s].tolist(), tokens[s].tolist(), times[:, s].tobytes()
        )
        for s in spans
    ]
    return blocks, checked.warnings


def _matrix(rows: pl.DataFrame, ranks: list[int]) -> StepMatrix:
    """It has the columns that any of these rows gives."""
    steps, row = np.unique(rows["step"].to_numpy(), return_inverse=True)
    column, values = np.searchsorted(ranks, rows["rank"].to_numpy()), {}
    for name in ("step_ns", "comm_ns", "start_ns", "tokens", *map(str, MEASURED_PARTS)):
        if name in rows and rows[name].count():
            values[name] = np.full((len(steps), len(ranks)), np.nan)
            values[name][row, column] = rows[name].cast(pl.Float64).to_numpy()
    return StepMatrix(steps, np.array(ranks, np.int32), values)
