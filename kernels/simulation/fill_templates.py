"""Formats rows of integers into text, at the speed that gigabytes of trace need."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.compiler import kernel

# How a field shows its value: not at all, as it is, divided by 1,000, or as the text it indexes.
NOTHING, INTEGER, THOUSANDTHS, TEXT = range(4)
MAX_NUMBER_BYTES = 21


class Templates(NamedTuple):
    """Each template is a run of pieces, and each piece a text followed by a field."""

    characters: NDArray[np.uint8]
    # Text i is characters[text_bounds[i]:text_bounds[i + 1]].
    text_bounds: NDArray[np.int64]
    # Rows of (text, style, column of the value).
    pieces: NDArray[np.int64]
    piece_bounds: NDArray[np.int64]


@kernel(inline=True)
def _put_digits(out: NDArray[np.uint8], at: int, value: int, least: int) -> int:
    digits, rest = 1, value // 10
    while rest > 0:
        digits, rest = digits + 1, rest // 10
    digits = max(digits, least)
    for place in range(digits - 1, -1, -1):
        out[at + place] = 48 + value % 10
        value //= 10
    return at + digits


@kernel(inline=True)
def _put_text(out: NDArray[np.uint8], at: int, text: NDArray[np.uint8]) -> int:
    target = out[at : at + len(text)]
    for i in range(len(text)):
        target[i] = text[i]
    return at + len(text)


@kernel
def fill_templates(
    templates: Templates,
    chosen: NDArray[np.int64],
    values: NDArray[np.int64],
    out: NDArray[np.uint8],
) -> int:
    """Write template chosen[row], unless it is -1, for each row of non-negative `values`.

    `out` must be large enough. Returns the number of bytes written.
    """
    characters, bounds, pieces, piece_bounds = templates
    at = 0
    for row in range(len(chosen)):
        if chosen[row] < 0:
            continue
        for piece in range(piece_bounds[chosen[row]], piece_bounds[chosen[row] + 1]):
            text, style, value = pieces[piece, 0], pieces[piece, 1], values[row, pieces[piece, 2]]
            at = _put_text(out, at, characters[bounds[text] : bounds[text + 1]])
            if style == INTEGER:
                at = _put_digits(out, at, value, 1)
            elif style == THOUSANDTHS:
                at = _put_digits(out, at, value // 1000, 1)
                out[at] = 46
                at = _put_digits(out, at + 1, value % 1000, 3)
            elif style == TEXT:
                at = _put_text(out, at, characters[bounds[value] : bounds[value + 1]])
    return at
