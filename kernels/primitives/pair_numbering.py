"""Numbers the distinct pairs of two columns by hashing, which unlike `np.unique` sorts nothing."""

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.compiler import kernel

Codes = NDArray[np.int32]

_MULTIPLIER = 0x2545F4914F6CDD1D


def distinct_pairs(first: Codes, second: Codes) -> tuple[list[tuple[int, int]], Codes]:
    """The distinct pairs in order of appearance, and the number of each row's pair."""
    rows = len(first)
    columns = np.empty((2, rows), np.int32)
    columns[0], columns[1] = first, second
    number = np.empty(rows, np.int32)
    count = _number_pairs(columns, np.zeros(2 << rows.bit_length(), np.int32), number)
    return list(zip(*columns[:, :count].tolist(), strict=True)), number


def _number_by_dictionary(columns: Codes, _: Codes, number: Codes) -> int:
    known: dict[tuple[int, ...], int] = {}
    number[:] = [known.setdefault(pair, len(known)) for pair in zip(*columns.tolist(), strict=True)]
    columns[:, : len(known)] = np.transpose(list(known))
    return len(known)


@kernel(allocates=False, substitute=_number_by_dictionary)
def _number_pairs(columns: Codes, slots: Codes, number: Codes) -> int:
    """Moves each new pair to the front of `columns`. A slot holds a pair's number plus one."""
    count = 0
    for row in range(len(number)):
        first, second = columns[0, row], columns[1, row]
        slot = ((first * _MULTIPLIER + second) * _MULTIPLIER) >> 32
        while True:
            slot &= len(slots) - 1
            if slots[slot] == 0:
                columns[0, count], columns[1, count] = first, second
                count += 1
                slots[slot] = count
            known = slots[slot] - 1
            if columns[0, known] == first and columns[1, known] == second:
                number[row] = known
                break
            slot += 1
    return count
