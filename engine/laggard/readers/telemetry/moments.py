"""A moment that the user gives on the command line."""

from pathlib import Path

import polars as pl

from laggard.errors import InputError, UsageError
from laggard.readers.base import ReadContext, ReadOptions
from laggard.readers.files import InputFile
from laggard.readers.telemetry.batch import LAST_SECOND, SECOND_NS
from laggard.readers.text.delimited import LINE
from laggard.readers.text.problems import Problems
from laggard.readers.text.times import Times


def parse_moment(text: str, flag: str, options: ReadOptions) -> tuple[int, list[str]]:
    """Unix nanoseconds, and what had to be assumed."""
    problems = Problems(InputFile(Path(flag)), ReadContext(options))
    try:
        moment = Times(problems).parse(pl.DataFrame({LINE: [1], "time": [text.strip()]}), "time")[0]
    except InputError:
        moment = None
    if moment is None or not 0 <= moment < LAST_SECOND * SECOND_NS:
        raise UsageError(f"{flag}: cannot read {text!r}; write it like 2026-01-31T12:00:00Z")
    return moment, [f"{flag}: {note}" for note in problems.messages()]
