"""Any text file as UTF-8 with plain line ends, in blocks of whole lines."""

import codecs
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import polars as pl

from laggard import limits
from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import HEAD_BYTES, InputFile, TruncatedError

BLOCK_BYTES = 8 * 2**20
# A line takes far more memory than its bytes, if it is short.
_BLOCK_LINES = 2**19
_SEARCH_BYTES = 32 * 2**20
COLOUR_CODES = r"\x1b\[[0-9;?]*[A-Za-z]"
_BOM = codecs.BOM_UTF8
# UTF-32 first: its little-endian mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)

# Bytes that are not UTF-8 most often come from a Western European Windows program.
_STRAY_BYTES = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(128, 256)
}


@dataclass(frozen=True)
class TextBlock:
    """Whole lines of valid UTF-8, each ending in a line feed."""

    data: bytes
    first_line: int
    # The file's last line, which had no line end and so may be half written.
    unfinished: bool = False

    def lines(self) -> pl.DataFrame:
        """Columns `line` (from 1) and `text`, without colour codes or outer spaces."""
        text = pl.Series("text", [self.data[:-1]]).cast(pl.String).str.split("\n").explode()
        if b"\x1b" in self.data:
            text = text.str.replace_all(COLOUR_CODES, "")
        numbers = pl.Series("line", np.arange(self.first_line, self.first_line + len(text)))
        return pl.DataFrame([numbers, text.str.strip_chars(" ")])


def count_byte(data: bytes, byte: bytes) -> int:
    """Ten times as fast as `data.count`, and other threads run meanwhile."""
    values, step = np.frombuffer(data, np.uint8), 2**19
    parts = (values[start : start + step] for start in range(0, len(values), step))
    return sum(int(np.count_nonzero(part == byte[0])) for part in parts)


def head_text(file: InputFile) -> str:
    """The start of the file for telling formats apart. Its last line may be cut short."""
    return _head_text(file.head)


# Every reader of text asks in turn.
@lru_cache(maxsize=16)
def _head_text(head: bytes) -> str:
    data = b"".join(_as_utf8([head], _wide_encoding(head)))
    return re.sub(COLOUR_CODES, "", _tidy(data).decode())


def holds_further_down(file: InputFile, marker: bytes) -> bool:
    """Whether a log has the marker past its head, below whatever else was printed into it."""
    head = file.head
    if len(head) < HEAD_BYTES or b"\0" in head or re.match(rb'\s*(?:\[\s*)?\{\s*"', head):
        return False
    searched, rest = 0, b""
    with suppress(InputError):
        for piece in file.blocks():
            if marker in rest + piece:
                return True
            searched, rest = searched + len(piece), piece[-len(marker) :]
            if searched >= _SEARCH_BYTES:
                break
    return False


def text_blocks(
    file: InputFile, context: ReadContext, size: int = BLOCK_BYTES
) -> Iterator[TextBlock]:
    """The file in blocks of about `size` bytes. Cut-off compressed data ends with a warning."""
    line, pending = 1, bytearray()
    try:
        for piece in _as_utf8(file.blocks(size), _wide_encoding(file.head)):
            pending += piece
            if len(pending) >= size:
                yield from (blocks := _take_lines(pending, line, more=True))
                line += sum(count_byte(block.data, b"\n") for block in blocks)
                if len(pending) > limits.MAX_RECORD_BYTES:
                    limit = limits.MAX_RECORD_BYTES >> 20
                    raise InputError(file.name, f"line {line} is over the limit of {limit} MiB")
    except TruncatedError as error:
        context.warn(file, f"{error.cause}; read its whole lines")
        yield from _take_lines(pending, line, more=False)
        return
    yield from (blocks := _take_lines(pending, line, more=False))
    line += sum(count_byte(block.data, b"\n") for block in blocks)
    if rest := _tidy(bytes(pending)):
        yield TextBlock(rest + b"\n", line, unfinished=True)


def row_blocks(
    file: InputFile, context: ReadContext, size: int = BLOCK_BYTES, most: int = limits.MAX_ROW_BYTES
) -> Iterator[TextBlock]:
    """As `text_blocks`, for a table, whose lines are split into cells and so must be short."""
    for block in text_blocks(file, context, size):
        data = block.data
        # A line that is too long covers one of these places.
        for place in range(0, len(data), most):
            start = data.rfind(b"\n", 0, place) + 1
            if data.find(b"\n", place) - start > most:
                line = block.first_line + data.count(b"\n", 0, start)
                raise InputError(
                    file.name, f"line {line} is over the limit of {most >> 10:,} KiB for a row"
                )
        yield block


def read_lines(
    file: InputFile, context: ReadContext, longest_row: int | None = None
) -> Iterator[pl.DataFrame]:
    """Frames of `line` and `text` for every line that is not blank."""
    blocks = (
        row_blocks(file, context, most=longest_row) if longest_row else text_blocks(file, context)
    )
    for block in blocks:
        lines = block.lines().filter(pl.col("text").str.contains(r"\S"))
        if lines.height:
            yield lines


def _take_lines(pending: bytearray, line: int, *, more: bool) -> list[TextBlock]:
    """Removes the whole lines from `pending`, as one block or none."""
    end = pending.rfind(b"\n") + 1
    # A carriage return at the very end may be the first half of a Windows line end.
    stop = len(pending)
    while more and stop > end and pending[stop - 1] == ord("\r"):
        stop -= 1
    end = max(end, pending.rfind(b"\r", end, stop) + 1)
    data = bytes(memoryview(pending)[:end])
    del pending[:end]
    return list(_in_blocks(_tidy(data), line)) if data else []


def _in_blocks(data: bytes, line: int) -> Iterator[TextBlock]:
    if count_byte(data, b"\n") <= _BLOCK_LINES:
        yield TextBlock(data, line)
        return
    middle = data.rfind(b"\n", 0, len(data) // 2) + 1 or data.find(b"\n") + 1
    yield from _in_blocks(data[:middle], line)
    yield from _in_blocks(data[middle:], line + data.count(b"\n", 0, middle))


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0:256:2], head[1:256:2]
    for zeros, letters, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > 0.7 * len(zeros) > 0 and letters.count(0) < 0.1 * len(letters):
            return encoding
    return None


def _as_utf8(pieces: Iterable[bytes], encoding: str | None) -> Iterator[bytes]:
    if encoding is None:
        yield from pieces
        return
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    for piece in pieces:
        yield decoder.decode(piece).encode()


def _tidy(data: bytes) -> bytes:
    # Crashed writers leave runs of NUL, and concatenated files leave marks in the middle.
    if b"\0" in data:
        data = data.replace(b"\0", b"")
    if not data.isascii():
        data = _valid_text(data.replace(_BOM, b"")).replace("\u00a0", " ").encode()
    if b"\r" in data:
        data = re.sub(rb"\r+\n", b"\n", data) if b"\r\r\n" in data else data.replace(b"\r\n", b"\n")
        data = data.replace(b"\r", b"\n")
    return data


def _valid_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode(errors="surrogateescape").translate(_STRAY_BYTES)
