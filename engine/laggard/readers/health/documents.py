"""JSON that a test program printed, perhaps between other lines or several times over."""

import json
import re
from typing import TypeVar

import msgspec

from laggard import limits
from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.json_size import check_value_count
from laggard.readers.text.lines import text_blocks

T = TypeVar("T")

# Starts a line, or follows the end of another document.
_OPENING = re.compile(r'(?:^|(?<=\}))[ \t]*(?=\{\s*")', re.MULTILINE)
# nccl-tests prints C's spellings of these.
_NOT_A_NUMBER = re.compile(r'(?<=":)\s*-?(?:nan|inf)\b')


def printed_documents(file: InputFile, context: ReadContext, shape: type[T], what: str) -> list[T]:
    text = _NOT_A_NUMBER.sub("null", _text(file, context))
    decoder, documents, end = json.JSONDecoder(strict=False), [], 0
    try:
        while opening := _OPENING.search(text, end):
            document, end = decoder.raw_decode(text, opening.end())
            documents.append(msgspec.convert(document, shape, strict=False))
    except msgspec.ValidationError as error:
        raise InputError(file.name, f"is not {what}: {error}") from None
    except ValueError as error:
        raise InputError(file.name, f"is cut off or damaged: {error}") from None
    except RecursionError:
        raise InputError(file.name, "is nested too deeply") from None
    if not documents:
        raise InputError(file.name, f"is not {what}: no line starts a JSON object")
    return documents


def _text(file: InputFile, context: ReadContext) -> str:
    content = bytearray()
    for block in text_blocks(file, context):
        content += block.data
        if len(content) > limits.MAX_DOCUMENT_BYTES:
            raise InputError(file.name, f"over the limit of {limits.MAX_DOCUMENT_BYTES >> 20} MiB")
    check_value_count(file.name, bytes(content))
    return content.decode()
