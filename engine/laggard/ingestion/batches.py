"""Puts small files together, since a call to Polars or to a worker costs more than reading one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from laggard.ingestion.processes import map_on_processes
from laggard.ingestion.request import Input, Mapper
from laggard.kernels.threads import map_on_threads, thread_count

Result = TypeVar("Result")

_MOST_BYTES, _MOST_FILES = 4 * 2**20, 128
# A compressed file is taken to expand this much, and few share a batch in case they expand more.
_EXPANSION, _MOST_COMPRESSED_FILES = 8, 16
# A cluster gets at least this many batches, if there are as many files.
_CLUSTER_TASKS = 128
# Each needs about 250 MiB.
_MOST_PROCESSES = 16


def read_in_batches(
    read: Callable[[list[Input]], Result],
    inputs: Sequence[Input],
    mapper: Mapper,
    files_per_process: int | None = None,
) -> Iterator[tuple[list[Input], Result]]:
    """Each batch in order, with what `read` made of it.

    On this machine, small files go to other processes if there are enough to repay starting them.
    """
    most_files = _MOST_FILES if mapper is map_on_threads else len(inputs) // _CLUSTER_TASKS
    batches = _in_batches(inputs, min(max(most_files, 1), _MOST_FILES))
    if mapper is map_on_threads and files_per_process:
        small = sum(len(batch) for batch in batches if len(batch) > 1)
        if (count := min(small // files_per_process, thread_count(), _MOST_PROCESSES)) > 1:
            mapper = partial(map_on_processes, processes=count)
    return zip(batches, mapper(partial(_read_copies, read), batches), strict=True)


def _read_copies(read: Callable[[list[Input]], Result], items: list[Input]) -> Result:
    """A file keeps its head, and the heads of thousands must not stay in memory."""
    return read([replace(item, file=replace(item.file)) for item in items])


def _in_batches(inputs: Sequence[Input], most_files: int) -> list[list[Input]]:
    """Runs of neighbouring inputs. A large file is alone."""
    batches: list[list[Input]] = []
    room = 0
    for item in inputs:
        size = max(item.source.size, _MOST_BYTES // most_files)
        if item.file.compression:
            size = max(size, item.source.size * _EXPANSION, _MOST_BYTES // _MOST_COMPRESSED_FILES)
        if size > room:
            batches.append([])
            room = _MOST_BYTES
        batches[-1].append(item)
        room -= size
    return batches
