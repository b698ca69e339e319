"""One process's XLA profile, whichever file it came from."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from laggard.readers.traces.events import Integers, Mask


class Line(NamedTuple):
    """A thread or stream. Its plane is the host or a device, such as /device:GPU:3."""

    plane: str
    name: str


@dataclass(frozen=True)
class XlaEvents:
    """Columns of equal length. A missing text is 0, and a missing number is NO_TIME."""

    # Place in `Profile.lines`.
    line: Integers
    start_ns: Integers
    duration_ns: Integers
    # Places in `Profile.texts`.
    name: Integers
    instruction: Integers
    module: Integers
    kernel_details: Integers
    # Numbers.
    step: Integers
    correlation: Integers
    # On a CPU: which device ran it, and in which run of its module.
    ordinal: Integers
    run: Integers

    def take(self, rows: Integers | Mask) -> "XlaEvents":
        return XlaEvents(*(getattr(self, column.name)[rows] for column in fields(self)))

    @staticmethod
    def concatenate(parts: list["XlaEvents"]) -> "XlaEvents":
        names = [column.name for column in fields(XlaEvents)]
        empty = np.empty(0, np.int64)
        return XlaEvents(*(np.concatenate([empty, *(getattr(p, n) for p in parts)]) for n in names))


@dataclass(frozen=True)
class Profile:
    events: XlaEvents
    lines: list[Line]
    # The first is empty.
    texts: list[str]
    host: str | None
    process_id: int | None = None
    wall_clock: bool = False
    truncated: bool = False
