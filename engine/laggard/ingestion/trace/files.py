"""Ingests per-rank traces. Spans stream through; only steps and communications are held."""

import dataclasses
from collections.abc import Iterator
from functools import partial

import numpy as np

from laggard import limits
from laggard.errors import InputError
from laggard.ingestion.memory import release_freed_memory
from laggard.ingestion.request import Request
from laggard.ingestion.trace import history
from laggard.ingestion.trace.rows import RankRows, place, read_file, write_rank
from laggard.ingestion.trace.tables import TracedJob, write_joined
from laggard.ingestion.trace.windows import Corrections, RereadError, Window, check_one_job
from laggard.lake import JobWriter
from laggard.timeline.communicators import Communicators
from laggard.timeline.step_alignment import step_shifts
from laggard.units import listed


def ingest(request: Request, writer: JobWriter, corrections: Corrections | None = None) -> None:
    corrections = corrections or Corrections()
    known = history.stored_communicators(writer.previous)
    windows = history.stored_windows(writer.previous)
    warnings: list[str] = list(writer.notes.get(history.WARNINGS_NOTE, []))
    windows += _read(request, writer, known, corrections, warnings)
    release_freed_memory()

    replaced = check_one_job(windows, corrections)
    history.forget(writer, replaced)
    windows = [window for window in windows if not any(window is old for old in replaced)]
    outdated = tuple(f"{window.facts.file}: " for window in replaced)
    stored = writer.notes.get(history.WARNINGS_NOTE, [])
    warnings = [w for w in warnings if not (w in stored and w.startswith(outdated))]
    writer.notes[history.GROUPS_NOTE] = [dataclasses.astuple(g) for g in known.groups]
    writer.notes[history.WARNINGS_NOTE] = warnings = warnings + corrections.warnings

    job = TracedJob(windows, known, request.hosts, writer.previous)
    if not corrections.steps_aligned:
        _align_step_numbers(job, corrections)
    write_joined(writer, job, warnings)


def _read(
    request: Request,
    writer: JobWriter,
    known: Communicators,
    corrections: Corrections,
    warnings: list[str],
) -> Iterator[Window]:
    results = request.map(partial(read_file, options=request.options), request.inputs)
    errors: list[InputError] = []
    nameless: list[tuple[tuple[str, int], RankRows]] = []
    taken: set[int] = set()

    def accept(key: tuple[str, int], rows: RankRows, rank: int) -> Iterator[Window]:
        taken.add(rank)
        if key in corrections.skipped:
            warning = (
                f"{key[0]}: left out, since {corrections.skipped[key]} holds the same recording"
            )
            warnings.extend([] if warning in warnings else [warning])
            return
        if not 0 <= rank <= limits.MAX_RANK:
            raise InputError(key[0], f"rank {rank} is outside 0 to {limits.MAX_RANK}")
        facts = place(rows, rank, corrections.step_offsets[key])
        write_rank(writer, rows, rank)
        operations = rows.timeline.operations
        declared = np.array([*map(known.add, rows.groups), -1], np.int32)
        operations.group = declared[operations.group]
        yield Window(facts, rows.timeline.steps, operations, key)

    for item, result in zip(request.inputs, results, strict=True):
        request.advance(item.source.size)
        warnings += result.warnings
        errors += [result.error] if result.error else []
        for index, rows in enumerate(result.windows):
            rank = rows.rank if rows.rank is not None else rows.rank_hint
            if rank is None:
                nameless.append(((item.file.name, index), rows))
            else:
                yield from accept((item.file.name, index), rows, rank)
    if len(errors) == len(request.inputs):
        raise errors[0]
    warnings += [f"{error}; the file is left out" for error in errors]
    if len(nameless) == 1 and not taken and writer.previous is None:
        warnings.append(f"{nameless[0][0][0]}: no rank in its content or name; taken as rank 0")
        yield from accept(*nameless[0], 0)
    elif nameless:
        # A guessed rank could end up in a verdict.
        cause = "no rank in its content or name; put one in the name, as in rank-3.json"
        if not taken:
            raise InputError(nameless[0][0][0], cause)
        warnings += [f"{file}: {cause}; the file is left out" for (file, _), _ in nameless]


def _align_step_numbers(job: TracedJob, corrections: Corrections) -> None:
    shifts = dict(
        zip(job.members.rank.tolist(), step_shifts(job.ops, len(job.members)), strict=True)
    )
    moved = [window for window in job.windows if window.key and shifts[window.facts.rank]]
    lowest = min(((w.facts.first_step or 0) + shifts[w.facts.rank] for w in moved), default=0)
    if not moved:
        return
    # Inferred steps count from zero, so a rank that started earlier moves the others up.
    lift = -lowest if lowest < 0 and all(window.key for window in job.windows) else 0
    for window in job.windows:
        if window.key:
            corrections.step_offsets[window.key] += int(shifts[window.facts.rank] + lift)
    ranks = listed(sorted({window.facts.rank for window in moved}))
    corrections.warnings.append(
        f"The profiler of rank {ranks} started in another step than its peers'; its steps are "
        "renumbered to match theirs."
    )
    corrections.steps_aligned = True
    raise RereadError(corrections)
