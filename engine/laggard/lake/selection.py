"""The tables, info and notes of a chosen recording, attempt or range of steps of a run."""

import dataclasses
import hashlib
import io
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from laggard.lake import attempts, step_files
from laggard.lake.attempts import with_schema
from laggard.lake.info import JobInfo
from laggard.lake.manifest import DataFile, ViewFile
from laggard.lake.run import OWN_RANK_NUMBERS, Run
from laggard.lake.tables import TABLES

Steps = tuple[int, int]
EVERY_STEP: Steps = (-(2**62), 2**62)
HISTORY_TABLES = ("steps", "redone_steps")
_NOT_OF_A_PART = ("jobs", "findings", "told_hosts")
_FROM_A_PROFILE = [
    "gpu_model",
    "replica",
    "clock_offset_ns",
    "clock_drift_ppm",
    "clock_uncertainty_ns",
]


@dataclasses.dataclass(frozen=True)
class Selection:
    run: Run
    kind: str | None = None
    # The chosen attempts, each with the steps chosen of it. None chooses everything.
    spans: Mapping[int, Steps] | None = None
    # Set for one attempt by itself, whose steps then include those that were run again later.
    attempt: int | None = None

    @cached_property
    def keys(self) -> list[str]:
        """The parts that have anything in the selection."""
        return [
            key
            for key, part in self.run.parts.items()
            if self.kind in (None, part.kind) and (self.spans is None or self._touches(key))
        ]

    @cached_property
    def attempts(self) -> list[int]:
        covered = {number for key in self.keys for number in self.run.attempts_of(key)}
        return sorted(covered if self.spans is None else covered & set(self.spans))

    @cached_property
    def history(self) -> list[str]:
        """The parts that give `steps`: the longest kind of recording that tells ranks apart."""
        parts = self.run.parts
        best = min(
            (parts[key] for key in self.keys),
            key=lambda part: (not part.info.steps, part.info.ranks_seen < 2),
        )
        return [key for key in self.keys if parts[key].kind == best.kind]

    def providers(self, table: str) -> list[str]:
        """The parts whose rows of a table are shown."""
        if table in HISTORY_TABLES:
            return self.history
        parts = self.run.parts
        holders = [key for key in self.keys if self.run.own_files(key, table)]
        holders = [key for key in holders if parts[key].kind == parts[holders[0]].kind]
        return holders[-1:] if table == "communicators" else holders

    def files(self, table: str) -> list[DataFile]:
        if table in _NOT_OF_A_PART:
            return []
        if table in ("ranks", "attempts"):
            return self.in_memory(table, self.ranks if table == "ranks" else self.placements)
        if table in HISTORY_TABLES:
            return self._history_files(table)
        files = [file for key in self.providers(table) for file in self.run.own_files(key, table)]
        first, last = self._steps
        if self.attempt is not None and self._has_parts_of_several_attempts(table):
            # The first format kept the profiles of all attempts in the same files.
            period = self.run.periods[self.attempt]
            first, last = max(first, period.first_step), min(last, period.last_step)
        if table == "trace_windows" and files and (first, last) != EVERY_STEP:
            inside = (pl.col("first_step") <= last) & (pl.col("last_step") >= first)
            return self.in_memory(table, self.run.over(files).read(table).filter(inside))
        return _cut(files, (first, last)) if "step" in TABLES[table].schema.names else files

    def in_memory(self, table: str, rows: pl.DataFrame) -> list[DataFile]:
        """The rows as a file that is never stored."""
        if rows.is_empty():
            return []
        sink = io.BytesIO()
        if table == "steps":
            step_files.encode_steps_to(sink, rows)
        else:
            with_schema(rows, table).write_parquet(sink)
        content = sink.getvalue()
        digest = hashlib.sha256(content).hexdigest()[:32]
        steps = rows["step"] if "step" in rows else pl.Series([None], dtype=pl.Int64)
        first, last = steps.sort()[[0, -1]]
        key, width = f"{table}/{self.run.scope}/{digest}.parquet", len(TABLES[table].columns)
        file = DataFile(key, rows.height, len(content), digest, width, first, last)
        return [ViewFile.of(file, table, local=content)]

    @cached_property
    def placements(self) -> pl.DataFrame:
        """The selection's rows of `attempts`."""
        rows = self.run.placements.filter(pl.col("attempt").is_in(self.attempts))
        if self.spans is None:
            return rows
        first, last = (
            pl.col("attempt").replace_strict({n: span[end] for n, span in self.spans.items()})
            for end in (0, 1)
        )
        return rows.with_columns(
            pl.col("first_step").clip(first), pl.col("last_step").clip(None, last)
        )

    @cached_property
    def ranks(self) -> pl.DataFrame:
        """The ranks of the recording that gives `steps`, each with its latest placement."""
        run = self.run
        own = pl.concat(run.own(key).read("ranks") for key in self.history)
        own = own.unique("rank", keep="last").sort("rank")
        for key in self.providers("trace_windows")[-1:]:
            own = own.update(run.own(key).read("ranks", ["rank", *_FROM_A_PROFILE]), on="rank")
        part = run.parts[self.history[-1]]
        if part.notes.get(OWN_RANK_NUMBERS) and len(run.parts) > 1:
            return own
        places = self.placements.sort("attempt").unique("rank", keep="last")
        if self.attempt is not None:
            own = own.join(places, on="rank", how="semi").sort("rank")
        # A profile numbers its stages to suit its own graph.
        facts = ["host", "gpu", *(["stage"] if part.kind == "step_table" else [])]
        return own.update(places.select("rank", *facts), on="rank", include_nulls=True)

    @cached_property
    def notes(self) -> dict[str, Any]:
        notes = dict(self.run.parts[self.history[-1]].notes)
        if len(self.history) > 1:
            # Operations are matched within one attempt, so no graph spans several.
            notes.pop("matching", None)
        return notes

    @cached_property
    def info(self) -> JobInfo:
        infos = [self.run.parts[key].info for key in self.keys]
        history = [self.run.parts[key].info for key in self.history]
        info = dataclasses.replace(
            history[-1],
            measured=tuple(dict.fromkeys(name for each in history for name in each.measured)),
            warnings=tuple(dict.fromkeys(text for each in infos for text in each.warnings)),
            ingested_ns=max(each.ingested_ns for each in infos),
        )
        all_of_it = len(history) == 1 and self._shows_all_of(self.history[0])
        if any(each.steps for each in history) and not all_of_it:
            info = self._with_its_ranks(self._with_its_steps(info))
        if info.source == "step_table" and (not all_of_it or len(self.run.parts) > 1):
            stages = self.ranks["stage"].drop_nulls().n_unique()
            info = dataclasses.replace(
                info, layout=info.layout | {"pipeline": stages} if stages > 1 else {}
            )
        return info

    @cached_property
    def _steps(self) -> Steps:
        spans = [self.spans[number] for number in self.attempts] if self.spans else [EVERY_STEP]
        return min(first for first, _ in spans), max(last for _, last in spans)

    def _touches(self, key: str) -> bool:
        assert self.spans is not None
        info = self.run.parts[key].info
        for number in set(self.run.attempts_of(key)) & set(self.spans):
            first, last = self.spans[number]
            if info.first_step is not None and info.last_step is not None:
                if info.first_step <= last and info.last_step >= first:
                    return True
            # Dumps and stacks are of the moment at which an attempt ended.
            elif last >= (self.run.periods[number].last_step or last):
                return True
        return False

    def _has_parts_of_several_attempts(self, table: str) -> bool:
        return any(len(self.run.attempts_of(key)) > 1 for key in self.providers(table))

    def _shows_all_of(self, key: str) -> bool:
        info, (first, last) = self.run.parts[key].info, self._steps
        inside = first <= (info.first_step or 0) and (info.last_step or 0) <= last
        return inside and set(self.run.attempts_of(key)) <= set(self.attempts)

    def _history_files(self, table: str) -> list[DataFile]:
        run, key = self.run, self.history[-1]
        if len(self.history) > 1:
            return self.in_memory(table, self.laid_end_to_end(table))
        if self.attempt is None or len(run.attempts_of(key)) == 1:
            return _cut(run.own_files(key, table), self._steps)
        return list(self._attempt_files(key, self.attempt)) if table == "steps" else []

    def laid_end_to_end(self, table: str) -> pl.DataFrame:
        """For a history in several parts. A step that a later part has too counts as redone."""
        rows = pl.concat(
            self.run.own(key).read("steps", steps=self._steps).with_columns(turn=turn)
            for turn, key in enumerate(self.history)
        )
        latest = pl.col("turn") == pl.col("turn").max().over("step")
        return (
            rows.filter(latest if table == "steps" else ~latest).drop("turn").sort("step", "rank")
        )

    def _attempt_files(self, key: str, attempt: int) -> Iterator[DataFile]:
        """Stored files serve for steps that only this attempt ran. The rest are sorted out."""
        run = self.run
        periods = {number: run.periods[number] for number in run.attempts_of(key)}
        first = max(periods[attempt].first_step, self._steps[0])
        last = min(periods[attempt].last_step, self._steps[1])
        edges = {step for p in periods.values() for step in (p.first_step, p.last_step + 1)}
        edges = {first, last + 1, *(step for step in edges if first < step <= last)}
        for start, stop in pairwise(sorted(edges)) if first <= last else ():
            rivals = {n: p for n, p in periods.items() if p.first_step <= start <= p.last_step}
            kept = _cut(run.own_files(key, "steps"), (start, stop - 1))
            if len(rivals) == 1:
                yield from kept
                continue
            # A file at a time, so that memory stays flat when a long stretch was run again.
            starts = sorted(file.first_step or 0 for file in kept)[1:]
            places = run.placements.filter(pl.col("attempt").is_in(list(rivals)))
            for low, high in pairwise([start, *starts, stop]):
                rows = attempts.runs_of_attempt(run.own(key), (low, high - 1), places, attempt)
                listed = pl.col("rank").is_in(self.ranks["rank"].implode())
                yield from self.in_memory("steps", self._with_own_waits(rows.filter(listed)))

    def _with_own_waits(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Recomputes each wait from the least communication time among this attempt's ranks."""
        stage = pl.col("rank").replace_strict(self.ranks["rank"], self.ranks["stage"].fill_null(0))
        return rows.with_columns(wait_ns=pl.col("comm_ns") - pl.min("comm_ns").over("step", stage))

    @cached_property
    def step_files(self) -> list[DataFile]:
        return self._history_files("steps")

    def _with_its_steps(self, info: JobInfo) -> JobInfo:
        run, count, ends = self.run, 0, list[int]()
        own = run.parts[self.history[0]].info
        unbroken = own.steps == (own.last_step or 0) - (own.first_step or 0) + 1
        for file in self.step_files:
            first, last = file.first_step or 0, file.last_step or 0
            if unbroken and len(self.history) == 1:
                count, ends = count + last - first + 1, [*ends, first, last]
            elif len(steps := run.over([file]).read("steps", ["step"])["step"].unique().sort()):
                count, ends = count + len(steps), [*ends, steps[0], steps[-1]]
        if not ends:
            return dataclasses.replace(info, steps=0, first_step=None, last_step=None)
        info = dataclasses.replace(info, steps=count, first_step=min(ends), last_step=max(ends))
        if info.start_ns is None:
            return info
        view, start = run.over(self.step_files), pl.col("start_ns")
        rows = pl.concat(view.read("steps", steps=(step, step)) for step in {min(ends), max(ends)})
        began, ended = rows.select(start.min(), end=(start + pl.col("step_ns")).max()).row(0)
        # After a rollback, the lowest and highest steps are not the earliest and latest.
        for number in self.attempts if len(self.attempts) > 1 and began is not None else ():
            period, (first, last) = run.periods[number], self._steps
            if period.start_ns is not None and first <= (period.first_step or 0):
                began = min(began, period.start_ns)
            if period.end_ns is not None and (period.last_step or 0) <= last:
                ended = max(ended, period.end_ns)
        return dataclasses.replace(info, start_ns=began, end_ns=ended)

    def _with_its_ranks(self, info: JobInfo) -> JobInfo:
        seen = self.ranks["rank"].to_numpy()
        if len(seen) == info.ranks_seen and self.attempt is None:
            return info
        if info.source == "op_log" or len(self.run.periods) == 1:
            return info
        declared = self.placements.select(pl.max("world_size")).item() or 0
        size = max(declared, int(seen.max(initial=0)) + 1) if info.world_size > 1 else 1
        return dataclasses.replace(
            info,
            world_size=size * info.gpus_per_rank,
            ranks_seen=len(seen),
            missing_ranks=tuple(np.setdiff1d(np.arange(size), seen).tolist()),
        )


def _cut(files: list[DataFile], steps: Steps) -> list[DataFile]:
    """The files that have any of those steps, each marked with the steps to read from it."""
    if steps == EVERY_STEP:
        return files
    found: list[DataFile] = []
    for file in files:
        if file.first_step is None or file.last_step is None:
            continue
        first, last = max(file.first_step, steps[0]), min(file.last_step, steps[1])
        if (first, last) == (file.first_step, file.last_step):
            found.append(file)
        elif first <= last:
            found.append(ViewFile.of(file, file.table, first_step=first, last_step=last, cut=True))
    return found
