"""Says what a file that no reader takes looks like."""

import re

import polars as pl

from laggard.readers.files import InputFile
from laggard.readers.tables.step_columns import missing_columns
from laggard.readers.text.header import column_name, find_header
from laggard.readers.text.lines import head_text
from laggard.units import listed

_BY_CONTENT = (
    (rb"PK\x03\x04.*?(xl/|\[Content_Types\]|mimetype)", "an office document; save a table as CSV"),
    (rb"PK\x03\x04", "a zip archive or a PyTorch checkpoint; unpack an archive first"),
    (rb".{257}ustar", "a tar archive; unpack it first"),
    (rb"BZh\d|\xfd7zXZ|\x04\x22\x4d\x18", "bzip2, xz or lz4 data; decompress it first"),
    (rb"NVIDIA Tegra Profiler", "an Nsight Systems report; use nsys export --type sqlite"),
    (rb"SQLite format 3", "an SQLite database that is not an Nsight Systems export"),
    (rb"\x80[\x02-\x05]", "a Python pickle that is not a flight recorder dump"),
    (rb"%PDF", "a PDF document"),
    (rb"\x89PNG|\xff\xd8\xff", "an image"),
    (rb"\s*<[!?a-zA-Z]", "HTML or XML"),
)
_MEANINGS = "--columns step=NAME,rank=NAME,step_time=NAME"
_NAME = re.compile(r"(?!\d)\w{1,40}")


def missing_step_column(file: InputFile) -> str | None:
    """The one required column that the file lacks, if it has the other two."""
    header = find_header(head_text(file), lambda names: len(missing_columns(names)) == 1)
    absent = missing_columns(header.names if header else _names(file))
    return absent[0] if len(absent) == 1 else None


def likeness(file: InputFile) -> str:
    """Completes "it looks like". Only the names of columns are quoted, as text may hold secrets."""
    for pattern, kind in _BY_CONTENT:
        if re.match(pattern, file.head, re.DOTALL):
            return kind
    text, names = head_text(file), [name for name in _names(file) if _NAME.fullmatch(name)]
    is_json = text.lstrip().startswith(("{", "[{", "[\n"))
    if is_json and not re.match(r"\s*(\{.*\}\s*\{|\[\s*\{)", text):
        return f"JSON with the keys {listed(names)}" if names else "JSON"
    if names:
        return f"a table of {listed(names)} (for a step table, give {_MEANINGS})"
    unprintable = len(re.findall(r"[\x00-\x08\x0e-\x1f\ufffd]", text[:4096]))
    is_binary = unprintable > 0.01 * len(text[:4096]) or not text
    return "binary data" if is_binary else "plain text, with no training step, NCCL line or Xid"


def _names(file: InputFile) -> list[str]:
    """A table's columns, or the first keys of JSON."""
    if file.head.startswith(b"PAR1") and not file.compression:
        with file.path.open("rb") as content:
            return [column_name(name) for name in pl.read_parquet_schema(content)]
    text = head_text(file).lstrip()
    if text.startswith(("{", "[")):
        keys = re.findall(r'"([^"\n]{1,80})"\s*:', text.partition("}")[0])
        return list(dict.fromkeys(map(column_name, keys)))
    first, _, second = text.partition("\n")
    header = find_header(text, lambda names: all(not n or _NAME.fullmatch(n) for n in names))
    if header is None or header.separator == " " or header.line > 1:
        return []
    is_table = first.count(header.separator) == second.partition("\n")[0].count(header.separator)
    return [name for name in header.names if name] if is_table else []
