"""Divides the time inside a job's steps, then gives each finding its share."""

from collections.abc import Sequence

import polars as pl

from laggard import limits
from laggard.analysis.diagnosis.results import Finding
from laggard.analysis.views import measuring
from laggard.lake import StoredJob

# Each part takes what the ones before it left, so that a row's parts add up to its step. A row
# whose work is unknown has nothing to divide; FILTER would say so too, but is far slower.
_BY_RANK = """
WITH rows AS (
    SELECT rank, start_ns, step_ns, tokens, if(work_ns IS NULL, 0, step_ns) AS known,
        least(coalesce(checkpoint_ns, 0), known) AS saving,
        least(coalesce(dataload_ns, 0), known - saving) AS loading,
        least(coalesce(gc_ns, 0), known - saving - loading) AS collecting,
        known - saving - loading - collecting AS rest,
        compute_ns + coalesce(evaluation_ns, 0) AS busy,
        least(greatest(coalesce(busy, work_ns - step_ns + rest), 0), rest) AS computing,
        least(greatest(step_ns - work_ns, 0), rest - computing) AS communicating,
        least(coalesce(wait_ns, communicating), communicating) AS waiting
    FROM steps WHERE step <= $reached
)
SELECT rank, count(*) AS steps, min(start_ns) AS start_ns, max(start_ns + step_ns) AS end_ns,
    sum(tokens)::DOUBLE AS tokens,
    sum(step_ns)::DOUBLE AS stepping,
    sum(computing)::DOUBLE AS productive,
    sum(waiting)::DOUBLE AS waiting,
    sum(communicating - waiting)::DOUBLE AS communication,
    sum(rest - computing - communicating)::DOUBLE AS bubbles,
    sum(loading)::DOUBLE AS data_loading,
    sum(saving)::DOUBLE AS checkpoint,
    sum(collecting)::DOUBLE AS gc_pause
FROM rows GROUP BY rank ORDER BY steps DESC, rank
"""
_PARTS = (
    *("productive", "waiting", "communication", "bubbles"),
    *("data_loading", "checkpoint", "gc_pause"),
)
# Where a culprit's own extra time sits. Imbalance only moves work, and has none.
_OWN_TIME = {
    "slow_worker": ("productive",),
    "outlier_input": ("productive",),
    "host_stall": ("bubbles", "productive"),
    "unknown": ("bubbles", "productive"),
    "data_loading": ("data_loading", "bubbles", "productive"),
    "checkpoint": ("checkpoint", "bubbles", "productive"),
    "gc_pause": ("gc_pause", "bubbles", "productive"),
}
_PEERS_TIME = ("waiting", "bubbles", "productive", "communication")
_NETWORK_TIME = ("communication", "waiting", "bubbles", "productive")


def rank_totals(job: StoredJob, reached: int = limits.MAX_STEP) -> pl.DataFrame:
    """A row for each rank, the one with most steps first. Times are in nanoseconds."""
    return job.sql(_BY_RANK, {"reached": reached})


def divide_steps(
    job: StoredJob, totals: pl.DataFrame, findings: Sequence[Finding]
) -> dict[str, float]:
    """Rank-nanoseconds by kind. Time that a finding costs is taken from where it was spent."""
    parts = {name: float(totals[name].sum()) for name in _PARTS}
    recorded = sum(parts.values())
    if (profile := measuring(job, "work_ns")) is not job:
        parts = _divided_as_profiled(parts, job, rank_totals(profile))
    blamed: dict[str, float] = {}
    for finding in findings:
        cost = max(finding.lost_fraction or 0.0, 0.0) * recorded
        sources = _OWN_TIME.get(finding.cause, ())
        if finding.ranks or not parts.get(finding.cause):
            own = _take(parts, sources, cost * max(len(finding.ranks), 1) / totals.height)
        else:
            # Every rank may have paused at once, with no one left to wait.
            own = _take(parts, sources[:1], cost)
        peers = _take(
            parts, _NETWORK_TIME if finding.cause == "network" else _PEERS_TIME, cost - own
        )
        blamed[finding.cause] = blamed.get(finding.cause, 0.0) + own + peers
    pipelined = job.read("ranks", ["stage"])["stage"].drop_nulls().n_unique() > 1
    waiting = parts.pop("waiting")
    parts["bubbles" if pipelined else "communication"] += waiting
    return {name: parts.get(name, 0.0) + blamed.get(name, 0.0) for name in parts | blamed}


def _divided_as_profiled(
    parts: dict[str, float], job: StoredJob, profiled: pl.DataFrame
) -> dict[str, float]:
    """What a table did not measure is shared out as in the job's profile."""
    timed = {"data_loading": "dataload_ns", "checkpoint": "checkpoint_ns", "gc_pause": "gc_ns"}
    kept = {name: parts[name] for name, column in timed.items() if column in job.info.measured}
    shares = {name: float(profiled[name].sum()) for name in parts if name not in kept}
    scale = (sum(parts.values()) - sum(kept.values())) / max(sum(shares.values()), 1)
    return {name: kept[name] if name in kept else shares[name] * scale for name in parts}


def _take(parts: dict[str, float], sources: Sequence[str], amount: float) -> float:
    taken = 0.0
    for source in sources:
        share = min(parts[source], max(amount - taken, 0.0))
        parts[source] -= share
        taken += share
    return taken
