"""Readers of what other tools report about a job's processes. Each yields a `Report`."""

from laggard.readers.base import Reader
from laggard.readers.reports import py_spy, ras_json, ras_text, straggler_lines

READERS: tuple[Reader, ...] = (ras_json.READER, ras_text.READER, py_spy.READER)
# Its lines stand in a training log, which other readers read too.
STRAGGLER_LINES = straggler_lines.READER
