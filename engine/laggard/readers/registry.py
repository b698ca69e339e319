"""Chooses a file's reader by its content."""

from laggard.readers import health, tables, telemetry, traces
from laggard.readers.base import Family, Reader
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


def readers_for(file: InputFile) -> list[Reader]:
    """Its reader; for a training log, also the one for the NCCL lines printed into it."""
    first = reader_for(file)
    if first is None or first.name != "training log":
        return [first] if first else []
    others = (r for r in READERS if r.family is Family.TELEMETRY and r.recognises(file))
    return [first, *others][:2]
