"""Nsight Systems SQLite exports. Their spans are recast as Kineto's and read in the same way."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.spans import NO_TIME, WHOLE_GRAPH, RankTrace
from laggard.readers.traces.classify import classify_nsight
from laggard.readers.traces.event_stream import Field
from laggard.readers.traces.events import ABSENT, Events
from laggard.readers.traces.kineto import kineto_trace
from laggard.readers.traces.named_spans import number_steps
from laggard.readers.traces.nsight_tables import open_export
from laggard.readers.traces.process import Process
from laggard.readers.traces.rank_hint import rank_in_name
from laggard.units import counted

_TEXTS = {
    "category": Field.CATEGORY,
    "name": Field.NAME,
    "grid": Field.GRID,
    "dims": Field.DIMS,
    "bytes": Field.BYTES,
}
_NUMBERS = {"lane": Field.TID, "device": Field.DEVICE}
_LATEST_NS = 2**61


def read_nsight(file: InputFile, context: ReadContext) -> Iterator[RankTrace]:
    """A trace for each process that ran a kernel. They carry no rank, so GPUs give the order."""
    with open_export(file) as export:
        spans, origin_ns, host = export.spans(), export.origin_ns(), export.host()
        gpu_model = export.gpu_model()
    whole = pl.all_horizontal(pl.col("start", "end").is_between(-_LATEST_NS, _LATEST_NS))
    timed = spans.filter(whole)
    if unfinished := spans.height - timed.height:
        context.warn(file, f"left out {counted(unfinished, 'span')} with no start or no end")
    kernels = timed.filter(pl.col("category") == "kernel")
    workers = kernels.group_by("process").agg(pl.col("device").mode().min()).drop_nulls("process")
    if workers.is_empty():
        raise InputError(file.name, "the export holds no kernel; profile with --trace=cuda,nvtx")
    if others := timed.join(workers, on="process", how="anti").height:
        context.warn(file, f"left out {counted(others, 'span')} of processes that ran no kernel")
    if kernels["name"].str.starts_with(WHOLE_GRAPH).any():
        context.warn(
            file,
            "each replay of a CUDA graph counts as one kernel, which hides any wait for peers "
            "inside it; if the graphs hold collectives, profile with --cuda-graph-trace=node",
        )
    if workers.height > 1:
        context.warn(file, "it states no ranks, so its processes are numbered in order of GPU")
    for position, process in enumerate(workers.sort("device", "process")["process"]):
        events = _as_events(timed.filter(pl.col("process") == process), origin_ns)
        classified = Process.classify(events, classify_nsight, partial(context.warn, file))
        number_steps(classified.kind, classified.step, events.start_ns, events.duration_ns)
        yield replace(
            kineto_trace(classified, {}),
            rank_hint=position if workers.height > 1 else rank_in_name(file),
            host=host,
            gpu_model=gpu_model,
            wall_clock=origin_ns > 0,
        )


def _as_events(spans: pl.DataFrame, origin_ns: int) -> Events:
    columns = [*_TEXTS, *_NUMBERS]
    distinct = spans.select(columns).unique(maintain_order=True).with_row_index("signature")
    spans = spans.join(distinct, on=columns, nulls_equal=True, maintain_order="left")
    written = pl.concat([pl.Series([""]), *(distinct[column] for column in _TEXTS)])
    texts = written.drop_nulls().unique(maintain_order=True)
    fields = np.full((distinct.height, len(Field)), ABSENT, np.int32, order="F")
    for column, field in _TEXTS.items():
        codes = distinct[column].fill_null("").cast(pl.Enum(texts)).to_physical()
        fields[:, field] = ~codes.cast(pl.Int32).to_numpy()
    for column, field in _NUMBERS.items():
        numbers = distinct[column].cast(pl.Int32, strict=False)
        fields[:, field] = numbers.fill_null(ABSENT).clip(lower_bound=ABSENT).to_numpy()
    # As in Kineto, a device counts as a process, which keeps its streams apart from threads.
    fields[:, Field.PID] = fields[:, Field.DEVICE]
    start = spans["start"].to_numpy()
    return Events(
        signature=spans["signature"].to_numpy().astype(np.int32),
        start_ns=start + origin_ns,
        duration_ns=spans["end"].to_numpy() - start,
        correlation=spans["correlation"].fill_null(NO_TIME).to_numpy(),
        fields=fields,
        texts=texts.to_list(),
    )
