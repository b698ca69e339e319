"""Step tables as CSV, TSV or with any other usual separator."""

from collections.abc import Iterator

import polars as pl

from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.tables.step_columns import StepRows, clean_type, is_step_header
from laggard.readers.text.delimited import LINE, DelimitedRows
from laggard.readers.text.header import Header, find_header
from laggard.readers.text.lines import head_text
from laggard.readers.text.problems import Problems


def _header(file: InputFile) -> Header | None:
    text = head_text(file)
    return find_header(text, is_step_header) if "rank" in text.lower() else None


def _read(file: InputFile, context: ReadContext) -> Iterator[pl.DataFrame]:
    header = _header(file)
    assert header is not None
    with Problems(file, context) as problems:
        steps, table = StepRows(problems), DelimitedRows(header, problems, clean_type)
        steps.note_near_misses(header.names)
        for cells in table:
            rows = steps.convert(cells).drop(LINE)
            yield rows.with_columns(unfinished=True) if table.unfinished_line else rows


READER = Reader("step table (CSV, TSV)", Family.STEP_TABLE, lambda f: bool(_header(f)), _read)
