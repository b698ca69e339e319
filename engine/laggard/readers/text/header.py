"""Finds the header and the separator of a delimited table."""

import csv
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

SEPARATORS = ",\t;|"
# Runs of blanks, as `column -t` leaves them. Tried last.
BLANKS = " "
_LINES_ABOVE = 50
_JSON_OR_PROMETHEUS = re.compile(r'\s*(?:[{\[]|[\w:]+\{\w+="|# (?:HELP|TYPE) \w+_)')
_UNITS = {"s", "ms", "us", "ns", "sec", "seconds", "milliseconds", "microseconds", "nanoseconds"}

IsHeader = Callable[[Sequence[str]], bool]


@dataclass(frozen=True)
class Header:
    separator: str
    # As `column_name` spells them; "" for a column without a name.
    names: tuple[str, ...]
    # The last line above the data, from 1; 0 for a table saved without its header.
    line: int
    # Tells a header that comes again in concatenated files.
    matches: IsHeader = lambda names: False
    # Every line starts with a launcher's label.
    labelled: bool = False


def column_name(cell: str) -> str:
    """One spelling for `Step Time (ms)`, `stepTimeMs` and `step.time [ms]`: `step_time_ms`."""
    text = unicodedata.normalize("NFKC", cell).replace("\u03bc", "u")
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", text)
    return re.sub(r"[\W_]+", "_", text.lower()).strip("_")


def split_names(line: str, separator: str) -> tuple[str, ...]:
    try:
        cells = next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return ()
    names = [column_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return tuple(names)


# Each reader of tables tries the same first lines in turn.
_names_in = lru_cache(maxsize=256)(split_names)


def find_header(text: str, matches: IsHeader) -> Header | None:
    """The first line near the top of `text` whose column names `matches` accepts."""
    lines = text.split("\n", _LINES_ABOVE + 1)[: _LINES_ABOVE + 1]
    for index, line in enumerate(lines[:_LINES_ABOVE]):
        if _JSON_OR_PROMETHEUS.match(line):
            continue
        for separator in SEPARATORS + BLANKS:
            names = _names_in(line, separator) if separator in line else ()
            if len(names) < 2 or not matches(names):
                continue
            below = lines[index + 1] if index + 1 < len(lines) else ""
            # Prose has blanks too, so such a header must have a row of its width under it.
            if separator == BLANKS and len(below.split()) != len(names):
                continue
            units = split_names(below, separator)
            if _UNITS.intersection(units) and not re.search(r"\d", below):
                return Header(separator, _with_units(names, units), index + 2, matches)
            return Header(separator, names, index + 1, matches)
    return None


def _with_units(names: tuple[str, ...], units: tuple[str, ...]) -> tuple[str, ...]:
    padded = units + ("",) * len(names)
    return tuple(
        f"{name}_{unit}" if unit in _UNITS and not name.endswith(f"_{unit}") else name
        for name, unit in zip(names, padded, strict=False)
    )
