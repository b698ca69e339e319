"""Checks that a pickle holds plain data only, before any unpickler sees it.

Refusing globals is not enough: a length or memo index can claim gigabytes, and hashing a nested
tuple used as a key can overflow the stack.
"""

import pickle

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.compiler import kernel

PLAIN, NOT_PLAIN, CUT_OFF = range(3)

(_REFUSE, _SKIP, _VALUE, _KEY, _TEXT, _LONG, _MARK, _PUT, _GET, _STOP, _TUPLE, _FILL, _SET) = range(
    13
)
_TO_MARK = -1
# For each opcode: what it does, the bytes of its argument, and the items it takes off the stack.
_OPCODES = {
    pickle.PROTO: (_SKIP, 1, 0),
    pickle.FRAME: (_SKIP, 8, 0),
    pickle.STOP: (_STOP, 0, 0),
    pickle.MARK: (_MARK, 0, 0),
    pickle.NONE: (_VALUE, 0, 0),
    pickle.NEWTRUE: (_VALUE, 0, 0),
    pickle.NEWFALSE: (_VALUE, 0, 0),
    pickle.EMPTY_DICT: (_VALUE, 0, 0),
    pickle.EMPTY_LIST: (_VALUE, 0, 0),
    pickle.EMPTY_TUPLE: (_VALUE, 0, 0),
    pickle.BINFLOAT: (_VALUE, 8, 0),
    pickle.BININT1: (_KEY, 1, 0),
    pickle.BININT2: (_KEY, 2, 0),
    pickle.BININT: (_KEY, 4, 0),
    pickle.LONG1: (_LONG, 1, 0),
    pickle.SHORT_BINUNICODE: (_TEXT, 1, 0),
    pickle.BINUNICODE: (_TEXT, 4, 0),
    pickle.MEMOIZE: (_PUT, 0, 0),
    pickle.BINPUT: (_PUT, 1, 0),
    pickle.LONG_BINPUT: (_PUT, 4, 0),
    pickle.BINGET: (_GET, 1, 0),
    pickle.LONG_BINGET: (_GET, 4, 0),
    pickle.TUPLE: (_TUPLE, 0, _TO_MARK),
    pickle.TUPLE1: (_TUPLE, 0, 1),
    pickle.TUPLE2: (_TUPLE, 0, 2),
    pickle.TUPLE3: (_TUPLE, 0, 3),
    pickle.APPEND: (_FILL, 0, 1),
    pickle.APPENDS: (_FILL, 0, _TO_MARK),
    pickle.SETITEM: (_SET, 0, 2),
    pickle.SETITEMS: (_SET, 0, _TO_MARK),
}
_RULES = np.array([_OPCODES.get(bytes([code]), (_REFUSE, 0, 0)) for code in range(256)], np.int64)
_FRAME = pickle.FRAME[0]


def check_pickle(data: bytes, max_objects: int) -> tuple[int, int]:
    """PLAIN, NOT_PLAIN or CUT_OFF, and the byte at which that was decided."""
    stack, memo = np.zeros((2, len(data) + 1), np.int8)
    return _check(np.frombuffer(data, np.uint8), _RULES, max_objects, stack, memo)


@kernel(allocates=False)
def _check(
    data: NDArray[np.uint8],
    rules: NDArray[np.int64],
    max_objects: int,
    stack: NDArray[np.int8],
    memo: NDArray[np.int8],
) -> tuple[int, int]:
    """Runs the pickle's stack machine on kinds of item: _KEY, _VALUE or _MARK."""
    position = depth = remembered = objects = 0
    while position < len(data):
        at, code = position, data[position]
        action, width, taken = rules[code, 0], rules[code, 1], rules[code, 2]
        position += 1 + width
        if position > len(data):
            break
        argument = 0
        for index in range(width):
            argument |= int(data[at + 1 + index]) << (8 * index)
        if code == _FRAME and not 0 <= argument <= len(data) - position:
            break
        if action in (_TEXT, _LONG):
            position += argument
        first = depth - taken
        if taken == _TO_MARK:
            first = depth
            while first > 0 and stack[first - 1] != _MARK:
                first -= 1
        below = first - (taken == _TO_MARK)
        objects += action in (_VALUE, _TUPLE)
        if action == _REFUSE or below < 0 or objects > max_objects:
            return NOT_PLAIN, at
        if action == _SET:
            for index in range(first, depth, 2):
                if stack[index] != _KEY:
                    return NOT_PLAIN, at
        depth = below
        if action == _STOP:
            return PLAIN, at
        if action in (_PUT, _GET):
            slot = argument if width else remembered
            # Picklers number their memo in order.
            if slot >= remembered + (action == _PUT) or (action == _PUT and depth == 0):
                return NOT_PLAIN, at
            if action == _PUT:
                memo[slot], remembered = stack[depth - 1], max(remembered, slot + 1)
            else:
                stack[depth], depth = memo[slot], depth + 1
        elif action not in (_SKIP, _FILL, _SET):
            kind = _KEY if action in (_KEY, _TEXT) else _MARK if action == _MARK else _VALUE
            stack[depth], depth = kind, depth + 1
    return CUT_OFF, len(data)
