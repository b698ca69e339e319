"""Reads Chrome-format JSON: Kineto's, or any other tracer's."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from laggard import limits
from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.spans import Kind, RankTrace
from laggard.readers.traces import timing
from laggard.readers.traces.chrome import chrome_trace, join_edges
from laggard.readers.traces.classify import classify_kineto, classify_plain, is_kineto_category
from laggard.readers.traces.event_stream import Field
from laggard.readers.traces.events import Events, Mask, read_events
from laggard.readers.traces.foreign import refuse_horovod, refuse_unlike_processes
from laggard.readers.traces.groups import bounded, printable
from laggard.readers.traces.kineto import has_device_work, kineto_trace
from laggard.readers.traces.process import Process
from laggard.readers.traces.rank_hint import rank_in_name
from laggard.readers.traces.rank_split import UNOWNED, Share, split_ranks
from laggard.units import counted

# Leaves room to add a duration, and to subtract any two times.
_LATEST_NS = 2**62


def read_json_trace(file: InputFile, context: ReadContext) -> Iterator[RankTrace]:
    """One trace for each rank in the file."""
    events, header, truncated = read_events(file, context)
    categories, _ = events.distinct_texts(events.fields[:, Field.CATEGORY])
    from_kineto = any(map(is_kineto_category, categories))
    if not from_kineto:
        refuse_horovod(file, events)
    events, is_span = _find_spans(file, context, events, from_kineto)
    shares = _shares(file, context, events, is_span, from_kineto)
    distributed = header.get("distributedInfo")
    distributed = distributed if isinstance(distributed, dict) else {}
    alone = len(shares) == 1
    if not alone:
        # A merged file may keep the header of just one of its ranks.
        distributed = {key: distributed.get(key) for key in ("backend", "world_size")}
    stated_rank = _header_rank(file, distributed)
    base_ns = bounded(header.get("baseTimeNanoseconds"), _LATEST_NS - 1) or 0
    for share in shares:
        own = events.take(is_span if share.rows is None else share.rows)
        if share is shares[-1]:
            del events, is_span
        if int(own.start_ns.max()) + base_ns < _LATEST_NS:
            own.start_ns[:] += base_ns
        try:
            trace = _build(file, context, own, distributed if from_kineto else None)
        except InputError as error:
            raise InputError(error.source or file.name, error.cause) from None
        yield replace(
            trace,
            gpu_model=_gpu_model(header.get("deviceProperties"), trace.gpu) if alone else None,
            rank=share.rank if stated_rank is None else stated_rank,
            rank_hint=rank_in_name(file) if alone else share.position,
            host=(printable(header.get("host_name")) or None) if alone else None,
            truncated=truncated,
            wall_clock=timing.is_wall_clock(own.start_ns),
        )


def _find_spans(
    file: InputFile, context: ReadContext, events: Events, from_kineto: bool
) -> tuple[Events, Mask]:
    unreadable = int((~events.has_phase("XBEiIM"))[events.signature].sum())
    if from_kineto and not events.has_phase("BE").any():
        is_span = events.has_phase("X")[events.signature]
    else:
        events, is_span, unpaired = join_edges(events)
        if unpaired:
            context.warn(
                file, f"left out {counted(unpaired, 'begin or end event')} with no partner"
            )
    timeless = is_span & ((events.start_ns <= -_LATEST_NS) | (events.start_ns >= _LATEST_NS))
    if unreadable := unreadable + int(timeless.sum()):
        context.warn(
            file, f"left out {counted(unreadable, 'event')} with no usable phase or start time"
        )
    is_span &= ~timeless
    if not is_span.any():
        raise InputError(file.name, "the trace holds no complete span")
    return events, is_span


def _shares(
    file: InputFile, context: ReadContext, events: Events, is_span: Mask, from_kineto: bool
) -> list[Share]:
    shares = split_ranks(file, events, is_span, by_pid=not from_kineto)
    if shares[0].position is not None:
        refuse_unlike_processes(file, events, is_span)
    if any(share.pid != share.position for share in shares):
        context.warn(
            file, "it states no ranks, so its processes are numbered in order of their ids"
        )
    owned = [share for share in shares if share.rank != UNOWNED]
    if len(owned) == 1:
        return [Share(None, owned[0].rank)]
    if len(owned) < len(shares) and shares[0].rows is not None:
        context.warn(file, f"left out {counted(len(shares[0].rows), 'span')} of no rank")
    return owned


def _gpu_model(devices: object, gpu: int | None) -> str | None:
    for device in devices if isinstance(devices, list) and gpu is not None else ():
        if isinstance(device, dict) and device.get("id") == gpu:
            return printable(device.get("name")) or None
    return None


def _header_rank(file: InputFile, distributed: dict[str, Any]) -> int | None:
    for key in ("rank", "world_size"):
        value = distributed.get(key)
        if isinstance(value, int) and value > limits.MAX_RANK + (key == "world_size"):
            raise InputError(file.name, f"{key} {value} is over the limit, {limits.MAX_RANK}")
    limits.check_world_size(file.name, bounded(distributed.get("world_size"), 2**63) or 0)
    return bounded(distributed.get("rank"))


def _build(
    file: InputFile, context: ReadContext, events: Events, distributed: dict[str, Any] | None
) -> RankTrace:
    warn = partial(context.warn, file)
    if distributed is None:
        return chrome_trace(Process.classify(events, classify_plain, warn))
    process = Process.classify(events, classify_kineto, warn)
    steps = np.flatnonzero(process.kind == Kind.STEP)
    if len(set(process.field(Field.PID, steps).tolist())) > 1:
        raise InputError(
            file.name, "holds several processes but not their ranks; give the unmerged files"
        )
    trace = kineto_trace(process, distributed)
    if trace.backend == "nccl" and not has_device_work(process):
        context.warn(file, "an NCCL job with no GPU activity; profile with ProfilerActivity.CUDA")
    return trace
