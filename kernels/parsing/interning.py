"""A hash table that numbers byte strings in order of first appearance.

A pool is one int64 array: a header, the slots, each entry's offset, then the entries. An entry is
its length followed by its bytes in zero-padded words.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.compiler import kernel, pasted
from laggard.kernels.parsing.byte_search import word_at

Pool = NDArray[np.int64]
Bytes = NDArray[np.uint8]

_COUNT, _CAPACITY, _USED, _HEADER = range(4)
_SLOTS_PER_ENTRY = 2
_MULTIPLIER = 0x2545F4914F6CDD1D


@pasted
def _last_word(text: Bytes, position: int, remaining: int) -> int:
    return word_at(text, position) & ((1 << (8 * remaining)) - 1)


@kernel(inline=True, allocates=False)
def _slot(pool: Pool, text: Bytes, start: int, stop: int) -> Any:
    """The slot that holds the string, or the empty one where it belongs."""
    length = stop - start
    words = length >> 3
    last = _last_word(text, start + 8 * words, length & 7)
    code = (last + length) * _MULTIPLIER
    for word in range(words):
        code = (code ^ (code >> 29) ^ word_at(text, start + 8 * word)) * _MULTIPLIER
    code = ((code ^ (code >> 32)) * _MULTIPLIER) >> 32
    slots = _SLOTS_PER_ENTRY * pool[_CAPACITY]
    while True:
        slot = _HEADER + (code & (slots - 1))
        if pool[slot] == 0:
            return slot
        entry = pool[_HEADER + slots + pool[slot] - 1]
        if pool[entry] == length and pool[entry + 1 + words] == last:
            word = 0
            while word < words and pool[entry + 1 + word] == word_at(text, start + 8 * word):
                word += 1
            if word == words:
                return slot
        code += 1


@pasted
def find(pool: Pool, text: Bytes, start: int, stop: int) -> Any:
    """The number of `text[start:stop]`, or -1."""
    return pool[_slot(pool, text, start, stop)] - 1


@kernel(allocates=False)
def intern(pool: Pool, text: Bytes, start: int, stop: int) -> Any:
    """The number of `text[start:stop]`, which is added if new. The pool must have room."""
    slot = _slot(pool, text, start, stop)
    if pool[slot] == 0:
        entry, words = pool[_USED], (stop - start) >> 3
        pool[entry] = stop - start
        for word in range(words):
            pool[entry + 1 + word] = word_at(text, start + 8 * word)
        pool[entry + 1 + words] = _last_word(text, start + 8 * words, (stop - start) & 7)
        pool[_HEADER + _SLOTS_PER_ENTRY * pool[_CAPACITY] + pool[_COUNT]] = entry
        pool[_USED] += words + 2
        pool[_COUNT] += 1
        pool[slot] = pool[_COUNT]
    return pool[slot] - 1


@pasted
def has_room(pool: Pool, entries: int, size: int) -> Any:
    """Whether `entries` more strings of `size` bytes in all would fit."""
    words = (size >> 3) + 2 * entries
    return pool[_COUNT] + entries <= pool[_CAPACITY] and pool[_USED] + words <= len(pool)


@kernel(allocates=False)
def _copy_entries(source: Pool, source_bytes: Bytes, target: Pool) -> None:
    for number in range(source[_COUNT]):
        entry = source[_HEADER + _SLOTS_PER_ENTRY * source[_CAPACITY] + number]
        intern(target, source_bytes, 8 * entry + 8, 8 * entry + 8 + source[entry])


def new_pool(capacity: int, words: int) -> Pool:
    """An empty pool. `capacity` must be a power of two."""
    first = _first_entry(capacity)
    pool = np.empty(first + words, np.int64)
    pool[:first] = 0
    pool[_CAPACITY], pool[_USED] = capacity, first
    return pool


def with_room(pool: Pool, entries: int, size: int) -> Pool:
    """The pool, or a larger one with the same numbering, so that `has_room` holds."""
    capacity = int(pool[_CAPACITY])
    first = _first_entry(capacity)
    words = int(pool[_USED]) - first + (size >> 3) + 2 * entries
    if pool[_COUNT] + entries <= capacity and first + words <= len(pool):
        return pool
    while capacity < pool[_COUNT] + entries:
        capacity *= 4
    larger = new_pool(capacity, 4 * words)
    _copy_entries(pool, pool.view(np.uint8), larger)
    return larger


def strings_of(pool: Pool) -> list[bytes]:
    """The entries, by number."""
    offsets = _HEADER + _SLOTS_PER_ENTRY * int(pool[_CAPACITY])
    entries = pool[offsets : offsets + pool[_COUNT]]
    first = _first_entry(int(pool[_CAPACITY]))
    data = pool[first : pool[_USED]].tobytes()
    starts = 8 * (entries - first + 1)
    stops = starts + pool[entries]
    return [data[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]


def rows_of(pool: Pool, columns: int) -> NDArray[np.int32]:
    """The entries as a matrix, for a pool in which each is `columns` int32 values."""
    entries = pool[_first_entry(int(pool[_CAPACITY])) : pool[_USED]]
    return entries.reshape(-1, columns // 2 + 2).view(np.int32)[:, 2 : 2 + columns]


def _first_entry(capacity: int) -> int:
    return _HEADER + (_SLOTS_PER_ENTRY + 1) * capacity
