"""Values as SQL text, for queries that users will read and paste."""

import datetime
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

Params = Mapping[str, Any] | Sequence[Any] | None


def literal(value: Any) -> str:
    """A DuckDB expression for a value. Text stays text, whatever it holds."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None:
        return "NULL"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, float):
        if not math.isfinite(value):
            return f"'{value}'::DOUBLE"
        # Without an exponent it would be a DECIMAL, whose arithmetic can overflow.
        return repr(value) if "e" in repr(value) else f"{value!r}e0"
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, datetime.date):
        return _text(value.isoformat())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    raise TypeError(f"no SQL literal for {type(value).__name__}")


def _text(value: str) -> str:
    quoted = "'" + value.replace("'", "''") + "'"
    if value.isprintable():
        return quoted
    # Control characters would not survive a terminal or a clipboard.
    return "(" + "".join(c if c.isprintable() else f"' || chr({ord(c)}) || '" for c in quoted) + ")"
