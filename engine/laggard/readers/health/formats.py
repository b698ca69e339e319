"""Chooses the reader of a node test's result by its content."""

from collections.abc import Iterator

from laggard.errors import InputError
from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.health import dcgm_diag, nccl_json, nccl_log, sweep
from laggard.readers.health.results import SelfTest, SpeedRun
from laggard.readers.text.lines import head_text

_FORMATS = (sweep, dcgm_diag, nccl_json, nccl_log)


def read_node_test(file: InputFile, context: ReadContext) -> list[SpeedRun | SelfTest]:
    """The file's results; none if it is some other kind of file."""
    head = head_text(file)
    known = next((format for format in _FORMATS if format.recognises(head)), None)
    # Launchers and NCCL's own log can print any amount before the first line of nccl-tests.
    if known is None and b"\0" not in file.head[:512] and not head.lstrip().startswith("{"):
        known = nccl_log
    return list(known.read(file, context)) if known else []


def _is_node_test(file: InputFile) -> bool:
    head = head_text(file)
    return any(format.recognises(head) for format in _FORMATS)


def _refuse(file: InputFile, context: ReadContext) -> Iterator[None]:
    raise InputError(file.name, "is a node test's result, which `laggard qualify` reads")


# Such results do not go to the lake, but whoever ingests one should hear where they do go.
SIGNPOST = Reader("node test (with laggard qualify)", Family.TELEMETRY, _is_node_test, _refuse)
