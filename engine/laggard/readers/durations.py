"""Lengths of time as people type them: 90s, 2h, 1h30m, 7d."""

import re
from decimal import Decimal

from laggard.errors import UsageError

_SECOND = 10**9
_UNIT_NS = {
    "ms": _SECOND // 1000,
    "s": _SECOND,
    "m": 60 * _SECOND,
    "min": 60 * _SECOND,
    "h": 3600 * _SECOND,
    "d": 86_400 * _SECOND,
    "w": 7 * 86_400 * _SECOND,
}
_LONGEST_NS = 100 * 365 * _UNIT_NS["d"]
_PART = r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?(ms|min|[smhdw]) ?"


def is_duration(text: str) -> bool:
    return re.fullmatch(f"(?:{_PART})+", text.strip()) is not None


def parse_duration(text: str) -> int:
    """The length in nanoseconds, which is above zero."""
    if not is_duration(text):
        raise UsageError(f"{text!r} is not a duration; write one such as 90s, 15m, 2h or 7d")
    length = sum(int(Decimal(count) * _UNIT_NS[unit]) for count, unit in re.findall(_PART, text))
    if not 0 < length <= _LONGEST_NS:
        raise UsageError(f"the duration {text!r} must be above zero and under 100 years")
    return length
