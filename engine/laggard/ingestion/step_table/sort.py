"""Sorts any number of rows by step in flat memory, spilling to disk what does not fit."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import polars as pl

from laggard import limits
from laggard.errors import InputError
from laggard.kernels.threads import run_parallel

_RUN_ROWS = 2**21
# Merging holds about one piece of every run.
_PIECE_ROWS = 2**13
_MAX_FRAMES = 256
# Sorted runs stay in memory up to this size.
_UNSPILLED_BYTES = 384 * 2**20


@dataclass(frozen=True, slots=True)
class Piece:
    """Rows that can be loaded when the merge reaches their first step."""

    first_step: int
    last_step: int
    load: Callable[[], pl.DataFrame]


class Spill:
    """Takes frames in any order and gives pieces that each cover a narrow range of steps."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._pieces: list[Piece] = []
        self._held: list[pl.DataFrame] = []
        self._rows = 0
        self._bytes = 0

    def add(self, frame: pl.DataFrame) -> None:
        self._held.append(frame)
        self._rows += frame.height
        self._bytes += int(frame.estimated_size())
        if self._rows >= _RUN_ROWS:
            run = list(self._sorted_run())
            if self._bytes <= _UNSPILLED_BYTES:
                self._pieces += [_piece(rows, rows.clone) for rows in run]
            else:
                self._pieces += map(_piece, run, map(self._write, run_parallel(_packed, run)))
        elif len(self._held) > _MAX_FRAMES:
            self._held = [_stacked(self._held).rechunk()]

    def pieces(self) -> list[Piece]:
        return self._pieces + [_piece(rows, rows.clone) for rows in self._sorted_run()]

    def _sorted_run(self) -> Iterator[pl.DataFrame]:
        if self._held:
            run, self._held, self._rows = _by_step(_stacked(self._held)), [], 0
            yield from run.iter_slices(_PIECE_ROWS)

    def _write(self, content: memoryview) -> Callable[[], pl.DataFrame]:
        return partial(self._read, self._file.tell(), self._file.write(content))

    def _read(self, offset: int, size: int) -> pl.DataFrame:
        self._file.seek(offset)
        return pl.read_ipc_stream(self._file.read(size))


def merge(
    pieces: list[Piece], size: int, breaks: list[int], source: str = ""
) -> Iterator[pl.DataFrame]:
    """Batches of whole steps in order, of about `size` rows. None spans a step in `breaks`."""
    pieces = sorted(pieces, key=lambda piece: piece.first_step)
    held: list[pl.DataFrame] = []
    loaded = 0
    for piece, following in zip(pieces, [*pieces[1:], None], strict=True):
        held.append(piece.load())
        loaded += held[-1].height
        if following is not None and loaded < size:
            continue
        rows = _by_step(_stacked(held))
        _check_rows_of_a_step(rows, source)
        whole = rows.height if following is None else _place(rows, following.first_step)
        while whole and (whole >= size or following is None):
            end = _batch_end(rows[:whole], size, breaks)
            yield rows[:end]
            rows, whole = rows[end:], whole - end
        held, loaded = [rows], whole


def _check_rows_of_a_step(rows: pl.DataFrame, source: str) -> None:
    """A step's rows are held together, so without a limit one repeated row could fill memory."""
    step, most = rows["step"], limits.MAX_ROWS_OF_A_STEP
    if len(step) > most and (crowded := step[most:].filter(step[most:] == step[:-most])).len():
        raise InputError(source, f"step {crowded[0]} has over {most:,} rows, which is the limit")


def _batch_end(rows: pl.DataFrame, size: int, breaks: list[int]) -> int:
    first = rows["step"][0]
    stops = [step for step in breaks if step > first][:1]
    if rows.height > size:
        stops.append(max(rows["step"][size], first + 1))
    return _place(rows, min(stops)) if stops else rows.height


def _place(rows: pl.DataFrame, step: int) -> int:
    return int(rows["step"].search_sorted(step, side="left"))


def _packed(rows: pl.DataFrame) -> memoryview:
    content = io.BytesIO()
    rows.write_ipc_stream(content, compression="lz4")
    return content.getbuffer()


def _piece(rows: pl.DataFrame, load: Callable[[], pl.DataFrame]) -> Piece:
    return Piece(rows["step"][0], rows["step"][-1], load)


def _stacked(frames: list[pl.DataFrame]) -> pl.DataFrame:
    # Only the plain way of stacking copies nothing.
    alike = all(rows.schema == frames[0].schema for rows in frames)
    return pl.concat(frames, how="vertical" if alike else "diagonal_relaxed", rechunk=False)


def _by_step(rows: pl.DataFrame) -> pl.DataFrame:
    return rows if rows["step"].is_sorted() else rows.sort("step")
