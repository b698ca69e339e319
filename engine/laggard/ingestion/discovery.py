"""Finds the input files behind what a user points at, and tells what each one is."""

import os
import re
import shutil
import time
import uuid
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from laggard.errors import InputError
from laggard.ingestion import growth, rank_status, remote
from laggard.ingestion.request import Input
from laggard.kernels.threads import run_parallel
from laggard.lake.info import Source
from laggard.lake.layout import FORMAT_KEY
from laggard.readers.base import Family, Reader, ReadOptions
from laggard.readers.files import InputFile
from laggard.readers.registry import READERS, readers_for
from laggard.readers.tables.op_log import is_layout_file
from laggard.readers.traces.xla.copies import without_copies
from laggard.readers.unknown import likeness, missing_step_column
from laggard.units import listed

_READERS = {reader.name: reader for reader in READERS}
# Files of these kinds that have changed this recently may be written to at any moment.
_GROWING = (Family.STEP_TABLE, Family.INSPECTOR, Family.TELEMETRY)
_LIVE_S = 3600


@dataclass
class Found:
    """The inputs of at most one job, the telemetry beside them, and what was passed over."""

    job: list[Input] = field(default_factory=list)
    telemetry: list[Input] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Sources of the job that are no longer in its folder.
    gone: list[Source] = field(default_factory=list)


class Discovery:
    """The files behind some locations. Each is digested at most once, and only if need be."""

    def __init__(
        self,
        locations: Sequence[str],
        scratch: Path,
        options: ReadOptions,
        ignore: str | os.PathLike[str] | None = None,
        *,
        copy_live_files: bool = False,
    ) -> None:
        self._locations, self._scratch, self._options = locations, scratch, options
        self._copy_live_files = copy_live_files
        files: dict[Path, tuple[InputFile, bool]] = {}
        for location in locations:
            for file, named in _expand(location, scratch):
                files.setdefault(file.path.resolve(), (file, named))
        if ignore is not None:
            files.pop(Path(ignore).resolve(), None)
        files = {path: files[path] for path in without_copies(files)}
        self._lone = len(files) == 1 and all(named for _, named in files.values())
        self._stamps = {file: growth.stamp_of(file.path) for file, _ in files.values()}
        folders = {Path(each) for each in locations if not remote.is_remote(each)}
        # The recorder's hidden statuses count where a folder is named, not where a table is.
        inside = {file.path.parent for file, named in files.values() if not named}
        folders = {each for each in folders if each.is_dir()} | inside
        self._statuses = [rank_status.snapshot(folder, scratch) for folder in sorted(folders)]
        self._why_empty = rank_status.why_empty(folders)
        self._identified: dict[InputFile, list[Input] | InputError] = {}

    def has_a_path_of(self, sources: Sequence[Source]) -> bool:
        known = {key for source in sources for key in (source.name, _inode(source.stamp))}
        return any(
            {file.name, _inode(stamp)} & known - {""} for file, stamp in self._stamps.items()
        )

    def beside(self, held: Sequence[Source]) -> Found:
        """What the files are, and which of a job's sources each is or has grown from.

        A lone file must be readable; a stray one among others is warned about.
        """
        earlier: dict[str, list[Source]] = defaultdict(list)
        for source in held:
            for key in (Path(source.name).name, f"/{_inode(source.stamp)}"):
                earlier[key].append(source)

        def compare(file: InputFile) -> list[Input] | InputError:
            inode = _inode(self._stamps[file])
            alike = [*earlier.get(Path(file.name).name, ()), *earlier.get(f"/{inode or '-'}", ())]
            try:
                return self._compare(file, list(dict.fromkeys(alike)))
            except OSError as error:
                return InputError(file.name, error.strerror or str(error))

        inputs: list[Input] = []
        strays: list[InputError] = []
        for outcome in run_parallel(compare, list(self._stamps)):
            if isinstance(outcome, list):
                inputs += outcome
            elif self._lone:
                raise outcome
            else:
                strays.append(outcome)
        statuses = [rank_status.superseding(item, held) for item, _ in self._statuses if item]
        if not inputs and not statuses:
            reasons = f" ({strays[0]})" if strays else self._why_empty
            raise InputError(", ".join(self._locations), f"nothing to read{reasons}")
        found = Found(warnings=_stray_warnings(strays))
        found.telemetry = [item for item in inputs if item.reader.family is Family.TELEMETRY]
        _keep_fullest(
            [item for item in inputs if item.reader.family is not Family.TELEMETRY], found
        )
        found.job += statuses
        found.warnings += [text for _, warnings in self._statuses for text in warnings]
        return found

    def _compare(self, file: InputFile, alike: list[Source]) -> list[Input] | InputError:
        stamp, grown_from = self._stamps[file], []
        size = int(stamp.split()[1]) if stamp else 0
        for source in alike:
            # Only a file that is of one format has a stamp, so it need not be identified again.
            reader = _READERS.get(source.format) if source.stamp else None
            if reader and source.stamp == stamp:
                return [Input(file, reader, source, stamp)]
        for source in sorted(alike, key=lambda each: -each.size):
            renamed = source.mark or Path(source.name).name != Path(file.name).name
            if source.size < size + bool(renamed) and growth.starts_as(file, source):
                grown_from.append(source)
        if grown_from and grown_from[0].stamp and (reader := _READERS.get(grown_from[0].format)):
            if grown_from[0].size == size:
                return [Input(file, reader, grown_from[0], stamp)]
            if item := growth.with_new_lines(file, reader, grown_from[0], stamp, self._scratch):
                return [replace(item, extends=tuple(grown_from))]
        outcome = self._identify(file)
        if isinstance(outcome, InputError):
            return outcome
        return [self._extending(item, alike, grown_from) for item in outcome]

    def _extending(self, item: Input, alike: list[Source], grown_from: list[Source]) -> Input:
        if item.reader.family is Family.TELEMETRY:
            return item
        if any(source.digest == item.source.digest for source in alike):
            return replace(item, extends=tuple(grown_from))
        rewritten = (each for each in alike if growth.has_the_rows_of(item, each, self._options))
        return replace(item, extends=tuple(grown_from or rewritten))

    def _identify(self, file: InputFile) -> list[Input] | InputError:
        if file not in self._identified:
            outcome = _identify(file, self._options)
            if self._copy_live_files and isinstance(outcome, list) and _may_be_growing(outcome):
                copy = self._scratch / uuid.uuid4().hex / file.path.name
                copy.parent.mkdir()
                outcome = _identify(
                    InputFile(shutil.copyfile(file.path, copy), file.name), self._options
                )
            if isinstance(outcome, list) and len(outcome) == 1 and _is_of_one_format(outcome[0]):
                source = replace(outcome[0].source, stamp=self._stamps[file])
                outcome = [replace(outcome[0], source=source)]
            self._identified[file] = outcome
        return self._identified[file]


def _inode(stamp: str) -> str:
    return stamp.partition(" ")[0]


def _is_of_one_format(item: Input) -> bool:
    """A log may gain lines of another format, such as NCCL's, as it grows."""
    return item.reader.family is not Family.TELEMETRY and item.kind != "training_log"


def _may_be_growing(inputs: list[Input]) -> bool:
    return any(
        item.reader.family in _GROWING and time.time() - item.file.path.stat().st_ctime < _LIVE_S
        for item in inputs
    )


class _UnknownFormatError(InputError):
    pass


def _expand(location: str, downloads: Path) -> Iterator[tuple[InputFile, bool]]:
    if remote.is_remote(location):
        files = remote.fetch(location, downloads)
        yield from ((file, len(files) == 1) for file in files)
        return
    path = Path(location)
    if path.is_dir():
        yield from ((InputFile(inside), False) for inside in _walk(path, set()))
    elif path.is_file():
        yield InputFile(path), True
    else:
        exists = os.path.exists(location)  # noqa: PTH110 - Path.exists raises on a name too long
        raise InputError(location, "not a regular file" if exists else "no such file or folder")


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Files in the order people number them, leaving out hidden ones and lakes."""
    if folder.resolve() in visited or (folder / FORMAT_KEY).exists():
        return
    visited.add(folder.resolve())
    try:
        entries = sorted(folder.iterdir(), key=_natural_order)
    except OSError as error:
        raise InputError(folder, error.strerror or str(error)) from None
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _walk(entry, visited)
        elif entry.is_file() or not entry.exists():
            yield entry


def _natural_order(path: Path) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(24), path.name)


def _identify(found: InputFile, options: ReadOptions) -> list[Input] | InputError:
    # Sniffing keeps the file's head, which must not stay in memory for thousands of files.
    file, stamp = InputFile(found.path, found.origin), growth.stamp_of(found.path)
    try:
        if not file.head.strip():
            return InputError(file.name, "the file is empty")
        readers = readers_for(file, options)
        if not readers and (column := missing_step_column(file)):
            return InputError(
                file.name,
                f"a step table needs a {column} column; name one with --columns {column}=NAME",
            )
        if not readers and not is_layout_file(file):
            cause = f"no known format; it looks like {likeness(file)}. See docs/inputs.md"
            return _UnknownFormatError(file.name, cause)
        if not readers:
            return []
        with file.path.open("rb") as content:
            digest, size = growth.digest_of(content, os.fsencode(file.path.name))
        return [
            Input(found, each, Source(file.name, _own(digest, file, each), size, each.name), stamp)
            for each in readers
        ]
    except InputError as error:
        return error
    except OSError as error:
        return InputError(file.name, error.strerror or str(error))


def _own(digest: str, file: InputFile, reader: Reader) -> str:
    """A report that repeats one in another folder shows that nothing moved, so it is no copy.

    This also sets a log's straggler reports apart from its steps.
    """
    if reader.family is not Family.REPORT:
        return digest
    return f"{digest}-{zlib.crc32(os.fsencode(Path(file.name).absolute().parent.name)):08x}"


def _stray_warnings(strays: list[InputError]) -> list[str]:
    unknown = [Path(e.source).name for e in strays if isinstance(e, _UnknownFormatError)]
    warnings = [f"{e}; it is left out" for e in strays if not isinstance(e, _UnknownFormatError)]
    return warnings + [f"Skipped, being of no known format: {listed(unknown)}."] * bool(unknown)


def _keep_fullest(inputs: list[Input], found: Found) -> None:
    """Of the formats that tell the same steps, such as a log and TensorBoard, one is read."""
    best = {item.kind: item.reader for item in sorted(inputs, key=lambda i: -i.reader.standby)}
    left_out: dict[str, list[str]] = {}
    for item in inputs:
        if item.reader.standby == best[item.kind].standby:
            found.job.append(item)
        else:
            left_out.setdefault(best[item.kind].name, []).append(item.file.path.name)
    found.warnings += [
        f"Left out in favour of the {name} input: {listed(files)}. To analyse these files, give "
        "them without the others."
        for name, files in left_out.items()
    ]
