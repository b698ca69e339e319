"""JSON tokens in a padded byte array.

A function that passes over a token returns the position after it, or `~position` of the byte at
which it gave up. The data ends at `end` and is followed by zeros.
"""

from laggard.kernels.compiler import kernel
from laggard.kernels.parsing.byte_search import (
    WIDTH,
    byte_at,
    one_of,
    to_bracket,
    to_quote,
    to_token,
)
from laggard.kernels.parsing.interning import Bytes

QUOTE, COMMA, COLON, BACKSLASH = b'",:\\'
OPEN_LIST, CLOSE_LIST, OPEN_OBJECT, CLOSE_OBJECT = b"[]{}"
_SPACE, _ZERO, _POINT, _MINUS, _LOWER_E = b" 0.-e"
_ends_value, _follows_string, _is_sign = one_of(b",}]"), one_of(b",:}]"), one_of(b"-+")

NOT_A_NUMBER = -(2**63)
_TENTH_OF_LARGEST = (2**63 - 1) // 10
_LARGEST_EXPONENT = 10**6


@kernel(inline=True, allocates=False)
def skip_space(text: Bytes, position: int) -> int:
    # Predicted branches beat the vector search on the usual none or one space.
    if byte_at(text, position) > _SPACE:
        return position
    if byte_at(text, position) == _SPACE and byte_at(text, position + 1) > _SPACE:
        return position + 1
    while True:
        distance = to_token(text, position)
        position += distance
        if distance < WIDTH:
            return position


@kernel(inline=True, allocates=False)
def skip_string(text: Bytes, position: int, end: int) -> int:
    position += 1
    while position < end:
        distance = to_quote(text, position)
        position += distance
        if distance < WIDTH:
            if byte_at(text, position) == QUOTE:
                return position + 1
            position += 2
    return ~end


@kernel(allocates=False)
def skip_unescaped_string(text: Bytes, position: int, end: int) -> int:
    """Pass a member's string value up to the first quote that another key or the end follows."""
    for quote in range(position + 1, end):
        if byte_at(text, quote) != QUOTE:
            continue
        after = skip_space(text, quote + 1)
        following = skip_space(text, after + 1)
        sign, next_sign = byte_at(text, after), byte_at(text, following)
        if sign == CLOSE_OBJECT and _ends_value(next_sign):
            return quote + 1
        if sign == COMMA and next_sign == QUOTE:
            key_end = skip_string(text, following, end)
            if key_end >= 0 and byte_at(text, skip_space(text, key_end)) == COLON:
                return quote + 1
    return ~end


@kernel(allocates=False)
def skip_nested(text: Bytes, position: int, end: int, max_depth: int) -> int:
    """Pass a list or object, checking only that brackets balance and strings end properly."""
    lists = objects = 0
    while position < end:
        distance = to_bracket(text, position)
        position += distance
        if distance == WIDTH:
            continue
        sign = byte_at(text, position)
        if sign == QUOTE:
            position = skip_string(text, position, end)
            if position < 0:
                return position
            position = skip_space(text, position)
            if not _follows_string(byte_at(text, position)):
                return ~position
            continue
        lists += (sign == OPEN_LIST) - (sign == CLOSE_LIST)
        objects += (sign == OPEN_OBJECT) - (sign == CLOSE_OBJECT)
        if lists < 0 or objects < 0 or lists + objects > max_depth:
            return ~position
        position += 1
        if lists + objects == 0:
            return position
    return ~end


@kernel(inline=True, allocates=False)
def small_integer(text: Bytes, start: int, stop: int) -> int:
    """The value of one to nine digits; -1 for any other token."""
    if stop - start > 9:
        return -1
    value = 0
    for position in range(start, stop):
        digit = byte_at(text, position) - _ZERO
        if not 0 <= digit <= 9:
            return -1
        value = 10 * value + digit
    return value


@kernel(allocates=False)
def scaled_decimal(text: Bytes, start: int, stop: int, shift: int) -> int:
    """A number, quoted or not, times `10**shift`: exact, halves rounded away from zero."""
    if byte_at(text, start) == QUOTE:
        start, stop = start + 1, stop - 1
    negative = byte_at(text, start) == _MINUS
    position = first = start + negative
    value, point, spilled = 0, -1, -1
    while position < stop:
        digit = byte_at(text, position) - _ZERO
        if 0 <= digit <= 9:
            if value < _TENTH_OF_LARGEST:
                value = 10 * value + digit
            else:
                spilled = digit if spilled < 0 else spilled
                shift += 1
        elif digit == _POINT - _ZERO and point < 0:
            point = position
        else:
            break
        position += 1
    if position - first == (point >= 0):
        return NOT_A_NUMBER
    if point >= 0:
        shift -= position - point - 1
    if position < stop:
        sign = byte_at(text, position + 1)
        digits = position + 1 + _is_sign(sign)
        exponent = small_integer(text, digits, stop)
        if byte_at(text, position) | 32 != _LOWER_E or digits >= stop or exponent < 0:
            return NOT_A_NUMBER
        shift += min(exponent, _LARGEST_EXPONENT) * (-1 if sign == _MINUS else 1)
    while shift > 0 and value > 0:
        if value >= _TENTH_OF_LARGEST:
            return NOT_A_NUMBER
        value, shift = 10 * value, shift - 1
    while shift < 0 and (value > 0 or spilled > 0):
        value, spilled, shift = value // 10, value % 10, shift + 1
    value += spilled >= 5
    return -value if negative else value
