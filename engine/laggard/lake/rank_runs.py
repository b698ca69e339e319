"""Shortens a manifest's long lists of missing ranks, as a few traces of a huge job leave them.

The job's facts, its recordings and its stored diagnosis each hold that list, so it is found in the
encoded text. It is stored as runs of evenly spaced ranks: "FIRST:COUNT:STRIDE ...".
"""

import re
from functools import lru_cache

import msgspec

from laggard import limits

_KEY = b'"missing_ranks":'
_LONG_LIST = re.compile(re.escape(_KEY) + rb"(\[[\d,]{4096,}\])")
_RUNS = re.compile(re.escape(_KEY) + rb'"((?:\d{1,9}:\d{1,9}:[1-9]\d{0,8} ?)+)"')


def pack(manifest: bytes) -> bytes:
    return _LONG_LIST.sub(lambda found: _KEY + _as_runs(found[1]), manifest)


def unpack(manifest: bytes) -> bytes:
    return _RUNS.sub(lambda found: _KEY + _as_list(found[1]), manifest)


@lru_cache(maxsize=2)
def _as_runs(listed: bytes) -> bytes:
    import numpy as np

    ranks = np.array(msgspec.json.decode(listed))
    gaps = np.diff(ranks)
    stride = gaps.min()
    firsts = np.flatnonzero(np.append(True, gaps != stride))
    if stride < 1 or 4 * len(firsts) > len(ranks):
        return listed
    counts = np.diff(firsts, append=len(ranks))
    runs = (f"{first}:{count}:{stride}" for first, count in zip(ranks[firsts], counts, strict=True))
    return f'"{" ".join(runs)}"'.encode()


@lru_cache(maxsize=2)
def _as_list(runs: bytes) -> bytes:
    ranks: list[int] = []
    for run in runs.split():
        first, count, stride = map(int, run.split(b":"))
        if len(ranks) + count > limits.MAX_RANK + 1:
            raise msgspec.DecodeError("too many missing ranks")
        ranks += range(first, first + count * stride, stride)
    return msgspec.json.encode(ranks)
