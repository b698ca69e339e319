"""Ingests step tables and training logs, in any row order and in any number of pieces."""

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import cast

import numpy as np
import polars as pl

from laggard.errors import InputError
from laggard.ingestion import growth
from laggard.ingestion.request import Input, Request
from laggard.ingestion.step_table import recorder_columns
from laggard.ingestion.step_table.pieces import frames_of
from laggard.ingestion.step_table.ranks import Roster, process_of, rank_spans, rank_warnings
from laggard.ingestion.step_table.repeats import GIVEN, IN_THE_LAKE, KEY, ROW_BITS, Repeats
from laggard.ingestion.step_table.sort import Piece, Spill, merge
from laggard.ingestion.step_table.together import check_one_place_at_a_time, check_ranks_meet
from laggard.ingestion.step_table.work import with_work_and_wait
from laggard.kernels.threads import map_on_threads
from laggard.lake import DataFile, JobWriter, StoredJob, step_files
from laggard.lake.draft import Draft
from laggard.lake.info import JobInfo, Source
from laggard.lake.snapshot import frame_schema
from laggard.readers.base import ReadContext
from laggard.readers.text.problems import shown
from laggard.units import duration, listed

_MAX_MISSING_RANKS = 2**20
_MAX_FILE_WARNINGS = 20
# Each holds up to 200 MiB while it is encoded.
_FILES_AT_ONCE = 5
# Rewriting this many rows costs no more than opening a file.
_TINY_FILE_ROWS = 2**12
_COPIES_WARNING = (
    "Some rows repeat others exactly, and count once. If they come from a restart, a timestamp "
    "column would show it."
)
LOG_WARNING = (
    "A log's step times are the whole job's, shown as rank 0: they can show slow steps but no "
    "slow rank. To find the slow rank, collect a profiler trace or a step table with a row for "
    "every rank."
)


@dataclass
class _Reading:
    """What the new files say, apart from their rows."""

    roster: Roster
    context: ReadContext
    files: list[tuple[str, int]] = field(default_factory=list)
    unfinished: list[list[int]] = field(default_factory=list)
    job_names: set[str] = field(default_factory=set)
    gpus_per_rank: int = 1
    microbatches: int = 0
    unmeasured: set[str] = field(default_factory=set)
    fingerprinted: list[Source] = field(default_factory=list)


def ingest(request: Request, draft: Draft) -> None:
    kind = request.inputs[0].kind
    from_logs, held = kind == "training_log", kind in draft.parts
    stored = draft.run().stays(kind) if held else pl.DataFrame(schema=frame_schema("stays"))
    writer = draft.writer(kind, kind)
    reading = _Reading(Roster(stored), ReadContext(request.options))
    with (writer.scratch / "step-rows").open("w+b") as file:
        spill = Spill(file)
        for item, frames in frames_of(request, reading.context, writer.scratch):
            _take(item, frames, reading, spill, writer)
        draft.amend(reading.fingerprinted)
        stays = reading.roster.stays()
        ranks = rank_spans(stays)
        info = _outline(request, writer, reading, stays)
        repeats = Repeats(
            writer.previous,
            reading.files,
            first_step=info.first_step or 0,
            ended=ranks.filter(pl.col("last_step") < pl.max("last_step")),
            unfinished=writer.notes.get("unfinished_rows", []),
            from_logs=from_logs,
        )
        live, source = any(item.extends for item in request.inputs), request.inputs[0].file.name
        info = _write_steps(writer, spill.pieces(), repeats, ranks, info, source, live=live)
    for table, rows in (("ranks", ranks.drop("first_step", "last_step")), ("stays", stays)):
        writer.drop(table)
        writer.append(table, rows)
    stride = ((info.last_step or 0) - (info.first_step or 0)) / max(1, info.steps - 1)
    # These are about the job as it now stands, so they replace those of the last ingest.
    current = [LOG_WARNING] if from_logs else rank_warnings(stays, stride)
    lasting = [text for text in info.warnings if text not in writer.notes.get("rank_warnings", [])]
    lasting += _capped(reading.context.warnings) + _restart_warnings(repeats)
    lasting += recorder_columns.unmeasured_warnings(reading.unmeasured)
    if repeats.assumed_copies and not from_logs:
        lasting.append(_COPIES_WARNING)
    writer.info = dataclasses.replace(info, warnings=tuple(dict.fromkeys(current + lasting)))
    unfinished = [key for key in repeats.unfinished if key[1] not in reading.roster.files]
    writer.notes = {"rank_warnings": current, "unfinished_rows": unfinished + reading.unfinished}
    by_first_step = [name for name, _ in sorted(reading.files, key=lambda file: file[1])]
    named = by_first_step[:1] + (["the lake"] if held else by_first_step[-1:])
    check_one_place_at_a_time(stays, stride, named)
    check_ranks_meet(draft.run().own(kind), stays, reading.roster.files)


def _take(
    item: Input, frames: Iterable[pl.DataFrame], reading: _Reading, spill: Spill, writer: JobWriter
) -> None:
    file, order = item.file, len(reading.files) << ROW_BITS
    # New lines are of the process that wrote the lines before them.
    process = None if item.piece else process_of(file.path)
    if not item.piece and growth.is_rewritten_to_grow(item):
        frames = [rows for rows in frames if rows.height]
        reading.fingerprinted += [growth.with_fingerprint(item, frames)] if frames else []
    first_steps: list[int] = []
    for rows in frames:
        if rows.is_empty():
            continue
        reading.roster.add(rows, file.name, process)
        if not (item.piece or reading.files or first_steps) and (doubt := _unit_doubt(rows)):
            reading.context.warn(file, doubt)
        first_steps.append(cast(int, rows["step"].min()))
        if "unfinished" in rows:
            reading.unfinished += map(list, rows.select(KEY).rows())
        elif "job" in rows:
            reading.job_names.update(rows["job"].unique().drop_nulls())
        if "gpus_per_rank" in rows:
            reading.gpus_per_rank = max(
                reading.gpus_per_rank, cast(int, rows["gpus_per_rank"].max())
            )
        if "microbatches" in rows:
            reading.microbatches = max(
                reading.microbatches, cast(int, rows["microbatches"].max() or 0)
            )
        reading.unmeasured |= recorder_columns.unmeasured_reasons(rows)
        recorder_columns.add_group_waits(writer, rows, all_new=item.piece is not None)
        if len(reading.job_names) > 1:
            names = listed([shown(name) for name in sorted(reading.job_names)])
            raise InputError(file.name, f"two jobs are mixed: the job column holds {names}")
        numbers = pl.int_range(order, order + rows.height).alias("order")
        spill.add(_measured(rows).with_columns(pl.col("rank").cast(pl.Int32), numbers))
        order += rows.height
    if not (first_steps or item.piece):
        reading.context.warn(file, "has no usable rows")
    reading.files.append((file.name, min(first_steps, default=0)))


def _unit_doubt(rows: pl.DataFrame) -> str | None:
    """A step cannot be far longer than the time until the next one starts."""
    if "start_ns" not in rows:
        return None
    own = rows.filter(rank=rows["rank"][0]).drop_nulls("start_ns")
    span, steps, length = own.select(
        span=pl.max("start_ns") - pl.min("start_ns"),
        steps=pl.col("step").n_unique() - 1,
        length=pl.median("step_ns"),
    ).row(0)
    if not span or not steps or length < 100 * span / steps:
        return None
    return (
        f"its steps last {duration(length)} and start {duration(span / steps)} apart; "
        "if step_time is not in seconds, say so with --time-unit"
    )


def _measured(rows: pl.DataFrame) -> pl.DataFrame:
    given = [name for name in GIVEN if name in rows and rows[name].count()]
    return rows.select(pl.col("step").cast(pl.Int64), "rank", *given)


def _outline(
    request: Request, writer: JobWriter, reading: _Reading, stays: pl.DataFrame
) -> JobInfo:
    """The job's facts, but for those that come from its rows."""
    name, ranks = request.inputs[0].file.name, rank_spans(stays)
    if ranks.is_empty():
        reasons = [text.removeprefix(f"{name}: ") for text in reading.context.warnings]
        raise InputError(name, "; ".join([reasons[-1], *reasons[:-1][:3]]))
    seen = ranks["rank"].to_numpy()
    size = max(int(seen[-1]) + 1, stays.select(pl.max("world_size")).item() or 0)
    if size - len(seen) > _MAX_MISSING_RANKS:
        cause = (
            f"implies {size:,} ranks and has {len(seen):,} in its rows; is `rank` the global rank?"
        )
        raise InputError(name, cause)
    before = writer.info or JobInfo("step_table", 0, 0, 0)
    gpus = max(before.gpus_per_rank, reading.gpus_per_rank)
    first, last, stages = ranks.select(
        pl.min("first_step"), pl.max("last_step"), pl.col("stage").drop_nulls().n_unique()
    ).row(0)
    layout = {"pipeline": stages}
    if microbatches := reading.microbatches or before.layout.get("microbatches"):
        layout["microbatches"] = microbatches
    return dataclasses.replace(
        before,
        world_size=size * gpus,
        ranks_seen=len(seen),
        first_step=first,
        last_step=last,
        gpus_per_rank=gpus,
        missing_ranks=tuple(np.setdiff1d(np.arange(size), seen).tolist()),
        layout=layout if stages > 1 else {},
    )


def _write_steps(
    writer: JobWriter,
    pieces: list[Piece],
    repeats: Repeats,
    ranks: pl.DataFrame,
    info: JobInfo,
    source: str,
    *,
    live: bool,
) -> JobInfo:
    """Merges the new rows with those of the files they overlap, and leaves the others alone."""
    breaks: list[int] = []
    if writer.previous is not None:
        job, affected = writer.previous, _overlapped(writer.previous.files("steps"), pieces)
        if live and pieces:
            affected += _small_files_before(job.files("steps"), min(p.first_step for p in pieces))
        breaks = [file.first_step or 0 for file in job.files("steps") if file not in affected]
        pieces = pieces + [
            Piece(*_span(file), partial(_stored_rows, job, file)) for file in affected
        ]
        writer.drop("steps", affected)

    def resolved() -> Iterator[pl.DataFrame]:
        nonlocal info
        for batch in merge(pieces, step_files.FILE_ROWS, breaks, source) if pieces else ():
            known = batch["step"].filter(batch["order"] == IN_THE_LAKE).n_unique()
            kept, redone = repeats.resolve(batch)
            if redone.height:
                redone = with_work_and_wait(redone, ranks)
                writer.append("redone_steps", step_files.with_step_schema(redone))
            info = _extended(info, batch, kept["step"].set_sorted().n_unique() - known)
            yield kept

    def encode(kept: pl.DataFrame) -> list[Path]:
        kept = with_work_and_wait(kept.with_columns(kept["step"].set_sorted()), ranks)
        parts = _apart_from_open_steps(kept, info.last_step) if live else [kept]
        return [step_files.encode_steps(rows, writer.scratch) for rows in parts]

    with closing(map_on_threads(encode, resolved(), _FILES_AT_ONCE)) as encoded:
        for path in chain.from_iterable(encoded):
            writer.adopt("steps", path)
    return info


def _small_files_before(files: list[DataFile], step: int) -> list[DataFile]:
    """The files to merge so that a table that grows by a few rows at a time stays in few files.

    A file is merged once those after it are as large, so a row is rewritten only a few times.
    """
    earlier = [file for file in files if _span(file)[1] < step]
    merged, rows = 0, 0
    for count, file in enumerate(reversed(earlier), 1):
        if rows + file.rows > step_files.FILE_ROWS // 2:
            break
        merged = count if file.rows <= max(rows, _TINY_FILE_ROWS) else merged
        rows += file.rows
    return earlier[len(earlier) - merged :]


def _apart_from_open_steps(rows: pl.DataFrame, last_step: int | None) -> list[pl.DataFrame]:
    """Steps that some ranks have yet to write get a small file, which the next look rewrites."""
    if rows["step"][-1] != last_step or rows.height <= _TINY_FILE_ROWS:
        return [rows]
    counts = rows["step"].rle().struct["len"].to_numpy()
    whole = int(counts[: np.flatnonzero(counts == counts.max())[-1] + 1].sum())
    return [part for part in (rows[:whole], rows[whole:]) if part.height]


def _span(file: DataFile) -> tuple[int, int]:
    return file.first_step or 0, file.last_step or 0


def _overlapped(files: list[DataFile], pieces: list[Piece]) -> list[DataFile]:
    firsts, lasts = np.array([(p.first_step, p.last_step) for p in pieces]).reshape(-1, 2).T
    return [f for f in files if np.any((firsts <= _span(f)[1]) & (lasts >= _span(f)[0]))]


def _stored_rows(job: StoredJob, file: DataFile) -> pl.DataFrame:
    rows = job.read("steps", KEY + GIVEN, steps=_span(file))
    return _measured(rows).with_columns(order=pl.lit(IN_THE_LAKE, pl.Int64))


def _extended(info: JobInfo, rows: pl.DataFrame, new_steps: int) -> JobInfo:
    measured = {*info.measured, *_measured(rows).columns} - {*KEY, "step_ns", "start_ns"}
    measured |= {"wait_ns"} if "comm_ns" in measured else set()
    start, end = info.start_ns, info.end_ns
    if "start_ns" in rows:
        start, end = rows.select(
            start=pl.min_horizontal(pl.min("start_ns"), start),
            end=pl.max_horizontal((pl.col("start_ns") + pl.col("step_ns")).max(), end),
        ).row(0)
    return dataclasses.replace(
        info,
        steps=info.steps + new_steps,
        measured=tuple(sorted(measured)),
        start_ns=start,
        end_ns=end,
    )


def _restart_warnings(repeats: Repeats) -> list[str]:
    if not repeats.redone:
        return []
    spans = [f"{first}" if first == last else f"{first}-{last}" for first, last in repeats.redone]
    from_scratch = repeats.redone[0][0] <= repeats.opening_step
    cause = "a restart from the beginning, or two jobs mixed" if from_scratch else "a restart"
    return [
        f"Step numbers repeat ({listed(spans)}), which means {cause}. The lake's `steps` table "
        "has the latest run of each, and `redone_steps` has the earlier ones."
    ]


def _capped(warnings: list[str]) -> list[str]:
    extra = len(warnings) - _MAX_FILE_WARNINGS
    more = [f"There are {extra:,} more warnings about the files."] if extra > 0 else []
    return warnings[:_MAX_FILE_WARNINGS] + more
