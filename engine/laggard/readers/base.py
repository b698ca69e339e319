"""What every reader is given and how it is listed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from laggard.readers.files import InputFile


class Family(StrEnum):
    """What a reader yields, which decides how it reaches the lake."""

    TRACE = "trace"
    OP_LOG = "op_log"
    STEP_TABLE = "step_table"
    FLIGHT_RECORDER = "flight_recorder"
    INSPECTOR = "inspector"
    RANK_STATUS = "rank_status"
    REPORT = "report"
    TELEMETRY = "telemetry"


@dataclass(frozen=True)
class ReadOptions:
    """What the user tells us where a file does not."""

    time_unit: str | None = None
    timezone: str | None = None
    host: str | None = None
    # The moment of a snapshot that carries no time, as ISO 8601 or Unix time.
    at: str | None = None
    # Column names of a table saved without its header, or pairs such as "rank=worker".
    columns: tuple[str, ...] = ()
    # "." or ",", and "dmy" or "mdy", for tables that could be read either way.
    decimal: str | None = None
    date_order: str | None = None


@dataclass
class ReadContext:
    """The options for a read, and the place for whatever the user should hear about it."""

    options: ReadOptions = field(default_factory=ReadOptions)
    warnings: list[str] = field(default_factory=list)

    def warn(self, file: InputFile, message: str) -> None:
        self.warnings.append(f"{file.name}: {message}")


@dataclass(frozen=True)
class Reader:
    """One input format."""

    name: str
    family: Family
    # Decides from `file.head`, cheaply, and never raises on foreign content.
    recognises: Callable[[InputFile], bool]
    read: Callable[[InputFile, ReadContext], Iterator[Any]]
    # Logs retell the same steps with less detail. Of such input only the lowest `standby` is read.
    standby: int = 0
    # Its steps are those of the job as a whole, and not of one rank.
    whole_job: bool = False
