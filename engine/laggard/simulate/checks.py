"""Refuses impossible parameters, by name."""

import math
from collections.abc import Collection
from numbers import Integral

from laggard.errors import UsageError


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UsageError(message)


def within(low: float, high: float, /, **values: float) -> None:
    """Each value is finite and between the bounds, inclusive."""
    bounds = f"at least {low:,}" if math.isinf(high) else f"between {low:,} and {high:,}"
    for name, value in values.items():
        require(low <= value <= high and value != math.inf, f"{name} must be {bounds}, not {value}")


def whole(low: int, high: int, /, **values: int) -> None:
    """Each value is an integer between the bounds, inclusive."""
    within(low, high, **values)
    for name, value in values.items():
        require(isinstance(value, Integral), f"{name} must be an integer, not {value!r}")


def at_least(low: float, /, **values: float) -> None:
    within(low, math.inf, **values)


def positive(**values: float) -> None:
    for name, value in values.items():
        require(0 < value < math.inf, f"{name} must be above 0, not {value}")


def one_of(choices: Collection[str], /, **values: str) -> None:
    for name, value in values.items():
        require(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}")
