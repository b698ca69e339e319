"""Runs functions in forks of a process that has imported everything but started no thread pool."""

import importlib
import os
import pickle
import pkgutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, Any, NoReturn

from laggard.kernels.compiler import Kernel

_DEADLINE_S = 600


@dataclass(frozen=True)
class Outcome:
    # Negative for a signal.
    status: int
    output: str
    value: Any

    def result(self) -> Any:
        assert self.status == 0, f"exit status {self.status}\n{self.output}"
        return self.value


@dataclass(frozen=True)
class Child:
    pid: int
    output: IO[bytes]
    value: IO[bytes]

    def finish(self) -> Outcome:
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        with self.output, self.value:
            self.output.seek(0)
            self.value.seek(0)
            value = pickle.load(self.value) if status == 0 else None
            return Outcome(status, self.output.read().decode(errors="replace"), value)


def warm_up(commands: Iterable[str]) -> None:
    """Imports only. A pool of threads started here would be dead in every fork."""
    for command in commands:
        importlib.import_module(f"laggard.api.{command}")
    for package in ("lake", "ingestion", "readers", "cli"):
        paths = importlib.import_module(f"laggard.{package}").__path__
        for module in pkgutil.walk_packages(paths, f"laggard.{package}."):
            importlib.import_module(module.name)


def load_kernels_of(function: Callable[..., Any], *arguments: Any) -> None:
    """Runs a function in a fork, then loads here the kernels it used, for later forks to share."""

    def kernels_used() -> list[tuple[str, str, Any]]:
        function(*arguments)
        modules = [name for name in sys.modules if name.startswith("laggard.kernels.")]
        return [
            (module, name, signature)
            for module in modules
            for name, value in vars(sys.modules[module]).items()
            if isinstance(value, Kernel)
            for signature in value.compiled.signatures
        ]

    for module, name, signature in in_child(kernels_used):
        getattr(importlib.import_module(module), name).compiled.compile(signature)


def start(function: Callable[..., Any], *arguments: Any) -> Child:
    output, value = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
    sys.stdout.flush()
    pid = os.fork()
    if pid == 0:
        _be_child(lambda: function(*arguments), output, value)
    return Child(pid, output, value)


def in_child(function: Callable[..., Any], *arguments: Any) -> Any:
    return start(function, *arguments).finish().result()


def _be_child(call: Callable[[], Any], output: IO[bytes], value: IO[bytes]) -> NoReturn:
    status = 1
    try:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
        signal.alarm(_DEADLINE_S)
        pickle.dump(call(), value)
        value.flush()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)
