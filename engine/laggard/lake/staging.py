"""Gathers appended rows into well-sized local files, in flat memory."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from laggard.lake import encoding
from laggard.lake.encoding import FileSeries
from laggard.lake.tables.declare import Table

_MAX_BUFFERED_BYTES = 96 * 2**20
# Many tiny appends cost far more memory than their bytes suggest.
_MAX_PIECES = 512
_MAX_OPEN_FILES = 64


class _Buffer:
    def __init__(self, table: Table, folder: Path) -> None:
        self.series = FileSeries(table, folder)
        self.pieces: list[pa.Table] = []
        self.merged = 0
        self.rows = 0
        self.bytes = 0

    def add(self, rows: pa.Table) -> None:
        self.pieces.append(rows)
        self.rows += rows.num_rows
        self.bytes += rows.nbytes
        if len(self.pieces) - self.merged >= _MAX_PIECES:
            small = pa.concat_tables(self.pieces[self.merged :])
            self.pieces[self.merged :] = [small.unify_dictionaries().combine_chunks()]
            self.merged += 1

    def take(self, count: int) -> pa.Table:
        rows = pa.concat_tables(self.pieces)
        self.pieces, self.merged, self.rows, self.bytes = [], 0, 0, 0
        if count < rows.num_rows:
            self.add(rows.slice(count))
        return rows.slice(0, count)


class Staging:
    """Encodes on a second thread, one batch at a time, while the caller makes the next."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._buffers: dict[tuple[str, str], _Buffer] = {}
        self._open: list[FileSeries] = []
        self._encoder = ThreadPoolExecutor(1, thread_name_prefix="laggard-encode")
        self._writing: Future[None] | None = None

    def add(self, table: Table, partition: str, rows: pa.Table) -> None:
        if (table.name, partition) not in self._buffers:
            self._buffers[table.name, partition] = _Buffer(table, self._folder)
        buffer = self._buffers[table.name, partition]
        buffer.add(rows)
        if buffer.rows >= encoding.ROW_GROUP_ROWS:
            self._flush(buffer, buffer.rows - buffer.rows % encoding.ROW_GROUP_ROWS)
        if sum(each.bytes for each in self._buffers.values()) > _MAX_BUFFERED_BYTES:
            largest = max(self._buffers.values(), key=lambda each: each.bytes)
            self._flush(largest, largest.rows)

    def finish(self) -> list[tuple[str, str, Path]]:
        """The table, partition and path of every file."""
        self._wait()
        files = []
        for (table, partition), buffer in self._buffers.items():
            if buffer.rows:
                buffer.series.write(buffer.take(buffer.rows))
            buffer.series.close()
            files += [(table, partition, path) for path in buffer.series.paths]
        return files

    def close(self) -> None:
        self._encoder.shutdown()
        for buffer in self._buffers.values():
            with suppress(OSError, pa.ArrowException):
                buffer.series.close()

    def _flush(self, buffer: _Buffer, count: int) -> None:
        self._wait()
        if buffer.series not in self._open:
            self._open.append(buffer.series)
        if len(self._open) > _MAX_OPEN_FILES:
            self._open.pop(0).close()
        self._writing = self._encoder.submit(buffer.series.write, buffer.take(count))

    def _wait(self) -> None:
        if self._writing is not None:
            self._writing.result()
