"""Keeps a watcher's place in a file, so that another can carry on from it."""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import filelock
import msgspec

from laggard.errors import InputError
from laggard.report.exports.files import atomic_output

State = TypeVar("State", bound=msgspec.Struct)

_MAGIC = b"laggard watch state\n"
_log = logging.getLogger("laggard")


def path_digest(path: str | Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def state_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "laggard"


@contextmanager
def sole_user(state_file: Path) -> Iterator[None]:
    state_file.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(state_file.with_name(f".{state_file.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        cause = "another watcher is using this state file; to run both, give each its own --state"
        raise InputError(state_file, cause) from None
    try:
        yield
    finally:
        lock.release()


def load_state(state_file: Path, kind: type[State]) -> State:
    content = state_file.read_bytes() if state_file.exists() else b""
    if not _MAGIC.startswith(content[: len(_MAGIC)]):
        raise InputError(
            state_file,
            "is not a watcher's state file, and will not be overwritten; give another --state",
        )
    try:
        return msgspec.msgpack.decode(content[len(_MAGIC) :], type=kind) if content else kind()
    except (msgspec.DecodeError, UnicodeDecodeError):
        _log.warning("%s is damaged or from another version; starting afresh", state_file)
        return kind()


def save_state(state: msgspec.Struct, state_file: Path) -> bool:
    """Says whether it was saved. A full disk is just when alerts are needed, so it raises none."""
    try:
        with atomic_output(state_file) as stream:
            stream.write(_MAGIC + msgspec.msgpack.encode(state))
    except OSError as error:
        _log.warning("%s: %s; a restart may repeat alerts", state_file, error.strerror)
        return False
    return True
