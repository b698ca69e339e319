"""Step tables as CSV, TSV or with any other usual separator."""

import dataclasses
import re
from collections.abc import Iterator

import polars as pl

from laggard.errors import InputError
from laggard.readers.base import Family, ReadContext, Reader, ReadOptions
from laggard.readers.files import InputFile
from laggard.readers.tables.given_columns import given_header, renamed, renaming
from laggard.readers.tables.step_columns import StepRows, clean_type, is_step_header
from laggard.readers.text.delimited import LINE, DelimitedRows
from laggard.readers.text.header import SEPARATORS, Header, find_header
from laggard.readers.text.launchers import is_labelled, without_labels
from laggard.readers.text.lines import head_text
from laggard.readers.text.problems import Problems


def is_step_table(file: InputFile, options: ReadOptions | None = None) -> bool:
    return _header(file, options or ReadOptions()) is not None


def _header(file: InputFile, options: ReadOptions) -> Header | None:
    text = head_text(file)
    if "rank" not in text.lower() and not options.columns:
        return None
    bare = without_labels(text)
    header = find_header(bare, lambda names: is_step_header(renamed(options, names)))
    header = header or _given(bare, given_header(options))
    return header and dataclasses.replace(header, labelled=is_labelled(text, max(header.line, 1)))


def _given(text: str, names: tuple[str, ...]) -> Header | None:
    """For a table whose first line is a row of the right width."""
    first = text.partition("\n")[0]
    marks = [mark for mark in SEPARATORS if first.count(mark) == len(names) - 1]
    is_row = marks and re.search(rf"(^|{re.escape(marks[0])}) *\d", first)
    return Header(marks[0], names, 0) if is_row and is_step_header(names) else None


def _read(file: InputFile, context: ReadContext) -> Iterator[pl.DataFrame]:
    header = _header(file, context.options)
    if header is None:
        raise InputError(file.name, "--columns leaves it without a step, a rank or a step_time")
    rename = renaming(context.options, header.names)
    with Problems(file, context) as problems:
        steps = StepRows(problems)
        table = DelimitedRows(header, problems, lambda name: clean_type(rename(name)))
        steps.note_near_misses(map(rename, header.names))
        for cells in table:
            rows = steps.convert(cells.rename(rename)).drop(LINE)
            yield rows.with_columns(unfinished=True) if table.unfinished_line else rows


READER = Reader("step table (CSV, TSV)", Family.STEP_TABLE, is_step_table, _read)
