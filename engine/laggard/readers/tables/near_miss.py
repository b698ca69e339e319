"""Says what a file that is nearly a step table lacks."""

import re

import polars as pl

from laggard.readers.files import InputFile
from laggard.readers.tables.step_columns import missing_columns
from laggard.readers.text.header import column_name, find_header
from laggard.readers.text.lines import head_text


def missing_step_column(file: InputFile) -> str | None:
    """The one required column that the file lacks, if it has the other two."""
    absent = missing_columns(map(column_name, _column_names(file)))
    return absent[0] if len(absent) == 1 else None


def _column_names(file: InputFile) -> list[str]:
    if file.head.startswith(b"PAR1") and not file.compression:
        with file.path.open("rb") as content:
            return list(pl.read_parquet_schema(content))
    text = head_text(file)
    if header := find_header(text, lambda names: len(missing_columns(names)) == 1):
        return list(header.names)
    return re.findall(r'"([^"]+)"\s*:', text.lstrip().partition("\n")[0])
