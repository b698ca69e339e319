"""Writes the tables of a traced job that take all ranks to fill."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import polars as pl
import pyarrow as pa

from laggard.ingestion.request import Placement
from laggard.ingestion.trace.steps import check_steps
from laggard.ingestion.trace.windows import Window, WindowFacts
from laggard.lake import JobWriter, StoredJob
from laggard.lake.info import JobInfo
from laggard.lake.step_files import write_steps
from laggard.lake.tables import TABLES
from laggard.readers.spans import Op
from laggard.timeline.columns import (
    Integers,
    group_max,
    group_median,
    number_groups,
)
from laggard.timeline.communicators import Communicators, assign_communicators
from laggard.timeline.flaws import GARBLED
from laggard.timeline.job import JobOperations, JobSteps, Members
from laggard.timeline.join import Joined, join_ranks, ranks_never_meet, sequence_numbers
from laggard.timeline.rank import Operations, Steps
from laggard.timeline.step_alignment import out_of_step
from laggard.units import ranks_named

_OPS = pa.array([op.name.lower() for op in Op])
# Sends and receives that name no communicator.
_UNNAMED = "p2p"
_ROWS_AT_ONCE = 2**20
_FEW_MATCHED = 0.5
_WELL_MATCHED = 0.85
# A share of a step.
_LONG_ALONE = 0.1


class TracedJob:
    """All windows of one attempt, laid end to end by rank and time."""

    def __init__(
        self, windows: list[Window], hosts: Mapping[int, Placement], previous: StoredJob | None
    ) -> None:
        self.windows = sorted(windows, key=lambda w: (w.facts.rank, w.facts.start_ns))
        self.facts = [window.facts for window in self.windows]
        self.known = known = Communicators()
        _index_groups(self.windows, known)
        self.declared = [dataclasses.astuple(group) for group in known.groups]
        self.places = _places(self.facts, {}, previous)
        # Ranks of one host share a clock, whoever names the host.
        self.members = _members(self.facts, _places(self.facts, hosts, previous), known)
        member = self.members.index_of(tuple(fact.rank for fact in self.facts))
        steps = Steps.join([window.steps for window in self.windows])
        owner = np.repeat(member, [len(window.steps) for window in self.windows])
        self.steps = JobSteps(**steps.arrays(), member=owner).take(np.lexsort((steps.step, owner)))
        parts = [window.operations for window in self.windows]
        owner = np.repeat(member, [len(part) for part in parts])
        self.ops = JobOperations(**Operations.join(parts).arrays(), member=owner)
        self.recorded = {"group": self.ops.group.copy(), "peer": self.ops.peer.copy()}
        assign_communicators(self.ops, self.members, known)


def _index_groups(windows: list[Window], known: Communicators) -> None:
    """Makes each window's `operations.group` an index into `known`."""
    indexes: dict[int, np.ndarray] = {}
    for window in windows:
        # Stored windows share one long list of groups.
        if id(window.groups) not in indexes:
            indexes[id(window.groups)] = np.array([*map(known.add, window.groups), -1], np.int32)
        window.operations.group = indexes[id(window.groups)][window.operations.group]


def write_joined(writer: JobWriter, job: TracedJob, warnings: list[str]) -> None:
    origin = job.facts[0].start_ns
    joined = join_ranks(
        job.ops, job.steps, job.members, job.known, job.recorded["group"] >= 0, origin
    )
    for table in ("ranks", "collectives", "communicators", "trace_operations", "trace_windows"):
        writer.drop(table)
    writer.drop("trace_steps")
    writer.append(
        "trace_windows", pl.DataFrame(map(dataclasses.asdict, job.facts), infer_schema_length=None)
    )
    writer.append("ranks", _ranks(job, joined))
    _write_operations(writer, job, joined)
    loader_spans = any(fact.loader_spans for fact in job.facts)
    steps = check_steps(job.steps, job.ops, job.members, joined, loader_spans)
    write_steps(writer, steps.public)
    writer.append("trace_steps", steps.recorded)
    writer.notes["clock_jumps"] = _clock_jumps(job, joined)
    writer.notes["clock_origin_ns"] = origin
    writer.notes["matching"] = _matching(job, joined)
    writer.info = _info(job, joined, steps.measured, [*warnings, *steps.warnings])


def _matching(job: TracedJob, joined: Joined) -> str:
    """ "sound" enough to replay, "poor", or so "foreign" that the files are not of one job."""
    judged = joined.match[~np.isin(job.ops.step, _garbled_steps(job, joined))]
    share = float(np.mean(judged >= 0)) if len(judged) else 1.0
    apart = len(job.members) > 1 and (
        share < _FEW_MATCHED or ranks_never_meet(job.ops, job.members, joined.match)
    )
    if apart and out_of_step(job.steps.member, job.steps.step, job.steps.step_ns):
        return "foreign"
    loose = len(job.members) > 1 and (share < _WELL_MATCHED or _waits_for_nobody(job, joined))
    return "poor" if apart or loose else "sound"


def _garbled_steps(job: TracedJob, joined: Joined) -> Integers:
    """Operations of these steps lack partners for a known reason, which has its own warning."""
    return np.unique(job.steps.step[((job.steps.flaws & GARBLED) != 0) | joined.jumps.spoiled])


def _waits_for_nobody(job: TracedJob, joined: Joined) -> bool:
    """Whether a rank usually sits long in unmatched operations, which no replay could shorten."""
    ops, ranks = job.ops, len(job.members)
    if ranks < job.members.world_size or (joined.match >= 0).all():
        return False
    cell, cells = number_groups(ops.member, ops.step)
    step, _ = number_groups(group_max(cell, ops.step, cells))
    whole = np.bincount(step)[step] == ranks
    whole &= ~np.isin(group_max(cell, ops.step, cells), _garbled_steps(job, joined))
    lone = np.bincount(cell, ops.exposed_ns * (joined.match < 0), cells)
    usual = group_median(group_max(cell, ops.member, cells)[whole], lone[whole], ranks)
    return bool((usual > _LONG_ALONE * np.median(job.steps.step_ns)).any())


def _places(
    facts: list[WindowFacts], given: Mapping[int, Placement], previous: StoredJob | None
) -> dict[int, tuple[str | None, int | None]]:
    places = {fact.rank: (fact.host, fact.gpu) for fact in facts}
    # The first format kept what --hosts said among the ranks.
    stored = previous.read("ranks", ["rank", "host", "gpu"]).rows() if previous else []
    held = previous.read("trace_windows", ["rank", "host"]).rows() if previous else []
    recorded = set(held)
    stored = [row for row in stored if row[:2] not in recorded]
    told = [(rank, place.host, place.gpu) for rank, place in given.items()]
    for rank, host, gpu in stored + told:
        if rank in places and host is not None:
            places[rank] = (host, places[rank][1] if gpu is None else gpu)
    return places


def _members(
    facts: list[WindowFacts], places: dict[int, tuple[str | None, int | None]], known: Communicators
) -> Members:
    numbers: dict[str | None, int] = {None: -1}
    host = [numbers.setdefault(name, len(numbers) - 1) for name, _ in places.values()]
    highest = max([facts[-1].rank, *(max(group.ranks) for group in known.groups if group.ranks)])
    least = max([highest + 1, *(group.size or 0 for group in known.groups)])
    world_size = next((fact.world_size for fact in facts if fact.world_size), least)
    return Members(np.array(list(places), np.int32), np.array(host), world_size)


def _ranks(job: TracedJob, joined: Joined) -> pl.DataFrame:
    clocks, topology = joined.clocks, joined.topology
    first = slice(len(job.members))
    hosts, gpus = zip(*job.places.values(), strict=True)
    models = {fact.rank: fact.gpu_model for fact in job.facts if fact.gpu_model}
    return pl.DataFrame(
        {
            "rank": job.members.rank,
            "host": pl.Series(hosts, dtype=pl.String),
            "gpu": pl.Series(gpus, dtype=pl.Int32),
            "gpu_model": pl.Series([models.get(rank) for rank in job.places], dtype=pl.String),
            "stage": _known(topology.stage if topology.stage.any() else topology.stage - 1),
            "replica": _known(topology.replica),
            "clock_offset_ns": clocks.offset_ns[first],
            "clock_drift_ppm": clocks.drift[first] * 1e6,
            "clock_uncertainty_ns": pl.Series(clocks.uncertainty_ns[first])
            .fill_nan(None)
            .cast(pl.Int64),
        }
    )


def _clock_jumps(job: TracedJob, joined: Joined) -> list[list[int]]:
    """A rank, a step, and how much further ahead its clock is from that step on."""
    steps, start = job.steps, joined.step_start_ns
    ahead = joined.clocks.aligned(steps.member, steps.start_ns) - start
    rows = 1 + np.flatnonzero((np.diff(joined.step_clock) != 0) & (np.diff(steps.member) == 0))
    columns = (
        job.members.rank[steps.member[rows]],
        steps.step[rows],
        ahead[rows] - ahead[rows - 1],
    )
    jumps: list[list[int]] = np.column_stack(columns).tolist()
    return jumps


def _write_operations(writer: JobWriter, job: TracedJob, joined: Joined) -> None:
    ops, topology = job.ops, joined.topology
    names = [*job.known.names(), _UNNAMED]
    comm = np.where(ops.group < 0, len(names) - 1, ops.group).astype(np.int32)
    used = np.flatnonzero(np.bincount(comm, minlength=len(names))[:-1]).tolist()
    rows = [
        (
            names[index],
            topology.dimension[index],
            job.known.groups[index].size or len(topology.ranks[index]),
            list(topology.ranks[index]),
        )
        for index in used
    ]
    schema = pl.Schema(TABLES["communicators"].schema)
    writer.append("communicators", pl.DataFrame(rows, schema, orient="row"))
    seq, comm_names = sequence_numbers(ops, joined, comm.astype(np.int64)), pa.array(names)
    for first in range(0, len(ops), _ROWS_AT_ONCE):
        part = slice(first, first + _ROWS_AT_ONCE)
        own = {name: column[part] for name, column in ops.arrays().items()}
        own["rank"] = job.members.rank[own.pop("member")]
        own["comm"] = pa.DictionaryArray.from_arrays(comm[part], comm_names)
        wait = joined.wait_ns[part]
        public = ("rank", "step", "comm", "start_ns", "duration_ns", "exposed_ns")
        collectives = {name: own[name] for name in public} | {
            "seq": _known(seq[part]),
            "op": pa.DictionaryArray.from_arrays(own["op"].astype(np.int32), _OPS),
            "bytes": _known(own["bytes"]),
            "peer": _known(own["peer"]),
            "wait_ns": _known(wait),
            "transfer_ns": pa.array(own["duration_ns"] - wait, mask=wait < 0),
        }
        writer.append("collectives", pa.table(collectives))
        own |= {name: column[part] for name, column in job.recorded.items()}
        own |= {"match": joined.match[part], "arrival_ns": joined.arrival_ns[part]}
        writer.append("trace_operations", pa.table(own))


def _info(
    job: TracedJob, joined: Joined, measured: tuple[str, ...], warnings: list[str]
) -> JobInfo:
    members, numbers = job.members, np.unique(job.steps.step)
    member = members.index_of(tuple(fact.rank for fact in job.facts))
    ends = np.array([(fact.start_ns, fact.end_ns) for fact in job.facts]).T
    start, end = ends - joined.clocks.offset_ns[member]
    dated = all(fact.wall_clock for fact in job.facts)
    return JobInfo(
        source="trace",
        world_size=members.world_size,
        ranks_seen=len(members),
        steps=len(numbers),
        first_step=int(numbers[0]) if len(numbers) else None,
        last_step=int(numbers[-1]) if len(numbers) else None,
        start_ns=int(start.min()) if dated else None,
        end_ns=int(end.max()) if dated else None,
        missing_ranks=tuple(np.setdiff1d(np.arange(members.world_size), members.rank).tolist()),
        measured=measured,
        layout=joined.topology.layout,
        warnings=(*warnings, *_step_warnings(job), *_match_warnings(job, joined)),
    )


def _step_warnings(job: TracedJob) -> list[str]:
    warnings = []
    for source, consequence in (
        ("inferred", "steps were inferred from the repeating pattern and count from 0"),
        ("whole", "nothing repeats, so the whole trace is treated as one step"),
    ):
        if ranks := sorted({fact.rank for fact in job.facts if fact.step_source == source}):
            warnings.append(f"No step markers on {ranks_named(ranks)}: {consequence}.")
    if sum(fact.step_source != "markers" for fact in job.facts) > len(job.members):
        warnings.append(
            "A rank's files are taken as windows of one job, profiled at different times. "
            "Without step markers, files of two jobs would look the same, so check that they "
            "belong together."
        )
    counts = np.bincount(job.steps.member, minlength=len(job.members))
    if short := job.members.rank[counts < counts.max()].tolist():
        warnings.append(f"Fewer whole steps were recorded on {ranks_named(short)} than elsewhere.")
    return warnings


def _match_warnings(job: TracedJob, joined: Joined) -> list[str]:
    match = joined.match[~np.isin(job.ops.step, _garbled_steps(job, joined))]
    lone = int(np.count_nonzero(match < 0))
    if not lone or len(job.members) < 2:
        return []
    return [f"{lone:,} of {len(match):,} communications have no partner on another rank."]


def _known(values: np.ndarray) -> pa.Array:
    """Negative values become null."""
    return pa.array(values, mask=values < 0)
