"""Writes a synthetic job as step tables, in flat memory."""

import io
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from laggard.kernels.simulation import synthetic_job as vm
from laggard.simulate.synthetic.hosts import Hosts
from laggard.simulate.synthetic.output import open_output
from laggard.simulate.synthetic.run import TOKENS_PER_MICROBATCH, Measured, Simulation
from laggard.simulate.synthetic.spec import OPTIONAL_COLUMNS, Job, Recording

_RESTART_NS = 600 * 10**9


def write_step_tables(
    simulation: Simulation, recording: Recording, hosts: Hosts, folder: Path
) -> None:
    for piece, parts in groupby(_pieces(simulation, recording, hosts), key=lambda part: part[0]):
        name = "steps" if recording.pieces == 1 else f"steps-{piece:05d}"
        write = _write_parquet if recording.kind == "parquet" else _write_text
        write((frame for _, frame in parts), folder / f"{name}.{recording.kind}", recording)


def _pieces(
    simulation: Simulation, recording: Recording, hosts: Hosts
) -> Iterator[tuple[int, pl.DataFrame]]:
    job = simulation.job
    names = hosts.name + hosts.name_after_restart
    # A row for each rank before the restart, then one for each rank after it.
    places = pl.DataFrame(
        {
            "rank": np.tile(np.arange(job.ranks, dtype=np.int32), 2),
            "host": pl.Series(names, dtype=pl.Enum(sorted(set(names)))),
            "gpu": np.tile(hosts.gpu.astype(np.int32), 2),
            "stage": np.tile(simulation.groups.stage.astype(np.int32), 2),
        }
    )
    for measured in simulation.run(simulation.faults):
        frame = _rows(measured, places, job, recording, hosts)
        steps = measured.stretch.steps
        pieces = (steps - job.first_step) * recording.pieces // job.steps
        for piece, first, count in zip(
            *np.unique(pieces, return_index=True, return_counts=True), strict=True
        ):
            part = frame.slice(first * job.ranks, count * job.ranks)
            yield int(piece), _lose_rows(part, job, recording)


def _columns(job: Job, recording: Recording) -> list[str]:
    absent = set() if job.layout.pipeline > 1 else {"stage"}
    if any(fault.cause == "gc_pause" and not fault.marked for fault in job.faults):
        absent.add("gc_time")
    if recording.compute_holds_wait:
        absent.add("wait_time")
    if recording.loading_between_steps:
        absent.add("dataload_time")
    chosen = set(recording.columns) - absent
    return ["step", "rank", "step_time", *(name for name in OPTIONAL_COLUMNS if name in chosen)]


def _rows(
    measured: Measured, places: pl.DataFrame, job: Job, recording: Recording, hosts: Hosts
) -> pl.DataFrame:
    """Times are whole microseconds."""
    stretch, totals = measured.stretch, measured.totals
    durations = {
        "step_time": totals[:, vm.LENGTH],
        "compute_time": totals[:, vm.COMPUTING],
        "dataload_time": totals[:, vm.LOADING],
        "gc_time": stretch.conditions.gc_ns,
        "checkpoint_time": stretch.conditions.save_ns,
        "wait_time": totals[:, vm.WAITING],
    }
    began = totals[:, vm.BEGAN]
    if recording.compute_holds_wait:
        durations["compute_time"] = totals[:, vm.COMPUTING] + totals[:, vm.WAITING]
    if recording.loading_between_steps:
        durations["step_time"] = totals[:, vm.LENGTH] - totals[:, vm.LOADING]
        began = began + totals[:, vm.LOADING]
    steps = stretch.steps[:, None]
    restarted = steps >= (np.inf if recording.restart_step is None else recording.restart_step)
    place = (np.arange(job.ranks) + restarted * job.ranks).astype(np.uint32).ravel()

    def column(name: str) -> pl.Series:
        if name in durations:
            return pl.Series((durations[name] * 1e-3 + 0.5).astype(np.int64).ravel())
        if name == "step":
            return pl.Series(np.repeat(stretch.steps, job.ranks))
        if name == "tokens":
            tokens = stretch.tokens.sum(axis=1) * TOKENS_PER_MICROBATCH
            return pl.Series(tokens.astype(np.int64).ravel())
        if name == "timestamp":
            clock = hosts.read_clock(began, slice(None))
            clock += recording.start_ns + restarted * _RESTART_NS
            if recording.clock_jump_ms:
                clock += (steps > job.first_step + job.steps // 2) * hosts.jump_ns
            return pl.Series(clock.ravel() // 1000).cast(pl.Datetime("us", "UTC"))
        return places[name].gather(place)

    return pl.DataFrame({name: column(name) for name in _columns(job, recording)})


def _lose_rows(frame: pl.DataFrame, job: Job, recording: Recording) -> pl.DataFrame:
    if recording.lost_events:
        random = np.random.default_rng([job.seed, 4, frame["step"][0]])
        frame = frame.filter(random.random(len(frame)) >= recording.lost_events)
    if recording.missing_ranks or recording.late_start_ranks:
        rank = pl.col("rank")
        late = rank.is_in(list(recording.late_start_ranks)) & (pl.col("step") == job.first_step)
        frame = frame.filter(~(rank.is_in(list(recording.missing_ranks)) | late))
    return frame


def _write_parquet(frames: Iterator[pl.DataFrame], path: Path, recording: Recording) -> None:
    tables = (
        frame.rename(lambda name: f"{name}_us" if name.endswith("_time") else name).to_arrow()
        for frame in frames
    )
    first = next(tables)
    numbers = [name for name in first.column_names if name != "host"]
    with pq.ParquetWriter(
        path,
        first.schema,
        compression=recording.compression or "zstd",
        use_dictionary=["host"],
        column_encoding=dict.fromkeys(numbers, "DELTA_BINARY_PACKED"),
    ) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _write_text(frames: Iterable[pl.DataFrame], path: Path, recording: Recording) -> None:
    with open_output(path, recording.compression) as file:
        for number, frame in enumerate(frames):
            seconds = frame.with_columns(
                (pl.col("^.*_time$") / 1e6).round(6),
                pl.col("^timestamp$").dt.to_string("%Y-%m-%dT%H:%M:%S%.6fZ"),
            )
            text = io.BytesIO()
            if recording.kind == "jsonl":
                seconds.write_ndjson(text)
            else:
                separator = "\t" if recording.kind == "tsv" else ","
                seconds.write_csv(
                    text, separator=separator, include_header=number == 0, float_precision=6
                )
            file.write(text.getbuffer())
