"""Readers of what a job's processes record: timelines, and NCCL's accounts of its operations."""

from laggard.readers.base import Family, Reader
from laggard.readers.traces.flight_recorder import is_flight_dump, read_flight_dump
from laggard.readers.traces.inspector import is_inspector_log, read_inspector_log
from laggard.readers.traces.json_trace import is_json_trace, is_kineto, read_json_trace
from laggard.readers.traces.nsight import is_nsight_export, read_nsight
from laggard.readers.traces.xla.viewer_json import is_viewer_json, read_viewer_json
from laggard.readers.traces.xla.xplane import is_xplane, read_xplane

READERS: tuple[Reader, ...] = (
    Reader("XLA XPlane", Family.TRACE, is_xplane, read_xplane),
    Reader("XLA JSON", Family.TRACE, is_viewer_json, read_viewer_json),
    Reader("kineto", Family.TRACE, is_kineto, read_json_trace),
    Reader("chrome", Family.TRACE, is_json_trace, read_json_trace),
    Reader("nsight", Family.TRACE, is_nsight_export, read_nsight),
    Reader("flight recorder", Family.FLIGHT_RECORDER, is_flight_dump, read_flight_dump),
    Reader("NCCL Inspector", Family.INSPECTOR, is_inspector_log, read_inspector_log),
)
