"""Text for a terminal: its width, emphasis, sparklines and heatmaps.

Renderers return plain strings. `Screen.finish` then escapes every control character, so nothing
from a user's file can move the cursor, and only afterwards turns `paint`'s marks into colours.
"""

import math
import os
import re
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, TextIO

Style = Literal["bold", "dim", "bad", "good", "caution"]

_CODES = {"plain": "0", "bold": "1", "dim": "2", "bad": "1;31", "good": "1;32", "caution": "1;33"}
# Unicode sets these code points aside for a program's internal use.
_MARKS = {style: chr(0xFDD0 + index) for index, style in enumerate(_CODES)}
_COLOURS = {ord(_MARKS[style]): f"\x1b[{code}m" for style, code in _CODES.items()}
# Controls, line separators, overrides of the writing direction and lone surrogates.
_UNSAFE = r"\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_UNSAFE_IN_LINE = re.compile(rf"[\n{_UNSAFE}\ufdd0-\ufdef]")
_UNSAFE_IN_TEXT = re.compile(rf"[{_UNSAFE}]")
_BARS = "▁▂▃▄▅▆▇█"
_SHADES = "·░▒▓█"
_PROSE_WIDTH = 100
_HEATMAP_ROWS = 16


@dataclass(frozen=True)
class Screen:
    """Where text is going. A pipe or a file has no width, so nothing is cut to fit."""

    width: int | None = None
    colour: bool = False

    @classmethod
    def of(cls, stream: TextIO) -> "Screen":
        if not stream.isatty():
            return cls()
        plain = bool(os.environ.get("NO_COLOR")) or os.environ.get("TERM") == "dumb"
        return cls(max(shutil.get_terminal_size().columns, 20), not plain)

    def finish(self, text: str) -> str:
        text = safe_lines(text)
        return text.translate(_COLOURS) if self.colour else text


_screen: ContextVar[Screen | None] = ContextVar("screen", default=None)


def screen() -> Screen:
    return _screen.get() or Screen()


@contextmanager
def drawing_on(target: Screen) -> Iterator[None]:
    token = _screen.set(target)
    try:
        yield
    finally:
        _screen.reset(token)


def width() -> int:
    """The columns available for prose and charts."""
    return min(screen().width or _PROSE_WIDTH, _PROSE_WIDTH)


def safe(text: str) -> str:
    """Text from a file, on one line and with its control characters escaped."""
    return _UNSAFE_IN_LINE.sub(_escaped, text)


def safe_lines(text: str) -> str:
    return _UNSAFE_IN_TEXT.sub(_escaped, text)


def _escaped(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def paint(text: str, style: Style) -> str:
    return f"{_MARKS[style]}{text}{_MARKS['plain']}" if screen().colour else text


def wrap(text: str, first: str = "", rest: str | None = None) -> str:
    """A paragraph after the label `first`. Piped, it stays on one line, for grep."""
    if screen().width is None:
        return first + safe(text)
    return textwrap.fill(
        safe(text),
        width(),
        initial_indent=first,
        subsequent_indent=" " * len(first) if rest is None else rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def sparkline(
    values: Sequence[float | None], columns: int = 40, *, low: float | None = None
) -> str:
    """Bars from `low`, else the least value, to the greatest. Each keeps the peak it covers."""
    peaks = _peaks(values, columns)
    known = [value for value in peaks if value is not None]
    low = min(known, default=0) if low is None else low
    return "".join(_glyph(value, low, max(known, default=0), _BARS) for value in peaks)


def heatmap(
    rows: Sequence[Sequence[float | None]], spans: Sequence[Sequence[int]], darkest: float
) -> str:
    """`spans` has the first and last number that each row covers. Merged cells keep their peak."""
    groups = _slices(len(rows), _HEATMAP_ROWS)
    ends = [(spans[group.start][0], spans[group.stop - 1][1]) for group in groups]
    names = [str(first) if first == last else f"{first}-{last}" for first, last in ends]
    margin = max(map(len, names))
    room = max(width() - margin - 3, 1)
    narrow = [_peaks(row, room) for row in rows]
    cells = [[_peak(column) for column in zip(*narrow[group], strict=True)] for group in groups]
    repeat = min(room // len(cells[0]), 3)
    return "\n".join(
        f"{name:>{margin}} |{''.join(_glyph(v, 0, darkest, _SHADES) * repeat for v in row)}|"
        for name, row in zip(names, cells, strict=True)
    )


def _slices(count: int, limit: int) -> list[slice]:
    parts = min(count, limit)
    return [slice(i * count // parts, (i + 1) * count // parts) for i in range(parts)]


def _peak(values: Sequence[float | None]) -> float | None:
    return max((v for v in values if v is not None and math.isfinite(v)), default=None)


def _peaks(values: Sequence[float | None], limit: int) -> list[float | None]:
    return [_peak(values[part]) for part in _slices(len(values), limit)]


def _glyph(value: float | None, low: float, high: float, glyphs: str) -> str:
    if value is None:
        return " "
    position = (value - low) / (high - low) if high > low else 0.0
    return glyphs[round(min(max(position, 0.0), 1.0) * (len(glyphs) - 1))]
