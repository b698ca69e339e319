"""The base of every plain result object."""

import dataclasses
import html
import math
from collections.abc import Iterable, Sequence, Sized
from itertools import islice
from typing import Any

# How many rows or values of one field a notebook shows.
_SHOWN = 20
# Records with longer text than this are set one below the other, and not as rows.
_LONGEST_CELL = 80


@dataclasses.dataclass(frozen=True)
class Result:
    """A frozen dataclass that converts to strict JSON and displays in a notebook."""

    def to_dict(self) -> dict[str, Any]:
        """The object that `--format json` prints."""
        return {name: _plain(value) for name, value in _fields(self).items()}

    def _repr_html_(self) -> str:
        return _as_html(self)


def _fields(result: Result) -> dict[str, Any]:
    return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}


def _plain(value: Any) -> Any:
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if hasattr(value, "to_dicts"):
        return _plain(value.to_dicts())
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _as_html(value: Any) -> str:
    if isinstance(value, Result):
        shown = {name: _as_html(item) for name, item in _fields(value).items()}
        return _table([_row([cell], name) for name, cell in shown.items() if cell])
    if isinstance(value, dict):
        rows = [_row([_as_html(item)], str(key)) for key, item in islice(value.items(), _SHOWN)]
        return _table(rows) + _rest(value)
    if hasattr(value, "to_dicts"):
        return _records(value.head(_SHOWN).to_dicts()) + _rest(value)
    if isinstance(value, list | tuple | range):
        return _items(value[:_SHOWN]) + _rest(value)
    if hasattr(value, "tolist"):
        return _as_html(value.tolist())
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    return "" if value is None else html.escape(str(value))


def _items(items: Sequence[Any]) -> str:
    if items and all(isinstance(item, Result) for item in items):
        records = [_fields(item) for item in items]
        if all(len(_as_html(cell)) <= _LONGEST_CELL for row in records for cell in row.values()):
            return _records(records)
    separator = ", " if all(isinstance(item, int | float) for item in items) else "<br>"
    return separator.join(map(_as_html, items))


def _records(records: list[dict[str, Any]]) -> str:
    if not records:
        return ""
    names = "".join(f"<th>{html.escape(name)}</th>" for name in records[0])
    return _table([f"<tr>{names}</tr>", *(_row(map(_as_html, row.values())) for row in records)])


def _row(cells: Iterable[str], name: str | None = None) -> str:
    head = "" if name is None else f'<th style="vertical-align:top">{html.escape(name)}</th>'
    data = "".join(f'<td style="text-align:left">{cell}</td>' for cell in cells)
    return f"<tr>{head}{data}</tr>"


def _table(rows: list[str]) -> str:
    return f"<table>{''.join(rows)}</table>" if rows else ""


def _rest(items: Sized) -> str:
    return f" and {len(items) - _SHOWN:,} more" if len(items) > _SHOWN else ""
