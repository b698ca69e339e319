"""The lines of several files in one frame, since Polars charges more for a call than for a file."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import polars as pl

from laggard.readers.text.lines import BLOCK_BYTES, TextBlock, count_byte
from laggard.readers.text.problems import Problems


def lines_together(blocks: Iterable[tuple[int, TextBlock]]) -> Iterator[pl.DataFrame]:
    """Frames of `line`, `text` and `file`, from blocks that come with their file's number."""
    held: list[tuple[int, TextBlock]] = []
    size = 0
    for number, block in blocks:
        held.append((number, block))
        size += len(block.data)
        if size >= BLOCK_BYTES // 2:
            yield _joined(held)
            held, size = [], 0
    if held:
        yield _joined(held)


def _joined(blocks: list[tuple[int, TextBlock]]) -> pl.DataFrame:
    counts = np.array([count_byte(block.data, b"\n") for _, block in blocks])
    shifts = np.array([block.first_line for _, block in blocks]) - (np.cumsum(counts) - counts)
    lines = TextBlock(b"".join(block.data for _, block in blocks), 0).lines()
    return lines.with_columns(
        line=lines["line"] + pl.Series(np.repeat(shifts, counts)),
        file=np.repeat([number for number, _ in blocks], counts),
    )


def add_by_file(
    problems: Sequence[Problems], what: str, lines: pl.DataFrame, *, quoted: bool = False
) -> None:
    """Counts each of the lines among the problems of its own file."""
    for (number,), own in lines.partition_by("file", as_dict=True).items() if lines.height else ():
        problems[number].add(what, own["line"], own["text"] if quoted else None)
