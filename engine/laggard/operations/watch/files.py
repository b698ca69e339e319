"""Notices which files of a folder are new or have changed, and what kind each is."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from laggard.errors import InputError
from laggard.lake.layout import FORMAT_KEY
from laggard.readers.base import Family
from laggard.readers.files import InputFile
from laggard.readers.registry import reader_for
from laggard.readers.tables.step_columns import is_step_header
from laggard.readers.text.header import column_name, find_header

TOP_BYTES = 16 * 1024
_JSON_RANK = re.compile(rb'"(?:global_?)?rank"\s*:\s*"?([0-9]{1,9})', re.IGNORECASE)
_TRACES = (Family.TRACE, Family.OP_LOG, Family.FLIGHT_RECORDER, Family.INSPECTOR)
_log = logging.getLogger("laggard")


class Table(msgspec.Struct, frozen=True):
    """The top of a step table that grows by lines."""

    # Identifies the file after a rename or a copy, which an inode may not. Empty if it is emptied.
    first_row: bytes
    # Empty for JSON Lines.
    header: bytes
    data_start: int
    # The first row's rank. Pieces that share it follow one another.
    first_rank: int


class Seen(msgspec.Struct):
    size: int
    modified_ns: int
    table: Table | None = None
    # A trace that has not been diagnosed as it is now.
    new_trace: bool = False
    warned: bool = False


def scan(folder: Path, before: dict[bytes, Seen]) -> dict[bytes, Seen]:
    """Every visible file by its path. Only those that have changed are opened."""
    files = {}
    for entry in visible_files(os.fsencode(folder)):
        known = before.get(entry.path)
        try:
            stat = entry.stat()
            if known is None or (known.size, known.modified_ns) != (stat.st_size, stat.st_mtime_ns):
                known = _identify(entry.path, Seen(stat.st_size, stat.st_mtime_ns), known)
        except (OSError, InputError) as error:
            # It may be gone already, or its first compressed block not yet written.
            if isinstance(error, PermissionError) and not (known and known.warned):
                _log.warning("%s: %s", as_path(entry.path), error.strerror)
                known = Seen(-1, -1, warned=True)
        if known:
            files[entry.path] = known
    return files


def as_path(path: bytes) -> Path:
    return Path(os.fsdecode(path))


def visible_files(folder: bytes) -> Iterator[os.DirEntry[bytes]]:
    try:
        with os.scandir(folder) as listing:
            entries = [entry for entry in listing if not entry.name.startswith(b".")]
    except FileNotFoundError:
        return
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            if not (as_path(entry.path) / FORMAT_KEY).exists():
                yield from visible_files(entry.path)
        elif entry.is_file():
            yield entry


def _identify(path: bytes, seen: Seen, known: Seen | None) -> Seen:
    with as_path(path).open("rb") as file:
        top = file.read(TOP_BYTES)
    earlier = known.table if known else None
    seen.warned = bool(known and known.warned)
    unchanged = earlier and earlier.first_row and top.startswith(earlier.header + earlier.first_row)
    seen.table = earlier if unchanged else _table_at_top(top, earlier)
    if seen.table or earlier or not top:
        seen.table = seen.table or (earlier and msgspec.structs.replace(earlier, first_row=b""))
        return seen
    source = InputFile(as_path(path))
    reader = reader_for(source)
    seen.new_trace = reader is not None and reader.family in _TRACES
    is_table = reader is not None and reader.name.startswith("step table")
    # Rotated copies are compressed, and a header may still be waiting for its first row.
    if is_table and not (seen.warned or source.compression) and top.count(b"\n") != 1:
        _log.warning("%s: only UTF-8 CSV, TSV and JSON Lines can be followed", source.name)
        seen.warned = True
    return seen


def _table_at_top(top: bytes, earlier: Table | None = None) -> Table | None:
    """None until the first row is whole. A file that was emptied keeps its `earlier` header."""
    lines = top.split(b"\n")[:-1]
    text = b"\n".join(lines[:52]).decode(errors="replace").replace("\ufeff", "")
    header = find_header(text, is_step_header) if "rank" in text.lower() else None
    above = header.line if header else 0
    first = next((line for line in lines[above:] if re.search(rb"[0-9]", line)), None)
    if first is None:
        return None
    start = sum(len(line) + 1 for line in lines[:above])
    if header:
        cells = first.split(None if header.separator == " " else header.separator.encode())
        named = zip(header.names, cells, strict=False)
        cell = next((cell for name, cell in named if name in ("rank", "global_rank")), b"")
        rank, head = re.search(rb"([0-9]{1,9})", cell), top[:start]
    elif _is_json_row(first):
        rank, head = _JSON_RANK.search(first), b""
    elif earlier:
        rank, head = None, earlier.header
    else:
        return None
    first_rank = int(rank[1]) if rank else earlier.first_rank if earlier else 0
    return Table(first, head, start, first_rank)


def _is_json_row(line: bytes) -> bool:
    try:
        row = msgspec.json.decode(line.decode("utf-8-sig").replace("NaN", "null"))
    except (ValueError, RecursionError):
        return False
    return isinstance(row, dict) and is_step_header(map(column_name, row))
