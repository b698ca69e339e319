"""Records a process of an unchanged job, from the moment it shows itself to be a rank.

Launchers and loader workers import PyTorch too, but are not recorded.
"""

import atexit
import logging
import multiprocessing.util
import os
import sys
from pathlib import Path
from typing import Any

from . import hooks, identity, settings
from .hooks import boundaries, collectives
from .patching import Function, when_imported, wrap
from .session import ROTATE_BYTES, Active, Session
from .stacks import told_to_stop

_DEVICE_DRAIN_S = 2.0
# Small jobs write often. A large one would load the file server if it did.
_LEAST_FLUSH_S, _MOST_FLUSH_S, _RANKS_PER_FLUSH_S = 0.2, 2.0, 64
_log = logging.getLogger("laggard")


class _Process:
    default_folder: Path | None = None
    # Whether this process has started a recording, or has left that to a `Recorder`.
    decided = handed_over = False
    has_optimizer = False
    # What `sys.exit` was last called with, and after which step.
    exit_call: tuple[object, int | None] | None = None


def install(bundle: str) -> None:
    if settings.is_set(settings.DISABLE):
        return
    # Some launchers pass on PYTHONPATH but no other variable.
    if Path(bundle).parent.name == settings.CONTROL_FOLDER:
        _Process.default_folder = Path(bundle).parent.parent
    hooks.install()
    boundaries.install()
    when_imported("torch.distributed.distributed_c10d", _hook_joining)
    when_imported("torch.optim.optimizer", lambda m: wrap(m.Optimizer, "__init__", _preparing))
    when_imported("torch.autograd", lambda m: wrap(m, "_engine_run_backward", _training))
    when_imported("torch.multiprocessing.spawn", _hook_spawning)
    wrap(sys, "exit", _exiting)
    os.register_at_fork(after_in_child=_undecide)


def hand_over() -> list[Path]:
    """Stops for good, since the job has a `Recorder`. Returns the folder that it should fill."""
    _Process.handed_over = True
    if session := Active.session:
        session.close(_DEVICE_DRAIN_S)
    while collectives.libraries:
        collectives.libraries.pop()._destroy()
    return _folders()


def _folders() -> list[Path]:
    folder = os.environ.get(settings.OUT) or _Process.default_folder
    return [Path(folder).absolute()] if folder and not settings.is_set(settings.DISABLE) else []


def _start() -> None:
    _Process.decided = True
    if _Process.handed_over or not (folders := _folders()):
        return
    try:
        rank, world_size = identity.rank_and_world_size()
        if earlier := Active.session:
            if (earlier.who.rank, earlier.who.world_size) == (rank, world_size):
                return
            earlier.close(_DEVICE_DRAIN_S)
        flush_s = min(max((world_size or 1) / _RANKS_PER_FLUSH_S, _LEAST_FLUSH_S), _MOST_FLUSH_S)
        who = identity.Identity(rank, world_size, identity.host_name())
        session = Session(folders, who, flush_s, ROTATE_BYTES)
        session.tracker(boundaries.Boundaries).has_optimizer = _Process.has_optimizer
        hooks.report_to(session, None)
        # The first step compiles and allocates, and ranks come to it at different times.
        session.blind_now = settings.WARMING_UP
        os.environ[settings.RANK_PID] = str(os.getpid())
        atexit.register(_close)
        # A forked child of multiprocessing leaves without running `atexit`.
        if multiprocessing.parent_process():
            multiprocessing.util.Finalize(None, _close, exitpriority=0)
    except Exception as error:
        _log.warning("this rank is not recorded: %r", error)


def _close() -> None:
    if (session := Active.session) is None:
        return
    # Python keeps an uncaught exception in `last_value`. While multiprocessing cleans up after
    # one, it is still being handled.
    error = getattr(sys, "last_value", None) or sys.exc_info()[1]
    code, step = _Process.exit_call or (None, None)
    if error is not None and not (isinstance(error, SystemExit) and not error.code):
        session.note_error(error)
    elif code and step == session.last_step:
        session.note_error(SystemExit(code))
    session.close(_DEVICE_DRAIN_S)


def _undecide() -> None:
    _Process.decided = _Process.has_optimizer = False


def _hook_joining(c10d: Any) -> None:
    def make(original: Function) -> Function:
        def update_default_group(group: Any) -> None:
            original(group)
            # A rank's child may join a group too, as that of an asynchronous checkpoint does.
            if _is_helper_of(settings.JOINED_PID):
                return
            if group is None:
                os.environ.pop(settings.JOINED_PID, None)
            else:
                os.environ[settings.JOINED_PID] = str(os.getpid())
                _start()

        return update_default_group

    wrap(c10d, "_update_default_pg", make)


def _preparing(original: Function) -> Function:
    def __init__(*args: Any, **kwargs: Any) -> None:
        _Process.has_optimizer = True
        original(*args, **kwargs)

    return __init__


def _training(original: Function) -> Function:
    """A job without a process group is recorded from its first backward pass."""

    def laggard_backward(*args: Any, **kwargs: Any) -> Any:
        if not _Process.decided and kwargs.get("accumulate_grad"):
            _Process.decided = True
            if not _is_helper_of(settings.RANK_PID):
                _start()
        return original(*args, **kwargs)

    return laggard_backward


def _is_helper_of(variable: str) -> bool:
    """A child that a rank starts has its variables, and would write that rank's files.

    A job that a rank submitted to a scheduler has them too, but that rank is not running here.
    """
    try:
        pid = int(os.environ.get(variable, ""))
        os.kill(pid, 0)
    except (ValueError, OverflowError, OSError):
        return False
    return pid != os.getpid()


def _hook_spawning(module: Any) -> None:
    wrap(module, "start_processes", _spawning)
    vars(sys.modules["torch.multiprocessing"])["start_processes"] = module.start_processes
    wrap(module, "_wrap", _spawned)


def _spawning(original: Function) -> Function:
    """A launcher that tried a backward pass was taken for rank 0, and must leave it its files."""

    def start_processes(*args: Any, **kwargs: Any) -> Any:
        if (session := Active.session) and settings.JOINED_PID not in os.environ:
            session.close(_DEVICE_DRAIN_S)
            _Process.decided = False
        return original(*args, **kwargs)

    return start_processes


def _spawned(original: Function) -> Function:
    """`torch.multiprocessing.spawn` catches a rank's error before Python would keep it."""

    def _wrap(function: Function, *args: Any) -> Any:
        def laggard_rank(*own: Any) -> Any:
            try:
                return function(*own)
            except Exception as error:
                if session := Active.session:
                    session.note_error(error)
                raise

        return original(laggard_rank, *args)

    return _wrap


def _exiting(original: Function) -> Function:
    def exit(code: object = None, /) -> Any:
        if (session := Active.session) and session.on_training_thread():
            _Process.exit_call = code, session.last_step
            # A job that catches an error and exits has ended because of that error.
            if code and isinstance(error := sys.exc_info()[1], Exception):
                session.note_error(error)
            elif code and told_to_stop():
                session.note_error(SystemExit(code))
        return original(code)

    return exit
