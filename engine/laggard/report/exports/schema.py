"""JSON Schema of what `--format json` prints."""

from collections.abc import Sequence
from typing import Any, cast

import msgspec
import polars as pl

_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def json_schema(result: type) -> dict[str, Any]:
    """New versions may add fields, so the schema allows ones that it does not list."""
    schema = msgspec.json.schema(result, schema_hook=_schema_of_a_frame)
    return _DIALECT | schema


def rows_schema(columns: pl.Schema, required: Sequence[str] | None = None) -> dict[str, Any]:
    """An array of objects. Any cell may be null; all columns are there unless `required` is set."""
    cells = {name: _cell_schema(kind) for name, kind in columns.items()}
    row = {"type": "object", "properties": cells, "required": list(required or columns)}
    return _DIALECT | {"type": "array", "items": row}


def _cell_schema(kind: pl.DataType) -> dict[str, Any]:
    if isinstance(kind, pl.List):
        return {"type": ["array", "null"], "items": _cell_schema(cast(pl.DataType, kind.inner))}
    names = {int: "integer", float: "number", bool: "boolean", dict: "object"}
    return {"type": [names.get(kind.to_python(), "string"), "null"]}


def _schema_of_a_frame(unknown: type) -> dict[str, Any]:
    if unknown is not pl.DataFrame:
        raise NotImplementedError
    return {"type": "array", "items": {"type": "object"}}
