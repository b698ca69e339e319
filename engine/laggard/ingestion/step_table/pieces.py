"""Reads step tables: whole files one by one, and the new lines of many files in one go."""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import polars as pl

from laggard.errors import InputError
from laggard.ingestion.request import Input, Request
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile

_SMALL_BYTES = 2**18
_FILES_AT_ONCE = 256


def frames_of(
    request: Request, context: ReadContext, scratch: Path
) -> Iterator[tuple[Input, Iterable[pl.DataFrame]]]:
    """Each input with its rows. Where small pieces are read together, the first has them all."""
    small: dict[bytes, list[Input]] = defaultdict(list)
    for item in request.inputs:
        piece = item.piece
        if piece and piece.ends_a_line and piece.file.path.stat().st_size <= _SMALL_BYTES:
            small[piece.header].append(item)
        else:
            yield item, _read(item, context)
        request.advance(item.source.size)
    for header, items in small.items():
        for start in range(0, len(items), _FILES_AT_ONCE):
            batch = items[start : start + _FILES_AT_ONCE]
            if (frames := _read_together(batch, header, context, scratch)) is not None:
                yield batch[0], frames
            else:
                yield from ((item, _read(item, context)) for item in batch)


def _read(item: Input, context: ReadContext) -> Iterator[pl.DataFrame]:
    # A copy, so that the sniffed heads of thousands of files do not stay in memory.
    return item.reader.read(replace(item.piece.file if item.piece else item.file), context)


def _read_together(
    items: list[Input], header: bytes, context: ReadContext, scratch: Path
) -> list[pl.DataFrame] | None:
    """None if there is anything to say of the lines, since that must name their file."""
    path, trial = scratch / uuid.uuid4().hex, ReadContext(context.options)
    lines = (item.piece.file.path.read_bytes()[len(header) :] for item in items if item.piece)
    path.write_bytes(header + b"".join(lines))
    with suppress(InputError):
        frames = list(items[0].reader.read(InputFile(path), trial))
        return None if trial.warnings else frames
    return None
