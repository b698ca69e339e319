"""Chooses a file's reader by its content."""

from laggard.readers import health, tables, telemetry, traces
from laggard.readers.base import Family, Reader, ReadOptions
from laggard.readers.files import InputFile
from laggard.readers.tables import (
    megatron_timers,
    step_delimited,
    step_json,
    step_parquet,
    training_log,
)

# The first reader that recognises a file reads it.
READERS: tuple[Reader, ...] = (
    *traces.READERS,
    *health.READERS,
    *tables.READERS,
    *telemetry.READERS,
)


def reader_for(file: InputFile) -> Reader | None:
    found = next((reader for reader in READERS if reader.recognises(file)), None)
    # Asked last, because it has to search a log for its first steps again.
    if found is training_log.READER and megatron_timers.READER.recognises(file):
        return megatron_timers.READER
    return found


def readers_for(file: InputFile, options: ReadOptions | None = None) -> list[Reader]:
    """Its reader; for a training log, also the one for the NCCL lines printed into it."""
    first = reader_for(file)
    if first is None and options and options.columns:
        formats = (step_parquet, step_json, step_delimited)
        first = next((each.READER for each in formats if each.is_step_table(file, options)), None)
    if first not in (training_log.READER, megatron_timers.READER):
        return [first] if first else []
    others = (r for r in READERS if r.family is Family.TELEMETRY and r.recognises(file))
    return [reader for reader in (first, next(others, None)) if reader]
