"""Aligned tables in human units."""

import textwrap
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

import pyarrow as pa
from rich.cells import cell_len, set_cell_size

from laggard.report.exports.rows import as_reader, with_times_as_text
from laggard.report.text.terminal import paint, safe, screen, wrap
from laggard.units import cell, counted

_GAP = "  "
_NARROWEST_TEXT = 18
_LONGEST_KEPT_WORD = 32
_LINES_A_CELL = 4
_BLOCK_ROWS = 4096
_TERMINAL_ROWS = 200


def table_text(rows: Any) -> str:
    """A Polars frame or an Arrow table, with numbers in the units that column names give."""
    return "\n".join(table_blocks(rows))


def table_blocks(rows: Any) -> Iterator[str]:
    """The table a block of lines at a time. A terminal gets the first rows and a count."""
    reader = as_reader(rows)
    names = [safe(name) for name in reader.schema.names]
    numeric = [_is_number(type) for type in reader.schema.types]
    blocks = (
        batch.slice(start, _BLOCK_ROWS)
        for batch in reader
        for start in range(0, batch.num_rows, _BLOCK_ROWS)
    )
    if (terminal_width := screen().width) is not None:
        yield from _fit_to_terminal(names, numeric, blocks, terminal_width)
        return
    first = _cells(block) if (block := next(blocks, None)) is not None else []
    widths = _widths([names, *first])
    yield _lines([names, *first], widths, numeric)
    for block in blocks:
        cells = _cells(block)
        widths = list(map(max, widths, _widths(cells)))
        yield _lines(cells, widths, numeric)


def fields_text(fields: Mapping[str, Any], unit_of: str = "") -> str:
    """Named values, one a line, with nested objects and lists of objects below their name."""
    margin = max((len(safe(name)) for name in fields), default=0)
    lines = []
    for name, value in fields.items():
        if value and isinstance(value, dict):
            nested = fields_text(value, unit_of=name)
        elif value and isinstance(value, list) and isinstance(value[0], dict):
            columns = {key: [cell(key, row.get(key)) for row in value] for key in value[0]}
            nested = table_text(pa.table(columns))
        else:
            column = unit_of if unit_of.endswith(("_s", "_ns")) else name
            lines.append(f"{safe(name):<{margin}}{_GAP}{safe(cell(column, value))}")
            continue
        lines += [safe(name), *(_GAP + line for line in nested.split("\n"))]
    return "\n".join(lines)


def _is_number(type: pa.DataType) -> bool:
    return any(f(type) for f in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))


def _cells(batch: pa.RecordBatch) -> list[list[str]]:
    columns = [
        [safe(cell(name, value)) for value in column.to_pylist()]
        for name, column in zip(batch.schema.names, with_times_as_text(batch).columns, strict=True)
    ]
    return [list(row) for row in zip(*columns, strict=True)]


def _widths(cells: list[list[str]]) -> list[int]:
    return [max(map(_length, column)) for column in zip(*cells, strict=True)]


def _length(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def _lines(cells: list[list[str]], widths: list[int], numeric: list[bool]) -> str:
    return "\n".join(_GAP.join(map(_padded, row, widths, numeric)).rstrip() for row in cells)


def _padded(text: str, width: int, right: bool) -> str:
    spare = width - _length(text)
    if spare < 0:
        return set_cell_size(text, width - 1) + "…"
    return " " * spare + text if right else text + " " * spare


def _fit_to_terminal(
    names: list[str], numeric: list[bool], blocks: Iterator[pa.RecordBatch], terminal_width: int
) -> Iterator[str]:
    cells: list[list[str]] = []
    total = 0
    for block in blocks:
        cells += (
            _cells(block.slice(0, _TERMINAL_ROWS - len(cells))) if total < _TERMINAL_ROWS else []
        )
        total += block.num_rows
    widths = _fit_widths([names, *cells], numeric, terminal_width)
    yield paint(_lines([names], widths, numeric), "bold")
    if cells:
        yield _lines([line for row in cells for line in _wrap_row(row, widths)], widths, numeric)
    left_out = []
    if total > len(cells):
        left_out.append(counted(total - len(cells), "more row"))
    if len(widths) < len(names):
        left_out.append(f"{counted(len(names) - len(widths), 'more column')}")
    if left_out:
        yield paint(wrap(f"{' and '.join(left_out)}: pipe this, or use --format csv"), "dim")


def _wrap_row(row: list[str], widths: list[int]) -> Iterator[list[str]]:
    """A row as several lines, where a sentence is wider than its column."""
    columns = []
    for text, width in zip(row, widths, strict=False):
        lines = [text]
        if _length(text) > width:
            lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
        columns.append([*lines[: _LINES_A_CELL - 1], " ".join(lines[_LINES_A_CELL - 1 :])])
    lines_of_row = map(list, zip_longest(*columns, fillvalue=""))
    return (line for place, line in enumerate(lines_of_row) if not place or any(line))


def _least_width(column: tuple[str, ...]) -> int:
    """Wide enough to keep names whole, so that they can be typed into the next command."""
    word = max((_length(word) for text in column for word in text.split()), default=0)
    return min(max(word, _NARROWEST_TEXT), _LONGEST_KEPT_WORD)


def _fit_widths(cells: list[list[str]], numeric: list[bool], terminal_width: int) -> list[int]:
    """Narrows the widest text first, then drops columns from the right. Numbers are never cut."""
    widths = _widths(cells)
    least = [
        width if number else min(width, _least_width(column), terminal_width)
        for width, number, column in zip(widths, numeric, zip(*cells, strict=True), strict=True)
    ]
    while len(least) > 1 and sum(least) + len(_GAP) * (len(least) - 1) > terminal_width:
        least.pop()
    for cap in range(terminal_width, 0, -1):
        fitted = [max(floor, min(w, cap)) for floor, w in zip(least, widths, strict=False)]
        if sum(fitted) + len(_GAP) * (len(fitted) - 1) <= terminal_width:
            return fitted
    return least
