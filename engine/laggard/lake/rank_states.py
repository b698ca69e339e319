"""The states of a job's processes, to and from the tables `rank_states` and `stacks`."""

import dataclasses
from collections import defaultdict

import polars as pl

from laggard.lake.snapshot import Snapshot, frame_schema
from laggard.readers.rank_status import RankState, Stack, StackFrame


def state_rows(states: list[RankState]) -> pl.DataFrame:
    schema = frame_schema("rank_states")
    return pl.DataFrame({name: [getattr(s, name) for s in states] for name in schema}, schema)


def stack_rows(states: list[RankState]) -> pl.DataFrame:
    rows = [
        (s.rank, s.started_ns, s.stack_source, stack.thread, stack.is_training, depth, *frame)
        for s in states
        for stack in s.stacks
        for depth, frame in enumerate(stack.frames)
    ]
    return pl.DataFrame(rows, frame_schema("stacks"), orient="row")


def stored_states(job: Snapshot | None) -> list[RankState]:
    if job is None or not job.files("rank_states"):
        return []
    stacks: dict[tuple[int, int | None], list[Stack]] = defaultdict(list)
    sources = {}
    for rank, started_ns, source, thread, trains, depth, *frame in job.read("stacks").iter_rows():
        own = stacks[rank, started_ns]
        if not (depth and own):
            own.append(Stack(thread, trains, []))
        own[-1].frames.append(StackFrame(*frame))
        sources[rank, started_ns] = source
    states = [RankState(**row) for row in job.read("rank_states").iter_rows(named=True)]
    return [
        dataclasses.replace(s, stacks=stacks[key], stack_source=sources.get(key))
        for s in states
        for key in [(s.rank, s.started_ns)]
    ]
