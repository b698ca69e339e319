"""Streams the rows of a delimited table. Clean blocks go straight to Polars' CSV parser."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping

import polars as pl

from laggard.errors import InputError
from laggard.kernels.threads import map_on_threads
from laggard.readers.text.header import BLANKS, Header, split_names
from laggard.readers.text.launchers import block_without_labels
from laggard.readers.text.lines import BLOCK_BYTES, TextBlock, count_byte, row_blocks
from laggard.readers.text.problems import Problems

# The column of line numbers. `column_name` never yields it, so no header can collide with it.
LINE = "#line"
# Polars spreads each block over its own threads, so a few keep every core busy.
_BLOCKS_AT_ONCE = 8
_LINES_IN_A_CELL = 8
_LINES_THAT_SET_A_FORMAT = 20
_SPREADSHEET_ERROR = r"^#(?:N/A|[A-Z/0]+[!?])"
# A spreadsheet's last row, whose sums would pass for one more row of data.
_TOTALS = r'(?i)^[\s",;|]*(?:(?:grand |sub)?totals?|sum(?:me)?|average|mean)[:" ]*(?:[,;|\t]| +\d)'
_QUOTED = r' *"(?:[^"]|"")*" *'

# For a column name: None to leave it out, else the type that clean cells have.
Wanted = Callable[[str], type[pl.DataType] | None]


class DelimitedRows:
    """Frames of `LINE` and the wanted columns, under the names in the header.

    A column comes as its wanted type while the file is clean, and as trimmed text otherwise:
    pass it through `Numbers` or `Times`. Empty cells are null. The columns change if a later
    header changes them.
    """

    def __init__(
        self,
        header: Header,
        problems: Problems,
        wanted: Wanted = lambda name: pl.String,
        block_bytes: int = BLOCK_BYTES,
    ) -> None:
        # Set before the last row is yielded, if that row has no line end.
        self.unfinished_line: int | None = None
        self._header = header
        self._problems = problems
        self._wanted = wanted
        self._block_bytes = block_bytes
        self._typed = problems.context.options.decimal != ","

    def __iter__(self) -> Iterator[pl.DataFrame]:
        large = self._problems.file.path.stat().st_size > self._block_bytes // 8
        tried = map_on_threads(self._try_clean, self._blocks(), _BLOCKS_AT_ONCE if large else 1)
        before = b""
        for block, assumed, clean in tried:
            if block.unfinished:
                self.unfinished_line = block.first_line
                if _lost_digits(block.data, before):
                    self._problems.add("skipped: half written", *block.lines())
                    continue
            before = block.data[-8192:]
            # A block is parsed ahead of its turn, so those before it may have changed the rules.
            if assumed != (self._header, self._typed):
                _, _, clean = self._try_clean(block)
            if clean is not None and set(clean.drop(LINE).dtypes) == {pl.String}:
                self._typed = False
            frames = self._read_untidy(block) if clean is None else [clean]
            yield from (frame for frame in frames if frame.height)

    def _blocks(self) -> Iterator[TextBlock]:
        above, labelled = self._header.line, self._header.labelled
        for whole in row_blocks(self._problems.file, self._problems.context, self._block_bytes):
            if (block := _below(block_without_labels(whole) if labelled else whole, above)).data:
                yield block

    def _columns(self, header: Header) -> dict[int, str]:
        columns = {i: n for i, n in enumerate(header.names) if n and self._wanted(n)}
        names = list(columns.values())
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise InputError(self._problems.file.name, f"two columns are named {twice}; rename one")
        return columns

    def _try_clean(
        self, block: TextBlock
    ) -> tuple[TextBlock, tuple[Header, bool], pl.DataFrame | None]:
        """The block, the header and typing that were assumed, and its rows if it is clean."""
        header, typed = self._header, self._typed
        columns = self._columns(header)
        types = {i: self._wanted(name) for i, name in columns.items()} if typed else {}
        return block, (header, typed), _read_clean(block, header, columns, types)

    def _read_untidy(self, block: TextBlock) -> Iterator[pl.DataFrame]:
        # Typed reading would take a later block's thousands points for decimal points.
        self._typed = False
        lines = block.lines().filter(~pl.col("text").str.contains(r"^[\s,;|:\-]*$|^```"))
        totals = pl.col("text").str.contains(_TOTALS)
        self._problems.add("skipped: a row of totals", *lines.filter(totals))
        lines, start = lines.filter(~totals), 0
        for index, names in self._headers_in(lines["text"]):
            yield self._split(lines[start:index])
            self._header = dataclasses.replace(self._header, names=names)
            start = index + 1
        yield self._split(lines[start:])

    def _headers_in(self, text: pl.Series) -> list[tuple[int, tuple[str, ...]]]:
        header = self._header
        numeric = text.str.contains(rf'(?:^|{re.escape(header.separator)})[\s"]*[-+.]?\d')
        found = {}
        for line in text.filter(~numeric).unique():
            names = split_names(line, header.separator)
            # Units from a row under the first header still hold for a repeat of it.
            if len(names) == len(header.names) and all(
                known == name or known.rpartition("_")[0] == name
                for known, name in zip(header.names, names, strict=True)
            ):
                found[line] = header.names
            elif len(names) > 1 and header.matches(names):
                found[line] = names
        return [(index, found[text[index]]) for index in text.is_in(list(found)).arg_true()]

    def _split(self, lines: pl.DataFrame) -> pl.DataFrame:
        separator, width = self._header.separator, len(self._header.names)
        text, cells = pl.col("text"), pl.col("cells")
        mark = " +" if separator == BLANKS else re.escape(separator)
        lines = lines.filter(~text.str.starts_with("#") | text.str.contains(_SPREADSHEET_ERROR))
        if separator == BLANKS or lines["text"].str.contains('"', literal=True).any():
            lines = _join_broken_cells(lines, mark)
            cell = rf"(?:{_QUOTED}|[^{re.escape(separator)}]*){mark}"
            split = (text + separator).str.extract_all(cell).list.eval(_unquoted(separator))
        else:
            split = text.str.split(separator)
        lines = lines.with_columns(cells=split).with_columns(
            fits=(cells.list.len() >= width)
            & (cells.list.slice(width).list.join("").str.strip_chars() == "")
        )
        misfits = lines.filter(~pl.col("fits"))
        what = f"skipped: the header has {width} columns and the line does not"
        self._problems.add(what, misfits["line"], misfits["text"])
        columns = (
            _trimmed(cells.list.get(i)).alias(name)
            for i, name in self._columns(self._header).items()
        )
        frame = lines.filter("fits").select(pl.col("line").alias(LINE), *columns)
        return _without_empty_rows(frame)


def _read_clean(
    block: TextBlock,
    header: Header,
    columns: Mapping[int, str],
    types: Mapping[int, type[pl.DataType] | None],
) -> pl.DataFrame | None:
    """None unless each line is one row. If a cell is not of its type, every column is text."""
    data, width = block.data, len(header.names)
    rows = count_byte(data, b"\n")
    if (
        header.separator == BLANKS
        or count_byte(data, header.separator.encode()) != rows * (width - 1)
        or any(mark in data for mark in (b"\x1b", b"#"))
        or (b'"' in data and b' "' in data)
        or re.match(_TOTALS, data[data.rfind(b"\n", 0, -1) + 1 :][:200].decode(errors="ignore"))
    ):
        return None
    schema = {f"c{i}": types.get(i) or pl.String for i in range(width)}
    all_text = set(schema.values()) == {pl.String}
    try:
        # Every column is parsed: with a projection, Polars lets long rows pass.
        frame = pl.read_csv(data, has_header=False, separator=header.separator, schema=schema)
    except pl.exceptions.PolarsError:
        return None if all_text else _read_clean(block, header, columns, {})
    if frame.height != rows or (all_text and _holds_a_header(frame)):
        return None
    frame = frame.select(
        pl.int_range(block.first_line, block.first_line + rows).alias(LINE),
        *(pl.col(f"c{i}").alias(name) for i, name in columns.items()),
    )
    if pl.String in frame.dtypes and _may_have_padding(data, header.separator):
        frame = frame.with_columns(_trimmed(pl.col(pl.String)))
    return _without_empty_rows(frame)


def _holds_a_header(text: pl.DataFrame) -> bool:
    """Whether some row has no number."""
    for name in text.columns:
        text = text.filter(~pl.col(name).str.contains(r"^\s*[-+.]?\d").fill_null(False))
        if text.is_empty():
            return False
    return True


def _may_have_padding(data: bytes, separator: str) -> bool:
    marks = (mark.encode() for mark in ' \t\v\f"' if mark != separator)
    return any(mark in data for mark in marks) or not data.isascii()


def _below(block: TextBlock, line: int) -> TextBlock:
    skip = line + 1 - block.first_line
    if skip <= 0:
        return block
    return TextBlock(block.data.split(b"\n", skip)[-1], line + 1, block.unfinished)


def _lost_digits(last: bytes, before: bytes) -> bool:
    """Whether the lines before all end in a fixed number of decimals that the last one lacks."""
    fraction = re.compile(rb"\d\.(\d+)$")
    lines = before.split(b"\n")[1:-1]
    widths = {len(match[1]) if (match := fraction.search(line[-40:])) else 0 for line in lines}
    if len(lines) < _LINES_THAT_SET_A_FORMAT or len(widths) > 1:
        return False
    match = fraction.search(last[-40:])
    return (len(match[1]) if match else 0) < widths.pop()


def _trimmed(cell: pl.Expr) -> pl.Expr:
    return cell.str.strip_chars().replace("", None)


def _unquoted(separator: str) -> pl.Expr:
    cell = pl.element().str.strip_suffix(separator).str.strip_chars()
    inner = cell.str.extract(r'(?s)^"(.*)"$').str.replace_all('""', '"', literal=True)
    return pl.coalesce(inner, cell)


def _without_empty_rows(frame: pl.DataFrame) -> pl.DataFrame:
    cells = frame.drop(LINE)
    if not cells.width or not all(column.has_nulls() for column in cells):
        return frame
    return frame.filter(pl.any_horizontal(pl.exclude(LINE).is_not_null()))


def _join_broken_cells(lines: pl.DataFrame, mark: str) -> pl.DataFrame:
    """Rejoins quoted cells that hold line breaks. A quote that never closes stays a character."""
    text = pl.col("text")
    odd = text.str.count_matches('"', literal=True) % 2 == 1
    opens = text.str.contains(rf'(?:^|{mark}) *"(?:[^"]|"")*$')
    closes = text.str.contains(rf'^(?:[^"]|"")*" *(?:{mark}|$)')
    ends = (
        lines.with_row_index()
        .filter(odd)
        .select(
            first=pl.col("index"),
            last=pl.col("index").shift(-1),
            broken=opens & ~closes & closes.shift(-1),
        )
    )
    spans = ends.filter("broken", pl.col("last") - pl.col("first") < _LINES_IN_A_CELL)
    if spans.is_empty():
        return lines
    inner = spans.select(pl.int_ranges(pl.col("first") + 1, pl.col("last") + 1).explode())
    record = (~pl.int_range(pl.len()).is_in(inner.to_series().implode())).cum_sum()
    joined = lines.group_by(record.alias("record"), maintain_order=True)
    return joined.agg(pl.col("line").first(), text.str.join("\n")).drop("record")
