"""Telemetry files written from literal text, and jobs to set them beside."""

import os
from pathlib import Path
from textwrap import dedent

import numpy as np
import polars as pl

from laggard.analysis.diagnosis.results import Finding
from laggard.ingestion import telemetry
from laggard.ingestion.request import Input, Request
from laggard.lake import Lake
from laggard.lake.info import JobInfo, Source
from laggard.lake.step_files import write_steps
from laggard.readers.base import Family, ReadOptions
from laggard.readers.files import InputFile
from laggard.readers.registry import reader_for

S = 10**9
# 2026-05-28T20:26:40Z
T0 = 1_780_000_000


def save(folder, text, name="input", saved=T0):
    path = Path(folder) / name
    path.write_bytes(text if isinstance(text, bytes) else dedent(text).lstrip("\n").encode())
    os.utime(path, (saved, saved))
    return path


def load(*paths, job=None, **options):
    """Ingests the files into the default lake, and returns the warnings as one text."""
    lake, inputs = Lake(), []
    for path in paths:
        file = InputFile(path)
        reader = reader_for(file)
        assert reader and reader.family is Family.TELEMETRY, reader
        inputs.append(Input(file, reader, Source(file.name, file.name, 0, reader.name)))
    stored = lake.job(job) if job and lake.has_job(job) else None
    with lake.write_cluster() as writer:
        return "\n".join(
            telemetry.ingest(Request(inputs, ReadOptions(**options)), writer, job, stored)
        )


def stored(table, columns, where="true"):
    """Sorted rows, in which `t` is seconds from T0."""
    timed = f"SELECT *, (time_ns - {T0 * S}) / 1e9 AS t FROM {table}"
    return Lake().sql(f"SELECT {columns} FROM ({timed}) WHERE {where} ORDER BY ALL").rows()


def store_job(
    steps=100, slow=range(50, 100), *, gpus=True, offsets=None, source="trace", break_before=None
):
    """Job "run": 8 ranks, two to a host. From T0, its steps take 10 s, or 15 s if slow."""
    offsets = np.zeros(8, np.int64) if offsets is None else np.array(offsets) * S
    length = np.array([15 if step in slow else 10 for step in range(steps)]) * S
    start = T0 * S + np.cumsum(length) - length
    if break_before:
        start[break_before:] += 300 * S
    rank = np.arange(8)
    with Lake().write("run") as writer:
        table = {
            "step": np.repeat(np.arange(steps), 8),
            "rank": np.tile(rank, steps),
            "start_ns": (start[:, None] + offsets).ravel(),
            "step_ns": np.repeat(length, 8),
        }
        write_steps(writer, pl.DataFrame(table))
        places = {"rank": rank, "host": [f"n{r // 2}" for r in rank], "clock_offset_ns": offsets}
        writer.append("ranks", pl.DataFrame(places | ({"gpu": rank % 2} if gpus else {})))
        end = int(start[-1] + length[-1])
        writer.info = JobInfo(source, 8, 8, steps, 0, steps - 1, T0 * S, end)
    return Lake().job("run")


def finding(cause="slow_worker", ranks=(5,), steps=(50, 99), pattern="persistent", **fields):
    plain = {"lost_fraction": 0.2, "lost_gpu_hours": 1.0, "sql": "", "action": "Drain it."}
    return Finding(
        cause=cause,
        ranks=list(ranks),
        pattern=pattern,
        first_step=steps[0],
        last_step=steps[1],
        **plain | {"evidence": ["late"]} | fields,
    )
