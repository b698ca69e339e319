"""Chooses a file's reader by its content."""

from laggard.readers import health, reports, tables, telemetry, traces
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
    *reports.READERS,
    *tables.READERS,
    megatron_timers.READER,
    reports.STRAGGLER_LINES,
    *telemetry.READERS,
)


def reader_for(file: InputFile) -> Reader | None:
    # Megatron's timers are looked for only in a training log, as that search is long.
    readers = (reader for reader in READERS if reader is not megatron_timers.READER)
    found = next((reader for reader in readers if reader.recognises(file)), None)
    if found is training_log.READER and megatron_timers.READER.recognises(file):
        return megatron_timers.READER
    return found


def readers_for(file: InputFile, options: ReadOptions | None = None) -> list[Reader]:
    """Its reader; for a training log, also those for the other lines that are printed into it."""
    first = reader_for(file)
    if first is None and options and options.columns:
        formats = (step_parquet, step_json, step_delimited)
        first = next((each.READER for each in formats if each.is_step_table(file, options)), None)
    if first not in (training_log.READER, megatron_timers.READER, reports.STRAGGLER_LINES):
        return [first] if first else []
    others = (r for r in READERS if r.family is Family.TELEMETRY and r.recognises(file))
    has_extremes = first is training_log.READER and reports.STRAGGLER_LINES.recognises(file)
    extremes = reports.STRAGGLER_LINES if has_extremes else None
    return [reader for reader in (first, extremes, next(others, None)) if reader]
