"""Records an unchanged training job."""

import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from laggard.errors import InputError, UsageError
from laggard.operations.recording.bundle import write_bundle
from laggard.operations.recording.launch import recording_environment


def job_environment(
    out: str | os.PathLike[str], *, drill: str | None = None, hang_after_s: float | None = None
) -> dict[str, str]:
    """The environment in which to start a training job so that it records itself in `out`.

    `drill` is written as for `laggard run`: "rank=2,delay=50ms,from=100,steps=50".
    """
    return recording_environment(Path(out).absolute(), drill, hang_after_s)


def become(command: Sequence[str], environment: dict[str, str]) -> NoReturn:
    """Replaces this process with `command`, so that signals and the exit status are its own."""
    if not command or not command[0]:
        raise UsageError("give the training command after --")
    # Python ignores these, and a new program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], list(command), environment)


def bundle(path: str | os.PathLike[str]) -> None:
    """Writes the recorder as one zip file, for a container or pod that lacks Laggard."""
    if Path(path).is_dir():
        raise InputError(path, "is a folder; name the file to write, such as recorder.zip")
    write_bundle(Path(path))
