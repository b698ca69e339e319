"""Scans the event list of a Chrome-format trace, without building objects.

An event becomes three numbers (start, duration, correlation id) and the number of its signature:
the row of all its other wanted fields. Signatures repeat, so whatever follows from them is worked
out once for each. A field is `ABSENT`, a small whole number as itself, or `~(n + 1)` for the n-th
interned token, which is raw JSON text.
"""

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.compiler import kernel, pasted
from laggard.kernels.parsing.byte_search import WIDTH, byte_at, one_of, to_delimiter, word_at
from laggard.kernels.parsing.interning import Bytes, Pool, has_room, intern
from laggard.kernels.parsing.json_keys import read_key
from laggard.kernels.parsing.json_tokens import (
    CLOSE_LIST,
    CLOSE_OBJECT,
    COMMA,
    NOT_A_NUMBER,
    OPEN_OBJECT,
    QUOTE,
    scaled_decimal,
    skip_nested,
    skip_space,
    skip_string,
    skip_unescaped_string,
    small_integer,
)

PADDING = 4 * WIDTH
ABSENT = -1

# Fields with a meaning to the scanner. Those from PHASE on make up the signature.
# CALL_INPUTS is kept only for c10d's operators: on others it would multiply the signatures.
ARGS, START, DURATION, CORRELATION, PHASE, NAME, CALL_INPUTS = range(7)
# Why a scan stopped.
NEEDS_DATA, NEEDS_ROOM, FINISHED, DAMAGED = range(4)

# Whole spans, their beginnings and ends, two spellings of an instant, and metadata.
_is_wanted_phase = one_of(b"XBEiIM")
_opens = one_of(b"[{")
_C10D = int.from_bytes(b'"c10d::', "little")
_SEVEN_BYTES = 2**56 - 1

Integers = NDArray[np.int64]


@kernel(allocates=False)
def _locate_fields(
    text: Bytes,
    position: int,
    end: int,
    keys: Pool,
    guesses: Integers,
    field_of_key: Integers,
    places: Integers,
    max_depth: int,
    unescaped: bool,
) -> tuple[int, int]:
    """Pass one event. Note where each wanted value lies, and return a bit for each one found."""
    found = inside_args = state = 0
    position += 1
    while True:
        after, key, state = read_key(text, position, end, keys, guesses, state)
        if after >= 0:
            field = word_at(field_of_key, 2 * key + 2 + inside_args)
            position = start = skip_space(text, after)
            sign = byte_at(text, position)
            if sign == QUOTE:
                if unescaped:
                    position = skip_unescaped_string(text, position, end)
                else:
                    position = skip_string(text, position, end)
            elif sign == OPEN_OBJECT and field == ARGS:
                inside_args, position = 1, position + 1
                continue
            elif _opens(sign):
                position = skip_nested(text, position, end, max_depth)
            else:
                # Kineto has been known to write a key with no value at all; that passes too.
                distance = WIDTH
                while distance == WIDTH:
                    distance = to_delimiter(text, position)
                    position += distance
            if position < 0:
                return position, found
            if field > ARGS and position > start:
                if found >> field & 1 and not inside_args:
                    # Two events have run together.
                    return ~start, found
                found |= 1 << field
                places[2 * field], places[2 * field + 1] = start, position
            position = skip_space(text, position)
        else:
            position = skip_space(text, position)
            if byte_at(text, position) != CLOSE_OBJECT:
                return after, found
        if inside_args and byte_at(text, position) == CLOSE_OBJECT:
            inside_args, position = 0, skip_space(text, position + 1)
        if byte_at(text, position) == CLOSE_OBJECT:
            return position + 1, found
        if byte_at(text, position) != COMMA:
            return ~position, found
        position += 1


@pasted
def _is_wanted(text: Bytes, places: Integers, found: int) -> bool:
    """Flows, counters and the like are passed over. A malformed phase is kept, to be reported."""
    start = places[2 * PHASE]
    if not found >> PHASE & 1 or places[2 * PHASE + 1] - start != 3:
        return found != 0
    return _is_wanted_phase(byte_at(text, start + 1))


@pasted
def _encode_fields(
    text: Bytes, places: Integers, found: int, tokens: Pool, signature: NDArray[np.int32]
) -> None:
    for column in range(len(signature)):
        signature[column] = ABSENT
    if not found >> NAME & 1 or word_at(text, places[2 * NAME]) & _SEVEN_BYTES != _C10D:
        found &= ~(1 << CALL_INPUTS)
    found >>= PHASE
    column = 0
    while found:
        if found & 1:
            start, stop = places[2 * (PHASE + column)], places[2 * (PHASE + column) + 1]
            value = small_integer(text, start, stop)
            signature[column] = value if value >= 0 else ~(intern(tokens, text, start, stop) + 1)
        found >>= 1
        column += 1


@kernel(allocates=False)
def scan_events(
    text: Bytes,
    position: int,
    end: int,
    keys: Pool,
    guesses: Integers,
    field_of_key: Integers,
    max_depth: int,
    tokens: Pool,
    signatures: Pool,
    places: Integers,
    signature: NDArray[np.int32],
    signature_bytes: Bytes,
    rows: Integers,
) -> tuple[int, int, int]:
    """Read events from `position` into the columns of `rows`: why it stopped, where, and how many.

    `field_of_key[2 * n + 2]` is the field of the n-th of `keys` in an event, and the next element
    its field inside `args`; -1 if it has none. `rows[0]` gets the signature and `rows[field]` the
    numbers. `guesses` is for `read_key`.
    `places` and `signature`, whose memory is `signature_bytes`, are scratch.
    """
    count, size = 0, 4 * len(signature)
    while True:
        position = skip_space(text, position)
        sign = byte_at(text, position)
        if position >= end:
            return NEEDS_DATA, end, count
        if sign == COMMA:
            position += 1
            continue
        if sign != OPEN_OBJECT:
            return (FINISHED if sign == CLOSE_LIST else DAMAGED), position, count
        after = found = 0
        for attempt in range(2):
            after, found = _locate_fields(
                text, position, end, keys, guesses, field_of_key, places, max_depth, attempt == 1
            )
            if after >= 0 or ~after >= end:
                break
        if after < 0:
            return (NEEDS_DATA if ~after >= end else DAMAGED), position, count
        if _is_wanted(text, places, found):
            if (
                count == rows.shape[1]
                or not has_room(tokens, len(signature), after - position)
                or not has_room(signatures, 1, size)
            ):
                return NEEDS_ROOM, position, count
            _encode_fields(text, places, found, tokens, signature)
            rows[0, count] = intern(signatures, signature_bytes, 0, size)
            for field in range(START, PHASE):
                value = NOT_A_NUMBER
                if found >> field & 1:
                    shift = 0 if field == CORRELATION else 3
                    value = scaled_decimal(text, places[2 * field], places[2 * field + 1], shift)
                rows[field, count] = value
            count += 1
        position = after
