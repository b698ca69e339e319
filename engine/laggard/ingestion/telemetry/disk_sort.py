"""Sorts any number of NumPy records by an integer key, on all threads and in flat memory.

Each run of records is sorted where it lies in the file. A sample of the runs' keys then cuts them
all into ranges of keys, and each range is gathered and sorted by itself.
"""

import errno
from collections.abc import Callable, Generator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.threads import map_on_threads

Records = NDArray[Any]
Keys = NDArray[np.int64]
Result = TypeVar("Result")

_RUN_ROWS = _RANGE_ROWS = 2**18
_SAMPLE_EVERY = 2**8
# Each holds about 50 MiB.
_MOST_THREADS = 16


class CrowdedError(Exception):
    """More records share one key than can be held together."""


class _Run(NamedTuple):
    start: int
    rows: int
    sample: Keys
    last_key: int


class DiskSort:
    """`dtype` has a field `key`, which is filled in when the records are sorted."""

    def __init__(self, path: Path, dtype: np.dtype[Any], most_alike: int) -> None:
        self._path, self._dtype, self._most_alike = path, dtype, most_alike
        self._rows = 0
        path.touch()

    def add(self, records: Records) -> None:
        self._write(self._rows, records)
        self._rows += len(records)

    def map_sorted(
        self, key_of: Callable[[Records], Keys], function: Callable[[Records], Result]
    ) -> Generator[Result, None, None]:
        """`function` of each range in order. Records with one key are in one range."""

        def sort_run(start: int) -> _Run:
            records = self._read([(start, min(start + _RUN_ROWS, self._rows))])
            records["key"] = key_of(records)
            self._write(start, records := _by_key(records))
            keys = records["key"]
            return _Run(start, len(keys), keys[::_SAMPLE_EVERY].copy(), int(keys[-1]))

        runs = list(map_on_threads(sort_run, range(0, self._rows, _RUN_ROWS), _MOST_THREADS))
        sample = np.sort(np.concatenate([run.sample for run in runs]))
        reach = -(-self._most_alike // _SAMPLE_EVERY) + len(runs)
        if np.any(sample[reach:] == sample[:-reach]):
            raise CrowdedError
        cuts = np.unique(sample[:: max(_RANGE_ROWS // _SAMPLE_EVERY, 1)]).tolist()
        ranges = pairwise([*cuts, max(run.last_key for run in runs) + 1])
        return map_on_threads(
            lambda keys: function(self._range(runs, *keys)), ranges, _MOST_THREADS
        )

    def _range(self, runs: list[_Run], low: int, high: int) -> Records:
        spans = []
        for run in runs:
            if run.last_key >= low and run.sample[0] < high:
                first, end = (run.sample.searchsorted([low, high]) * _SAMPLE_EVERY).tolist()
                first, end = max(first - _SAMPLE_EVERY, 0), min(end, run.rows)
                spans.append((run.start + first, run.start + end))
        records = _by_key(self._read(spans))
        return records[slice(*records["key"].searchsorted([low, high]))]

    def _read(self, spans: list[tuple[int, int]]) -> Records:
        records, done = np.empty(sum(end - start for start, end in spans), self._dtype), 0
        with self._path.open("rb") as file:
            for start, end in spans:
                file.seek(start * records.itemsize)
                content = records[done : (done := done + end - start)].view(np.uint8).data
                if file.readinto(content) < len(content):
                    raise OSError(errno.EIO, f"{self._path} was cut short")
        return records

    def _write(self, start: int, records: Records) -> None:
        with self._path.open("r+b") as file:
            file.seek(start * records.itemsize)
            file.write(records.view(np.uint8).data)


def _by_key(records: Records) -> Records:
    # A stable sort merges the stretches that are in order already, and telemetry has many.
    return records.take(np.ascontiguousarray(records["key"]).argsort(kind="stable"))
