"""Slurm's compressed host lists, such as node[01-04,07],login1."""

import itertools
import re

from laggard import limits
from laggard.errors import InputError

MAX_HOSTS = 2**17

_NAME = r"(?:[\w.-]|\[[0-9,-]+\])+"
_RANGE = re.compile(r"([0-9]{1,12})(?:-([0-9]{1,12}))?")


class HostLists:
    """Expands the host lists of one file, up to a limit on their hosts in all."""

    def __init__(self, source: str) -> None:
        self._source, self._hosts = source, 0

    def expand(self, text: str, repeats: int = 1) -> list[str]:
        hosts = expand_hosts(text)
        self._hosts += repeats * len(hosts)
        if self._hosts > limits.MAX_LISTED:
            cause = f"its host lists name over {limits.MAX_LISTED:,} hosts in all; split it by date"
            raise InputError(self._source, cause)
        return hosts


def expand_hosts(text: str) -> list[str]:
    """The hosts in order. Raises ValueError for a list that is malformed or cut short."""
    if text in ("", "None assigned", "(null)", "None"):
        return []
    if not re.fullmatch(rf"{_NAME}(?:,{_NAME})*", text):
        raise ValueError("the host list is malformed or cut short")
    hosts: list[str] = []
    for name in re.findall(_NAME, text):
        # Splitting on brackets leaves literal text at even places and ranges at odd ones.
        choices, count = [], 1
        for place, piece in enumerate(re.split(r"[\[\]]", name)):
            choices.append(_numbers(piece) if place % 2 else [piece])
            count *= len(choices[-1])
            _check_count(len(hosts) + count)
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        match = _RANGE.fullmatch(part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError("the host list has a malformed range")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        _check_count(len(numbers) + len(span))
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def _check_count(count: int) -> None:
    if count > MAX_HOSTS:
        raise ValueError(f"the host list is over the limit of {MAX_HOSTS:,} hosts")
