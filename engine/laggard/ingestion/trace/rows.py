"""The rows of one rank that need no other rank, and so go to the lake as soon as they are read."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from laggard.errors import InputError
from laggard.ingestion.request import Input
from laggard.ingestion.trace.windows import WindowFacts
from laggard.lake import JobWriter
from laggard.readers.base import ReadContext, ReadOptions
from laggard.readers.spans import NO_TIME, Kind, ProcessGroup, RankTrace, is_work
from laggard.timeline.columns import Integers
from laggard.timeline.rank import KernelTotals, RankTimeline, summarise
from laggard.units import counted

_KINDS = pa.array([kind.name.lower() for kind in Kind])


@dataclass(frozen=True)
class RankRows:
    """One window. Its rank is settled later, since that can depend on the other files."""

    facts: WindowFacts
    rank: int | None
    rank_hint: int | None
    identity: str | None
    groups: tuple[ProcessGroup, ...]
    timeline: RankTimeline
    strings: pa.Array
    # Every column of `events` but rank and step.
    events: dict[str, pa.Array]
    # The spans that make up `trace_launches`, and their launch times.
    launched: Integers
    launch_ns: Integers


@dataclass(frozen=True)
class FileRows:
    windows: list[RankRows]
    warnings: list[str]
    error: InputError | None = None


def read_files(items: list[Input], options: ReadOptions) -> list[FileRows]:
    return [_read_file(item, options) for item in items]


def _read_file(item: Input, options: ReadOptions) -> FileRows:
    context = ReadContext(options)
    try:
        traces = item.reader.read(item.file, context)
        windows = [_rank_rows(trace, item.file.name) for trace in traces if len(trace.spans.kind)]
    except InputError as error:
        return FileRows([], [], error)
    if not windows:
        return FileRows([], [], InputError(item.file.name, "the trace holds no timed event"))
    if redone := max(rows.timeline.windows.redone for rows in windows):
        context.warn(
            item.file,
            "its step numbers go back, as after a restart; left out "
            f"{counted(redone, 'step')} that the restart undid",
        )
    return FileRows(windows, context.warnings)


def place(rows: RankRows, rank: int, step_offset: int) -> WindowFacts:
    """Renumber the window's steps in place, and complete its facts."""
    timeline = rows.timeline
    for table in (
        timeline.steps,
        timeline.segments,
        timeline.operations,
        timeline.kernels,
        timeline.copies,
    ):
        table.step = table.step + step_offset
    step = timeline.steps.step
    first, last = (int(step.min()), int(step.max())) if len(step) else (None, None)
    return replace(rows.facts, rank=rank, first_step=first, last_step=last)


def write_rank(writer: JobWriter, rows: RankRows, rank: int) -> None:
    timeline = rows.timeline
    of_span = timeline.windows.of_span
    step = pa.array(np.append(timeline.steps.step, 0)[of_span], mask=of_span < 0)
    tables = {
        "events": rows.events | {"step": step},
        "kernels": _named(timeline.kernels, rows.strings),
        "copies": _named(timeline.copies, rows.strings),
        "trace_launches": {
            "step": step.take(rows.launched),
            "launch_ns": rows.launch_ns,
            "duration_ns": rows.events["duration_ns"].take(rows.launched),
        },
        "trace_segments": timeline.segments.arrays(),
    }
    for name, columns in tables.items():
        ranks = np.full(len(columns["step"]), rank, np.int32)
        writer.append(name, pa.table({"rank": ranks, **columns}))


def _rank_rows(trace: RankTrace, file: str) -> RankRows:
    spans, timeline = trace.spans, summarise(trace)
    strings = pa.array(trace.strings, pa.string())
    kinds = np.bincount(spans.kind, minlength=len(Kind))
    # The profiler's own span starts early enough to overlap the window before.
    timed = spans.kind != Kind.OTHER if kinds[Kind.OTHER] < len(spans.kind) else slice(None)
    facts = WindowFacts(
        rank=-1,
        file=file,
        start_ns=int(spans.start_ns[timed].min()),
        end_ns=int((spans.start_ns + spans.duration_ns)[timed].max()),
        first_step=None,
        last_step=None,
        spans=len(spans.kind),
        step_source=timeline.windows.source,
        world_size=trace.world_size,
        host=trace.host,
        gpu=trace.gpu,
        gpu_model=trace.gpu_model,
        wall_clock=trace.wall_clock,
        loader_spans=bool(kinds[Kind.DATALOAD]),
        gc_spans=bool(kinds[Kind.GC]),
        issue_ns=timeline.windows.issue_ns,
    )
    events = {
        "kind": pa.DictionaryArray.from_arrays(spans.kind.astype(np.int32), _KINDS),
        "name": _text(spans.name, strings),
        "start_ns": pa.array(spans.start_ns),
        "duration_ns": pa.array(spans.duration_ns),
        "on_device": pa.array(spans.on_device),
        "lane": pa.array(spans.lane),
    }
    launched = np.empty(0, np.int64)
    if kinds[Kind.PYTHON]:
        work = is_work(spans) & (spans.launch_ns != NO_TIME)
        launched = np.flatnonzero(work & (timeline.windows.of_span >= 0))
    return RankRows(
        facts,
        trace.rank,
        trace.rank_hint,
        trace.identity,
        trace.groups,
        timeline,
        strings,
        events,
        launched,
        spans.launch_ns[launched],
    )


def _named(totals: KernelTotals, strings: pa.Array) -> dict[str, Any]:
    texts = {"name": _text(totals.name, strings), "shape": _text(totals.shape, strings)}
    return totals.arrays() | texts


def _text(index: np.ndarray, strings: pa.Array) -> pa.Array:
    missing = index < 0
    return pa.DictionaryArray.from_arrays(
        pa.array(index, mask=missing if missing.any() else None), strings, safe=False
    )
