"""JSON documents that are parsed whole, with each record checked on its own."""

import re
from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec
import polars as pl

from laggard import limits
from laggard.errors import InputError
from laggard.readers.files import InputFile
from laggard.readers.json_size import check_value_count
from laggard.readers.text.lines import head_text
from laggard.readers.text.problems import Problems

T = TypeVar("T")


def json_mentions(file: InputFile, *patterns: str) -> bool:
    """Whether the file starts as JSON and every pattern occurs near its top."""
    if not file.head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith((b"{", b"[")):
        return False
    head = head_text(file)
    return all(re.search(pattern, head) for pattern in patterns)


def read_documents(
    file: InputFile, shape: type[T], what: str, depth: int = limits.MAX_JSON_DEPTH
) -> list[T]:
    """The file's one document, or those that were appended to it one after another.

    Values that are nested deeper than `depth` must be left as text by `shape`.
    """
    text = file.read_json_text()
    check_value_count(file.name, text, depth)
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
    name, malformed = problems.file.name, 0
    for number, raw in enumerate(raws, 1):
        if len(raw) > limits.MAX_DOCUMENT_VALUES:
            check_value_count(name, bytes(raw))
        try:
            yield decoder.decode(raw)
        except (msgspec.DecodeError, RecursionError) as error:
            problems.add("skipped: malformed", pl.Series([number]), pl.Series([str(error)]))
            if (malformed := malformed + 1) > limits.MAX_MALFORMED_RECORDS:
                cause = f"has over {limits.MAX_MALFORMED_RECORDS:,} malformed records ({error})"
                raise InputError(name, cause) from None
