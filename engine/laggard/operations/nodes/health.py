"""Every host's state and history, worked out from the lake's jobs and the operators' records.

Nothing but those records is stored, so the order in which jobs arrive changes no result.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import polars as pl
import pyarrow as pa

from laggard.analysis.correlate.hosts import match_hosts
from laggard.lake import Snapshot
from laggard.operations.nodes.blame import HostBlame, blames
from laggard.operations.nodes.collector import collector_paused
from laggard.operations.nodes.faults import read_faults
from laggard.operations.nodes.job_evidence import JobEvidence
from laggard.operations.nodes.states import STATES, Change, Node

_TEXT, _LINES = pl.String(), pl.List(pl.String)
_NODE_COLUMNS = pl.Schema(
    {
        "host": _TEXT,
        "state": _TEXT,
        "slowdown_fraction": pl.Float64(),
        "slow_now": pl.Boolean(),
        "jobs": pl.Int64(),
        "slow_jobs": pl.Int64(),
        "reason": _TEXT,
        "since_ns": pl.Int64(),
        "evidence": _LINES,
        "lost_fraction": pl.Float64(),
    }
)
_CHANGE_COLUMNS = pl.Schema(
    {"time_ns": pl.Int64}
    | dict.fromkeys(("host", "previous_state", "state", "job", "reason"), _TEXT)
    | {"evidence": _LINES}
)

_Events = dict[str, list[tuple[int, Callable[[int], None]]]]


@dataclass(frozen=True)
class Health:
    nodes: dict[str, Node]
    blames: list[HostBlame]
    # By host: its jobs that could have shown it slow.
    ran: dict[str, list[JobEvidence]]
    faults: pl.DataFrame

    @collector_paused()
    def rows(self) -> pl.DataFrame:
        """A row for each host, those most in need of attention first."""
        blamed = {(b.host, b.job_evidence.job.id) for b in self.blames if b.on != "workload"}
        slow_jobs = Counter(host for host, _ in blamed)
        urgency = ("replace_now", "replace_at_checkpoint", "watch", *STATES[::-1])
        nodes = sorted(self.nodes.values(), key=lambda n: (urgency.index(n.state), n.host))
        rows = [
            (
                node.host,
                node.state,
                node.slowdown,
                node.slow_now,
                len(self.ran[node.host]),
                slow_jobs[node.host],
                node.reason or ("never blamed" if self.ran[node.host] else "no job has tested it"),
                node.changes[-1].time_ns if node.changes else None,
                node.evidence,
                node.lost_fraction,
            )
            for node in nodes
        ]
        return frame_of(rows, _NODE_COLUMNS)

    def history(self) -> pl.DataFrame:
        """A row for each change of state and each operator's record, oldest first."""
        changes: list[Change] = [change for node in self.nodes.values() for change in node.changes]
        rows = [tuple(vars(change).values()) for change in changes]
        frame = frame_of(rows, _CHANGE_COLUMNS)
        return frame.sort("time_ns", "host", maintain_order=True)


def frame_of(rows: Sequence[Sequence[object]], columns: Mapping[str, pl.DataType]) -> pl.DataFrame:
    """Builds a frame through Arrow, since Polars is far slower with a column of lists."""
    schema = pl.DataFrame(schema=columns).to_arrow().schema
    arrays = [pa.array([row[i] for row in rows], field.type) for i, field in enumerate(schema)]
    return pl.DataFrame(pa.Table.from_arrays(arrays, schema=schema))


@collector_paused()
def node_health(
    diagnosed: Sequence[JobEvidence], cluster: Snapshot, until_ns: int | None = None
) -> Health:
    """The states as they stood at `until_ns`, or as they stand."""
    diagnosed = sorted(diagnosed, key=lambda seen: (seen.end_ns, seen.job.id))
    actions, faults = cluster.read("node_actions"), read_faults(cluster)
    name_of = _one_name_each(
        {host for seen in diagnosed for host in seen.hosts} | {*actions["host"], *faults["host"]}
    )
    faults = faults.with_columns(pl.col("host").replace(name_of))
    nodes = {host: Node(host) for host in name_of.values()}
    ran: dict[str, list[JobEvidence]] = {host: [] for host in nodes}
    for seen in diagnosed:
        for host in seen.hosts if seen.shows_slow_hosts else ():
            ran[name_of[host]].append(seen)
    found = blames(diagnosed, name_of, ran)

    events = _slow_events(nodes, found)
    unmended = faults.filter(pl.col("end_ns").is_null(), "dated")
    for time_ns, host, what in unmended.select("time_ns", "host", "what").rows():
        events[host].append((time_ns, partial(nodes[host].failed, what=what)))
    slow_in = {(blame.host, blame.job_evidence.job.id) for blame in found}
    for seen in diagnosed:
        for spelled in seen.hosts:
            host = name_of[spelled]
            if host in events and (host, seen.job.id) not in slow_in and seen.clears(spelled):
                events[host].append((seen.end_ns, partial(nodes[host].clean, seen=seen)))
    for time_ns, spelled, action, note in actions.select(
        "time_ns", "host", "action", "note"
    ).rows():
        node = nodes[name_of[spelled]]
        events[node.host].append((time_ns, partial(node.acted_on, action=action, note=note)))
    for own in events.values():
        for time_ns, happen in sorted(own, key=lambda event: event[0]):
            if until_ns is None or time_ns <= until_ns:
                happen(time_ns)
    return Health(nodes, found, ran, faults)


def _slow_events(nodes: dict[str, Node], found: list[HostBlame]) -> _Events:
    """Reports a slow period when confirmed, and again at its end in case of a repair between."""
    events: _Events = defaultdict(list)
    for blame in found:
        confirmed_ns = min(blame.period.confirmed_ns or blame.end_ns, blame.end_ns)
        slow = partial(nodes[blame.host].slow, blame=blame)
        events[blame.host] += [(time_ns, slow) for time_ns in {confirmed_ns, blame.end_ns}]
    return events


def _one_name_each(hosts: Iterable[str]) -> dict[str, str]:
    """A machine that goes by a short and a full name gets the short one, as schedulers use."""
    names = sorted(hosts, key=lambda name: (len(name), name))
    machine, shortest = match_hosts(names, names), dict[str, str]()
    return {name: shortest.setdefault(machine[name], name) for name in names}
