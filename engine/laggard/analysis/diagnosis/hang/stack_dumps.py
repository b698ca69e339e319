"""What py-spy's dumps show of a hang: who waits for peers, and who stands somewhere else."""

import re

import polars as pl

from laggard.analysis.diagnosis.hang.processes import place
from laggard.analysis.diagnosis.hang.standstill import Standstill, standstill
from laggard.analysis.diagnosis.results import Finding, Frame
from laggard.lake import StoredJob
from laggard.lake.sqltext import literal
from laggard.readers.rank_status import RankState, Stack, StackFrame
from laggard.units import ranks_named

# Where a host blocks for its peers, or for a device that waits for them.
_WAITING = re.compile(
    r"(^|/)(distributed_c10d|p2p_communication|_functional_collectives)\.py "
    r"|(^|/)(torch|cuda)/.*\.py (\w+\.)?synchronize$|(^|/)multihost_utils\.py "
    r"|(^|/)torch/distributed/.*\.py (\w+\.)?_?(wait|batch_p2p|sync_(module|params))\w*$"
)
_LOADING = re.compile(r"(^|/)dataloader\.py$")
_MOST_FRAMES, _MOST_NAMED = 5, 3
_SCATTERED = (
    "The py-spy dumps show ranks at several places, as in a moving job. If it is hung, collect "
    "flight recorder dumps or two RAS reports."
)
_ONE_MOMENT = (
    "A py-spy dump shows one moment, and these are taken to be of a hang. Dump every rank again a "
    "minute later to be sure."
)


def hang_in_dumps(job: StoredJob, rows: pl.DataFrame) -> tuple[Finding | None, list[str]]:
    """`rows` are those of `stack_dumps`. Returns the hang, if there is one, and warnings."""
    dumps = _dumps(rows)
    states = [_state(rank, own[-1]) for rank, own in dumps.items()]
    if len(states) < 2:
        return None, ["One process's stack cannot show who is at fault; dump every rank."]
    repeated = [own[-2:] for own in dumps.values() if len(own) > 1]
    # The culprit may spin in a loop of its own, but those who wait for it stand still.
    if 2 * sum(before != now for before, now in repeated) > len(repeated):
        return None, ["Most ranks stand elsewhere in their last two dumps, so the job was moving."]
    found = _who(states)
    if found is None:
        return None, [_SCATTERED]
    culprits = (
        rows.filter(pl.col("rank").is_in(found.culprits)).unique("rank", keep="last").sort("rank")
    )
    origins = [
        f"rank {row['rank']} is process {row['pid']} in {row['source']}"
        for row in culprits.head(_MOST_NAMED).iter_rows(named=True)
    ]
    known = job.read("ranks").filter(pl.col("rank").is_in(found.culprits))["host"]
    is_named = rows.select((pl.col("rank") == pl.col("named_rank")).fill_null(False).all()).item()
    where = place(found.frames[0]) if found.frames else "place"
    finding = Finding(
        cause="hang",
        ranks=found.culprits,
        hosts=sorted(set(filter(None, known if is_named else culprits["host"]))),
        pattern="persistent",
        first_step=None,
        last_step=None,
        lost_fraction=None,
        lost_gpu_hours=None,
        evidence=[found.why, *found.places, *origins],
        sql=(
            "SELECT rank, source, place, depth, function, file, line FROM stack_dumps "
            f"WHERE job = {literal(job.id)} ORDER BY ALL"
        ),
        action=(
            f"Find what keeps {ranks_named(found.culprits)} in {where}, then restart from the last "
            "checkpoint."
            if found.culprits
            else f"No rank stands out; most are in {where}. Check what they all depend on there, "
            "and collect flight recorder dumps, which also see the GPU."
        ),
        frames=[
            Frame(function=frame.function, file=frame.file, line=frame.line, extra_ns=None)
            for frame in found.frames[:_MOST_FRAMES]
        ],
    )
    return finding, [] if 2 * len(repeated) > len(states) else [_ONE_MOMENT]


def _dumps(rows: pl.DataFrame) -> dict[int, list[list[StackFrame]]]:
    """Each rank's Python stacks, the latest last. Native frames differ from moment to moment."""
    python = rows.filter(pl.col("file").str.contains(r"\.py$|^<"))
    stacks = python.sort("rank", "saved_ns", "source", "place", "depth").group_by(
        "rank", "saved_ns", "source", "place", maintain_order=True
    )
    dumps: dict[int, list[list[StackFrame]]] = {}
    for rank, *columns in (
        stacks.agg(*StackFrame._fields).select("rank", *StackFrame._fields).rows()
    ):
        dumps.setdefault(rank, []).append(
            [StackFrame(*each) for each in zip(*columns, strict=True)]
        )
    return dumps


def _state(rank: int, frames: list[StackFrame]) -> RankState:
    waits = _WAITING.search(f"{frames[0].file} {frames[0].function}")
    loads = any(_LOADING.search(frame.file) for frame in frames)
    return RankState(
        rank=rank,
        state="running",
        step=None,
        waits=0,
        phase="waiting" if waits else "loading" if loads else "",
        on_device=False,
        stacks=[Stack("MainThread", True, frames)],
    )


def _who(states: list[RankState]) -> Standstill | None:
    """None if the stacks show no pattern."""
    waiting = sum(state.phase == "waiting" for state in states)
    found = standstill(states)
    if 2 * waiting >= len(states) or not (waiting or found.culprits):
        together = waiting or len(found.places) == 1
        return found if together else None
    if not waiting:
        return found
    # On a GPU, most may wait in any read of a result. Those seen in a collective are not at fault.
    others = standstill([state for state in states if state.phase != "waiting"])
    culprits = others.culprits if 2 * len(others.culprits) < len(states) else []
    if not culprits and len(others.places) > 1:
        return None
    return Standstill(culprits, others.why, False, others.frames, found.places)
