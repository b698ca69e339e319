"""Reads the keys of JSON objects by guessing each from the one before.

A writer repeats its keys in the same order and with the same spacing. So the bytes from a comma to
the next value are remembered, and one vector comparison usually stands in for parsing them.
"""

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.compiler import kernel, pasted
from laggard.kernels.parsing.byte_search import WIDTH, byte_at, shared_prefix, word_at
from laggard.kernels.parsing.interning import Bytes, Pool, find
from laggard.kernels.parsing.json_tokens import COLON, QUOTE, skip_space, skip_string

# A guess is WIDTH bytes of text, then its length, its key and the state that it leads to.
_LENGTH, _KEY, _NEXT = range(WIDTH // 8, WIDTH // 8 + 3)
_GUESS_WORDS = 8
_WAYS = 4
_STATE_WORDS = _WAYS * _GUESS_WORDS
_STATES = 251
_UNUSED = WIDTH + 1


def no_guesses() -> NDArray[np.int64]:
    return np.full(_STATES * _STATE_WORDS, _UNUSED, np.int64)


@pasted
def read_key(
    text: Bytes, position: int, end: int, keys: Pool, guesses: NDArray[np.int64], state: int
) -> tuple[int, int, int]:
    """Pass a key and its colon: the position after them or `~position` of a fault, the key's number
    in `keys` or -1, and the next state. An object starts in state 0."""
    for way in range(_WAYS):
        guess = state + way * _GUESS_WORDS
        length = word_at(guesses, guess + _LENGTH)
        if shared_prefix(text, position, guesses, guess) >= length:
            key, state = word_at(guesses, guess + _KEY), word_at(guesses, guess + _NEXT)
            return position + length, key, state
    return _learn_key(text, position, end, keys, guesses, state)


@kernel(allocates=False)
def _learn_key(
    text: Bytes, position: int, end: int, keys: Pool, guesses: NDArray[np.int64], state: int
) -> tuple[int, int, int]:
    start = skip_space(text, position)
    stop = skip_string(text, start, end) if byte_at(text, start) == QUOTE else ~start
    if stop < 0:
        return stop, -1, state
    colon = skip_space(text, stop)
    if byte_at(text, colon) != COLON:
        return ~colon, -1, state
    key = find(keys, text, start + 1, stop - 1)
    spelling = stop - start
    for index in range(start, min(stop, start + 8)):
        spelling = 31 * spelling + byte_at(text, index)
    following = (1 + spelling % (_STATES - 1)) * _STATE_WORDS
    length = skip_space(text, colon + 1) - position
    if length <= WIDTH:
        way = 0
        while way < _WAYS and guesses[state + way * _GUESS_WORDS + _LENGTH] != _UNUSED:
            way += 1
        guess = state + (way if way < _WAYS else position % _WAYS) * _GUESS_WORDS
        for word in range(_LENGTH):
            guesses[guess + word] = word_at(text, position + 8 * word)
        guesses[guess + _LENGTH], guesses[guess + _KEY] = length, key
        guesses[guess + _NEXT] = following
    return position + length, key, following
