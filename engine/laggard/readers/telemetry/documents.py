"""JSON documents that are parsed whole, with each record checked on its own."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec
import polars as pl

from laggard.errors import InputError
from laggard.readers.files import InputFile
from laggard.readers.text.lines import head_text
from laggard.readers.text.problems import Problems

T = TypeVar("T")


def json_mentions(file: InputFile, *patterns: str) -> bool:
    """Whether the file starts as JSON and every pattern occurs near its top."""
    if not file.head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith((b"{", b"[")):
        return False
    head = head_text(file)
    return all(re.search(pattern, head) for pattern in patterns)


def read_documents(file: InputFile, shape: type[T], what: str) -> list[T]:
    """The file's one document, or those that were appended to it one after another."""
    content = file.read_bytes()
    text = content.decode(json.detect_encoding(content), errors="replace").replace("\ufeff", "")
    decoder = msgspec.json.Decoder(shape)
    try:
        return decoder.decode_lines(text)
    except msgspec.ValidationError as error:
        raise InputError(file.name, f"is not {what}: {error}") from None
    except msgspec.DecodeError as error:
        raise InputError(file.name, f"is cut off or damaged: {error}") from None
    except RecursionError:
        raise InputError(file.name, "is nested too deeply") from None


def records(raws: Sequence[msgspec.Raw], shape: type[T], problems: Problems) -> Iterator[T]:
    """The records that fit `shape`. The others are counted among the file's problems."""
    decoder = msgspec.json.Decoder(shape, strict=False)
    for number, raw in enumerate(raws, 1):
        try:
            yield decoder.decode(raw)
        except (msgspec.DecodeError, RecursionError) as error:
            problems.add("skipped: malformed", pl.Series([number]), pl.Series([str(error)]))
