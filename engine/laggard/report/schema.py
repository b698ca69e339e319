"""JSON Schema of what `--format json` prints."""

from typing import Any

import msgspec
import polars as pl


def json_schema(result: type) -> dict[str, Any]:
    """New versions may add fields, so the schema allows ones that it does not list."""
    schema = msgspec.json.schema(result, schema_hook=_schema_of_a_frame)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _schema_of_a_frame(unknown: type) -> dict[str, Any]:
    if unknown is not pl.DataFrame:
        raise NotImplementedError
    return {"type": "array", "items": {"type": "object"}}
