"""A rank's files: its step table, in pieces, and a note of where it stands."""

import contextlib
import csv
import io
import json
import os
import re
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from . import settings
from .clocks import COMPUTE, LOADING, PHASES, Step
from .identity import Identity

HEADER = (
    b"step,timestamp,step_time_us,compute_time_us,dataload_time_us,wait_time_us,gc_time_us,"
    b"checkpoint_time_us,tokens,rank,world_size,host,gpu,stage,microbatches,"
    b"evaluation_time_us,drill_time_us,group_waits_us,unmeasured\n"
)
_ROW = "%d,%d.%06d,%d,%s,%d,%s,%d,%d,%s,%s,%s,%s,%s,%s\n"


class RankFiles:
    """Every process starts a piece of its own, so it never continues a line cut off by a kill."""

    def __init__(self, folder: Path, who: Identity, rotate_bytes: int) -> None:
        self.folder = folder
        self._who, self._rotate_bytes = who, rotate_bytes
        self._piece: Path | None = None
        self._name = f"rank-{who.rank:05d}"
        # Hidden, so that other readers find nothing but step tables beside them.
        self._status = folder / f".{self._name}.status"
        self.fault_log = folder / f".{self._name}.faults"
        self.dump = folder / settings.DUMPS_FOLDER / f"{self._name}.pickle"

    def set_aside_earlier_process(self) -> None:
        """Keeps what the rank's previous process said, which tells why the job restarted."""
        stem = self.folder / settings.EARLIER_FOLDER / f".{self._name}-{_stamp()}"
        for path in (self._status, self.fault_log, self.dump):
            if path.exists():
                stem.parent.mkdir(parents=True, exist_ok=True)
                path.replace(stem.with_suffix(path.suffix))

    def append(self, steps: list[Step]) -> None:
        """Writes all of the steps, or none of them and raises OSError."""
        who = self._who
        host = "".join(filter(str.isprintable, who.host))
        cells = io.StringIO()
        csv.writer(cells, lineterminator="").writerow(
            (who.rank, who.world_size, host, who.gpu, who.stage, who.microbatches)
        )
        rows = "".join([_line(step, cells.getvalue()) for step in steps]).encode()
        if self._piece is None:
            self._piece = self.folder / f"{self._name}-{_stamp()}.csv"
        # Opening each time survives a moved file, and closing makes NFS show the rows to others.
        with open_in_folder(self._piece, "ab") as file:
            size = file.seek(0, os.SEEK_END)
            try:
                _write_all(file, rows if size else HEADER + rows)
            except OSError:
                self._take_back(self._piece, size)
                raise
        if size + len(rows) >= self._rotate_bytes:
            self._piece = None

    def write_status(self, status: dict[str, Any]) -> None:
        write_whole(self._status, json.dumps(status).encode())

    def requests(self) -> list[str]:
        """Requests are empty files, whose names say what is asked."""
        try:
            return sorted(path.name for path in (self.folder / settings.REQUESTS_FOLDER).iterdir())
        except OSError:
            return []

    def request(self, name: str) -> None:
        open_in_folder(self.folder / settings.REQUESTS_FOLDER / name, "ab").close()

    def _take_back(self, piece: Path, size: int) -> None:
        self._piece = None
        with contextlib.suppress(OSError):
            if size:
                os.truncate(piece, size)
                self._piece = piece
            else:
                piece.unlink()


def open_in_folder(path: Path, mode: str) -> Any:
    try:
        return path.open(mode, buffering=0)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open(mode, buffering=0)


def write_whole(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name.lstrip('.')}.{os.getpid()}.part")
    try:
        with open_in_folder(partial, "wb") as file:
            _write_all(file, data)
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def plain_word(text: str) -> str:
    """`text` without what would need quoting in a row."""
    return re.sub(r"[^\w.+-]", "_", text, flags=re.ASCII)[:64]


def _stamp() -> str:
    return datetime.now(timezone.utc).strftime("%Y%m%dT%H%M%S-%f")


def _line(step: Step, identity: str) -> str:
    spent, collecting, groups = [0] * len(PHASES), 0, []
    for label, nanoseconds in step.spent.items():
        # A collection during a wait or a save costs nothing more, and stays part of it.
        if step.collecting and label.phase in (COMPUTE, LOADING):
            collected = min(nanoseconds, step.collecting.get(label, 0))
            collecting, nanoseconds = collecting + collected, nanoseconds - collected
        spent[label.phase] += nanoseconds
        if label.group is not None:
            groups.append(f"{label.group}:{nanoseconds // 1000}")
    compute, loading, waiting, checkpoint, paused, evaluation = spent
    measured = not step.unmeasured
    return _ROW % (
        step.number,
        step.start_ns // 10**9,
        step.start_ns // 1000 % 10**6,
        max(1, (sum(spent) - paused + collecting + 999) // 1000),
        # Unmeasured waiting would pass for compute, and make every rank look alike.
        compute // 1000 if measured else "",
        loading // 1000,
        waiting // 1000 if measured else "",
        collecting // 1000,
        checkpoint // 1000,
        "" if step.tokens is None else step.tokens,
        identity,
        evaluation // 1000 or "",
        step.drill_ns // 1000 or "",
        " ".join(groups) if measured else "",
        step.unmeasured,
    )


def _write_all(file: Any, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
