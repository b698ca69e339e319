"""Chooses a file's reader by its content."""

from laggard.readers import health, tables, telemetry, traces
from laggard.readers.base import Reader
from laggard.readers.files import InputFile

# The first reader that recognises a file reads it.
READERS: tuple[Reader, ...] = (
    *traces.READERS,
    *health.READERS,
    *tables.READERS,
    *telemetry.READERS,
)


def reader_for(file: InputFile) -> Reader | None:
    return next((reader for reader in READERS if reader.recognises(file)), None)
