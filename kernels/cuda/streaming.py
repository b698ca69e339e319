"""Moves host arrays through the GPU in chunks, so that they may be larger than its memory."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import cupy
import cupyx
import numpy as np

Label = TypeVar("Label")

_LARGEST_CHUNK = 64 * 2**20


def chunk_bytes() -> int:
    """Three chunks are in flight, each with its results, workspace and temporary arrays."""
    free, _ = cupy.cuda.runtime.memGetInfo()
    return max(2**20, min(_LARGEST_CHUNK, int(free) // 32))


class _PendingChunk(NamedTuple):
    """Arrays that must stay alive until their stream has been synchronised."""

    label: Any
    stream: Any
    pinned: list[Any]
    device: Sequence[Any]


def stream_chunks(
    chunks: Iterable[tuple[Label, Sequence[Any]]],
    compute: Callable[..., Sequence[Any]],
    collect: Callable[..., object],
) -> None:
    """Call `collect(label, *results)` in order, with the results of `compute(label, *arrays)`.

    `compute` gets and returns device arrays, and runs with its chunk's stream current. While one
    chunk computes, the next is on its way up and the last on its way down.
    """
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
    uploading: deque[_PendingChunk] = deque()
    downloading: deque[tuple[_PendingChunk, _PendingChunk]] = deque()

    def advance(in_flight: int) -> None:
        while len(uploading) > in_flight:
            downloading.append((uploading[0], _compute(uploading[0], compute)))
            uploading.popleft()
        while len(downloading) > in_flight:
            _, done = downloading[0]
            done.stream.synchronize()
            collect(done.label, *done.pinned)
            downloading.popleft()

    try:
        for index, (label, arrays) in enumerate(chunks):
            uploading.append(_upload(label, arrays, streams[index % len(streams)]))
            advance(1)
        advance(0)
    finally:
        for stream in streams:
            stream.synchronize()


def _upload(label: Any, arrays: Sequence[Any], stream: Any) -> _PendingChunk:
    pinned = [cupyx.empty_pinned(array.shape, array.dtype) for array in arrays]
    with stream:
        device = [cupy.empty(array.shape, array.dtype) for array in arrays]
        for array, staged, target in zip(arrays, pinned, device, strict=True):
            staged[...] = array
            target.set(staged, stream=stream)
    return _PendingChunk(label, stream, pinned, device)


def _compute(upload: _PendingChunk, compute: Callable[..., Sequence[Any]]) -> _PendingChunk:
    with upload.stream:
        device = compute(upload.label, *upload.device)
        pinned = [_download(array, upload.stream) for array in device]
    return _PendingChunk(upload.label, upload.stream, pinned, device)


def _download(array: Any, stream: Any) -> Any:
    if not array.size:
        return np.empty(array.shape, array.dtype)
    pinned = cupyx.empty_pinned(array.shape, array.dtype)
    array.get(stream=stream, out=pinned, blocking=False)
    return pinned
