"""A job's attempts, with the hosts that each restart took out and brought in."""

from dataclasses import dataclass

import polars as pl

from laggard.lake import StoredJob
from laggard.lake.attempts import Period, periods_of


@dataclass(frozen=True)
class Attempt:
    number: int
    period: Period
    ranks: int
    hosts: list[str]
    # Against the attempt before; empty if either names no hosts.
    joined: list[str]
    left: list[str]


def attempt_history(job: StoredJob) -> list[Attempt]:
    rows = job.read("attempts")
    found: list[Attempt] = []
    for number, period in periods_of(rows).items():
        own = rows.filter(pl.col("attempt") == number)
        hosts = set(own["host"].drop_nulls())
        before = set(found[-1].hosts) if found and hosts and found[-1].hosts else hosts
        changes = sorted(hosts - before), sorted(before - hosts)
        found.append(Attempt(number, period, own.height, sorted(hosts), *changes))
    return found
