"""A rank's files: its step table, in pieces, and a note of where it stands."""

import contextlib
import csv
import io
import json
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from laggard.recorder.clocks import COMPUTE, LOADING, Step

HEADER = (
    b"step,timestamp,step_time_us,compute_time_us,dataload_time_us,wait_time_us,gc_time_us,"
    b"checkpoint_time_us,tokens,rank,world_size,host,gpu,stage\n"
)


@dataclass(frozen=True)
class Identity:
    rank: int
    world_size: int | None
    host: str
    gpu: int | None
    stage: int | None


class RankFiles:
    """Every process starts a piece of its own, so it never continues a line cut off by a kill."""

    def __init__(self, folder: Path, who: Identity, rotate_bytes: int) -> None:
        self._folder, self._who, self._rotate_bytes = folder, who, rotate_bytes
        self._piece: Path | None = None
        cells = io.StringIO()
        host = "".join(filter(str.isprintable, who.host))
        csv.writer(cells, lineterminator="\n").writerow(
            (who.rank, who.world_size, host, who.gpu, who.stage)
        )
        self._line_end = cells.getvalue()

    def append(self, steps: list[Step]) -> None:
        """Writes all of the steps, or none of them and raises OSError."""
        rows = "".join([self._line(step) for step in steps]).encode()
        if self._piece is None:
            started = datetime.now(UTC).strftime("%Y%m%dT%H%M%S-%f")
            self._piece = self._folder / f"rank-{self._who.rank:05d}-{started}.csv"
        # Opening each time survives a moved file, and closing makes NFS show the rows to others.
        with self._open(self._piece, "ab") as file:
            size = file.seek(0, os.SEEK_END)
            try:
                _write_all(file, rows if size else HEADER + rows)
            except OSError:
                self._take_back(self._piece, size)
                raise
        if size + len(rows) >= self._rotate_bytes:
            self._piece = None

    def write_status(self, status: dict[str, Any]) -> None:
        """Hidden, so that the folder holds nothing but step tables for other readers."""
        path = self._folder / f".rank-{self._who.rank:05d}.status"
        with self._open(path, "wb") as file:
            _write_all(file, json.dumps({"rank": self._who.rank, **status}).encode())

    def _open(self, path: Path, mode: str) -> Any:
        try:
            return path.open(mode, buffering=0)
        except FileNotFoundError:
            self._folder.mkdir(parents=True, exist_ok=True)
            return path.open(mode, buffering=0)

    def _take_back(self, piece: Path, size: int) -> None:
        self._piece = None
        with contextlib.suppress(OSError):
            if size:
                os.truncate(piece, size)
                self._piece = piece
            else:
                piece.unlink()

    def _line(self, step: Step) -> str:
        number, start, tokens, waits_known, spent, collecting = step
        compute, loading, waiting, checkpoint, _ = spent
        # A collection during a wait or a save costs nothing more, and stays part of it.
        in_compute = min(compute, collecting[COMPUTE])
        in_loading = min(loading, collecting[LOADING])
        return "%d,%d.%06d,%d,%s,%d,%s,%d,%d,%s,%s" % (  # noqa: UP031 (faster than an f-string)
            number,
            start // 10**9,
            start // 1000 % 10**6,
            (compute + loading + waiting + checkpoint + 999) // 1000,
            # Unmeasured waiting would pass for compute, and make every rank look alike.
            (compute - in_compute) // 1000 if waits_known else "",
            (loading - in_loading) // 1000,
            waiting // 1000 if waits_known else "",
            (in_compute + in_loading) // 1000,
            checkpoint // 1000,
            "" if tokens is None else tokens,
            self._line_end,
        )


def _write_all(file: Any, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
