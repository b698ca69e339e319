"""Counts what was wrong with a file's lines, to warn once for each kind."""

from dataclasses import dataclass
from types import TracebackType
from typing import Self

import polars as pl

from laggard import limits
from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.text.secrets import without_secrets

_SHOWN_CHARACTERS = 60
_SCRUBBED_CHARACTERS = 8000


def shown(value: object) -> str:
    """A value from a file, short and free of control characters, for a message."""
    text = "" if value is None else without_secrets(str(value)[:_SCRUBBED_CHARACTERS])
    return repr(text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "...")


@dataclass
class _Tally:
    first: str
    count: int = 0


class Problems:
    """A context manager: the warnings are issued on leaving it."""

    def __init__(self, file: InputFile, context: ReadContext, place: str = "line") -> None:
        self.file = file
        self.context = context
        self._place = place
        self._tallies: dict[str, _Tally] = {}
        self._notes: dict[str, None] = {}

    def add(self, what: str, lines: pl.Series, values: pl.Series | None = None) -> None:
        """Counts `lines`; `what` completes "3 lines ...", as in "skipped: not JSON"."""
        if len(lines):
            example = "" if values is None else f": {shown(values[0])}"
            first = f"{self._place} {lines[0]}{example}"
            tally = self._tallies.setdefault(what, _Tally(first))
            tally.count += len(lines)
            many = tally.count > limits.MAX_SKIPPED_LINES and what.startswith("skipped")
            if many and self._place == "line" and tally.count > 0.99 * lines[-1]:
                cause = f"over {limits.MAX_SKIPPED_LINES:,} lines, nearly all so far, were {what}"
                raise InputError(self.file.name, f"{cause} (first at {tally.first})")

    def note(self, message: str) -> None:
        """A warning about the whole file, given once."""
        self._notes[message] = None

    def refuse(self, line: int, value: object, cause: str) -> InputError:
        return InputError(self.file.name, f"{self._place} {line}: {shown(value)} {cause}")

    def messages(self) -> list[str]:
        return [
            f"1 {self._place} {what} ({tally.first})"
            if tally.count == 1
            else f"{tally.count:,} {self._place}s {what} (first at {tally.first})"
            for what, tally in self._tallies.items()
        ] + list(self._notes)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        for message in self.messages():
            self.context.warn(self.file, message)
