"""Small Chrome-format traces written event by event, and plain views of what is read from them."""

import json
from collections import Counter

from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.registry import reader_for
from laggard.readers.spans import Kind, Op


def span(name, ts, dur, cat="cpu_op", tid=1, pid=100, args=None):
    event = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur}
    return event | ({"args": args} if args else {})


def label(name, ts, dur, tid=1, args=None):
    return span(name, ts, dur, "user_annotation", tid, args=args)


def launched(name, ts, correlation, *, launch_ts, args=None):
    """A kernel and the runtime call behind it."""
    own = {"correlation": correlation, "device": 2, "stream": 7, "grid": [8, 1, 1]}
    return [
        span("cudaLaunchKernel", launch_ts, 2, "cuda_runtime", args={"correlation": correlation}),
        span(name, ts, 10, "kernel", tid=7, pid=2, args=own | (args or {})),
    ]


def trace_text(events, **header):
    return json.dumps({"schemaVersion": 1, **header, "traceEvents": events})


def read_path(path):
    """What the file's reader yields, and its warnings."""
    file, context = InputFile(path), ReadContext()
    return list(reader_for(file).read(file, context)), context.warnings


def read_content(folder, content, name="trace.json"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_path(folder / name)


def read_one(folder, events, **header):
    """The only trace of a file that gives no warning."""
    [trace], warnings = read_content(folder, trace_text(events, **header))
    assert warnings == []
    return trace


def names(trace, kind=None):
    spans = trace.spans
    chosen = spans.name if kind is None else spans.name[spans.kind == kind]
    return [trace.strings[index] for index in chosen]


def timed_names(trace):
    spans = trace.spans
    return list(zip(names(trace), spans.start_ns.tolist(), spans.duration_ns.tolist(), strict=True))


def kinds(trace):
    return Counter(Kind(kind) for kind in trace.spans.kind.tolist())


def communications(trace):
    """For each: operation, group name, bytes, counter and peer."""
    found = trace.communications
    groups = [*(group.name for group in trace.groups), None]
    columns = (found.op, found.group, found.bytes, found.seq, found.peer)
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return [(Op(op), groups[group], *rest) for op, group, *rest in rows]
