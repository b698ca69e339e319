"""Chooses the reader of a node test's result by its content."""

from laggard.readers.base import ReadContext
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
