"""Sends a command's result to standard output or to --out."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from laggard.errors import UsageError
from laggard.report.exports.files import atomic_output
from laggard.report.exports.formats import Format, format_of
from laggard.report.text.terminal import Screen, drawing_on, safe_lines
from laggard.result import Result

T = TypeVar("T")


def emit(
    result: T,
    format: Format | None = None,
    out: Path | None = None,
    *,
    text: Callable[[T], str] | None = None,
    rows: Callable[[T], Any] | None = None,
) -> None:
    """Writes a Polars frame, an Arrow table or reader, or a `Result`.

    `text` renders the result for the table format, in place of the plain rendering. `rows` gives
    the table that stands for a `Result` in CSV, Parquet and Arrow; without it that is one row.
    """
    # A browser would run whatever markup the names in plain text hold.
    if out is not None and out.suffix.lower() in (".html", ".htm"):
        raise UsageError(
            "--out writes text or data, not HTML; for a page, run laggard report, or give "
            "--html FILE if this command has that option"
        )
    format = Format(format) if format else format_of(out)
    with destination(out, binary=format.binary) as stream:
        if format is Format.TABLE:
            _write_text(result, text, stream, to_stdout=_is_stdout(out))
        elif isinstance(result, Result) and format in (Format.JSON, Format.JSONL):
            from laggard.report.exports.documents import json_document

            stream.write(json_document(result.to_dict(), one_line=format is Format.JSONL))
        else:
            from laggard.report.exports.rows import write_rows

            write_rows(rows(result) if rows else result, format, stream)


@contextmanager
def destination(out: Path | None, *, binary: bool = False) -> Iterator[BinaryIO]:
    """The byte stream that --out names; standard output for none or for "-"."""
    if out is not None and not _is_stdout(out):
        with atomic_output(out) as stream:
            yield stream
        return
    # A notebook, or a caller's StringIO, takes only text.
    text_only = sys.stdout.isatty() or not hasattr(sys.stdout, "buffer")
    if binary and text_only:
        raise UsageError("this format is binary; give --out FILE, or pipe it to another program")
    sys.stdout.flush()
    yield cast(BinaryIO, _Harmless()) if text_only else sys.stdout.buffer
    sys.stdout.flush()


class _Harmless(io.RawIOBase):
    """Standard output on a terminal, where even a CSV cell must not move the cursor."""

    def write(self, data: Any) -> int:
        text = Screen.of(sys.stdout).finish(bytes(data).decode(errors="replace"))
        encoding = sys.stdout.encoding or "utf-8"
        sys.stdout.write(text.encode(encoding, "replace").decode(encoding))
        return len(data)


def _is_stdout(out: Path | None) -> bool:
    return out is None or str(out) == "-"


def _write_text(
    result: T, text: Callable[[T], str] | None, stream: BinaryIO, *, to_stdout: bool
) -> None:
    screen = Screen.of(sys.stdout) if to_stdout else Screen()
    with drawing_on(screen):
        for block in [text(result)] if text else _plain_text(result):
            stream.write((safe_lines(block).rstrip("\n") + "\n").encode())


def _plain_text(result: Any) -> Iterator[str]:
    from laggard.report.text.tables import fields_text, table_blocks

    if isinstance(result, Result):
        yield fields_text(result.to_dict())
    else:
        yield from table_blocks(result)
