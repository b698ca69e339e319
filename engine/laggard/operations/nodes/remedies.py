"""What to do about unfit hosts: when to restart, what to exclude, which commands to run."""

import logging
import re
import shlex
from typing import Literal, get_args

import polars as pl

from laggard.errors import UsageError
from laggard.operations.nodes.states import OUT_OF_SERVICE, TO_REPLACE

Manager = Literal["slurm", "kubernetes"]

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
# No quoting helps here: Slurm itself reads these as several nodes, and kubectl as another resource.
_NOT_ONE_NODE = re.compile(r"(?i)^all$|^$|[\s,\[\]{}/]")


def with_restart_advice(
    nodes: pl.DataFrame, restart_s: float, next_checkpoint_s: float, last_checkpoint_s: float
) -> pl.DataFrame:
    """Advises a restart if it wins back its cost and the redone work by the next checkpoint."""
    slowdown = pl.when("slow_now").then("slowdown_fraction")
    lost_by_waiting = next_checkpoint_s * slowdown / (1 + slowdown)
    gain = lost_by_waiting - restart_s - last_checkpoint_s / (1 + slowdown)
    first = ("host", "state", "slowdown_fraction")
    return nodes.select(
        *first, (gain > 0).alias("restart_pays"), gain.alias("restart_gain_s"), pl.exclude(first)
    )


def exclude_list(nodes: pl.DataFrame) -> list[str]:
    """Names that are safe even in an unquoted `--exclude=$(...)`."""
    hosts = sorted(_unfit(nodes)["host"])
    return [host for host in hosts if _usable(host, bool(_PLAIN_NAME.fullmatch(host)))]


def drain_commands(nodes: pl.DataFrame, manager: Manager) -> pl.DataFrame:
    if manager not in ("slurm", "kubernetes"):
        raise UsageError(f"commands are for slurm or kubernetes, not {manager!r}")
    rows = [
        (host, state, shlex.join(_command(manager, host, state)))
        for host, state in _unfit(nodes).select("host", "state").rows()
        if _usable(host, host.isprintable())
    ]
    return pl.DataFrame(rows, dict.fromkeys(("host", "state", "command"), pl.String), orient="row")


def commands_for_host(host: str, state: str) -> dict[Manager, str]:
    """Empty for a name that could be taken for something other than one node."""
    if not host.isprintable() or _NOT_ONE_NODE.search(host):
        return {}
    return {manager: shlex.join(_command(manager, host, state)) for manager in get_args(Manager)}


def _command(manager: Manager, host: str, state: str) -> list[str]:
    if manager == "slurm":
        return ["scontrol", "update", f"NodeName={host}", "State=DRAIN", f"Reason=laggard:{state}"]
    # Cordoning lets the job reach its checkpoint; draining evicts it.
    verb = ["drain", "--ignore-daemonsets"] if state == "replace_now" else ["cordon"]
    return ["kubectl", *verb, "--", host]


def _unfit(nodes: pl.DataFrame) -> pl.DataFrame:
    return nodes.filter(pl.col("state").is_in((*TO_REPLACE, *OUT_OF_SERVICE)))


def _usable(host: str, harmless: bool) -> bool:
    if harmless and not _NOT_ONE_NODE.search(host):
        return True
    logging.getLogger("laggard").warning(
        "host %r is left out, since a shell or scheduler could misread its name; handle it by hand",
        host,
    )
    return False
