"""Follows a running job's step tables and traces."""

import os
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from laggard.analysis.diagnosis.results import Diagnosis
from laggard.api.ingest import placements
from laggard.api.targets import Location, resolve
from laggard.api.watch_state import load_state, path_digest, save_state, sole_user, state_home
from laggard.errors import InputError
from laggard.lake import Lake, StoredJob
from laggard.operations.recording.capture import Capture
from laggard.operations.watch.alerts import DEFAULT_SLOWDOWN, Poll, check_slowdown
from laggard.operations.watch.captures import CaptureBudget
from laggard.operations.watch.traces import SETTLE_S
from laggard.operations.watch.watcher import Memory, Settings, Watcher
from laggard.operations.watch.webhook import Webhook
from laggard.readers.base import ReadOptions
from laggard.recorder.settings import CONTROL_FOLDER

_CAPTURE_POLL_S = 1.0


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
    capture: bool = False,
    captures_per_day: int = CaptureBudget.per_day,
    capture_bytes: int = CaptureBudget.disk_bytes,
) -> Iterator[Poll]:
    """Looks at `folder` every `interval_s`, or `once`, and yields what each look found.

    A look is saved to `state`, and its alerts posted to `webhook`, when the next is asked for.
    It ends once the job is in a state of `stop_on`. New traces are diagnosed in `lake`.

    With `capture`, an alert has the job profiled, and the next alert says what that showed. There
    are at most `captures_per_day`, and the folder's captures take at most `capture_bytes`.
    """
    path = Path(folder).resolve()
    check_slowdown(slowdown)
    if not path.is_dir():
        raise InputError(folder, "not a folder" if path.exists() else "no such folder")
    name = job or os.fsencode(path.name).decode(errors="replace")

    def ingest_folder() -> StoredJob:
        return resolve(path, lake=lake, job=job, hosts=hosts, options=options, scheduler=scheduler)

    def diagnose_new(paths: list[Path]) -> Diagnosis:
        from laggard.api.diagnose import diagnose
        from laggard.api.lake import remove_job

        now = time.strftime("%Y%m%dT%H%M%S", time.gmtime())
        new = f"{name[:40]}-{now}-{path_digest(paths[0])[:4]}"
        found = diagnose(
            resolve(paths, lake=lake, job=new, hosts=hosts, options=options, scheduler=scheduler)
        )
        # They are judged alone, but kept with the rest of their run so that it counts once.
        try:
            whole = ingest_folder()
        except InputError:
            return found
        remove_job(new, lake=lake)
        return replace(found, job=whole.id)

    def explain(taken: Capture) -> tuple[Diagnosis, str]:
        from laggard.api.diagnose import diagnose
        from laggard.api.report import write_report

        whole = ingest_folder()
        # Out of sight, so that it is not taken for input.
        page = path / CONTROL_FOLDER / f"report-{Path(taken.folder).name}.html"
        return diagnose(whole), str(write_report(whole, page))

    budget = CaptureBudget(captures_per_day, capture_bytes) if capture else None
    placed = {rank: place.host for rank, place in placements(hosts).items()}
    settings = Settings(
        path, name, slowdown, hang_after_s, options or ReadOptions(), placed, capture=budget
    )
    hook = Webhook(webhook) if webhook else None
    state_file = Path(state) if state else state_home() / f"watch-{path_digest(path)}"
    with sole_user(state_file):
        watcher = Watcher(settings, load_state(state_file, Memory), diagnose_new, hook, explain)
        yield from _polls(watcher, state_file, None if once else interval_s, stop_on)


def _polls(
    watcher: Watcher, state_file: Path, interval_s: float | None, stop_on: Collection[str]
) -> Iterator[Poll]:
    while True:
        poll = watcher.poll(time.time())
        # A single look stays for the capture that it has asked for.
        while interval_s is None and watcher.memory.captures.pending:
            time.sleep(_CAPTURE_POLL_S)
            later = watcher.poll(time.time())
            poll = Poll(poll.alerts + later.alerts, later.states)
        if interval_s is None and any(seen.new_trace for seen in watcher.memory.files.values()):
            time.sleep(SETTLE_S)
            later = watcher.poll(time.time())
            poll = Poll(poll.alerts + later.alerts, later.states)
        yield poll
        save_state(watcher.memory, state_file)
        if watcher.deliver():
            save_state(watcher.memory, state_file)
        stop = any(state in stop_on for state in poll.states.values())
        if interval_s is None or (stop and not watcher.memory.captures.pending):
            return
        time.sleep(interval_s)
