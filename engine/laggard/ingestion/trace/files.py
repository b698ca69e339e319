"""Ingests per-rank traces. Spans stream through; only steps and communications are held."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from laggard import limits
from laggard.errors import InputError, LakeError
from laggard.ingestion import one_run
from laggard.ingestion.batches import read_in_batches
from laggard.ingestion.corrections import Corrections, RereadError
from laggard.ingestion.memory import release_freed_memory
from laggard.ingestion.request import Request
from laggard.ingestion.trace import history
from laggard.ingestion.trace.attempts import (
    check_restarts_are_shown,
    sort_into_attempts,
    step_offsets,
)
from laggard.ingestion.trace.numbering import NUMBERED_WARNING, Numbering, in_order_of_host
from laggard.ingestion.trace.rows import RankRows, place, read_files, write_rank
from laggard.ingestion.trace.table_clock import TableClock
from laggard.ingestion.trace.tables import TracedJob, write_joined
from laggard.ingestion.trace.windows import Window, without_copies
from laggard.lake import JobWriter
from laggard.lake.draft import Draft
from laggard.lake.run import Run
from laggard.timeline.step_alignment import step_shifts
from laggard.units import listed

_KIND = "trace"
_FILES_PER_PROCESS = 256
_NEEDED_TO_JOIN = frozenset({"trace_operations", "trace_windows"})
# Ranks whose clocks differ by more, and whose steps do not match, are of different jobs.
_CLOCK_SKEW_NS = 3600 * 10**9


def ingest(request: Request, draft: Draft, corrections: Corrections) -> None:
    """Adds the new windows, and files each window under its attempt with the job's step numbers.

    With no input, it only brings the stored windows in line with the step table.
    """
    run = draft.run()
    held = [key for key, part in run.parts.items() if part.kind == _KIND]
    if held and not _NEEDED_TO_JOIN.isdisjoint(run.listing.expired):
        if not request.inputs:
            return
        raise LakeError(
            f"job {draft.id} has had its detail expired from the lake, so traces cannot be "
            "added to it; ingest into a new job"
        )
    if not request.inputs and not _table_renumbers(run, held):
        return
    warnings: list[str] = []
    windows = _stored(run, held, with_operations=True)
    windows += _read(request, draft, held, corrections, warnings) if request.inputs else ()
    release_freed_memory()

    windows, copies = without_copies(windows, corrections)
    clock = TableClock(run)
    fits = clock.fit(windows)
    offsets = step_offsets(windows, fits)
    offsets |= {window: 0 for window in windows if window.key and corrections.steps_numbered}
    profiles = _named(sort_into_attempts(windows, fits, offsets), held)
    if not any(part.info.source == "step_table" for part in run.parts.values()):
        check_restarts_are_shown(list(profiles.values()))
    _reread_if_misplaced(profiles, offsets, copies, corrections)

    changed = _move_stored(draft, profiles, offsets, copies)
    outdated = tuple(f"{window.facts.file}: " for window in copies)
    earlier = [text for key in held for text in run.parts[key].notes.get(history.WARNINGS_NOTE, [])]
    warnings = [text for text in earlier if not text.startswith(outdated)] + warnings
    warnings = list(dict.fromkeys(warnings + corrections.warnings))
    jobs = {}
    for key in changed:
        # --hosts describes the latest attempt.
        hosts = request.hosts if key == list(profiles)[-1] else {}
        jobs[key] = TracedJob(profiles[key], hosts, draft.writer(key, _KIND).previous)
    if not corrections.steps_aligned:
        _align_step_numbers(list(jobs.values()), corrections)
    for key, job in jobs.items():
        writer = draft.writer(key, _KIND)
        writer.notes[history.GROUPS_NOTE] = job.declared
        writer.notes[history.WARNINGS_NOTE] = warnings
        writer.notes[history.ALIGNED_NOTE] = all(window in fits for window in job.windows)
        write_joined(writer, job, warnings + clock.warnings)
        # Clocks can be hours apart within one job, so its collectives have the last word.
        if writer.notes["matching"] == "foreign":
            _refuse_if_run_apart(job)
    for key in set(held) - set(profiles):
        draft.remove(key)


def _stored(run: Run, keys: list[str], *, with_operations: bool) -> list[Window]:
    return [
        window
        for key in keys
        for window in history.stored_windows(
            key,
            run.own(key),
            run.parts[key].notes.get(history.GROUPS_NOTE, []),
            with_operations=with_operations,
        )
    ]


def _table_renumbers(run: Run, keys: list[str]) -> bool:
    """Whether the table has something new to say of a stored window. A live table rarely has."""
    waiting = [key for key in keys if not run.parts[key].notes.get(history.ALIGNED_NOTE)]
    clock = TableClock(run)
    fits = clock.fit(windows := _stored(run, waiting, with_operations=False))
    untold = any(
        text not in run.parts[key].info.warnings for text in clock.warnings for key in waiting
    )
    all_fit = bool(windows) and len(fits) == len(windows)
    return untold or all_fit or any(fit.offset for fit in fits.values())


def _named(attempts: list[list[Window]], held: list[str]) -> dict[str, list[Window]]:
    """A key for each attempt's part: that of its stored windows if it can, or else a new one."""
    unused = (key for n in itertools.count(1) if (key := f"{_KIND}-{n}") not in held)
    profiles: dict[str, list[Window]] = {}
    for windows in attempts:
        stored = (w.part for w in windows if w.key is None and w.part not in profiles)
        profiles[next(stored, None) or next(unused)] = windows
    return profiles


def _reread_if_misplaced(
    profiles: dict[str, list[Window]],
    offsets: dict[Window, int],
    copies: list[Window],
    corrections: Corrections,
) -> None:
    """A new window's rows went to the lake as it was read, before its place was known."""
    misplaced = any(window.key for window in copies)
    for key, windows in profiles.items():
        for window in windows:
            if window.key and (window.part != key or offsets[window]):
                corrections.parts[window.key], misplaced = key, True
                corrections.step_offsets[window.key] += offsets[window]
    corrections.steps_numbered = True
    if misplaced:
        raise RereadError(corrections)


def _move_stored(
    draft: Draft,
    profiles: dict[str, list[Window]],
    offsets: dict[Window, int],
    copies: list[Window],
) -> list[str]:
    """Moves and renumbers stored windows. Returns the parts that must be joined again."""
    moves: dict[str, dict[Window, tuple[JobWriter | None, int]]] = defaultdict(dict)
    changed = {window.part for window in copies}
    for window in copies:
        moves[window.part][window] = (None, 0)
    for key, windows in profiles.items():
        for window in windows:
            if window.key is None and (window.part != key or offsets[window]):
                moves[window.part][window] = (draft.writer(key, _KIND), offsets[window])
                changed |= {key, window.part}
            elif window.key or not draft.parts[key].notes.get(history.ALIGNED_NOTE):
                changed.add(key)
    for key, own in moves.items():
        history.move_rows(draft.writer(key, _KIND), own)
        for window, (_, offset) in own.items():
            window.renumber(offset)
    return [key for key in profiles if key in changed]


def _refuse_if_run_apart(job: TracedJob) -> None:
    """Refuses ranks that ran the same steps long apart and at different speeds."""
    by_first_step: dict[int, list[Window]] = defaultdict(list)
    for window in job.windows:
        facts = window.facts
        if facts.wall_clock and facts.first_step is not None and facts.step_source == "markers":
            by_first_step[facts.first_step].append(window)
    for step, windows in by_first_step.items():
        early, *_, late = (w.facts for w in sorted(windows * 2, key=lambda w: w.facts.start_ns))
        gap = late.start_ns - early.end_ns
        if gap > _CLOCK_SKEW_NS:
            cause = f"ranks {early.rank} and {late.rank} ran step {step} {one_run.apart(gap)}"
            raise one_run.two_jobs([early.file, late.file], f"{cause}, and at different speeds")


def _read(
    request: Request, draft: Draft, held: list[str], corrections: Corrections, warnings: list[str]
) -> Iterator[Window]:
    inputs = in_order_of_host(request.inputs)
    numbering = Numbering(draft.parts[key].notes for key in held)
    read = partial(read_files, options=request.options)
    batches = read_in_batches(read, inputs, request.map, _FILES_PER_PROCESS)
    results = (result for _, batch in batches for result in batch)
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
        limits.check_world_size(key[0], rank + 1)
        facts = place(rows, rank, corrections.step_offsets[key])
        part = corrections.parts.get(key, held[-1] if held else f"{_KIND}-1")
        write_rank(draft.writer(part, _KIND), rows, rank)
        numbering.save(draft.writer(part, _KIND).notes)
        yield Window(facts, rows.timeline.steps, rows.timeline.operations, rows.groups, part, key)

    for item, result in zip(inputs, results, strict=True):
        request.advance(item.source.size)
        warnings += result.warnings
        errors += [result.error] if result.error else []
        for index, rows in enumerate(result.windows):
            rank = rows.rank if rows.rank is not None else rows.rank_hint
            if rank is None and rows.identity:
                rank = numbering.rank(rows.identity, taken)
                warnings += [NUMBERED_WARNING] if rank else []
            if rank is None:
                nameless.append(((item.file.name, index), rows))
            else:
                yield from accept((item.file.name, index), rows, rank)
    if len(errors) == len(request.inputs):
        raise errors[0]
    warnings += [f"{error}; the file is left out" for error in errors]
    if len(nameless) == 1 and not taken and not held:
        warnings.append(f"{nameless[0][0][0]}: no rank in its content or name; taken as rank 0")
        yield from accept(*nameless[0], 0)
    elif nameless:
        # A guessed rank could end up in a verdict.
        cause = "no rank in its content or name; put one in the name, as in rank-3.json"
        if not taken:
            raise InputError(nameless[0][0][0], cause)
        warnings += [f"{file}: {cause}; the file is left out" for (file, _), _ in nameless]


def _align_step_numbers(jobs: list[TracedJob], corrections: Corrections) -> None:
    if ranks := sorted({rank for job in jobs for rank in _shift_to_peers(job, corrections)}):
        corrections.warnings.append(
            f"The profiler of rank {listed(ranks)} started in another step than its peers'; its "
            "steps are renumbered to match theirs."
        )
        corrections.steps_aligned = True
        raise RereadError(corrections)


def _shift_to_peers(job: TracedJob, corrections: Corrections) -> set[int]:
    """Notes the offsets that give a new window its peers' step numbers, and returns whose."""
    shifts = dict(
        zip(job.members.rank.tolist(), step_shifts(job.ops, len(job.members)), strict=True)
    )
    moved = [window for window in job.windows if window.key and shifts[window.facts.rank]]
    lowest = min(((w.facts.first_step or 0) + shifts[w.facts.rank] for w in moved), default=0)
    # Inferred steps count from zero, so a rank that started earlier moves the others up.
    lift = -lowest if lowest < 0 and all(window.key for window in job.windows) else 0
    for window in job.windows if moved else ():
        if window.key:
            corrections.step_offsets[window.key] += int(shifts[window.facts.rank] + lift)
    return {window.facts.rank for window in moved}
