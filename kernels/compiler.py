"""The decorator that compiles every CPU kernel, and decides when compiling is worth the wait."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast, overload

import numba
import numpy as np
from numba.extending import typeof_impl

from laggard.kernels.cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])

# A kernel takes 0.2 to 3 seconds to compile. It is compiled once running without that has cost a
# process this much CPU time, which is therefore the most that any later run can lose.
_PATIENCE_S = 0.05
# Python needs about that long for this many array elements, and NumPy for this many.
_MOST_INTERPRETED = 2**16
_MOST_SUBSTITUTED = 2**21

_always = ContextVar("always_compiling", default=False)


@overload
def kernel(function: Function, /) -> Function: ...
@overload
def kernel(
    *,
    inline: bool = False,
    fastmath: bool | set[str] = False,
    allocates: bool = True,
    interpret: bool = False,
    substitute: Callable[..., Any] | None = None,
) -> Callable[[Function], Function]: ...
def kernel(
    function: Function | None = None,
    /,
    *,
    inline: bool = False,
    fastmath: bool | set[str] = False,
    allocates: bool = True,
    interpret: bool = False,
    substitute: Callable[..., Any] | None = None,
) -> Function | Callable[[Function], Function]:
    """Compile a function with Numba on first use, without the GIL, and cache it on disk.

    Division by zero follows NumPy and raises nothing. `allocates=False` promises that the function
    creates no array and returns none; it then counts no references, so slices and calls are free.

    Small inputs need not wait for the compiler. `interpret=True` promises that the function gives
    the same answers as plain Python: it uses no vector operation and relies on no integer being
    widened or wrapping around. Otherwise `substitute` may do its work with NumPy, or decline by
    returning `NotImplemented`.
    """

    def decorate(function: Function) -> Function:
        if numba.config.DISABLE_JIT:
            return function
        options = {"forceinline": inline, "fastmath": fastmath, "_nrt": allocates}
        return cast(Function, Kernel(function, options, function if interpret else substitute))

    return decorate if function is None else decorate(function)


def pasted(function: Function) -> Function:
    """For a helper that kernels call in one or two places: its source is pasted in there.

    That compiles sooner than `inline=True`, where each level of calls optimises the code again.
    """
    return cast(Function, numba.njit(inline="always")(function))


@contextlib.contextmanager
def always_compiling() -> Iterator[None]:
    """Run compiled code however small the input, as a check or a timing of that code must."""
    token = _always.set(True)
    try:
        yield
    finally:
        _always.reset(token)


class Kernel:
    """A function that Python and other kernels can call."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: dict[str, Any],
        uncompiled: Callable[..., Any] | None,
    ) -> None:
        functools.update_wrapper(self, function)
        self._function, self._options, self._uncompiled = function, options, uncompiled
        self._most_elements = _MOST_INTERPRETED if uncompiled is function else _MOST_SUBSTITUTED
        self._uncompiled_s = 0.0
        flags = [sorted(value) if isinstance(value, set) else value for value in options.values()]
        self._cache = KernelCache(function, repr(flags))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        uncompiled = self._uncompiled
        if uncompiled is None or keywords or not self._can_put_off_compiling(arguments):
            self._uncompiled = None
            return self.compiled(*arguments, **keywords)
        began = time.thread_time()
        with np.errstate(all="ignore"):
            result = uncompiled(*arguments)
        if result is NotImplemented:
            return self.compiled(*arguments)
        self._uncompiled_s += time.thread_time() - began
        if self._uncompiled_s > _PATIENCE_S:
            self._uncompiled = None
            self.compiled.compile(_types_of(arguments))
        return result

    def __reduce__(self) -> str:
        return self._function.__qualname__

    def _can_put_off_compiling(self, arguments: tuple[Any, ...]) -> bool:
        if _always.get() or os.environ.get("LAGGARD_COMPILE") == "always":
            return False
        if _elements_in(arguments) > self._most_elements:
            return False
        return self._uncompiled_s > 0 or not self.is_cached(_types_of(arguments))

    def is_cached(self, signature: tuple[Any, ...]) -> bool:
        return self._cache.holds(signature)

    @functools.cached_property
    def compiled(self) -> Any:
        """Numba's dispatcher for calls from Python."""
        return self._cache.attach(self._dispatcher())

    @functools.cached_property
    def _callee(self) -> Any:
        """For calls from kernels, which hold a copy of its code and need no wrapper for Python."""
        return self._dispatcher(no_cpython_wrapper=True)

    def _dispatcher(self, **options: Any) -> Any:
        options |= self._options | {"nogil": True, "no_cfunc_wrapper": True}
        dispatcher = numba.njit(error_model="numpy", **options)(self._function)
        _ignore_literals(dispatcher)
        return dispatcher


@typeof_impl.register(Kernel)  # type: ignore[untyped-decorator]
def _type_of_kernel(callee: Kernel, _: Any) -> Any:
    return numba.typeof(callee.compiled if callee.compiled.signatures else callee._callee)


def _types_of(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(map(numba.typeof, arguments))


def _elements_in(arguments: tuple[Any, ...]) -> int:
    return sum(
        _elements_in(argument) if isinstance(argument, tuple) else getattr(argument, "size", 0)
        for argument in arguments
    )


def _ignore_literals(dispatcher: Any) -> None:
    """Numba compiles a callee afresh for each constant it is passed, even a counter's first 0."""
    resolve = dispatcher.get_call_template
    constants = (numba.types.IntegerLiteral, numba.types.BooleanLiteral)

    def resolve_plain(arguments: Any, keywords: Any) -> Any:
        plain = [kind.literal_type if isinstance(kind, constants) else kind for kind in arguments]
        return resolve(tuple(plain), keywords)

    dispatcher.get_call_template = resolve_plain
