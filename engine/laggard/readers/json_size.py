"""Refuses JSON whose values would fill the memory, before they are parsed.

A value can take two bytes in a file and over a hundred in memory, so size alone is no guide.
"""

import numpy as np

from laggard import limits
from laggard.errors import InputError

_BLOCK_BYTES = 2**20
_NOT_A_MARK = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


def check_value_count(source: str, text: bytes, depth: int = limits.MAX_JSON_DEPTH) -> None:
    """Values that are nested deeper than `depth` do not count, for a caller that skips them."""
    most = limits.MAX_DOCUMENT_VALUES
    if len(text) > most and _count_values(text, depth, most) > most:
        raise InputError(source, f"holds over {most:,} JSON values; split it into smaller files")


def _count_values(text: bytes, depth: int, enough: int) -> int:
    """Each comma and each opening bracket stands for one. Stops once it is past `enough`."""
    count = level = quotes = 0
    escape = b""
    for start in range(0, len(text), _BLOCK_BYTES):
        block = (escape + text[start : start + _BLOCK_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if block.endswith(b"\\") else b""
        marks = np.frombuffer(block.replace(b'\\"', b"").translate(None, _NOT_A_MARK), np.uint8)
        is_quote = marks == ord('"')
        marks = marks[~is_quote & ((quotes + is_quote.cumsum()) % 2 == 0)]
        change = _DEPTH_CHANGE[marks]
        # A comma belongs to the list around it, and a bracket to the list that it opens.
        count += int(np.count_nonzero((change >= 0) & (level + change.cumsum() <= depth)))
        level, quotes = level + int(change.sum()), quotes + int(is_quote.sum())
        if count > enough:
            break
    return count
