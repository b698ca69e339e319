"""Tells the formats of traces apart by their first bytes, without loading their readers."""

import re

from laggard.readers.files import InputFile
from laggard.readers.text.lines import head_text

_OBJECT_TRACE = re.compile(rb'"(traceEvents"\s*:\s*\[|(distributedInfo|deviceProperties)"\s*:)')
_LIST_TRACE = re.compile(rb'"ph"\s*:\s*"\w"')
_KINETO_SIGN = re.compile(
    rb'"(schemaVersion|distributedInfo|deviceProperties|External id|cpu_op|user_annotation'
    rb'|correlation)"'
)
# A plane, then its optional id, and its name.
_XPLANE_OPENING = re.compile(
    rb"\n[\x80-\xff]{0,4}[\x00-\x7f](?:\x08[\x80-\xff]{0,9}[\x00-\x7f])?"
    rb"\x12[\x01-\x7f](?:/host:|/device:|#Chip|Task Environment)"
)
_XLA_PLANE_NAME = re.compile(rb'"name"\s*:\s*"(?:\S{1,255} )?/(?:host:CPU|device:[GT]PU:\d+)[ "]')
_INSPECTOR_SIGN = re.compile(r'"(inspector_output_format_version|coll_perf|p2p_perf)"\s*:')


def is_json_trace(file: InputFile) -> bool:
    head = file.utf8_head.lstrip()
    pattern = {b"{": _OBJECT_TRACE, b"[": _LIST_TRACE}.get(head[:1])
    return bool(pattern and pattern.search(head))


def is_kineto(file: InputFile) -> bool:
    return is_json_trace(file) and bool(_KINETO_SIGN.search(file.utf8_head))


def is_xplane(file: InputFile) -> bool:
    return _XPLANE_OPENING.match(file.head) is not None


def is_viewer_json(file: InputFile) -> bool:
    return is_json_trace(file) and _XLA_PLANE_NAME.search(file.utf8_head) is not None


def is_nsight_export(file: InputFile) -> bool:
    head = file.head
    return head.startswith(b"SQLite format 3\0") and (b"StringIds" in head or b"CUPTI_" in head)


def is_flight_dump(file: InputFile) -> bool:
    if is_pickle(file):
        head = file.head
    elif not (head := file.utf8_head).lstrip().startswith(b"{"):
        return False
    return (b"entries" in head and b"profiling_name" in head) or (
        b"version" in head and (b"pg_status" in head or b"pg_config" in head)
    )


def is_pickle(file: InputFile) -> bool:
    return file.head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def is_inspector_log(file: InputFile) -> bool:
    return bool(_INSPECTOR_SIGN.search(head_text(file)))
