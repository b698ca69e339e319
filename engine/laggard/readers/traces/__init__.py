"""Readers of timelines. Each yields a `RankTrace` for every rank in a file."""

from laggard.readers.base import Family, Reader
from laggard.readers.traces.json_trace import is_json_trace, is_kineto, read_json_trace

READERS: tuple[Reader, ...] = (
    Reader("kineto", Family.TRACE, is_kineto, read_json_trace),
    Reader("chrome", Family.TRACE, is_json_trace, read_json_trace),
)
