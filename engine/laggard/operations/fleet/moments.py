"""A point in time as an operator gives it: a date, or how long ago."""

import logging
import re

from laggard.errors import UsageError
from laggard.readers.durations import is_duration, parse_duration


def moment_ns(text: str, flag: str, now_ns: int) -> int:
    if is_duration(text):
        return max(now_ns - parse_duration(text), 0)
    if re.fullmatch(r"[0-9]{1,7}", text.strip()):
        raise UsageError(f"{flag}: give {text} a unit, as in {text}d, or write a date")
    from laggard.readers.base import ReadOptions
    from laggard.readers.telemetry.moments import parse_moment

    moment, notes = parse_moment(text, flag, ReadOptions(timezone="UTC"))
    for note in notes:
        logging.getLogger("laggard").warning("%s", note)
    return moment
