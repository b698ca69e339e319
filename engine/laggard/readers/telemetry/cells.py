"""What the readers of tables share."""

import polars as pl

from laggard.readers.text.delimited import LINE
from laggard.readers.text.numbers import Numbers
from laggard.readers.text.problems import Problems

_UNITS = dict.fromkeys(("w", "mhz", "%", "mib", "us", "c"), 1.0)
_FLAGS = {"active": "1", "yes": "1", "not active": "0", "no": "0"}
_LAST_GPU = 99_999


def readings(rows: pl.DataFrame, name: str, numbers: Numbers) -> pl.Series:
    """A column of numbers, hexadecimal masks or flags. Blank and malformed cells are null."""
    cells = rows[name]
    if cells.dtype == pl.String:
        lower = cells.str.to_lowercase()
        masks = lower.str.extract(r"^0x([0-9a-f]+)$").str.to_integer(base=16, strict=False)
        flags = lower.replace_strict(_FLAGS, default=None, return_dtype=pl.String)
        rows = rows.with_columns(masks.cast(pl.String).fill_null(flags).fill_null(cells))
    return numbers.floats(rows, name, _UNITS)


def gpu_indexes(rows: pl.DataFrame, name: str, problems: Problems) -> pl.DataFrame:
    """The rows with a column `gpu`, less those whose cell is neither an index nor empty."""
    cells = rows[name].cast(pl.String)
    gpu = cells.str.extract(r"(?i)^(?:gpu ?|cuda:)?(\d+)(?:[.,]0*)?$").cast(pl.Int32, strict=False)
    sound = (gpu <= _LAST_GPU).fill_null(False) | cells.is_null()
    problems.add("skipped: no GPU index", rows[LINE].filter(~sound), cells.filter(~sound))
    return rows.with_columns(gpu=gpu).filter(sound)
