"""What the readers of tables share."""

import polars as pl

from laggard.readers.text.delimited import LINE
from laggard.readers.text.numbers import BLANK, Numbers, without_gpu_prefix
from laggard.readers.text.problems import Problems

_UNIT = r"(?i)(\d)\s*(?:w|mhz|%|mib|us|°? ?c|℃)$"
_FLAGS = dict.fromkeys(("active", "yes", "true"), "1") | dict.fromkeys(
    ("not active", "no", "false"), "0"
)
_LAST_GPU = 99_999


def readings(rows: pl.DataFrame, name: str, numbers: Numbers) -> pl.Series:
    """A column of numbers, hexadecimal masks or flags. Blank and malformed cells are null."""
    cells = rows[name]
    if cells.dtype == pl.String and cells.cast(pl.Float64, strict=False).has_nulls():
        # Readings repeat, and a number without its unit parses many times faster.
        distinct = cells.drop_nulls().unique()
        cells = cells.replace(distinct, _bare(distinct))
    return numbers.floats(pl.DataFrame([rows[LINE], cells]), name)


def _bare(cells: pl.Series) -> pl.Series:
    lower = cells.str.to_lowercase()
    masks = lower.str.extract(r"^0x([0-9a-f]+)$").str.to_integer(base=16, strict=False)
    flags = lower.replace_strict(_FLAGS, default=None, return_dtype=pl.String)
    bare = masks.cast(pl.String).fill_null(flags).fill_null(cells.str.replace(_UNIT, "$1"))
    return bare.set(cells.str.contains(BLANK), None)


def time_cells(rows: pl.DataFrame, name: str) -> pl.DataFrame:
    """The rows with a `date` column put before the times in `name`, if those are times of day."""
    if "date" not in rows or name == "date" or rows[name].dtype not in (pl.String, pl.Time):
        return rows
    date, time = pl.col("date").cast(pl.String), pl.col(name).cast(pl.String)
    of_day = time.str.contains(r"^\d\d?:\d\d")
    return rows.with_columns(pl.when(of_day).then(date + " " + time).otherwise(time).alias(name))


def gpu_indexes(rows: pl.DataFrame, name: str, problems: Problems) -> pl.DataFrame:
    """The rows with a column `gpu`, less those whose cell is neither an index nor empty."""
    cells, place = distinct(rows[name])
    gpu = without_gpu_prefix(cells).str.extract(r"^(\d+)(?:[.,]0*)?$").cast(pl.Int32, strict=False)
    sound = (gpu <= _LAST_GPU).fill_null(False) | _about_no_gpu(cells)
    indexed = rows.with_columns(gpu=gpu.gather(place))
    if sound.all():
        return indexed
    wrong = ~sound.gather(place).fill_null(True)
    problems.add(
        "skipped: no GPU index", rows[LINE].filter(wrong), cells.gather(place.filter(wrong))
    )
    return indexed.filter(~wrong)


def distinct(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    """A column's distinct texts, and each cell's place among them. Labels repeat endlessly."""
    categories = pl.Categories.random()
    coded = cells.cast(pl.String).cast(pl.Categorical(categories))
    return categories.to_series().alias(cells.name), coded.to_physical()


def _about_no_gpu(cells: pl.Series) -> pl.Series:
    return (cells.str.contains(BLANK) | (cells == "-1")).fill_null(True)
