"""A stand-in for the part of CuPy that the launch code uses, for machines with no GPU.

It is strict where a real device is. Host and device arrays do not mix, and asynchronous copies
need pinned memory and happen as late as they may, so a missing synchronisation gives garbage.
"""

import contextlib
import itertools
import sys
import types

import numpy as np

# ("upload" | "launch" | "download" | "synchronize", stream number), in the order asked.
history = []
# The number of values in each blocking copy.
copied_up, copied_down = [], []
_streams, _current, _numbers = {}, [], itertools.count()


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr, self.uploads, self.downloads = next(_numbers), [], []
        _streams[self.ptr] = self

    def __enter__(self):
        _current.append(self)

    def __exit__(self, *error):
        _current.pop()

    def finish_uploads(self):
        while self.uploads:
            np.copyto(*self.uploads.pop(0))

    def synchronize(self):
        history.append(("synchronize", self.ptr))
        self.finish_uploads()
        while self.downloads:
            np.copyto(*self.downloads.pop(0))


_current.append(Stream())


class Pinned(np.ndarray):
    pass


def _memory(value):
    """What a device operation sees of an argument."""
    if isinstance(value, list | tuple):
        return type(value)(map(_memory, value))
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was used on the device")
    _current[-1].finish_uploads()
    return value.memory if isinstance(value, DeviceArray) else value


def _on_device(function):
    def run(*arguments, **options):
        result = function(*_memory(arguments), **{k: _memory(v) for k, v in options.items()})
        if isinstance(result, tuple):
            return tuple(map(DeviceArray, result))
        return DeviceArray(result) if isinstance(result, np.ndarray | np.generic) else result

    return run


class DeviceArray:
    device = contextlib.nullcontext()

    def __init__(self, memory):
        self.memory = np.asarray(memory)
        for name in ("shape", "ndim", "size", "dtype", "nbytes", "itemsize"):
            setattr(self, name, getattr(self.memory, name))

    def __array__(self, *arguments, **options):
        raise TypeError("implicit conversion to a NumPy array is not allowed")

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __format__(self, style):
        return format(self.memory, style)

    def set(self, source, stream):
        assert isinstance(source, Pinned) and source.flags.c_contiguous
        assert (source.shape, source.dtype) == (self.shape, self.dtype)
        history.append(("upload", stream.ptr))
        stream.uploads.append((self.memory, source))

    def get(self, stream=None, out=None, blocking=True):
        if blocking:
            copied_down.append(self.size)
            return _memory(self).copy()
        assert isinstance(out, Pinned) and (out.shape, out.dtype) == (self.shape, self.dtype)
        history.append(("download", stream.ptr))
        stream.downloads.append((out, self.memory))
        return out


_METHODS = "all any argmax astype copy cumsum fill max min ravel reshape"
_OPERATORS = "add and bool eq ge getitem gt int len lt or sub"
for _name in [*_METHODS.split(), *(f"__{name}__" for name in _OPERATORS.split())]:
    setattr(DeviceArray, _name, _on_device(getattr(np.ndarray, _name)))


def _garbage(shape, dtype):
    return np.full(shape, 77, dtype)


def _as_device_array(values):
    array = DeviceArray(np.array(values))
    copied_up.append(array.size)
    return array


def _external_stream(pointer):
    assert _streams[pointer] is _current[-1]
    return pointer


def _as_cuda_array(array, sync=True):
    assert array.size and array.memory.flags.c_contiguous
    if sync:
        _current[-1].synchronize()
    if history[-1:] != [("launch", _current[-1].ptr)]:
        history.append(("launch", _current[-1].ptr))
    return _memory(array)


def _shared_array(self, shape, dtype):
    """The simulator's own looks and then sets, so two threads of a block can get two arrays."""
    caller = sys._getframe(1)
    place = (caller.f_code.co_filename, caller.f_lineno)
    return self._allocations.setdefault(place, _garbage(shape, dtype))


def install():
    """Take CuPy's name, and give Numba's simulator the two bridges to it that it lacks."""
    from numba import cuda
    from numba.cuda.simulator import kernelapi

    cupy, cupyx = types.ModuleType("cupy"), types.ModuleType("cupyx")
    functions = "arange argsort ascontiguousarray concatenate flatnonzero fmax full median"
    for name in [*functions.split(), "nonzero", "quantile", "repeat", "sort", "unique", "zeros"]:
        setattr(cupy, name, _on_device(getattr(np, name)))
    cupy.ndarray, cupy.empty = DeviceArray, _on_device(_garbage)
    cupy.asarray = _as_device_array
    cupy.asnumpy = lambda array: array.get() if isinstance(array, DeviceArray) else array
    windows = _on_device(np.lib.stride_tricks.sliding_window_view)
    cupy.lib = types.SimpleNamespace(
        stride_tricks=types.SimpleNamespace(sliding_window_view=windows)
    )
    cupy.cuda = types.SimpleNamespace(
        Stream=Stream,
        Device=lambda: types.SimpleNamespace(compute_capability="80"),
        get_current_stream=lambda: _current[-1],
        runtime=types.SimpleNamespace(memGetInfo=lambda: (2**30, 2**30)),
    )
    cupyx.empty_pinned = lambda shape, dtype: _garbage(shape, dtype).view(Pinned)
    sys.modules.update(cupy=cupy, cupyx=cupyx)
    cuda.external_stream, cuda.as_cuda_array = _external_stream, _as_cuda_array
    kernelapi.FakeCUDAShared.array = _shared_array
    return cupy
