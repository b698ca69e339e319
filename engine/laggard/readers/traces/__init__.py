"""Readers of what a job's processes record: timelines, and NCCL's accounts of its operations."""

import pkgutil
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.traces import signs


def _reader(
    name: str, family: Family, recognises: Callable[[InputFile], bool], read: str
) -> Reader:
    """`read` is loaded when a file needs it, since most of these import Numba, which is slow."""
    return Reader(name, family, recognises, partial(_read_with, f"{__name__}.{read}"))


def _read_with(function: str, file: InputFile, context: ReadContext) -> Iterator[Any]:
    content: Iterator[Any] = pkgutil.resolve_name(function)(file, context)
    return content


READERS: tuple[Reader, ...] = (
    _reader("XLA XPlane", Family.TRACE, signs.is_xplane, "xla.xplane:read_xplane"),
    _reader("XLA JSON", Family.TRACE, signs.is_viewer_json, "xla.viewer_json:read_viewer_json"),
    _reader("kineto", Family.TRACE, signs.is_kineto, "json_trace:read_json_trace"),
    _reader("chrome", Family.TRACE, signs.is_json_trace, "json_trace:read_json_trace"),
    _reader("nsight", Family.TRACE, signs.is_nsight_export, "nsight:read_nsight"),
    _reader(
        "flight recorder",
        Family.FLIGHT_RECORDER,
        signs.is_flight_dump,
        "flight_recorder:read_flight_dump",
    ),
    _reader(
        "NCCL Inspector", Family.INSPECTOR, signs.is_inspector_log, "inspector:read_inspector_log"
    ),
)
