"""A point in time as an operator gives it: a date, or how long ago."""

import logging

from laggard.readers.durations import is_duration, parse_duration


def moment_ns(text: str, flag: str, now_ns: int) -> int:
    if is_duration(text):
        return max(now_ns - parse_duration(text), 0)
    from laggard.readers.base import ReadOptions
    from laggard.readers.telemetry.moments import parse_moment

    moment, notes = parse_moment(text, flag, ReadOptions(timezone="UTC"))
    for note in notes:
        logging.getLogger("laggard").warning("%s", note)
    return moment
