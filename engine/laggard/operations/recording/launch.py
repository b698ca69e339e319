"""The environment under which a command's ranks record themselves."""

import logging
import math
import os
import tempfile
from pathlib import Path

from laggard.errors import InputError, UsageError
from laggard.operations.recording.bundle import write_bundle
from laggard.recorder import settings

_BUNDLE_NAME = "recorder.zip"
_log = logging.getLogger("laggard")


def recording_environment(
    folder: Path, drill: str | None, hang_after_s: float | None
) -> dict[str, str]:
    """This process's environment, with what makes a job record itself in `folder`."""
    _check(folder, drill, hang_after_s)
    environment = dict(os.environ)
    if settings.is_set(settings.DISABLE) or (bundle := _place_bundle(folder)) is None:
        return environment
    # A job that this one starts is a job of its own.
    for name in (settings.DRILL, settings.RANK_PID, settings.JOINED_PID):
        environment.pop(name, None)
    paths = [str(bundle), *filter(None, [environment.get("PYTHONPATH")])]
    environment |= {"PYTHONPATH": os.pathsep.join(paths), settings.OUT: str(folder)}
    if drill:
        environment[settings.DRILL] = drill
    if hang_after_s:
        environment[settings.HANG_AFTER] = repr(hang_after_s)
    return environment


def _check(folder: Path, drill: str | None, hang_after_s: float | None) -> None:
    if drill is not None:
        try:
            settings.Drill.parse(drill)
        except ValueError as error:
            raise UsageError(str(error)) from None
    if hang_after_s is not None and not 0 < hang_after_s < math.inf:
        raise UsageError("the time after which a job counts as hung must be above zero")
    if folder.exists() and not folder.is_dir():
        raise InputError(folder, "not a folder")


def _place_bundle(folder: Path) -> Path | None:
    """In the job's folder, where every node sees it. A full disk must not stop the job."""
    bundle = folder / settings.CONTROL_FOLDER / _BUNDLE_NAME
    # PYTHONPATH has no way to quote its separator.
    problem = f"its name holds '{os.pathsep}'"
    try:
        if os.pathsep not in str(bundle):
            write_bundle(bundle)
            return bundle
    except OSError as error:
        problem = error.strerror or str(error)
    try:
        bundle = Path(tempfile.mkdtemp(prefix="laggard-")) / _BUNDLE_NAME
        write_bundle(bundle)
    except OSError:
        _log.warning("%s: %s; the job runs unrecorded", folder, problem)
        return None
    _log.warning("%s: %s; only ranks on this machine can load the recorder", folder, problem)
    return bundle
