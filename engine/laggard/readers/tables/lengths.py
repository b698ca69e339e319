"""The file of sequence lengths that `advise` packs: one a line, or a table with a length column."""

from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.text.delimited import LINE, DelimitedRows
from laggard.readers.text.header import column_name, find_header
from laggard.readers.text.lines import head_text, read_lines
from laggard.readers.text.numbers import Numbers
from laggard.readers.text.problems import Problems

_NAMES = ("length", "lengths", "tokens", "seq_len", "sequence_length")
_LONGEST = 2**31


def read_lengths(path: Path | str) -> NDArray[np.int64]:
    file = InputFile(Path(path))
    problems = Problems(file, ReadContext())
    numbers, text, lengths = Numbers(problems), pl.col("length"), []
    for frame in _frames(file, problems):
        # A length is whole, so a mark before three digits can only set off thousands.
        grouped = text.str.contains(r"^\d{1,3}([.,]\d{3})+$")
        frame = frame.with_columns(
            pl.when(grouped).then(text.str.replace_all("[.,]", "")).otherwise(text)
        )
        length = frame.select(length=numbers.integers(frame, "length"))["length"]
        usable = length.is_between(1, _LONGEST).fill_null(False)
        problems.add("without a positive whole length", frame.filter(~usable)[LINE])
        lengths.append(length.filter(usable).to_numpy())
    if flaws := problems.messages() + problems.context.warnings:
        raise InputError(file.name, flaws[0].replace(" skipped:", ":"))
    if not sum(map(len, lengths)):
        raise InputError(file.name, "holds no sequence length")
    found = np.concatenate(lengths).astype(np.int64)
    if len(found) > 3 and found[-1] == found[:-1].sum():
        raise InputError(file.name, "its last length is the total of the others; remove that row")
    return found


def _frames(file: InputFile, problems: Problems) -> list[pl.DataFrame]:
    header = find_header(head_text(file), lambda names: any(name in _NAMES for name in names))
    if header is not None:
        name = next(name for name in header.names if name in _NAMES)
        rows = DelimitedRows(header, problems, lambda _: pl.String)
        return [frame.select(LINE, length=name) for frame in rows]
    text = pl.col("text").str.strip_chars().str.strip_chars('",;')
    title = column_name(head_text(file).lstrip().partition("\n")[0]) in _NAMES
    is_title = pl.lit(title) & text.str.to_lowercase().str.replace_all(" ", "_").is_in(_NAMES)
    return [
        frame.filter((text != "") & ~is_title).select(pl.col("line").alias(LINE), length=text)
        for frame in read_lines(file, problems.context)
    ]
