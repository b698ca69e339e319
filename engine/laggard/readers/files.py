"""Input files, opened the same way whether they are plain, gzip or zstd."""

import codecs
import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import zstandard
from isal import isal_zlib

from laggard import limits
from laggard.errors import InputError

HEAD_BYTES = 64 * 1024
_BLOCK_BYTES = 256 * 1024
_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_CODEC_ERRORS: tuple[Any, ...] = (isal_zlib.error, zstandard.ZstdError)


class TruncatedError(InputError):
    """Compressed data stops early. Everything before that point has been delivered."""


@dataclass(frozen=True)
class InputFile:
    """A local file; `origin` is its URL if it is a copy of an object in a store."""

    path: Path
    origin: str | None = None

    @property
    def name(self) -> str:
        """The name to show the user, always valid Unicode."""
        return self.origin or os.fsencode(self.path).decode(errors="replace")

    @cached_property
    def compression(self) -> str | None:
        with self._raw() as raw:
            magic = raw.read(4)
        if magic.startswith(_GZIP_MAGIC):
            return "gzip"
        return "zstd" if magic == _ZSTD_MAGIC else None

    @cached_property
    def head(self) -> bytes:
        """The start of the content, decompressed, for telling formats apart."""
        head = b""
        try:
            for block in self.blocks(HEAD_BYTES):
                head += block
                if len(head) >= HEAD_BYTES:
                    break
        except TruncatedError:
            if not head:
                raise
        return head[:HEAD_BYTES]

    def blocks(self, size: int = 4 * _BLOCK_BYTES) -> Iterator[bytes]:
        """The decompressed content, in pieces of roughly `size` bytes."""
        with self._raw() as raw:
            if self.compression is None:
                yield from iter(lambda: raw.read(size), b"")
                return
            inflate = _gunzip if self.compression == "gzip" else _unzstd
            produced = 0
            try:
                for block in inflate(raw, size):
                    produced += len(block)
                    self._check_ratio(produced, raw.tell())
                    # One zstd block can be far larger than was asked for.
                    yield from (block[at : at + size] for at in range(0, len(block), size))
            except EOFError:
                raise TruncatedError(self.name, f"the {self.compression} data is cut off") from None
            except _CODEC_ERRORS as error:
                raise InputError(self.name, f"damaged {self.compression} data ({error})") from None

    def utf8_blocks(self, size: int = 4 * _BLOCK_BYTES) -> Iterator[bytes]:
        """Text as UTF-8 without a byte order mark, though it was saved with one or as UTF-16."""
        blocks = self.blocks(size)
        first = b""
        while len(first) < 4 and (block := next(blocks, b"")):
            first += block
        return _as_utf8(first, blocks)

    @cached_property
    def utf8_head(self) -> bytes:
        """`head`, converted as by `utf8_blocks`."""
        return b"".join(_as_utf8(self.head, iter(())))

    def open(self) -> BinaryIO:
        """The decompressed content as a stream."""
        return io.BufferedReader(_BlockStream(self.blocks()), _BLOCK_BYTES)

    def read_bytes(self, most: int | None = None) -> bytes:
        """The whole content, for formats that cannot be streamed."""
        most, content = most or limits.MAX_DOCUMENT_BYTES, io.BytesIO()
        for block in self.blocks():
            content.write(block)
            if content.tell() > most:
                limit = f"{most >> 20:,} MiB" if most >= 2**20 else f"{most >> 10} KiB"
                raise InputError(self.name, f"over the limit of {limit} for this format")
        return content.getvalue()

    def read_json_text(self) -> bytes:
        """The whole content as valid UTF-8, without byte order marks."""
        content = self.read_bytes()
        encoding = json.detect_encoding(content)
        if encoding == "utf-8" and content.isascii():
            return content
        return content.decode(encoding, errors="replace").replace("\ufeff", "").encode()

    @contextmanager
    def _raw(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as raw:
                yield raw
        except OSError as error:
            raise InputError(self.name, error.strerror or str(error)) from None

    def _check_ratio(self, produced: int, consumed: int) -> None:
        ratio = limits.MAX_COMPRESSION_RATIO
        if produced > max(limits.COMPRESSION_RATIO_FLOOR_BYTES, ratio * consumed):
            raise InputError(
                self.name, f"expands over {ratio} times; if it is genuine, decompress it first"
            )


def _as_utf8(first: bytes, rest: Iterator[bytes]) -> Iterator[bytes]:
    encoding = json.detect_encoding(first)
    if encoding.startswith("utf-8"):
        return chain([first.removeprefix(codecs.BOM_UTF8)], rest)
    return map(str.encode, codecs.iterdecode(chain([first], rest), encoding, "replace"))


def _gunzip(raw: BinaryIO, size: int) -> Iterator[bytes]:
    pending = raw.read(_BLOCK_BYTES)
    while pending:
        member = isal_zlib.decompressobj(wbits=31)
        while not member.eof:
            pending = pending or raw.read(_BLOCK_BYTES)
            block = member.decompress(pending, size)
            if not (pending or block or member.eof):
                raise EOFError
            yield block
            pending = member.unconsumed_tail
        # Tape-style archivers pad with zeros between and after members.
        pending = member.unused_data.lstrip(b"\0")
        while not pending and (more := raw.read(_BLOCK_BYTES)):
            pending = more.lstrip(b"\0")


def _unzstd(raw: BinaryIO, size: int) -> Iterator[bytes]:
    # This decoder has no cap on its output, so small feeds keep a bomb's blocks bounded.
    read: Callable[[], bytes] = lambda: raw.read(min(size, 8192))  # noqa: E731
    pending = read()
    while pending:
        frame = zstandard.ZstdDecompressor().decompressobj()
        while not frame.eof:
            pending = pending or read()
            if not pending:
                raise EOFError
            yield frame.decompress(pending)
            pending = b""
        pending = frame.unused_data or read()


class _BlockStream(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count] = self._rest[:count]
        self._rest = self._rest[count:]
        return count
