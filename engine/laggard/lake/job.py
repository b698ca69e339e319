"""A job in the lake, and the views of its recordings, attempts and steps."""

import dataclasses
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Protocol

import msgspec
import polars as pl

from laggard.errors import UsageError
from laggard.lake import layout
from laggard.lake.cluster import Cluster, cluster_manifest
from laggard.lake.info import JobInfo
from laggard.lake.manifest import DataFile, Manifest
from laggard.lake.run import Run
from laggard.lake.selection import EVERY_STEP, Selection, Steps
from laggard.lake.snapshot import Snapshot, Storage
from laggard.lake.tables import TABLES
from laggard.lake.writer import Writer


class JobLake(Storage, Protocol):
    """What the readers of a job need of the lake that holds it."""

    @property
    def location(self) -> str: ...

    def cluster(self) -> Cluster: ...

    def write(self, job: str) -> AbstractContextManager[Writer]: ...


class StoredJob(Snapshot):
    """One job in the lake, or a view of a part of it. A view reads like any other job.

    A job reads as all its recordings together: `steps` is the longest history that tells ranks
    apart, and the tables of detail, such as `events`, are the profile's.
    """

    lake: JobLake

    def __init__(
        self, lake: JobLake, job: str, listing: Manifest, selection: Selection | None = None
    ) -> None:
        super().__init__(lake, layout.job_scope(job), listing)
        self.id = job
        # Whether this is a view. What is concluded from a view is not stored with the job.
        self.is_partial = selection is not None
        self._selection = selection or Selection(Run(lake, self._scope, listing))
        self._derived: dict[str, list[DataFile]] = {}

    def __repr__(self) -> str:
        return f"StoredJob({self.id!r}, {self.lake!r})"

    @cached_property
    def info(self) -> JobInfo:
        assert self._manifest.info is not None
        return self._selection.info if self.is_partial else self._manifest.info

    @property
    def notes(self) -> dict[str, Any]:
        own = self._selection.notes
        return own if self.is_partial else own | self._manifest.notes

    @property
    def recordings(self) -> tuple[str, ...]:
        """The kinds of recording that it holds, such as "step_table" and "trace"."""
        parts = self._selection.run.parts
        return tuple(dict.fromkeys(parts[key].kind for key in self._selection.keys))

    @property
    def history_kind(self) -> str:
        """The kind of recording that `steps` and `info` come from."""
        return self._selection.run.parts[self._selection.history[0]].kind

    def recording(self, kind: str) -> "StoredJob | None":
        """That recording alone, with the step numbers and host names of the whole run."""
        if kind not in self.recordings:
            return None
        return self if len(self.recordings) == 1 else self._view(kind=kind)

    @property
    def attempt(self) -> int | None:
        """The number of its one attempt, counted from 1. None if it has several."""
        numbers = self._selection.attempts
        return numbers[0] if len(numbers) == 1 else None

    def attempts(self) -> "list[StoredJob]":
        """A view of each attempt, with its own ranks and all the steps that it ran."""
        chosen = self._selection
        alone = chosen.attempt is not None or all(
            len(chosen.run.attempts_of(key)) == 1 for key in chosen.keys
        )
        if len(chosen.attempts) == 1 and alone:
            return [self]
        views = (self._view(spans={n: steps}, attempt=n) for n, steps in self._spans().items())
        return [view for view in views if view.recordings]

    def between(self, first_step: int | None, last_step: int | None) -> "StoredJob":
        """A view of an inclusive range of steps. None leaves that end open."""
        first = EVERY_STEP[0] if first_step is None else max(first_step, EVERY_STEP[0])
        last = EVERY_STEP[1] if last_step is None else min(last_step, EVERY_STEP[1])
        periods, spans = self._selection.run.periods, dict[int, Steps]()
        for number, (low, high) in self._spans().items():
            period = periods[number]
            if period.first_step is not None:
                low, high = max(low, first, period.first_step), min(high, last)
                spans |= {number: (low, high)} if low <= min(high, period.last_step) else {}
        view = self._view(spans=spans)
        if not view.recordings or not view.info.steps:
            info = self.info
            held = f"{info.first_step} to {info.last_step}" if info.steps else "not recorded"
            raise UsageError(f"job {self.id} has none of those steps; its steps are {held}")
        return view

    def since(self, time_ns: int) -> "StoredJob":
        """A view of the steps that began at that Unix time or later."""
        if not self.info.has_wall_clock:
            raise UsageError(f"job {self.id} has no wall-clock times; choose its steps by number")
        spans, earlier = {}, self._spans()
        for view in self.attempts():
            assert view.attempt is not None
            first, last = earlier[view.attempt]
            if view.info.steps and (view.info.start_ns or 0) < time_ns:
                begun = view.sql("SELECT min(step) FROM steps WHERE start_ns >= ?", [time_ns])
                if (first := begun.item()) is None:
                    continue
            elif (view.info.end_ns or time_ns) < time_ns:
                continue
            ran_from = self._selection.run.periods[view.attempt].first_step
            spans[view.attempt] = (first if ran_from is None else max(first, ran_from), last)
        if not spans:
            ended = pl.from_epoch(pl.Series([self.info.end_ns]), "ns").item()
            raise UsageError(
                f"job {self.id} has no step that recent; it was last seen on "
                f"{ended:%Y-%m-%d at %H:%M:%S} UTC"
            )
        return self._view(spans=spans)

    def _spans(self) -> dict[int, Steps]:
        chosen = self._selection
        return {n: chosen.spans[n] if chosen.spans else EVERY_STEP for n in chosen.attempts}

    def _view(self, **changes: Any) -> "StoredJob":
        selection = dataclasses.replace(self._selection, **changes)
        return StoredJob(self.lake, self.id, self._manifest, selection)

    def _listed(self, table: str) -> list[DataFile]:
        chosen = self._selection
        if not self.is_partial and (self._manifest.parts or table != "attempts"):
            return super()._listed(table)
        if table not in self._derived:
            self._derived[table] = chosen.step_files if table == "steps" else chosen.files(table)
        return self._derived[table]

    def _visible(self, tables: list[str]) -> dict[str, Manifest]:
        own = [table for table in tables if TABLES[table].partition == "job"]
        files = tuple(file for table in own for file in self._listed(table))
        info = self.info if "jobs" in tables else self._manifest.info
        visible = {self._scope: msgspec.structs.replace(self._manifest, files=files, info=info)}
        if len(own) < len(tables):
            visible[layout.CLUSTER] = cluster_manifest(self.lake.store)
        return visible
