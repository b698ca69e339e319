"""Finds the job folders under a root, and tells cheaply whether one has changed."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from laggard.api.watch_state import path_digest, state_home
from laggard.errors import InputError, UsageError
from laggard.lake import Lake, layout
from laggard.operations.watch.files import TOP_BYTES, as_path, visible_files
from laggard.readers.rank_status import status_files
from laggard.readers.tables.step_columns import is_step_header
from laggard.readers.text.header import find_header

# Hosts for input that names none, as `--hosts` takes them.
HOSTS_FILE = "hosts.csv"
# Logs, settings and scripts, which a job's folder may hold long before its first step.
_LAUNCH_SUFFIXES = (".log", ".out", ".err", ".yaml", ".yml", ".toml", ".sh", ".sbatch", ".py")


@dataclass(frozen=True)
class Listing:
    # Of the names, sizes, times and permissions of its files.
    digest: str
    size: int
    # The Unix time of the latest change to a visible file, or else to the folder.
    changed_s: float
    # Whether the recorder keeps its hidden statuses there, which count as files too.
    has_statuses: bool


def checked_root(root: str | os.PathLike[str]) -> Path:
    path = Path(root)
    if not path.is_dir():
        raise InputError(root, "not a folder" if os.path.lexists(root) else "no such folder")
    if (path / layout.FORMAT_KEY).exists():
        raise InputError(
            root, "is a lake; give the folder that jobs write to, and give this one as --lake"
        )
    return path.resolve()


def state_folder(root: Path, lake: Lake) -> Path:
    """Where the watchers of a root keep their places, which takes a local disk."""
    name = f"serve-{path_digest(root)}"
    if lake.store.is_local:
        return Path(lake.location) / "_watchers" / name
    return state_home() / f"{name}-{path_digest(lake.location)}"


def job_folders(root: Path, own: set[Path]) -> dict[str, Path]:
    """By job id, each visible subfolder that is neither a lake nor holds one of `own`."""
    ours = {path.relative_to(root).parts[:1] for path in own if path.is_relative_to(root)}
    folders = {}
    with os.scandir(root) as entries:
        for entry in entries:
            with suppress(OSError):
                if entry.name.startswith(".") or (entry.name,) in ours or not entry.is_dir():
                    continue
                if not os.access(f"{entry.path}/{layout.FORMAT_KEY}", os.F_OK):
                    folders[job_id(entry.name)] = Path(entry.path)
    return folders


def loose_files(root: Path) -> list[str]:
    return sorted(path.name for path in root.iterdir() if path.is_file() and path.name[0] != ".")


def job_id(folder_name: str) -> str:
    """The folder's own name, or one like it if that cannot be a job's id."""
    try:
        layout.job_scope(folder_name)
    except UsageError:
        readable = "".join(c if c.isprintable() else "_" for c in folder_name)
        return f"{readable[:18]}-{path_digest(folder_name)[:8]}"
    return folder_name


def list_folder(folder: Path) -> Listing:
    files = _stamps(visible_files(os.fsencode(folder)))
    folders = {os.fsencode(folder), *(path.rpartition(b"/")[0] for path, *_ in files)}
    statuses = _stamps(path for each in folders for path in status_files(as_path(each)))
    digest = hashlib.sha256(repr(sorted(files + statuses)).encode()).hexdigest()[:32]
    changed_ns = max((time_ns for _, _, time_ns, _ in files), default=folder.stat().st_mtime_ns)
    size = sum(size for _, size, *_ in files + statuses)
    return Listing(digest, size, changed_ns / 1e9, bool(statuses))


def _stamps(
    files: Iterable[Path | os.DirEntry[bytes]],
) -> list[tuple[bytes, int, int, tuple[int, int, int]]]:
    stamps = []
    for file in files:
        with suppress(FileNotFoundError):
            status = file.stat()
            # A file that could not be read is mended without any change to its size or time.
            access = (status.st_mode, status.st_uid, status.st_gid)
            stamps.append((os.fsencode(file), status.st_size, status.st_mtime_ns, access))
    return stamps


def holds_only_launch_files(folder: Path) -> bool:
    """Whether each file is one that a sound job may write before its first step."""
    paths = (as_path(entry.path) for entry in visible_files(os.fsencode(folder)))
    try:
        return all(
            path.suffix in _LAUNCH_SUFFIXES or path.name == HOSTS_FILE or _awaits_a_row(path)
            for path in paths
        )
    except OSError:
        return False


def _awaits_a_row(path: Path) -> bool:
    """True for an empty file, and for a step table that holds only its header."""
    with path.open("rb") as file:
        text = file.read(TOP_BYTES).decode("utf-8-sig", errors="replace")
    header = find_header(text, is_step_header)
    return not text or (header is not None and len(text.splitlines()) <= header.line)


def hosts_file(folder: Path) -> Path | None:
    return path if (path := folder / HOSTS_FILE).is_file() else None
