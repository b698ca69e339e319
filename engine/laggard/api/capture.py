"""Profiles a running job."""

import os
import time
from pathlib import Path

from laggard.errors import InputError
from laggard.operations.recording import capture as captures
from laggard.operations.recording.capture import DEFAULT_STEPS, Capture, Pending

_POLL_S = 0.2


def capture(
    folder: str | os.PathLike[str], *, steps: int = DEFAULT_STEPS, timeout_s: float = 1800.0
) -> Capture:
    """Has every rank of the job that records in `folder` profile the same next steps.

    It returns once the profiles, with Python stacks, are in the folder. A job that is still
    starting is waited for.
    """
    path, deadline = Path(folder).absolute(), time.monotonic() + timeout_s
    if not path.is_dir():
        raise InputError(folder, "not a folder" if path.exists() else "no such folder")
    state: Pending | Capture = _ask_once_stepping(path, steps, deadline)
    try:
        while isinstance(state, Pending):
            if time.monotonic() > deadline:
                raise InputError(
                    folder,
                    f"the ranks have not profiled within {timeout_s:,.0f} s; if steps are "
                    "long, give a longer --timeout",
                )
            time.sleep(_POLL_S)
            state = captures.check(path, state)
        return state
    finally:
        if isinstance(state, Pending):
            captures.withdraw(path, state.request)


def _ask_once_stepping(folder: Path, steps: int, deadline: float) -> Pending:
    while True:
        try:
            return captures.ask(folder, steps)
        except captures.NotSteppingYetError:
            if time.monotonic() > deadline:
                raise
            time.sleep(_POLL_S)
