"""Reads telemetry files in order: small ones ahead of their turn, and others as streams."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

from laggard.errors import InputError
from laggard.ingestion.batches import read_in_batches
from laggard.ingestion.request import Input
from laggard.kernels.threads import map_on_threads
from laggard.readers.base import ReadContext, ReadOptions
from laggard.readers.telemetry.batch import Batch

_SMALL_BYTES = 2**18
_FILES_PER_PROCESS = 200


@dataclass
class _Content:
    """What a file gave, up to its error if it had one."""

    context: ReadContext
    batches: list[Batch]
    error: InputError | None = None

    def __iter__(self) -> Iterator[Batch]:
        yield from self.batches
        if self.error:
            raise self.error


def contents(
    inputs: Sequence[Input], options: ReadOptions
) -> Iterator[tuple[Input, ReadContext, Iterable[Batch]]]:
    """Each input, the place of its warnings, and its batches, which may end in an `InputError`."""
    for small, run in groupby(inputs, _is_small):
        if small:
            read = partial(_read_whole, options)
            for items, found in read_in_batches(read, [*run], map_on_threads, _FILES_PER_PROCESS):
                yield from ((i, own.context, own) for i, own in zip(items, found, strict=True))
        else:
            for item in run:
                yield item, (context := ReadContext(options)), _stream(item, context)


def _is_small(item: Input) -> bool:
    """Compressed files and Parquet can expand to any size."""
    file = replace(item.file)
    return item.source.size <= _SMALL_BYTES and not file.compression and file.head[:4] != b"PAR1"


def _stream(item: Input, context: ReadContext) -> Iterator[Batch]:
    yield from item.reader.read(item.file, context)


def _read_whole(options: ReadOptions, items: list[Input]) -> list[_Content]:
    found = [_Content(ReadContext(options), []) for _ in items]
    for item, content in zip(items, found, strict=True):
        try:
            content.batches.extend(_stream(item, content.context))
        except InputError as error:
            content.error = error
    return found
