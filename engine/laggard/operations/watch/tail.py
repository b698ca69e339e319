"""Reads the whole lines that have been added to step tables, a bounded batch at a time."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import msgspec
import polars as pl

from laggard.errors import InputError
from laggard.operations.watch.files import TOP_BYTES, Seen, Table, as_path
from laggard.readers.base import ReadContext, ReadOptions
from laggard.readers.files import InputFile
from laggard.readers.tables import step_delimited, step_json
from laggard.readers.tables.step_columns import is_step_header
from laggard.readers.text.header import find_header

BATCH_LINES = 100_000
_LONGEST_LINE = 2**20
# A file that is being renamed can be missing from a listing.
_POLLS_REMEMBERED = 3
_log = logging.getLogger("laggard")


class Cursor(msgspec.Struct):
    path: bytes
    offset: int
    header: bytes
    # The file's size when nothing but a half-written line was left.
    drained_at: int = -1
    polls_missing: int = 0


class Tail:
    """One poll's reading. `cursors`, by first row, lasts from poll to poll."""

    def __init__(
        self, files: dict[bytes, Seen], cursors: dict[bytes, Cursor], options: ReadOptions
    ) -> None:
        self._options = options
        # When the newest file that gave lines was written.
        self.modified_ns = 0
        # By first rank: the pieces with lines to read, oldest first.
        self._queues: dict[int, list[tuple[Seen, Table, Cursor]]] = defaultdict(list)
        known = set(cursors)
        for cursor in cursors.values():
            cursor.polls_missing += 1
        for path, seen, table in _largest_copies(files):
            fresh = Cursor(path, table.data_start, table.header)
            cursor = cursors.setdefault(table.first_row, fresh)
            if seen.size < cursor.offset and cursor.path == path:
                cursor = cursors[table.first_row] = fresh
            cursor.path, cursor.polls_missing = path, 0
            if seen.size > max(cursor.offset, cursor.drained_at):
                self._queues[table.first_rank].append((seen, table, cursor))
        for key in [key for key, c in cursors.items() if c.polls_missing > _POLLS_REMEMBERED]:
            del cursors[key]
        if not cursors.keys() <= known:
            self._warn_of_mixed_jobs()

    @property
    def has_more(self) -> bool:
        return bool(self._queues)

    def read(self, last_step: Mapping[int, int]) -> pl.DataFrame:
        """Reads about as many lines for each rank, so that a backlog is read in step order."""
        lines = max(20, BATCH_LINES // len(self._queues))
        slowest = min(last_step.get(rank, -1) for rank in self._queues)
        chunks: dict[bytes, list[tuple[bytes, bytes]]] = defaultdict(list)
        for rank in [r for r in self._queues if last_step.get(r, -1) <= slowest + lines]:
            queue, wanted = self._queues[rank], lines
            while queue and wanted > 0:
                seen, table, cursor = queue[0]
                data = _next_lines(seen, table, cursor, wanted)
                wanted -= data.count(b"\n")
                if data:
                    self.modified_ns = max(self.modified_ns, seen.modified_ns)
                    chunks[cursor.header].append((cursor.path, data))
                    cursor.header = _latest_header(data, cursor.header)
                if not data or cursor.offset >= seen.size:
                    queue.pop(0)
            if not queue:
                del self._queues[rank]
        frames = [f for header, alike in chunks.items() for f in self._parse_all(header, alike)]
        return pl.concat(frames, how="diagonal_relaxed") if frames else pl.DataFrame()

    def _warn_of_mixed_jobs(self) -> None:
        for rank, queue in self._queues.items():
            folders = sorted({as_path(cursor.path).parent for _, _, cursor in queue})
            if len(folders) > 1:
                _log.warning(
                    "rank %d has rows in both %s and %s; if those are two jobs, watch each in "
                    "its own folder",
                    rank,
                    *folders[:2],
                )
                return

    def _parse_all(self, header: bytes, chunks: list[tuple[bytes, bytes]]) -> list[pl.DataFrame]:
        """Parses many files' lines at once; one by one only to say which has a problem."""
        plain = all(_latest_header(data, header) == header for _, data in chunks)
        if len(chunks) > 1 and plain:
            frames, problems = self._parse(header, b"".join(data for _, data in chunks), "")
            if not problems:
                return frames
        if len(chunks) > 1:
            half = len(chunks) // 2
            return self._parse_all(header, chunks[:half]) + self._parse_all(header, chunks[half:])
        path, data = chunks[0]
        name = f"{InputFile(as_path(path)).name}, among its new lines"
        frames, problems = self._parse(header, data, name)
        for problem in problems:
            _log.warning("%s", problem)
        return frames

    def _parse(self, header: bytes, data: bytes, name: str) -> tuple[list[pl.DataFrame], list[str]]:
        reader = (step_delimited if header else step_json).READER
        context = ReadContext(self._options)
        with tempfile.NamedTemporaryFile(prefix="laggard-") as scratch:
            scratch.write(header + data)
            scratch.flush()
            try:
                frames = list(reader.read(InputFile(Path(scratch.name), name), context))
            except InputError as error:
                return [], [f"{error}; these lines are skipped"]
        return frames, context.warnings


def _largest_copies(files: dict[bytes, Seen]) -> list[tuple[bytes, Seen, Table]]:
    """The largest copy of each table, oldest table first."""
    copies = {}
    for path, seen in sorted(files.items(), key=lambda item: item[1].size):
        if seen.table and seen.table.first_row:
            copies[seen.table.first_row] = (path, seen, seen.table)
    return sorted(copies.values(), key=lambda copy: (copy[1].modified_ns, copy[0]))


def _next_lines(seen: Seen, table: Table, cursor: Cursor, count: int) -> bytes:
    left = seen.size - cursor.offset
    try:
        with as_path(cursor.path).open("rb") as file:
            # It may have been rotated since it was listed.
            if table.first_row not in file.read(TOP_BYTES):
                return b""
            file.seek(cursor.offset)
            data = file.read(min(left, count * 2 * len(table.first_row)))
            if b"\n" not in data:
                data += file.read(min(left - len(data), _LONGEST_LINE))
    except OSError:
        return b""
    whole = data[: len(data) - len(data.split(b"\n", count)[-1])]
    if not whole and len(data) >= _LONGEST_LINE:
        _log.warning("%s: skipped a line of over 1 MiB", as_path(cursor.path))
        cursor.offset += len(data)
        return b"\n"
    if not whole:
        cursor.drained_at = seen.size
    cursor.offset += len(whole)
    return whole


def _latest_header(data: bytes, header: bytes) -> bytes:
    """A writer that restarts in the same file may write a header with other columns."""
    at = data.lower().rfind(b"rank") if header else -1
    if at < 0:
        return header
    line = data[data.rfind(b"\n", 0, at) + 1 : data.find(b"\n", at) + 1]
    return line if find_header(line.decode(errors="replace"), is_step_header) else header
