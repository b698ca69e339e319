"""Writes spans in the Chrome trace format, which Perfetto opens."""

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import polars as pl

from laggard.analysis.step.merged_timeline import COMMUNICATION, DETAILS, waits

# A viewer takes process 0 for the kernel's idle task, and expects thread ids to be unique.
_TRACKS_PER_RANK = 2**7


def write_trace(
    stream: BinaryIO, spans: Iterable[pl.DataFrame], ranks: pl.DataFrame, culprits: list[int]
) -> None:
    """A process per row of `ranks` (rank, host, stage), with arrows to those who waited."""
    stream.write(b'{"displayTimeUnit":"ms","traceEvents":[')
    separator = b"\n"
    for events in _events(spans, ranks, culprits):
        for part in events.iter_slices(65_536):
            stream.write(separator + part.write_ndjson().encode()[:-1].replace(b"\n", b",\n"))
            separator = b",\n"
    stream.write(b"\n]}\n")


def _events(
    batches: Iterable[pl.DataFrame], ranks: pl.DataFrame, culprits: list[int]
) -> Iterator[pl.DataFrame]:
    yield from _processes(ranks, culprits)
    communication = []
    for spans in batches:
        yield _threads(spans)
        talks = pl.col("track_name") == COMMUNICATION
        yield _slices(spans.filter(~talks), ["step"])
        yield _slices(spans.filter(talks), ["step", *DETAILS])
        kept = ("rank", "track", "start_ns", "duration_ns", *DETAILS)
        communication.append(spans.filter(talks).select(kept))
    arrows = waits(pl.concat(communication, how="vertical_relaxed")).with_row_index("id", 1)
    # Perfetto ties an arrow to the innermost open slices, and points it at the one that began
    # later. A waiting span began first, so the arrow needs the part after the wait to land on.
    transfers = arrows.with_columns(
        name=pl.lit("transfer"),
        kind=pl.lit("wait_end"),
        start_ns="to_ns",
        duration_ns=pl.col("start_ns") + pl.col("duration_ns") - pl.col("to_ns"),
    )
    yield _slices(transfers, ["comm", "seq"])
    arrows = arrows.with_columns(pl.col("to_ns") + 1)
    flow = {"name": pl.lit("releases"), "cat": pl.lit("wait")}
    tail, head = _place("from_rank", "from_track"), _place()
    yield arrows.select("id", ph=pl.lit("s"), ts=_micros("from_ns"), **flow, **tail)
    yield arrows.select("id", ph=pl.lit("f"), bp=pl.lit("e"), ts=_micros("to_ns"), **flow, **head)


def _micros(column: str) -> pl.Expr:
    return (pl.col(column) / 1000).round(3)


def _place(rank: str = "rank", track: str = "track") -> dict[str, pl.Expr]:
    process = pl.col(rank).cast(pl.Int64) + 1
    return {"pid": process, "tid": process * _TRACKS_PER_RANK + pl.col(track)}


def _metadata(
    rows: pl.DataFrame, name: str, place: dict[str, pl.Expr], /, **args: Any
) -> pl.DataFrame:
    return rows.select(ph=pl.lit("M"), name=pl.lit(name), args=pl.struct(**args), **place)


def _processes(ranks: pl.DataFrame, culprits: list[int]) -> Iterator[pl.DataFrame]:
    parts = [
        pl.format("rank {}", "rank"),
        pl.format("stage {}", "stage"),
        pl.col("host"),
        pl.when(pl.col("rank").is_in(culprits)).then(pl.lit("CULPRIT")),
    ]
    name = pl.concat_str(parts, separator=", ", ignore_nulls=True)
    place = {"pid": _place()["pid"]}
    yield _metadata(ranks, "process_name", place, name=name)
    yield _metadata(ranks, "process_sort_index", place, sort_index=pl.col("rank"))


def _threads(spans: pl.DataFrame) -> pl.DataFrame:
    tracks = spans.select("rank", "track", "track_name").unique().sort("rank", "track")
    return _metadata(tracks, "thread_name", _place(), name=pl.col("track_name"))


def _slices(spans: pl.DataFrame, args: list[str]) -> pl.DataFrame:
    times = {"ts": _micros("start_ns"), "dur": _micros("duration_ns")}
    return spans.select(
        "name", ph=pl.lit("X"), cat="kind", **times, **_place(), args=pl.struct(args)
    )
