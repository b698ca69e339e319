"""Runs code when a module is imported, and wraps its functions."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

Function = Callable[..., Any]
Action = Callable[[Any], None]

# By module: why a hook on it could not be installed.
failures: dict[str, str] = {}
_pending: dict[str, list[Action]] = {}


def when_imported(name: str, action: Action) -> None:
    """Calls `action(module)` now, or as soon as the job imports the module."""
    if (module := sys.modules.get(name)) is not None:
        _run(name, action, module)
        return
    _pending.setdefault(name, []).append(action)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def wrap(owner: Any, name: str, make: Callable[[Function], Function]) -> None:
    """Replaces `owner.name` with `make(original)`."""
    original = getattr(owner, name)
    wrapper = make(original)
    # A compiled method may lack some of the attributes that are copied.
    with contextlib.suppress(AttributeError, TypeError):
        functools.update_wrapper(wrapper, original)
    setattr(owner, name, wrapper)


def _run(name: str, action: Action, module: ModuleType) -> None:
    try:
        action(module)
    except Exception as error:
        failures[name] = repr(error)


class _Finder:
    """Lets the other finders locate a module, and adds a step to its loading."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _pending:
            return None
        # Only later finders are asked, as an earlier one may be another copy of this one.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, name)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, name: str) -> None:
        self._loader, self._name = loader, name

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for action in _pending.pop(self._name, []):
            _run(self._name, action, module)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)


_FINDER = _Finder()
