"""Follows a running job's step tables and traces."""

import hashlib
import logging
import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import msgspec

from laggard.analysis.diagnosis.results import Diagnosis
from laggard.api.ingest import placements
from laggard.api.targets import Location, resolve
from laggard.errors import InputError, UsageError
from laggard.lake import Lake
from laggard.operations.watch.alerts import DEFAULT_SLOWDOWN, Poll
from laggard.operations.watch.traces import SETTLE_S
from laggard.operations.watch.watcher import Memory, Settings, Watcher
from laggard.operations.watch.webhook import Webhook
from laggard.readers.base import ReadOptions
from laggard.report.exports.files import atomic_output

_MAGIC = b"laggard watch state\n"
_log = logging.getLogger("laggard")


def watch(
    folder: Location,
    *,
    once: bool = False,
    interval_s: float = 5.0,
    slowdown: float = DEFAULT_SLOWDOWN,
    hang_after_s: float | None = None,
    webhook: str | None = None,
    stop_on: Collection[str] = (),
    state: Location | None = None,
    job: str | None = None,
    lake: Lake | Location | None = None,
    hosts: Location | None = None,
    options: ReadOptions | None = None,
    scheduler: str | None = None,
) -> Iterator[Poll]:
    """Looks at `folder` every `interval_s`, or `once`, and yields what each look found.

    A look is saved to `state`, and its alerts posted to `webhook`, when the next is asked for.
    It ends once the job is in a state of `stop_on`. New traces are diagnosed in `lake`.
    """
    path = Path(folder).resolve()
    if not 0.01 <= slowdown <= 1:
        raise UsageError("the slowdown is a fraction from 0.01 to 1, such as 0.1")
    if not path.is_dir():
        raise InputError(folder, "not a folder" if path.exists() else "no such folder")
    name = job or os.fsencode(path.name).decode(errors="replace")

    def diagnose_new(paths: list[Path]) -> Diagnosis:
        from laggard.api.diagnose import diagnose

        new = f"{name[:40]}-{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{_digest(paths[0])[:4]}"
        return diagnose(
            resolve(paths, lake=lake, job=new, hosts=hosts, options=options, scheduler=scheduler)
        )

    placed = {rank: place.host for rank, place in placements(hosts).items()}
    settings = Settings(path, name, slowdown, hang_after_s, options or ReadOptions(), placed)
    hook = Webhook(webhook) if webhook else None
    state_file = Path(state) if state else _default_state(path)
    with _alone(state_file):
        watcher = Watcher(settings, _load(state_file), diagnose_new, hook)
        yield from _polls(watcher, state_file, None if once else interval_s, stop_on)


def _polls(
    watcher: Watcher, state_file: Path, interval_s: float | None, stop_on: Collection[str]
) -> Iterator[Poll]:
    while True:
        poll = watcher.poll(time.time())
        if interval_s is None and any(seen.new_trace for seen in watcher.memory.files.values()):
            time.sleep(SETTLE_S)
            later = watcher.poll(time.time())
            poll = Poll(poll.alerts + later.alerts, later.states)
        yield poll
        _save(watcher.memory, state_file)
        if watcher.deliver():
            _save(watcher.memory, state_file)
        if interval_s is None or any(state in stop_on for state in poll.states.values()):
            return
        time.sleep(interval_s)


def _digest(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def _default_state(folder: Path) -> Path:
    home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(home) / "laggard" / f"watch-{_digest(folder)}"


@contextmanager
def _alone(state_file: Path) -> Iterator[None]:
    state_file.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(state_file.with_name(f".{state_file.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        cause = "another watcher is using this state; give --state to run both"
        raise InputError(state_file, cause) from None
    try:
        yield
    finally:
        lock.release()


def _load(state_file: Path) -> Memory:
    content = state_file.read_bytes() if state_file.exists() else b""
    if not _MAGIC.startswith(content[: len(_MAGIC)]):
        raise InputError(state_file, "is not a watcher's state, and will not be overwritten")
    try:
        return msgspec.msgpack.decode(content[len(_MAGIC) :], type=Memory) if content else Memory()
    except (msgspec.DecodeError, UnicodeDecodeError):
        _log.warning("%s is damaged or from another version; starting afresh", state_file)
        return Memory()


def _save(memory: Memory, state_file: Path) -> None:
    try:
        with atomic_output(state_file) as stream:
            stream.write(_MAGIC + msgspec.msgpack.encode(memory))
    except OSError as error:
        # A full disk is just when alerts are needed.
        _log.warning("%s: %s; a restart may repeat alerts", state_file, error.strerror)
