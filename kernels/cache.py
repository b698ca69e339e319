"""A disk cache for compiled kernels, in place of Numba's own.

Numba's keeps an index that racing processes can cross-wire, fails on a damaged file, misses edits
to a callee in another module, and loads the whole compiler (and SciPy) before its first hit. Here
each signature is one self-checking file, replaced atomically.
"""

import contextlib
import functools
import hashlib
import importlib.util
import io
import logging
import os
import pickle
import re
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys

from laggard.kernels import processors

_IMPORT = re.compile(r"^(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)
# These run no compiled code, so an edit to them leaves every kernel valid.
_PLUMBING = {"laggard", "laggard.kernels", "laggard.kernels.compiler", "laggard.kernels.threads"}
CHECKSUM_BYTES = hashlib.sha256().digest_size


@functools.cache
def _announce_compiling() -> None:
    logging.getLogger("laggard").info("compiling kernels; later runs will reuse them")


class KernelCache(NullCache):  # type: ignore[misc]
    """The cache of one function, behind the interface that Numba's dispatcher calls."""

    def __init__(self, function: Callable[..., Any], options: str) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}"
        self._options = options
        self._source = Path(function.__code__.co_filename)
        # No name and file identify a closure, a lambda or a function from a notebook.
        self._cacheable = "<" not in function.__qualname__ and self._source.is_file()
        self._stamp = source_stamp(function.__module__) if self._cacheable else b""

    def attach(self, dispatcher: Any) -> Any:
        dispatcher._cache = self
        return dispatcher

    def holds(self, sig: Any) -> bool:
        return self._find(sig) is not None

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        payload = self._find(sig)
        if payload is None:
            _announce_compiling()
            return None
        if b"NRT_" in payload:  # Numba compiles its memory manager anew in each process.
            rtsys.initialize(target_context)
        if b"_numba_hashsecret" in payload:
            target_context.refresh()  # Only the full compiler defines the symbols of str hashing.
        return CompileResult._rebuild(target_context, *_Unpickler(io.BytesIO(payload)).load())

    def save_overload(self, sig: Any, cres: Any) -> None:
        if not self._cacheable or cres.library.has_dynamic_globals:
            return
        payload = serialize.dumps(cres._reduce())
        if folder := writable_cache_folder(self._source.parent):
            path = folder / self._file_name(sig, processors.compiled_for())
            with contextlib.suppress(OSError):  # A full disk costs only time.
                _replace(path, self._checksum(payload) + payload)

    def _find(self, sig: Any) -> bytes | None:
        names = [self._file_name(sig, processor) for processor in processors.runnable()]
        folders = _folders(self._source.parent) if self._cacheable else ()
        for path in (folder / name for folder in folders for name in names):
            with contextlib.suppress(OSError):
                content = path.read_bytes()
                payload = content[CHECKSUM_BYTES:]
                if content[:CHECKSUM_BYTES] == self._checksum(payload):
                    return payload
        return None

    def _checksum(self, payload: bytes) -> bytes:
        """Covers the sources too, so that stale and damaged files fail the same test."""
        return hashlib.sha256(self._stamp + payload).digest()

    def _file_name(self, sig: Any, processor: processors.Processor) -> str:
        versions = (sys.version, numba.__version__, np.__version__)
        settings = (self._options, numba.config.BOUNDSCHECK, int(numba.config.OPT))
        variant = repr((str(sig), tuple(processor), versions, settings))
        return f"{self._name}-{hashlib.sha256(variant.encode()).hexdigest()[:20]}.kernel"


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name != "_rebuild_env":
            return found
        # Numba would import the module behind each NumPy function used, and SciPy with them, for
        # the sake of globals that compiled code never reads.
        return lambda home, *rest: found(home if home in sys.modules else "numba", *rest)


def write_note(source_folder: Path, name: str, content: bytes) -> None:
    """Keep something that is as cheap to lose as a compiled kernel, in the same folders."""
    if folder := writable_cache_folder(source_folder):
        with contextlib.suppress(OSError):
            _replace(folder / name, hashlib.sha256(content).digest() + content)


def read_note(source_folder: Path, name: str) -> bytes | None:
    """The newest sound one, as an image may hold an older that cannot be replaced."""
    found = []
    for folder in _folders(source_folder):
        with contextlib.suppress(OSError):
            content = (folder / name).read_bytes()
            if content[:CHECKSUM_BYTES] == hashlib.sha256(content[CHECKSUM_BYTES:]).digest():
                found.append(((folder / name).stat().st_mtime, content[CHECKSUM_BYTES:]))
    return max(found)[1] if found else None


def writable_cache_folder(source_folder: Path) -> Path | None:
    for folder in _folders(source_folder):
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folder
    return None


def _folders(source_folder: Path) -> Iterator[Path]:
    """Where code compiled from `source_folder` is looked for; the first writable one gets it."""
    installation = hashlib.sha256(os.fsencode(source_folder.resolve())).hexdigest()[:16]
    if numba.config.CACHE_DIR:
        yield Path(numba.config.CACHE_DIR, f"laggard-{installation}")
        return
    yield source_folder / "__pycache__"
    with contextlib.suppress(RuntimeError):  # A container's user may have no home.
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        yield Path(home, "laggard", installation)
    if private := _private_temporary_folder():
        yield private / installation


def _private_temporary_folder() -> Path | None:
    """Cached code is executed, so a shared temporary folder serves only if it is ours alone."""
    if not hasattr(os, "getuid"):
        return None
    try:
        folder = Path(tempfile.gettempdir(), f"laggard-kernels-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return None
    return folder if status.st_uid == os.getuid() and not status.st_mode & 0o077 else None


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def source_stamp(module: str) -> bytes:
    """A digest of a module and of all it imports from its own package, directly or not."""
    digests: dict[str, bytes] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        path = getattr(sys.modules.get(name), "__file__", None)
        if path and name not in digests and name not in _PLUMBING:
            digests[name], imports = _scan(name, path)
            waiting.extend(imports)
    return b"".join(digest for _, digest in sorted(digests.items()))


@functools.cache
def _scan(module: str, path: str) -> tuple[bytes, list[str]]:
    """A module's digest, and the names in its top-level imports that may be sibling modules."""
    source = Path(path).read_bytes()
    names = []
    for parent, listed in _IMPORT.findall(source.decode(errors="replace")):
        parent = importlib.util.resolve_name(parent, sys.modules[module].__package__)
        names.append(parent)
        names += [f"{parent}.{word}".lstrip(".") for word in re.findall(r"[\w.]+", listed)]
    package = module.partition(".")[0]
    return hashlib.sha256(source).digest(), [n for n in names if n.partition(".")[0] == package]
