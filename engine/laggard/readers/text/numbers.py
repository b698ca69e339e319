"""Numbers as people write them: decimal commas, thousands marks, units and blanks."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from laggard.readers.text.delimited import LINE
from laggard.readers.text.problems import Problems

# Cells that say "no value", as opposed to cells that are wrong.
BLANK = r"(?i)^(?:|-+|n/?a|<na>|nan|nat|null|none|nil|#n/a|\[[a-z /]+\])$"
_NUMBER_AND_UNIT = r"^([-+]?[\d.,' ]*\d[.,]?(?:[eE][-+]?\d+)?) *(\D\S*)?$"
_GROUPED = r"^[-+]?[1-9]\d{{0,2}}(?:[{marks}]\d{{3}})+(?:[{decimal}]\d*)?$"
# Such as 1,234 and 1.234, which are a thousand in one country and a little over one in the next.
_EITHER = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_AMBIGUOUS = "could have a decimal mark or a thousands mark; say which with --decimal . or ,"


class Numbers:
    """Parses the numeric columns of one file, which has one decimal mark throughout.

    Frames carry `LINE`. A blank cell or NaN becomes null; so does a cell that is no number,
    which is also counted among the file's problems.
    """

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._decimal = problems.context.options.decimal

    def settle(self, frame: pl.DataFrame) -> None:
        """Learns the decimal mark from all the columns, before they are parsed one at a time."""
        self._settle(frame, only_if_commas=True)

    def floats(
        self, frame: pl.DataFrame, name: str, units: Mapping[str, float] | None = None
    ) -> pl.Series:
        """`units` gives the factor for each unit that may follow a number, in lower case."""
        cells = frame[name]
        if cells.dtype != pl.String:
            values = cells if cells.dtype == pl.Float64 else cells.cast(pl.Float64, strict=False)
            numbers = values.to_numpy()
            if self._decimal is None and np.any(np.floor(numbers) < numbers):
                self._decimal = "."
            has_nan = np.count_nonzero(np.isnan(numbers)) > values.null_count()
            return values.fill_nan(None) if has_nan else values
        self.settle(frame)
        values = cells.cast(pl.Float64, strict=False)
        if self._decimal == "," or values.null_count() > cells.null_count():
            values = self._untidy(frame, name, units or {})
        return values.fill_nan(None)

    def integers(self, frame: pl.DataFrame, name: str) -> pl.Series:
        """Whole numbers, exact up to 64 bits. `12.0` is one, and `12.5` is counted as wrong."""
        cells = frame[name]
        if cells.dtype == pl.Int64:
            return cells
        exact = None
        if cells.dtype == pl.String or cells.dtype.is_integer():
            exact = cells.cast(pl.Int64, strict=False)
            if exact.null_count() == cells.null_count():
                return exact
        if cells.dtype == pl.String:
            self._settle(frame, only_if_commas=False)
            self._refuse_ambiguous(frame[LINE], cells)
        values = self.floats(frame, name)
        whole = values.set(values != values.floor(), None).cast(pl.Int64, strict=False)
        whole = whole if exact is None else exact.fill_null(whole)
        wrong = whole.is_null() & values.is_not_null()
        what = f"with a {name} that is not a 64-bit whole number"
        self._problems.add(what, frame[LINE].filter(wrong), cells.filter(wrong))
        return whole

    def _untidy(self, frame: pl.DataFrame, name: str, units: Mapping[str, float]) -> pl.Series:
        cells = frame[name]
        parts = _plain(cells).str.extract_groups(_NUMBER_AND_UNIT).struct.unnest()
        number, unit = parts.get_columns()
        self._refuse_ambiguous(frame[LINE], number.set(~number.str.contains(","), None))
        decimal = self._decimal or "."
        marks = ".' " if decimal == "," else ",' "
        grouped = number.str.contains(_GROUPED.format(marks=marks, decimal=decimal))
        digits = number.str.replace_all(f"[{marks}]", "").zip_with(grouped, number)
        if decimal == ",":
            digits = digits.set(digits.str.contains(".", literal=True), None).str.replace(",", ".")
        unit = unit.str.to_lowercase().str.replace("\u03bc", "u").fill_null("")
        factor = unit.replace_strict({"": 1.0, **units}, default=None, return_dtype=pl.Float64)
        values = (digits.cast(pl.Float64, strict=False) * factor).alias(name)
        wrong = values.is_null() & ~cells.str.contains(BLANK)
        what = f"with a {name} that is not a number"
        self._problems.add(what, frame[LINE].filter(wrong), cells.filter(wrong))
        return values

    def _settle(self, frame: pl.DataFrame, *, only_if_commas: bool) -> None:
        """Takes the decimal mark from the cells that can be read only one way."""
        if self._decimal is not None:
            return
        columns = frame.select(pl.col(pl.String)).get_columns()
        if only_if_commas and not any(c.str.contains(r"\d,\d").any() for c in columns):
            return
        cells = _plain(pl.concat([column.drop_nulls().alias("") for column in columns]))
        numbers = cells.str.extract(_NUMBER_AND_UNIT)
        clear = numbers.filter(~numbers.str.contains(_EITHER))
        comma = clear.str.contains(r"^[^,]*,\d+(?:[eE].*)?$|^[-+]?[1-9]\d{0,2}(?:\.\d{3}){2}$")
        point = clear.str.contains(r"^[^.]*\.\d+(?:[eE].*)?$|^[-+]?[1-9]\d{0,2}(?:,\d{3}){2,}$")
        if comma.any() or point.any():
            self._decimal = "," if comma.sum() > point.sum() else "."

    def _refuse_ambiguous(self, lines: pl.Series, cells: pl.Series) -> None:
        if self._decimal is None and len(either := cells.str.contains(_EITHER).arg_true()):
            raise self._problems.refuse(lines[either[0]], cells[either[0]], _AMBIGUOUS)


def without_gpu_prefix(cells: pl.Series) -> pl.Series:
    """`cuda:3` and `GPU 3` as 3."""
    if cells.dtype != pl.String:
        return cells
    return cells.str.replace(r"(?i)^(?:gpu ?|cuda:)(\d+)$", "$1")


def _plain(cells: pl.Series) -> pl.Series:
    """Full-width digits, no-break spaces and typographic signs as their ASCII forms."""
    return cells.str.normalize("NFKC").str.replace_many(["\u2212", "\u2019"], ["-", "'"])
