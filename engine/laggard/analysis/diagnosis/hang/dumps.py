"""The verdict on flight recorder dumps: whether the job is hung, and on whom."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from laggard.analysis.diagnosis.hang.flight_state import FlightState, Progress
from laggard.analysis.diagnosis.hang.movement import sign_of_movement
from laggard.analysis.diagnosis.results import Coverage, Diagnosis, Finding
from laggard.lake import StoredJob
from laggard.lake.sqltext import literal
from laggard.units import ranks_named

_EVIDENCE_LINES = 8
_NOTHING_PENDING = (
    "no operation is pending on any rank, so the job was not hung in one when the dumps were "
    "written; to look for a slow rank, collect profiler traces"
)
_ONE_RANK = "one rank's dump cannot show who is at fault; collect the dump of every rank"
_WRITTEN_AT_TIMEOUT = (
    "a dump does not say how long its operations have been pending; this takes them to be stuck, "
    "as they are when a timeout wrote the dumps"
)


class Charge(NamedTuple):
    """Ranks at fault, and why."""

    ranks: list[int]
    evidence: str


def diagnose_hang(job: StoredJob) -> Diagnosis:
    state = FlightState(job)
    info = job.info
    warnings = list(info.warnings)
    if info.missing_ranks:
        warnings.append(
            f"no dump from {_ranks(info.missing_ranks)}; a rank that crashes or freezes often "
            "writes none, so look there too"
        )
    doubt = _doubt(job, state)
    warnings.append(doubt or _WRITTEN_AT_TIMEOUT)
    return Diagnosis(
        job=job.id,
        verdict="inconclusive" if doubt else "hung",
        slowdown=None,
        steps=0,
        coverage=Coverage(
            ranks_seen=info.ranks_seen,
            missing_ranks=list(info.missing_ranks),
            warnings=warnings,
            world_size=info.world_size,
        ),
        findings=[] if doubt else [_finding(job, state)],
    )


def _doubt(job: StoredJob, state: FlightState) -> str | None:
    """Why the dumps do not show a hang, if they do not."""
    if not state.busy:
        return _NOTHING_PENDING
    if len(state.seen) < 2:
        return _ONE_RANK
    if sign := sign_of_movement(job):
        return f"{sign}, so the job was still moving; collect the dumps again during the hang"
    for comm, members in state.progress.items():
        leader = max(members, key=lambda rank: members[rank].completed)
        done = members[leader].completed
        for rank, own in members.items():
            if own.pending and state.needs_everyone(comm, own.enqueued + 1, done):
                return (
                    f"rank {leader} had completed collective {done} of communicator {comm} while "
                    f"rank {rank} had queued only {own.enqueued}, so the job was still moving, or "
                    "the dumps are from different moments; collect them again during the hang"
                )
    return None


def _finding(job: StoredJob, state: FlightState) -> Finding:
    charges = [*_stalled(state), *_absent(state), *_not_started(state), *_mismatched(state)]
    culprits = sorted({rank for charge in charges for rank in charge.ranks})
    # When most of a job looks guilty, they share some other cause.
    culprits = culprits if 2 * len(culprits) <= len(state.seen) else []
    evidence = [charge.evidence for charge in charges] + list(_awaited_without_dump(state))
    evidence = evidence or list(_waits(state))
    if len(evidence) > _EVIDENCE_LINES:
        evidence[_EVIDENCE_LINES:] = [f"and {len(evidence) - _EVIDENCE_LINES:,} more like these"]
    evidence.append(f"{len(state.busy):,} of {len(state.seen):,} ranks have operations pending")
    hosts = job.read("ranks", ["host"], ranks=culprits)["host"] if culprits else None
    return Finding(
        cause="hang",
        ranks=culprits,
        hosts=[] if hosts is None else sorted(set(hosts.drop_nulls())),
        pattern="persistent",
        first_step=None,
        last_step=None,
        lost_fraction=None,
        lost_gpu_hours=None,
        evidence=evidence,
        sql=(
            "SELECT comm, is_p2p, rank, min(seq) AS first_pending, max(seq) AS last_queued, "
            f"arg_min(name, record) AS name FROM flight_records WHERE job = {literal(job.id)} "
            "AND pending GROUP BY comm, is_p2p, rank ORDER BY comm, is_p2p, rank"
        ),
        action=_action(culprits, job.info.missing_ranks),
    )


def _stalled(state: FlightState) -> Iterator[Charge]:
    """Ranks that never saw the end of a collective which a peer finished: their device stopped."""
    for comm, members in state.progress.items():
        done = max(own.completed for own in members.values())
        behind = {
            rank: own.completed
            for rank, own in members.items()
            if own.pending and state.needs_everyone(comm, own.completed + 1, done)
        }
        # A broken link lets a few members finish one operation that the rest cannot.
        if behind and (2 * len(behind) <= len(members) or done - max(behind.values()) > 1):
            yield Charge(
                list(behind),
                f"{_ranks(behind)} completed no collective of communicator {comm} after "
                f"{max(behind.values())}, while a peer there completed {done}",
            )


def _absent(state: FlightState) -> Iterator[Charge]:
    """Ranks that peers wait for and that wait for nobody: their host never made the call."""
    for comm, members in state.progress.items():
        waiting = _first_in_line(members)
        if waiting:
            first = members[waiting[0]]
            seq = first.completed + 1
            idle = [r for r, own in members.items() if own.enqueued < seq and r not in state.busy]
            if idle:
                yield Charge(
                    idle,
                    f"{_ranks(idle)} never entered {first.op} {seq} of communicator {comm} and had "
                    f"nothing pending; waiting in it: {_ranks(waiting)}",
                )
    for rank, peer, op in state.messages:
        if peer in state.seen and peer not in state.busy:
            yield Charge([peer], f"rank {peer} had nothing pending to answer rank {rank}'s {op}")


def _not_started(state: FlightState) -> Iterator[Charge]:
    """Ranks whose device never began a collective that peers are in, and runs no other one."""
    running = set().union(*state.started.values())
    late: dict[tuple[str, int], list[int]] = {}
    for rank, collective in sorted(state.first_pending.items()):
        if rank not in running and collective in state.started:
            late.setdefault(collective, []).append(rank)
    for (comm, seq), ranks in late.items():
        yield Charge(
            ranks,
            f"{_ranks(ranks)} queued collective {seq} of communicator {comm} but never started it, "
            f"so the GPU is stuck in earlier work; running it: {_ranks(state.started[comm, seq])}",
        )


def _mismatched(state: FlightState) -> Iterator[Charge]:
    """Ranks that entered another collective than their peers did."""
    for comm, members in state.progress.items():
        calls = {rank: members[rank].call() for rank in _first_in_line(members)}
        counts = Counter(calls.values())
        if len(counts) > 1:
            usual, count = counts.most_common(1)[0]
            odd = [rank for rank, call in calls.items() if call != usual]
            seq = members[odd[0]].completed + 1
            yield Charge(
                odd if count > len(odd) else [],
                f"{_ranks(odd)} called {calls[odd[0]]} as collective {seq}"
                f" of communicator {comm}, where the others called {usual}",
            )


def _first_in_line(members: dict[int, Progress]) -> list[int]:
    """The members that wait in a communicator's earliest pending collective."""
    earliest = min((own.completed for own in members.values() if own.pending), default=0)
    return [rank for rank, own in members.items() if own.pending and own.completed == earliest]


def _awaited_without_dump(state: FlightState) -> Iterator[str]:
    awaited = {peer for _, peer, _ in state.messages}
    for comm, members in state.progress.items():
        if _first_in_line(members):
            awaited.update(state.members[comm])
    if unseen := awaited - state.seen:
        yield f"pending operations involve {_ranks(unseen)}, whose dump is missing"


def _waits(state: FlightState) -> Iterator[str]:
    for comm, members in state.progress.items():
        if waiting := _first_in_line(members):
            first = members[waiting[0]]
            others = set(state.members[comm]).difference(waiting)
            rest = f"not {_ranks(others)}" if others else "every member entered it"
            yield (
                f"waiting in {first.op} {first.completed + 1} of communicator {comm}: "
                f"{_ranks(waiting)}; {rest}"
            )
    for rank, peer, op in state.messages:
        yield f"rank {rank} waits in a {op} with rank {peer}"


def _action(culprits: list[int], missing: tuple[int, ...]) -> str:
    if culprits:
        return (
            f"Take a stack trace of {_ranks(culprits)} (py-spy dump) and look for Xid errors in "
            "dmesg there, then restart from the last checkpoint."
        )
    if missing:
        return f"Find out what became of {_ranks(missing)}, which left no dump."
    return (
        "No rank stands out. Check the links between the waiting ranks, and that every rank "
        "issues its collectives in the same order."
    )


def _ranks(ranks: Collection[int]) -> str:
    return ranks_named(sorted(ranks))
