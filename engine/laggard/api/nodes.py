"""Node health: each host's state, its history, and what to do about it."""

import difflib
import logging
import re
import time
from collections.abc import Sequence
from typing import Literal, get_args

import polars as pl

from laggard.analysis.correlate.hosts import match_hosts
from laggard.api.sql import lake_to_read
from laggard.api.targets import Location
from laggard.errors import LakeError, UsageError
from laggard.lake import Lake
from laggard.operations.fleet.moments import moment_ns
from laggard.operations.fleet.survey import survey
from laggard.operations.nodes import remedies
from laggard.operations.nodes.failure_rate import Failures, failure_rate
from laggard.operations.nodes.health import Health, node_health
from laggard.operations.nodes.job_evidence import JobEvidence
from laggard.operations.nodes.remedies import Manager
from laggard.readers.durations import parse_duration

Action = Literal["repair", "quarantine", "release"]


def nodes(
    *,
    restart_cost: str | None = None,
    next_checkpoint: str | None = None,
    last_checkpoint: str | None = None,
    lake: Lake | Location | None = None,
    scheduler: str | None = None,
) -> pl.DataFrame:
    """A row for each host with its state and the evidence, after analysing any new jobs.

    Given how long a restart takes and how far off the next checkpoint is, as in "10m" and "2h",
    the rows also say whether restarting now pays. `last_checkpoint` is how much would be redone.
    """
    times = (restart_cost, next_checkpoint, last_checkpoint)
    if any(times) and not (restart_cost and next_checkpoint):
        raise UsageError(
            "to work out whether a restart saves time, give both --restart-cost and "
            "--next-checkpoint"
        )
    seconds = [_seconds(text) for text in times]
    rows = _health(lake, scheduler)[0].rows()
    return remedies.with_restart_advice(rows, *seconds) if any(times) else rows


def node_history(host: str | None = None, *, lake: Lake | Location | None = None) -> pl.DataFrame:
    """Each change of state with its evidence, oldest first, for one host or for all."""
    health, _ = _health(lake)
    history = health.history()
    return history if host is None else history.filter(host=_known(health, host))


def node_failures(
    *, fleet_size: int | None = None, lake: Lake | Location | None = None
) -> Failures:
    """Time between failures. `fleet_size` counts the hosts that no job or log names, too."""
    return failure_rate(*_health(lake), fleet_size)


def node_exclusions(*, lake: Lake | Location | None = None) -> list[str]:
    """The hosts that new jobs should avoid."""
    return remedies.exclude_list(nodes(lake=lake))


def node_commands(
    manager: Manager = "slurm", *, lake: Lake | Location | None = None
) -> pl.DataFrame:
    """The shell command that takes each unfit host out of service. None is run."""
    return remedies.drain_commands(nodes(lake=lake), manager)


def record_node_action(
    action: Action,
    hosts: str | Sequence[str],
    *,
    note: str | None = None,
    at: str | None = None,
    new: bool = False,
    lake: Lake | Location | None = None,
) -> pl.DataFrame:
    """Records a repair, quarantine or release, and returns the rows of those hosts.

    `at` is a time or how long ago. A host that the lake does not know is refused, unless `new`.
    """
    if action not in get_args(Action):
        raise UsageError(f"an action is repair, quarantine or release, not {action!r}")
    lake, now_ns = Lake.at(lake), time.time_ns()
    time_ns = now_ns if at is None else moment_ns(at, "--at", now_ns)
    if time_ns > now_ns:
        raise UsageError(f"--at: {at} is in the future")
    given = [hosts] if isinstance(hosts, str) else list(hosts)
    if not given or not all(host.strip() for host in given):
        raise UsageError("give the name of a host")
    if re.search("[\ud800-\udfff]", "".join([*given, note or ""])):
        raise UsageError("host names and notes must be UTF-8")
    health, diagnosed = _health(lake)
    names = sorted({host if new else _known(health, host) for host in given})
    rows = pl.DataFrame({"host": names}).with_columns(
        time_ns=pl.lit(time_ns, pl.Int64), action=pl.lit(action), note=pl.lit(note, pl.String)
    )
    with lake.write_cluster() as writer:
        writer.append("node_actions", rows)
    health = node_health(diagnosed, lake.cluster())
    return health.rows().filter(pl.col("host").is_in([_known(health, name) for name in names]))


def _seconds(text: str | None) -> float:
    """Unlike most lengths, these may be zero: a checkpoint may be due now, or just written."""
    return 0.0 if not text or re.fullmatch("0+[smh]?", text) else parse_duration(text) / 1e9


def _health(
    lake: Lake | Location | None, scheduler: str | None = None
) -> tuple[Health, list[JobEvidence]]:
    lake, log = lake_to_read(lake), logging.getLogger("laggard")
    found = survey(lake, scheduler)
    for broken in found.broken:
        log.warning("job %s is left out: %s", broken.job, broken.error)
    if nameless := sum(not seen.hosts for seen in found.diagnosed):
        log.warning(
            "%d of %d jobs name no hosts; ingest them with --hosts", nameless, len(found.diagnosed)
        )
    return node_health(found.diagnosed, lake.cluster()), found.diagnosed


def _known(health: Health, host: str) -> str:
    if known := match_hosts(health.nodes, [host]).get(host):
        return known
    nearest = difflib.get_close_matches(host, health.nodes, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else "`laggard nodes` lists them"
    raise LakeError(f"no host {host!r} in the lake; {hint}")
