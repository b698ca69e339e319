"""Output files that appear whole or not at all."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_output(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A stream whose content replaces `path` on a clean exit; on a failure the old file stays.

    The path "-" is standard output.
    """
    path = Path(path)
    if str(path) == "-":
        yield sys.stdout.buffer
        return
    if path.exists() and (not path.is_file() or path.is_relative_to("/dev/fd") or _is_stdio(path)):
        # A pipe or a device must be written, not replaced.
        with path.open("ab") as stream:
            yield stream
        return
    final = path.resolve()
    partial = final.with_name(f".{final.name[:64]}.{os.urandom(4).hex()}.part")
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as stream:
            yield stream
        if final.exists():
            shutil.copymode(final, partial)
        partial.replace(final)
    except OSError as error:
        if error.filename == str(partial):
            error.filename = str(path)
        raise
    finally:
        if partial.exists():
            partial.unlink()


def write_whole(path: str | os.PathLike[str], content: bytes) -> Path:
    with atomic_output(path) as stream:
        stream.write(content)
    return Path(path)


def _is_stdio(path: Path) -> bool:
    return str(path) in ("/dev/stdout", "/dev/stderr")
