"""Numbers as people read them. A column's suffix gives its unit."""

import math
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

MISSING = "-"

_NANOSECONDS_IN = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9}
# The unit, its length in nanoseconds, and the count from which the next unit reads better.
_TIME_UNITS = (
    ("ns", 1, 999.5),
    ("us", 1e3, 999.5),
    ("ms", 1e6, 999.5),
    ("s", 1e9, 120),
    ("min", 60e9, 120),
    ("h", 3600e9, 72),
    ("d", 86400e9, math.inf),
)
_MOMENTS = ("start_ns", "end_ns", "time_ns")
# 1973 to 2262. No duration is this long, and no recording this old.
_UNIX_NANOSECONDS = (10**17, 2**63)
_SHARES = ("fraction", "share", "goodput", "efficiency", "utilization", "gain")


def number(value: float) -> str:
    """Three significant digits, or every digit before the point."""
    if not math.isfinite(value):
        return str(value)
    if 999.5 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return f"{value:#.3g}".rstrip(".") if value else "0"


def duration(nanoseconds: float | None) -> str:
    if nanoseconds is None or not math.isfinite(nanoseconds):
        return MISSING
    if abs(nanoseconds) < 999.5:
        return f"{nanoseconds:.0f} ns" if round(nanoseconds) else "0"
    unit, length = next((u, n) for u, n, limit in _TIME_UNITS if abs(nanoseconds) / n < limit)
    return f"{number(nanoseconds / length)} {unit}"


def moment(unix_ns: int) -> str:
    """A Unix time in UTC, to the microsecond unless it is a whole second."""
    seconds, rest = divmod(int(unix_ns), 10**9)
    text = datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S")
    return f"{text}.{rest // 1000:06d}Z" if rest else f"{text}Z"


def percent(fraction: float | None) -> str:
    if fraction is None or not math.isfinite(fraction):
        return MISSING
    return f"{fraction:z.1%}"


def size(count: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if abs(count) >= 2**power:
            return f"{number(count / 2**power)} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    """ "1 rank", "1,024 ranks"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ranges(numbers: Iterable[int], limit: int = 8) -> str:
    """ "0-3, 8", with at most `limit` runs written out."""
    runs: list[list[int]] = []
    for value in sorted(set(numbers)):
        if runs and value == runs[-1][1] + 1:
            runs[-1][1] = value
        else:
            runs.append([value, value])
    text = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs[:limit])
    rest = sum(last - first + 1 for first, last in runs[limit:])
    return f"{text} and {rest:,} more" if rest else text


def cell(column: str, value: Any) -> str:
    """A value in the unit that its column's name gives."""
    if value is None:
        return MISSING
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Decimal):
        value = int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, list | tuple):
        return ", ".join(cell(column, item) for item in value) or MISSING
    if isinstance(value, dict):
        return ", ".join(f"{key}={cell(str(key), item)}" for key, item in value.items())
    if isinstance(value, int | float) and math.isfinite(value):
        return _quantity(column.lower(), value)
    return str(value)


def _quantity(column: str, value: float) -> str:
    stem, _, suffix = column.rpartition("_")
    if suffix == "ns" and _UNIX_NANOSECONDS[0] <= value < _UNIX_NANOSECONDS[1]:
        return moment(int(value))
    if column in _MOMENTS:
        return f"{value / 1e9:.6f} s"
    if stem and suffix in _NANOSECONDS_IN and not stem.endswith(("per", "_gb", "_mb")):
        return duration(value * _NANOSECONDS_IN[suffix])
    if suffix == "bytes":
        return size(value)
    if suffix in _SHARES:
        return percent(value)
    if suffix in ("slowdown", "speedup"):
        return f"{value:.3f}"
    if isinstance(value, int):
        return str(value)
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"


def listed(items: Sequence[object], limit: int = 8) -> str:
    """The first few items, and how many more there are."""
    shown = ", ".join(str(item) for item in items[:limit])
    return f"{shown} and {len(items) - limit:,} more" if len(items) > limit else shown


def ranks_named(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {ranges(ranks)}"
