"""The InfiniteHBD fault trace: when each server failed and came back, in days from its start."""

from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.telemetry.batch import SECOND_NS, Batch, from_records, message
from laggard.readers.telemetry.documents import json_mentions, read_documents, records
from laggard.readers.text.problems import Problems


class _Fault(msgspec.Struct):
    level: str = msgspec.field(default="", name="Level")
    kind: str = msgspec.field(default="", name="Class")
    description: str = msgspec.field(default="", name="Desc")


class _Event(msgspec.Struct):
    node_id: str
    event_time: Annotated[float, msgspec.Meta(ge=0, le=10_000)]
    event_type: Literal["fault_start", "fault_end"]
    fault_type: _Fault = msgspec.field(default_factory=_Fault)


def _recognises(file: InputFile) -> bool:
    return json_mentions(file, '"node_id"', '"event_time"', r'"event_type"\s*:\s*"fault_')


def _read(file: InputFile, context: ReadContext) -> Iterator[Batch]:
    raws = [
        raw for part in read_documents(file, list[msgspec.Raw], "a fault trace") for raw in part
    ]
    with Problems(file, context, "event") as problems:
        events = list(records(raws, _Event, problems))
    offsets = [round(event.event_time * 86_400_000) * (SECOND_NS // 1000) for event in events]
    if context.options.at is None:
        context.warn(
            file,
            "counts days without saying from which date, so day 0 became 1970-01-01; see "
            "--at to give the date",
        )
        times = [{"time_ns": offset, "time_assumed": True} for offset in offsets]
    else:
        last = max(offsets, default=0)
        times = [{"age_ns": last - offset} for offset in offsets]
    rows = [_row(event) | time for event, time in zip(events, times, strict=True)]
    yield from_records("cluster_events", rows)


def _row(event: _Event) -> dict[str, object]:
    fault = event.fault_type
    return {
        "host": event.node_id,
        "source": "fault_trace",
        "kind": event.event_type,
        "repeats": 1,
        "message": message(f"{fault.level}: {fault.kind}: {fault.description}"),
    }


READER = Reader("InfiniteHBD fault trace", Family.TELEMETRY, _recognises, _read)
