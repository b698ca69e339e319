"""Phrases shared by warnings and evidence."""

from collections.abc import Sequence

_MOST_LISTED = 8


def listed(items: Sequence[object]) -> str:
    """The first few items, and how many more there are."""
    shown = ", ".join(str(item) for item in items[:_MOST_LISTED])
    more = len(items) - _MOST_LISTED
    return f"{shown} and {more:,} more" if more > 0 else shown


def ranks_named(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {listed(ranks)}"


def span_of_time(nanoseconds: float) -> str:
    """Three significant digits, in the unit that suits them."""
    for unit, size in (("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if abs(nanoseconds) >= size:
            value = nanoseconds / size
            return f"{value:,.0f} {unit}" if abs(value) >= 100 else f"{value:.3g} {unit}"
    return f"{nanoseconds:.0f} ns"
