"""Finds the input files behind what a user points at, and tells what each one is."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from laggard.errors import InputError
from laggard.ingestion import remote
from laggard.ingestion.request import Input
from laggard.kernels.threads import run_parallel
from laggard.lake.info import Source
from laggard.lake.layout import FORMAT_KEY
from laggard.readers.base import Family, Reader, ReadOptions
from laggard.readers.files import InputFile
from laggard.readers.registry import readers_for
from laggard.readers.tables.op_log import is_layout_file
from laggard.readers.traces.xla.copies import without_copies
from laggard.readers.unknown import likeness, missing_step_column
from laggard.units import listed


@dataclass
class Found:
    """The inputs of at most one job, the telemetry beside them, and what was passed over."""

    job: list[Input] = field(default_factory=list)
    telemetry: list[Input] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def discover(
    locations: Sequence[str],
    downloads: Path,
    ignore: str | os.PathLike[str] | None = None,
    options: ReadOptions | None = None,
) -> Found:
    """A lone file must be readable; a stray one among others is warned about."""
    files: dict[Path, tuple[InputFile, bool]] = {}
    for location in locations:
        for file, named in _expand(location, downloads):
            files.setdefault(file.path.resolve(), (file, named))
    if ignore is not None:
        files.pop(Path(ignore).resolve(), None)
    files = {path: files[path] for path in without_copies(files)}
    inputs: list[Input] = []
    strays: list[InputError] = []
    outcomes = run_parallel(
        partial(_identify, options=options), [file for file, _ in files.values()]
    )
    for (_, named), outcome in zip(files.values(), outcomes, strict=True):
        if isinstance(outcome, list):
            inputs += outcome
        elif named and len(files) == 1:
            raise outcome
        else:
            strays.append(outcome)
    if not inputs:
        reasons = f" ({strays[0]})" if strays else ""
        raise InputError(", ".join(locations), f"nothing to read{reasons}")
    found = Found(warnings=_stray_warnings(strays))
    found.telemetry = [item for item in inputs if item.reader.family is Family.TELEMETRY]
    _keep_fullest([item for item in inputs if item.reader.family is not Family.TELEMETRY], found)
    return found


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


def _identify(found: InputFile, options: ReadOptions | None) -> list[Input] | InputError:
    # Sniffing keeps the file's head, which must not stay in memory for thousands of files.
    file = InputFile(found.path, found.origin)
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
        return [Input(found, reader, _source(file, reader)) for reader in readers]
    except InputError as error:
        return error
    except OSError as error:
        return InputError(file.name, error.strerror or str(error))


def _source(file: InputFile, reader: Reader) -> Source:
    # The name counts, because it can be all that tells one rank's file from another's.
    with file.path.open("rb") as content:
        digest = hashlib.file_digest(content, lambda: hashlib.sha256(os.fsencode(file.path.name)))
    return Source(file.name, digest.hexdigest()[:32], file.path.stat().st_size, reader.name)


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
        f"Left out in favour of the {name} input: {listed(files)}. Name them alone to analyse them."
        for name, files in left_out.items()
    ]
