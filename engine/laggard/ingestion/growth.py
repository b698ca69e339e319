"""Recognises a file that the lake holds an earlier state of, and cuts out the lines added since.

A file is known by the digest of its name and content. Of a large table that is being appended to,
only the first and latest bytes are compared, so that a look costs as much as the new lines.
"""

import hashlib
import os
import re
import uuid
import zlib
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import polars as pl

from laggard.errors import InputError
from laggard.ingestion.request import Input, Piece
from laggard.lake.info import Source
from laggard.readers.base import Family, ReadContext, Reader, ReadOptions
from laggard.readers.files import InputFile

_BLOCK_BYTES = 2**20
_MARK_BYTES = 4096
# Larger tables are not worth hashing row by row.
_FINGERPRINTED_BYTES = 32 * 2**20
_LINE_FORMATS = ("step table (CSV, TSV)", "step table (JSON Lines)")
# A header and a row of plain cells, or a JSON object, with no date that could be read two ways.
_PLAIN_CSV = re.compile(
    rb"([\w.:-]*,[\w,.:-]*\r?\n)(?=.*\d)(?:\d{4}-\d\d-\d\d[T ][\d:.+-]+|[\w,.+-])*+\r?\n"
)
_RECORDER_CSV = re.compile(rb"(step,timestamp,[\w,]*,group_waits_us,unmeasured\n).*\n")
_PLAIN_JSON = re.compile(rb'()\{[\w\s",.:+-]*?\}\r?\n')


def stamp_of(path: Path) -> str:
    """Differs whenever the file's content may. It starts with the inode."""
    try:
        stat = path.stat()
    except OSError:
        return ""
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def digest_of(content: BinaryIO, name: bytes, size: int | None = None) -> tuple[str, int]:
    """The digest of the first `size` bytes or of all, and how many bytes there were."""
    # The name counts, because it can be all that tells one rank's file from another's.
    digest, count = hashlib.sha256(name), 0
    while block := content.read(_BLOCK_BYTES if size is None else min(_BLOCK_BYTES, size - count)):
        digest.update(block)
        count += len(block)
    return digest.hexdigest()[:32], count


def starts_as(file: InputFile, source: Source) -> bool:
    """Whether the file begins with all that was ingested of the source."""
    with file.path.open("rb") as content:
        if source.mark:
            ends, checksum = source.mark.split()
            now = os.fstat(content.fileno())
            appended = source.stamp.startswith(f"{now.st_ino} ") and now.st_size > source.size
            trusted = appended and source.size > _BLOCK_BYTES
            return _digest_of_ends(content, source.size) == ends and (
                trusted or _checksum(content, 0, source.size) == int(checksum)
            )
        name = Path(source.name).name
        spelled = file.path.name if name == Path(file.name).name else name
        return digest_of(content, os.fsencode(spelled), source.size) == (source.digest, source.size)


def with_new_lines(
    file: InputFile, reader: Reader, source: Source, stamp: str, scratch: Path
) -> Input | None:
    """The input that adds a grown table's new lines, or None if it must be read whole.

    The file must start as the source does.
    """
    if reader.name not in _LINE_FORMATS:
        return None
    with file.path.open("rb") as content:
        top = content.read(_MARK_BYTES)
        plain = _RECORDER_CSV.match(top) or _PLAIN_CSV.match(top) or _PLAIN_JSON.match(top)
        # A table without a rank column takes the rank from its name, which a piece lacks.
        if plain is None or plain.end() > source.size or b"rank" not in plain[0].lower():
            return None
        header = plain[1]
        if not source.mark and _has_another_header(content, header, source.size):
            return None
        # The last line may have been half written, so it is read again.
        content.seek(start := max(source.size - _MARK_BYTES, 0))
        if not (whole := content.read(source.size - start).rfind(b"\n") + 1):
            return None
        path = scratch / f"{uuid.uuid4().hex}.lines"
        content.seek(start + whole)
        with path.open("w+b") as piece:
            piece.write(header)
            while block := content.read(_BLOCK_BYTES):
                piece.write(block)
            size, length = content.tell(), piece.tell()
            if _has_another_header(piece, header, length) or size <= source.size:
                return None
            piece.seek(length - 1)
            ends_a_line = piece.read(1) == b"\n"
            piece.seek(0)
            digest = digest_of(piece, source.digest.encode())[0]
        summed = (source.size, size, int(source.mark.split()[1])) if source.mark else (0, size)
        mark = f"{_digest_of_ends(content, size)} {_checksum(content, *summed)}"
    grown = Source(file.name, digest, size, reader.name, stamp=stamp, mark=mark)
    copy = InputFile(path, f"{file.name}, among its new lines")
    lines = Piece(copy, header, ends_a_line, finishes_a_line=start + whole < source.size)
    return Input(file, reader, grown, stamp, (source,), lines)


def with_fingerprint(item: Input, frames: list[pl.DataFrame]) -> Source:
    """The source, with what will recognise its rows in a table that is written anew with more."""
    last = max(frame["step"].max() for frame in frames)  # type: ignore[type-var]
    return replace(item.source, rows=f"{last!s} {_hash_of(frames)}")


def is_rewritten_to_grow(item: Input) -> bool:
    """Whether it is a table in a format that cannot be appended to."""
    if item.reader.family is not Family.STEP_TABLE or item.source.size > _FINGERPRINTED_BYTES:
        return False
    return item.reader.name not in _LINE_FORMATS[:1] or item.file.path.suffix in (".gz", ".zst")


def has_the_rows_of(item: Input, source: Source, options: ReadOptions) -> bool:
    if not source.rows or item.reader.name != source.format:
        return False
    last, hashed = source.rows.split(" ", 1)
    try:
        frames = item.reader.read(replace(item.file), ReadContext(options))
        return _hash_of([rows.filter(pl.col("step") <= int(last)) for rows in frames]) == hashed
    except InputError:
        return False


def _hash_of(frames: list[pl.DataFrame]) -> str:
    hashes = (int(frame.hash_rows().to_numpy().sum()) for frame in frames if frame.height)
    return f"{sum(hashes) % 2**64:x}"


def _checksum(content: BinaryIO, start: int, end: int, so_far: int = 0) -> int:
    """Unlike a digest, it can be carried on from its stored value as the file grows."""
    content.seek(start)
    while block := content.read(min(_BLOCK_BYTES, end - content.tell())):
        so_far = zlib.crc32(block, so_far)
    return so_far


def _digest_of_ends(content: BinaryIO, size: int) -> str:
    content.seek(0)
    first = content.read(min(size, _MARK_BYTES))
    content.seek(start := max(size - _MARK_BYTES, 0))
    return hashlib.sha256(first + content.read(size - start)).hexdigest()[:16]


def _has_another_header(content: BinaryIO, header: bytes, size: int) -> bool:
    """A writer that restarts in the same file may write other columns. Every header says rank."""
    content.seek(done := len(header))
    rest = b""
    while header and (block := content.read(min(_BLOCK_BYTES, size - done))):
        if b"rank" in (rest + block).lower():
            return True
        done, rest = done + len(block), block[-3:]
    return False
