"""The formats in which results are written."""

from enum import StrEnum
from pathlib import Path


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    JSONL = "jsonl"
    CSV = "csv"
    PARQUET = "parquet"
    ARROW = "arrow"

    @property
    def binary(self) -> bool:
        return self in (Format.PARQUET, Format.ARROW)


_SUFFIXES = {f".{format}": format for format in Format} | {
    ".ndjson": Format.JSONL,
    ".pq": Format.PARQUET,
    ".feather": Format.ARROW,
    ".ipc": Format.ARROW,
}


def format_of(path: Path | None, default: Format = Format.TABLE) -> Format:
    """The format that a file's suffix asks for."""
    return default if path is None else _SUFFIXES.get(path.suffix.lower(), default)
