"""Ingests the statuses that the recorder keeps beside its step tables.

They change all the time, and mean something only together. So a folder's are copied into one file,
which is the input, and which replaces the copy that the job holds.
"""

import dataclasses
import hashlib
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
import polars as pl

from laggard.ingestion.growth import stamp_of
from laggard.ingestion.request import Input, Request
from laggard.lake import JobWriter
from laggard.lake.info import JobInfo, Source
from laggard.lake.rank_states import stack_rows, state_rows, stored_states
from laggard.lake.snapshot import frame_schema
from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.rank_status import Group, RankState, rank_state, read_status, status_files
from laggard.recorder.settings import CONTROL_FOLDER

_MOST_MEMBERS = 2**22


class _Snapshot(msgspec.Struct):
    # Tells this job from a later one in the same folder.
    origin: str
    states: list[RankState]
    groups: dict[str, Group]


def _read(file: InputFile, context: ReadContext) -> Iterator[_Snapshot]:
    yield msgspec.json.decode(file.path.read_bytes(), type=_Snapshot)


READER = Reader("recorder status", Family.RANK_STATUS, lambda file: False, _read)


def snapshot(folder: Path, scratch: Path) -> tuple[Input | None, list[str]]:
    """The statuses of the recorder's folder, if they say anything, and warnings about them."""
    states, warnings = [], []
    groups: dict[str, Group] = {}
    for path in status_files(folder, earlier=True):
        if status := read_status(path):
            states.append(rank_state(path, status))
            groups |= status.groups
        elif path.exists():
            warnings.append(f"{path}: not a readable status of the recorder; it is left out")
    if all(s.heard_ns is None and s.state in ("running", "finished") for s in states):
        return None, warnings[:3]
    began = min(state.started_ns or 0 for state in states)
    origin = str(began or min((path.name for path in folder.glob("rank-*.csv")), default=""))
    content = msgspec.json.encode(_Snapshot(origin, states, groups), order="sorted")
    copy = scratch / f"{uuid.uuid4().hex}.json"
    copy.write_bytes(content)
    file = InputFile(copy, str(folder / ".rank-*.status"))
    digest = hashlib.sha256(content).hexdigest()[:32]
    source = Source(file.name, digest, len(content), READER.name, mark=origin)
    return Input(file, READER, source, stamp_of(copy)), warnings[:3]


def why_empty(folders: Iterable[Path]) -> str:
    """What to add to "nothing to read", if `laggard run` made one of these folders."""
    if not any((folder / CONTROL_FOLDER).is_dir() for folder in folders):
        return ""
    return (
        "; no rank has recorded here yet. If the job is training, check that PYTHONPATH reaches "
        "its ranks unchanged, and that they can write to this folder"
    )


def superseding(item: Input, held: Sequence[Source]) -> Input:
    earlier = [s for s in held if (s.format, s.mark) == (READER.name, item.source.mark)]
    return dataclasses.replace(item, extends=tuple(s for s in earlier if s != item.source))


def ingest(request: Request, writer: JobWriter) -> None:
    states = {(s.rank, s.started_ns): s for s in stored_states(writer.previous)}
    held = writer.previous.read("process_groups").rows() if writer.previous else []
    groups = {row[0]: row for row in held}
    for item in request.inputs:
        [taken] = item.reader.read(item.file, ReadContext())
        request.advance(item.source.size)
        states |= {(state.rank, state.started_ns): state for state in taken.states}
        room = _MOST_MEMBERS
        for name, group in taken.groups.items():
            runs = [range(first, last + 1, stride) for first, last, stride in group.ranks]
            if (room := room - sum(map(len, runs))) >= 0:
                groups[name] = name, group.description, [rank for run in runs for rank in run]
    ordered = sorted(states.values(), key=lambda state: (state.started_ns or 0, state.rank))
    rows = state_rows(ordered)
    ranks = rows.unique("rank", keep="last").select("rank", "host", "stage").sort("rank")
    group_rows = pl.DataFrame(sorted(groups.values()), frame_schema("process_groups"), orient="row")
    tables = {"rank_states": rows, "stacks": stack_rows(ordered), "process_groups": group_rows}
    for table, frame in (tables | {"ranks": ranks}).items():
        writer.drop(table)
        writer.append(table, frame)
    size, start, end = rows.select(
        size=pl.max_horizontal(pl.max("world_size"), pl.max("rank") + 1),
        start=pl.min("started_ns"),
        end=pl.max("heard_ns"),
    ).row(0)
    writer.info = JobInfo(Family.RANK_STATUS.value, size, ranks.height, 0, None, None, start, end)
