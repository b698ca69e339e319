"""Where each rank stood in each communicator when the flight recorder dumps were written."""

from collections import defaultdict
from typing import NamedTuple

from laggard.lake import StoredJob

# The root of these can finish before the other members have begun.
_ROOTED = ["broadcast", "reduce", "gather", "scatter"]
# How far a counter may lie from a communicator's pending collectives and still be taken for its.
_NEAR = 8

_POSITIONS = """
SELECT comm, rank, max(seq) AS enqueued,
    coalesce(min(seq) FILTER (pending) - 1, max(seq)) AS completed, bool_or(pending) AS pending,
    arg_min(op, record) FILTER (pending), arg_min_null(bytes, record) FILTER (pending)
FROM flight_records WHERE NOT is_p2p GROUP BY comm, rank ORDER BY comm, rank
"""
_MESSAGES = """
SELECT rank, peer, arg_min(op, record) FROM flight_records
WHERE pending AND peer IS NOT NULL GROUP BY rank, peer ORDER BY rank, peer
"""
_STARTED = "SELECT DISTINCT comm, rank, seq FROM flight_records WHERE pending AND state = 'started'"
_FIRST_PENDING = """
SELECT rank, arg_min(comm, record), arg_min(seq, record) FROM flight_records
WHERE pending GROUP BY rank HAVING NOT arg_min(is_p2p, record)
"""
_ROOTED_CALLS = "SELECT comm, list(DISTINCT seq) FROM flight_records WHERE op IN ? GROUP BY comm"


class Progress(NamedTuple):
    """A rank's counters in a communicator, and the first collective it has pending there."""

    enqueued: int
    completed: int
    pending: bool = False
    op: str | None = None
    bytes: int | None = None

    def call(self) -> str:
        """What all members of a collective must agree on. Others' sizes may differ by rank."""
        sized = self.op in ("all_reduce", "broadcast") and self.bytes
        return f"{self.op} of {self.bytes:,} bytes" if sized else str(self.op)


class FlightState:
    def __init__(self, job: StoredJob) -> None:
        self.seen: set[int] = set(job.read("ranks")["rank"])
        # Ranks with anything pending.
        self.busy: set[int] = set(
            job.sql("SELECT DISTINCT rank FROM flight_records WHERE pending")["rank"]
        )
        self.members: dict[str, list[int]] = dict(
            job.read("communicators", ["comm", "ranks"]).iter_rows()
        )
        # Pending sends and receives, as (rank, peer, op).
        self.messages: list[tuple[int, int, str]] = job.sql(_MESSAGES).rows()
        # By communicator and rank; a member whose position cannot be told is left out.
        self.progress: dict[str, dict[int, Progress]] = defaultdict(dict)
        for comm, rank, *position in job.sql(_POSITIONS).iter_rows():
            self.progress[comm][rank] = Progress(*position)
        # The ranks whose device has begun each pending operation, by communicator and counter. Only
        # a job with TORCH_NCCL_ENABLE_TIMING records that.
        self.started: dict[tuple[str, int], set[int]] = defaultdict(set)
        for comm, rank, seq in job.sql(_STARTED).iter_rows():
            self.started[comm, seq].add(rank)
        # For each rank whose oldest pending operation is a collective, which one that is.
        self.first_pending = {rank: (c, seq) for rank, c, seq in job.sql(_FIRST_PENDING).rows()}
        self._rooted = {c: set(seqs) for c, seqs in job.sql(_ROOTED_CALLS, [_ROOTED]).iter_rows()}
        self._add_members_without_entries(job)

    def needs_everyone(self, comm: str, first: int, last: int) -> bool:
        """Whether finishing collectives `first` to `last` takes every member's part in one."""
        rooted = self._rooted.get(comm, set())
        return any(seq not in rooted for seq in range(first, last + 1))

    def _add_members_without_entries(self, job: StoredJob) -> None:
        """A dump may list only pending operations, and then its counters have no names."""
        unnamed: dict[int, dict[int, Progress]] = defaultdict(dict)
        local_ids: dict[str, set[int]] = defaultdict(set)
        columns = ["rank", "local_id", "comm", "enqueued", "completed"]
        for rank, local_id, comm, *counters in job.read("flight_status", columns).iter_rows():
            if comm is None:
                unnamed[rank][local_id] = Progress(*counters)
            else:
                local_ids[comm].add(local_id)
        # The numbers that peers give to each rank's groups.
        elsewhere: dict[int, set[int]] = defaultdict(set)
        for comm, ids in local_ids.items():
            for rank in self.members[comm]:
                elsewhere[rank] |= ids
        # Where a communicator also carries sends, its counters may be theirs.
        mixed = set(job.sql("SELECT DISTINCT comm FROM flight_records WHERE is_p2p")["comm"])
        for comm, known in self.progress.items():
            pending = [own for own in known.values() if own.pending]
            if not pending:
                continue
            low, high = min(p.completed for p in pending), max(p.enqueued for p in pending)
            for rank in sorted(self.seen.intersection(self.members[comm]).difference(known)):
                others = elsewhere[rank] - local_ids[comm]
                free = {i: own for i, own in unnamed[rank].items() if i not in others}
                if comm in mixed or not unnamed[rank]:
                    known[rank] = Progress(low, low)
                elif own := _likely_counters(free, local_ids[comm], low, high):
                    known[rank] = own


def _likely_counters(
    unnamed: dict[int, Progress], peers_ids: set[int], low: int, high: int
) -> Progress | None:
    """Members mostly give a group the same number, but only nearby counters confirm it."""
    near = {i: own for i, own in unnamed.items() if low - _NEAR <= own.enqueued <= high + _NEAR}
    choices = {own for i, own in near.items() if i in peers_ids} or set(near.values())
    if len(choices) == 1:
        return choices.pop()
    if choices and all(own.enqueued <= low for own in choices):
        return Progress(low, low)
    # A rank has no counters for a group until it has used it.
    return Progress(0, 0) if low == 0 and not choices else None
