"""Checks each rank's steps against its peers', and makes the rows of `steps` from what is left."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from laggard.timeline.columns import (
    Integers,
    Mask,
    group_median,
    group_min,
    group_mode,
    number_groups,
)
from laggard.timeline.flaws import GARBLED, Flaw, Flaws
from laggard.timeline.job import JobOperations, JobSteps, Members
from laggard.timeline.join import Joined
from laggard.timeline.late_start import LateStarts, find_late_starts
from laggard.units import duration, ranks_named

_PARTS = ("compute_ns", "dataload_ns", "gc_ns", "checkpoint_ns")
_WAITS = ("comm_ns", "blocked_ns", "wait_ns")
_FLAW_WARNINGS = {
    Flaw.LOST_KERNELS: (
        "Kernel records are lost in {}, so that time is unmeasured. The profiler's buffer may have "
        "overflowed; record fewer steps."
    ),
    Flaw.LOST_COMMUNICATION: "Communications are lost in {}, so that time is unmeasured.",
    Flaw.CLOCK_JUMP: (
        "A clock jumped in {}, so that time is unmeasured. The steps after it are aligned afresh."
    ),
}


@dataclass(frozen=True)
class CheckedSteps:
    # The rows of `steps`: repaired where they can be, and null where they cannot be trusted.
    public: pl.DataFrame
    # The rows of `trace_steps`.
    recorded: pl.DataFrame
    measured: tuple[str, ...]
    warnings: list[str]


def check_steps(
    steps: JobSteps, ops: JobOperations, members: Members, joined: Joined, loader_spans: bool
) -> CheckedSteps:
    row = steps.rows_of(ops)
    flaws = steps.flaws | joined.jumps.spoiled * np.int8(Flaw.CLOCK_JUMP)
    calls = np.bincount(row, minlength=len(steps))
    lost = _lost_a_communication(steps, joined.topology.stage[steps.member], calls, flaws == 0)
    flaws = flaws | lost * np.int8(Flaw.LOST_COMMUNICATION)
    wait = _exposed_waits(steps, ops, joined, row)
    comparable = (flaws == 0) & (wait >= 0) & (calls > 0) & joined.step_aligned
    pipelined = bool(joined.topology.stage.any())
    starts = find_late_starts(steps, joined.step_start_ns, wait, comparable, pipelined)

    recorded = pl.DataFrame(steps.arrays()).drop("member")
    recorded = recorded.with_columns(
        rank=members.rank[steps.member],
        all_flaws=flaws,
        moved_ns=starts.moved_ns,
        excess_ns=starts.moved_ns + _beyond_sound_peers(steps, flaws),
    )
    measured = (*(_WAITS if len(ops) else ()), *(n for n in _PARTS if getattr(steps, n).any()))
    work = pl.col("step_ns") - pl.col("comm_ns")
    if not len(ops) and len(members) > 1 and steps.compute_ns.any():
        # Ranks that run together wait for each other, and here that would look like idling.
        measured = tuple(name for name in measured if loader_spans or name != "dataload_ns")
        work = pl.sum_horizontal(measured)
    moved = pl.col("moved_ns")
    public = recorded.with_columns(wait_ns=pl.Series(wait).replace(-1, None), work_ns=work)
    public = public.with_columns(
        (pl.col(_WAITS) - moved).clip(lower_bound=0),
        start_ns=pl.col("start_ns") + moved,
        step_ns=pl.col("step_ns") - pl.col("excess_ns"),
    ).select(
        *("rank", "step", "start_ns", "step_ns"),
        *(pl.when(pl.col("all_flaws") == 0).then(n).alias(n) for n in ("work_ns", *measured)),
    )
    ranks = members.rank[steps.member].astype(np.int64)
    warnings = [*_flaw_warnings(ranks, flaws), *_start_warnings(ranks, steps.step, starts)]
    if not len(ops) and members.world_size > 1:
        warnings.append("The traces hold no communication, so they do not show who waits for whom.")
    return CheckedSteps(public, recorded, measured, warnings)


def _exposed_waits(steps: JobSteps, ops: JobOperations, joined: Joined, row: Integers) -> Integers:
    """Each step's exposed time spent waiting for peers; -1 where that cannot be told."""
    # Compute hides the start of an operation, so its transfer is the first part to be exposed.
    exposed = np.maximum(ops.exposed_ns - (ops.duration_ns - joined.wait_ns), 0)
    told = joined.wait_ns >= 0
    wait = np.bincount(row[told], exposed[told], len(steps)).astype(np.int64)
    unknown = (np.bincount(row[told], minlength=len(steps)) == 0) & (steps.comm_ns > 0)
    return np.where(unknown, -1, np.minimum(wait, steps.comm_ns))


def _beyond_sound_peers(steps: JobSteps, flaws: Flaws) -> Integers:
    """A garbled step took as long as the same step did elsewhere. Gives the rest of its length."""
    garbled = (flaws & GARBLED) != 0
    if not garbled.any():
        return np.zeros(len(steps), np.int64)
    step, count = number_groups(steps.step)
    elsewhere = group_median(step[~garbled], steps.step_ns[~garbled], count)[step]
    return np.where(garbled, np.nan_to_num(steps.step_ns - elsewhere), 0).astype(np.int64)


def _lost_a_communication(steps: JobSteps, stage: Integers, calls: Integers, sound: Mask) -> Mask:
    """A rank has none while its peers have some, or lacks more than it does in other steps."""
    member, calls = steps.member[sound], calls[sound]
    peers, groups = number_groups(stage[sound], steps.step[sound])
    behind = group_mode(peers, calls, groups)[peers] - calls
    as_a_rule = group_min(member, behind, int(member.max(initial=0)) + 1)[member].clip(min=0)
    lost = np.zeros(len(steps), np.bool_)
    lost[sound] = (behind > as_a_rule) | ((calls == 0) & (np.bincount(peers, calls)[peers] > 0))
    return lost


def _flaw_warnings(rank: Integers, flaws: Flaws) -> list[str]:
    warnings = []
    for flaw, sentence in _FLAW_WARNINGS.items():
        if cells := rank[(flaws & flaw) != 0].tolist():
            steps = "1 step" if len(cells) == 1 else f"{len(cells):,} steps"
            warnings.append(sentence.format(f"{steps} of {ranks_named(sorted(set(cells)))}"))
    return warnings


def _start_warnings(rank: Integers, step: Integers, starts: LateStarts) -> list[str]:
    late = np.flatnonzero(starts.late_ns)
    if not len(late):
        return []
    ranks, worst = ranks_named(np.unique(rank[late]).tolist()), int(starts.late_ns.argmax())
    return [
        f"The profiler of {ranks} started late, by up to {duration(int(starts.late_ns[worst]))} in "
        f"step {step[worst]}. The other ranks' wait for it is not counted."
    ]
