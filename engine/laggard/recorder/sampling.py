"""Decides which steps' waits are timed on a GPU, where each costs two CUDA events."""

import re

from .files import RankFiles

# A rough host cost of one timed wait, and the share of a step that all of them may take.
_WAIT_COST_S, _BUDGET = 20e-6, 0.005
# Primes, so that what recurs every 2, 8 or 100 steps is still seen.
_STRIDES = (1, 3, 7, 13, 31)
_REQUEST = re.compile(r"time-every-([0-9]{1,2})-from-([0-9]{1,15})")
# Time for every rank to notice a request.
_NOTICE_S = 10.0


class Sampling:
    """Ranks must time the same steps, yet never talk. So one that needs a longer stride leaves
    a request in the job's folder, and all follow the longest."""

    def __init__(self) -> None:
        self._strides: list[tuple[int, int]] = []

    def times(self, step: int) -> bool:
        return step % next((n for n, first in self._strides if step >= first), 1) == 0

    def notice(self, names: list[str]) -> None:
        found = [match for match in map(_REQUEST.fullmatch, names) if match]
        asked = [(int(match[1]), int(match[2])) for match in found]
        self._strides = sorted((pair for pair in asked if pair[0] in _STRIDES), reverse=True)

    def ask_if_needed(self, files: RankFiles, step: int, waits: int, step_s: float) -> None:
        cost_s = waits * _WAIT_COST_S
        stride = next((n for n in _STRIDES if cost_s <= n * _BUDGET * step_s), _STRIDES[-1])
        # A few waits are always timed, however short the step.
        if waits > 50 and stride > (self._strides[0][0] if self._strides else 1):
            first = step + 2 + int(_NOTICE_S / max(step_s, 0.01))
            files.request(f"time-every-{stride}-from-{first}")
