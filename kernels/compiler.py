"""The decorator that compiles every CPU kernel."""

from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

import numba

from laggard.kernels.cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])


@overload
def kernel(function: Function, /) -> Function: ...
@overload
def kernel(
    *, inline: bool = False, fastmath: bool | set[str] = False, allocates: bool = True
) -> Callable[[Function], Function]: ...
def kernel(
    function: Function | None = None,
    /,
    *,
    inline: bool = False,
    fastmath: bool | set[str] = False,
    allocates: bool = True,
) -> Function | Callable[[Function], Function]:
    """Compile a function with Numba on first use, without the GIL, and cache it on disk.

    Division by zero follows NumPy and raises nothing. `allocates=False` promises that the function
    creates no array and returns none; it then counts no references, so slices and calls are free.
    """

    def decorate(function: Function) -> Function:
        if numba.config.DISABLE_JIT:
            return function
        compiled = numba.njit(
            nogil=True,
            error_model="numpy",
            forceinline=inline,
            fastmath=fastmath,
            no_cfunc_wrapper=True,
            _nrt=allocates,
        )(function)
        flags = sorted(fastmath) if isinstance(fastmath, set) else fastmath
        compiled._cache = KernelCache(function, repr((inline, flags, allocates)))
        _ignore_literals(compiled)
        return cast(Function, compiled)

    return decorate if function is None else decorate(function)


def _ignore_literals(compiled: Any) -> None:
    """Numba compiles a callee afresh for each constant it is passed, even a counter's first 0."""
    resolve = compiled.get_call_template
    constants = (numba.types.IntegerLiteral, numba.types.BooleanLiteral)

    def resolve_plain(arguments: Any, keywords: Any) -> Any:
        plain = [kind.literal_type if isinstance(kind, constants) else kind for kind in arguments]
        return resolve(tuple(plain), keywords)

    compiled.get_call_template = resolve_plain
