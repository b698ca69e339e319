"""Recognises a job by its rows, in tables whose bytes are not those that it was made from."""

from dataclasses import replace

import polars as pl

from laggard.errors import InputError
from laggard.ingestion.request import Input
from laggard.ingestion.step_table.repeats import GIVEN, KEY
from laggard.lake import StoredJob
from laggard.lake.info import JobInfo
from laggard.readers.base import ReadContext, ReadOptions

# The rows are compared in memory.
_MOST_BYTES = 32 * 2**20
_STEP, _START = pl.col("step"), pl.col("start_ns")


def carries_on(job: StoredJob, tables: list[Input], options: ReadOptions) -> bool:
    """Whether the tables add to the job's history, and contradict none of it.

    They must repeat some of its rows, or resume it later from a step that it had reached.
    """
    history = job.recording("step_table")
    if history is None or sum(item.source.size for item in tables) > _MOST_BYTES:
        return False
    rows = _rows_of(tables, options)
    if rows.is_empty():
        return False
    columns, info = [name for name in rows.columns if rows[name].count()], history.info
    first, last = rows.select(first=_STEP.min(), last=_STEP.max()).row(0)
    held = pl.concat(
        history.read(table, columns, steps=(first, last)).cast(pl.Int64)
        for table in ("steps", "redone_steps")
    )
    new = rows.join(held, on=columns, how="anti", nulls_equal=True)
    # A step that the job holds may have other times only if it ran again afterwards.
    is_later = _START.ge(info.end_ns).fill_null(False) if info.has_wall_clock else pl.lit(False)
    contradictions = new.filter(~is_later).join(held, on=KEY, how="semi")
    if new.is_empty() or contradictions.height:
        return False
    return new.height < rows.height or (
        rows.select(is_later.any()).item() and _can_resume_at(first, info)
    )


def _can_resume_at(step: int, info: JobInfo) -> bool:
    """Another run starts at 0, at 1 or where this one did. A rotated table may lose a few rows."""
    first, last = info.first_step or 0, info.last_step or 0
    stride = (last - first) / max(info.steps - 1, 1)
    return first + stride < step <= last + 3 * stride


def _rows_of(tables: list[Input], options: ReadOptions) -> pl.DataFrame:
    frames = [pl.DataFrame(schema=dict.fromkeys(KEY + GIVEN, pl.Int64))]
    try:
        for item in tables:
            for rows in item.reader.read(replace(item.file), ReadContext(options)):
                if "unfinished" not in rows:
                    given = [name for name in KEY + GIVEN if name in rows]
                    frames.append(rows.select(given).cast(pl.Int64))
    except InputError:
        return frames[0]
    return pl.concat(frames, how="diagonal")
