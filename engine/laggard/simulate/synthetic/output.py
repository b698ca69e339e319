"""Opens output files, compressed or not, with bytes that depend on nothing but the content."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

import zstandard
from isal import igzip

_SUFFIXES = {None: "", "gzip": ".gz", "zstd": ".zst"}


@contextmanager
def open_output(path: Path, compression: str | None) -> Iterator[IO[bytes]]:
    with path.with_name(path.name + _SUFFIXES[compression]).open("xb") as file:
        if compression is None:
            yield file
        elif compression == "gzip":
            with igzip.IGzipFile("", "wb", 1, file, mtime=0) as packed:  # type: ignore[no-untyped-call]
                yield cast("IO[bytes]", packed)
        else:
            with zstandard.ZstdCompressor(level=1).stream_writer(file) as writer:
                yield writer


def write_stray_files(folder: Path) -> None:
    """What else people keep beside their traces."""
    (folder / "NOTES.md").write_text("Profiled after the restart.\n")
    (folder / "config.json").write_text('{"learning_rate": 0.0003, "global_batch_size": 512}\n')
    (folder / ".DS_Store").write_bytes(b"\0\0\0\1Bud1" + bytes(64))
