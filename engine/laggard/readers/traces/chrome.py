"""Chrome-format traces from tracers other than Kineto."""

import re
from dataclasses import replace

import numpy as np

from laggard import limits
from laggard.kernels.graph import span_nesting
from laggard.kernels.primitives.pair_numbering import distinct_pairs
from laggard.readers.spans import NO_TIME, Kind, RankTrace, Spans
from laggard.readers.traces.event_stream import Field
from laggard.readers.traces.events import ABSENT, Events, Integers, Mask
from laggard.readers.traces.named_spans import bare_communications, number_steps
from laggard.readers.traces.process import Process

_STEP_EDGE = re.compile(r"(step|iteration)[ _-](?:(begin|start)|end|stop)", re.IGNORECASE)


def join_edges(events: Events) -> tuple[Events, Mask, int]:
    """Turn each begin event into a whole span: the events, which are spans, and how many edges
    had no partner. Instants such as "iteration begin" count as edges, on a track of their own."""
    depth = events.has_phase("B").astype(np.int64) - events.has_phase("E")
    fields = events.fields.copy(order="F")
    instants = np.flatnonzero(events.has_phase("iI"))
    depth[instants] = events.apply(_step_edge, fields[instants, Field.NAME])
    marks = instants[depth[instants] != 0]
    texts = [*events.texts, "steps", "iteration"]
    fields[marks, Field.TID], fields[marks, Field.NAME] = ~(len(texts) - 2), ~(len(texts) - 1)
    _, thread = distinct_pairs(fields[:, Field.PID], fields[:, Field.TID])

    edges = np.flatnonzero(depth[events.signature])
    timed = edges[events.start_ns[edges] != NO_TIME]
    timed = timed[np.argsort(events.start_ns[timed], kind="stable")]
    signature = events.signature[timed]
    begins, ends = span_nesting.pair_edges(thread[signature], depth[signature] > 0)
    begins, ends = timed[begins], timed[ends]
    events.duration_ns[begins] = events.start_ns[ends] - events.start_ns[begins]
    is_span = events.has_phase("X")[events.signature]
    is_span[begins] = True
    joined = replace(events, fields=fields, texts=texts)
    return _merge_arguments(joined, begins, ends), is_span, len(edges) - 2 * len(begins)


def _step_edge(name: str) -> int:
    match = _STEP_EDGE.fullmatch(name)
    return 0 if not match else 1 if match[2] else -1


def _merge_arguments(events: Events, begins: Integers, ends: Integers) -> Events:
    pairs, pair = distinct_pairs(events.signature[begins], events.signature[ends])
    opening, closing = events.fields[np.array(pairs, np.int64).reshape(-1, 2).T]
    events.signature[begins] = len(events.fields) + pair
    merged = np.where(opening == ABSENT, closing, opening)
    return replace(events, fields=np.asfortranarray(np.concatenate([events.fields, merged])))


def chrome_trace(process: Process) -> RankTrace:
    events, kind = process.events, process.kind
    stated = events.numbers(events.fields[:, Field.STEP])[events.signature]
    step = np.where((process.step < 0) & (stated <= limits.MAX_STEP), stated, process.step)
    number_steps(kind, step, events.start_ns, events.duration_ns)
    process.mark_host_compute(kind == Kind.COMMUNICATION)
    name, strings = process.names()
    spans = Spans(
        kind=kind,
        name=name,
        start_ns=events.start_ns,
        duration_ns=events.duration_ns,
        on_device=process.on_device,
        lane=process.lanes(),
        launch_ns=np.full(len(kind), NO_TIME),
        shape=np.full(len(kind), -1, np.int32),
        step=step,
    )
    rows = np.flatnonzero(kind == Kind.COMMUNICATION)
    peer = events.numbers(process.field(Field.PEER, rows))
    communications = bare_communications(rows, process.op[rows])
    communications.peer[:] = np.where(peer <= limits.MAX_RANK, peer, -1)
    return RankTrace(spans, communications, strings)
