"""What goes to standard error: warnings, and failures with their exit status."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import typer

from laggard.errors import LaggardError, UsageError
from laggard.report.text.terminal import safe_lines

FAILED = 1
WRONG_USAGE = 2
CONDITION_MET = 3
# What a shell reports for a program that SIGINT or SIGPIPE ended.
INTERRUPTED = 130
PIPE_CLOSED = 141

_URL_PASSWORD = re.compile(r"(?<=://)[^/\s]+@")


def tell(message: str) -> None:
    """Prints a line on standard error."""
    with suppress(OSError):
        print(safe_lines(_URL_PASSWORD.sub("***@", message)), file=sys.stderr, flush=True)


def tell_written(path: Path) -> None:
    if str(path) != "-":
        tell(f"wrote {path}")


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        tell(label + record.getMessage())


@contextmanager
def messages_on_stderr() -> Iterator[None]:
    """Shows the library's notices and warnings while a command runs."""
    logger, handler = logging.getLogger("laggard"), _Messages()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def explained_failures() -> Iterator[None]:
    """Turns expected failures into one message and an exit status. Bugs keep their traceback."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        _discard_output()
        raise typer.Exit(PIPE_CLOSED) from None
    except KeyboardInterrupt:
        tell("interrupted")
        raise typer.Exit(INTERRUPTED) from None
    except (LaggardError, OSError, MemoryError) as error:
        tell(f"error: {_describe(error)}")
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        raise typer.Exit(WRONG_USAGE if isinstance(error, UsageError) else FAILED) from None


def _describe(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "out of memory; give fewer files or steps, or allow the process more memory"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def _discard_output() -> None:
    """Python flushes standard output once more as it exits, and would complain again."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
