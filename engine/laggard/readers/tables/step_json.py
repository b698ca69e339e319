"""Step tables as JSON Lines, or as one JSON array of rows."""

import json
import re
from collections.abc import Iterator
from typing import Any

import polars as pl

from laggard import limits
from laggard.errors import InputError
from laggard.readers.base import Family, ReadContext, Reader, ReadOptions
from laggard.readers.files import InputFile
from laggard.readers.json_size import check_value_count
from laggard.readers.tables.given_columns import names_by_key
from laggard.readers.tables.step_columns import StepRows, clean_type, is_step_header
from laggard.readers.text.delimited import LINE
from laggard.readers.text.launchers import block_without_labels, without_labels
from laggard.readers.text.lines import TextBlock, head_text, text_blocks
from laggard.readers.text.problems import Problems

_LINES_ABOVE = 50
_ARRAY = re.compile(r"\s*\[\s*(?=\{)")
# Numbers stay as written, so that none loses digits and a huge one cannot stall the parser.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str, strict=False)


def _leading_object(text: str) -> dict[str, Any] | None:
    try:
        value = _DECODER.raw_decode(text)[0]
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def is_step_table(file: InputFile, options: ReadOptions | None = None) -> bool:
    text = without_labels(head_text(file))
    array = _ARRAY.match(text)
    starts = [text[array.end() :]] if array else text.split("\n", _LINES_ABOVE)[:_LINES_ABOVE]
    rows = (_leading_object(start.lstrip()) for start in starts)
    return any(
        row and is_step_header(names_by_key(row, options or ReadOptions()).values()) for row in rows
    )


def _read(file: InputFile, context: ReadContext) -> Iterator[pl.DataFrame]:
    is_array = _ARRAY.match(head_text(file))
    with Problems(file, context, "row" if is_array else "line") as problems:
        steps = StepRows(problems)
        for cells in _array(problems) if is_array else _lines(problems):
            steps.note_near_misses(cells.columns)
            yield steps.convert(cells).drop(LINE)


def _lines(problems: Problems) -> Iterator[pl.DataFrame]:
    for block in text_blocks(problems.file, problems.context):
        check_value_count(problems.file.name, block.data)
        if block.data.count(b"\n{") + block.data.startswith(b"{") < block.data.count(b"\n"):
            block = block_without_labels(block)
        uniform = _uniform_lines(block, problems.context.options)
        yield _varied_lines(block, problems) if uniform is None else uniform


def _uniform_lines(block: TextBlock, options: ReadOptions) -> pl.DataFrame | None:
    """The quick way, for flat objects that all have the keys of the first."""
    data = block.data
    count, first = data.count(b"\n"), _leading_object(data[: data.index(b"\n")].decode())
    if not first or not "".join(first).isascii() or b"[" in data or data.count(b"{") != count:
        return None
    names = names_by_key(first, options)
    if data.count(b'":') != count * len(first) or len(set(names.values())) < len(names):
        return None
    schema = {key: clean_type(name) or pl.String for key, name in names.items()}
    try:
        frame = pl.read_ndjson(data, schema=schema)
    except pl.exceptions.PolarsError:
        return None
    # A null is either written out, or stands for a key that gave way to another.
    nulls = sum(frame.null_count().row(0))
    if frame.height != count or (nulls and nulls != data.count(b"null")):
        return None
    return frame.rename(names).with_row_index(LINE, block.first_line)


def _varied_lines(block: TextBlock, problems: Problems) -> pl.DataFrame:
    lines = block.lines().filter(~pl.col("text").str.contains(r"^\s*(?:$|#|//|```)"))
    objects = [_whole_object(text) for text in lines["text"]]
    broken = pl.Series([row is None for row in objects], dtype=pl.Boolean)
    what = "skipped: half written" if block.unfinished else "skipped: not a JSON object"
    problems.add(what, *lines.filter(broken))
    return _cells(
        [row for row in objects if row is not None], lines["line"].filter(~broken), problems
    )


def _whole_object(text: str) -> dict[str, Any] | None:
    try:
        value = _DECODER.decode(text.rstrip().removesuffix(","))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _array(problems: Problems) -> Iterator[pl.DataFrame]:
    content = bytearray()
    for block in text_blocks(problems.file, problems.context):
        content += block.data
        if len(content) > limits.MAX_RECORD_BYTES:
            cause = (
                f"a JSON array is read up to {limits.MAX_RECORD_BYTES >> 20} MiB, and this one "
                "is larger; use JSON Lines"
            )
            raise InputError(problems.file.name, cause)
    check_value_count(problems.file.name, bytes(content))
    try:
        rows = _DECODER.decode(content.decode())
    except (ValueError, RecursionError) as error:
        raise InputError(problems.file.name, f"is not valid JSON ({error})") from None
    objects = [row if isinstance(row, dict) else {} for row in rows]
    yield _cells(objects, pl.int_range(1, len(rows) + 1, eager=True), problems)


def _cells(objects: list[dict[str, Any]], lines: pl.Series, problems: Problems) -> pl.DataFrame:
    columns: dict[str, pl.Series] = {}
    for key, name in names_by_key(sorted(set().union(*objects)), problems.context.options).items():
        if clean_type(name):
            cells = pl.Series([_text(row.get(key)) for row in objects], dtype=pl.String)
            columns[name] = columns[name].fill_null(cells) if name in columns else cells
    return pl.DataFrame({LINE: lines, **columns})


def _text(value: Any) -> str | None:
    if isinstance(value, str):
        # JSON can spell half of a surrogate pair, which is not text.
        return value.strip() if value.isascii() else value.encode(errors="replace").decode()
    return None if value is None else f"a JSON {type(value).__name__}"


READER = Reader("step table (JSON Lines)", Family.STEP_TABLE, is_step_table, _read)
