"""Divides the time inside a job's steps, then gives each finding its share."""

from collections.abc import Sequence

import polars as pl

from laggard import limits
from laggard.analysis.diagnosis.causes import cause_named, network
from laggard.analysis.diagnosis.results import Diagnosis
from laggard.analysis.unmeasured import credible
from laggard.analysis.views import profiles, sees_work
from laggard.lake import StoredJob

# Each part takes what the ones before it left, so that a row's parts add up to its step. A row
# whose work is unknown is unmeasured; FILTER would say so too, but is far slower.
_BY_RANK = """
WITH rows AS (
    SELECT rank, start_ns, step_ns, tokens, evaluation_ns,
        if(work_ns IS NULL, 0, step_ns) AS known,
        least(coalesce(checkpoint_ns, 0), known) AS saving,
        least(coalesce(dataload_ns, 0), known - saving) AS loading,
        least(coalesce(gc_ns, 0), known - saving - loading) AS collecting,
        known - saving - loading - collecting AS rest,
        compute_ns + coalesce(evaluation_ns, 0) AS busy,
        if($tells_waiting, rest, least(coalesce(busy, 0), rest)) AS told,
        least(greatest(coalesce(busy, work_ns - step_ns + rest), 0), told) AS computing,
        least(greatest(step_ns - work_ns, 0), told - computing) AS communicating,
        least(coalesce(wait_ns, communicating), communicating) AS waiting
    FROM steps WHERE step <= $reached
)
SELECT rank, count(*) AS steps, min(start_ns) AS start_ns, max(start_ns + step_ns) AS end_ns,
    sum(tokens)::DOUBLE AS tokens,
    sum(step_ns)::DOUBLE AS stepping,
    coalesce(sum(evaluation_ns), 0)::DOUBLE AS evaluating,
    sum(computing)::DOUBLE AS productive,
    sum(waiting)::DOUBLE AS waiting,
    sum(communicating - waiting)::DOUBLE AS communication,
    sum(told - computing - communicating)::DOUBLE AS bubbles,
    sum(step_ns - known + rest - told)::DOUBLE AS unmeasured,
    sum(loading)::DOUBLE AS data_loading,
    sum(saving)::DOUBLE AS checkpoint,
    sum(collecting)::DOUBLE AS gc_pause
FROM rows GROUP BY rank ORDER BY steps DESC, rank
"""
_PARTS = (
    *("productive", "waiting", "communication", "bubbles"),
    *("data_loading", "checkpoint", "gc_pause", "unmeasured"),
)
# The diagnosis's names for where time went, where ours differ.
_KINDS = dict.fromkeys(("compute", "work", "evaluation"), "productive")
_KINDS |= {"host": "bubbles", "transfer": "communication"}
_PEERS_TIME = ("waiting", "bubbles", "unmeasured", "productive", "communication")
_TRANSFER_TIME = ("communication", "waiting", "bubbles", "unmeasured", "productive")


def rank_totals(job: StoredJob, reached: int = limits.MAX_STEP) -> pl.DataFrame:
    """A row for each rank, the one with most steps first. Times are in nanoseconds."""
    waits = "comm_ns" in job.info.measured or (sees_work(job) and job.history_kind != "trace")
    return job.sql(_BY_RANK, {"reached": reached, "tells_waiting": waits})


def divide_steps(job: StoredJob, totals: pl.DataFrame, diagnosis: Diagnosis) -> dict[str, float]:
    """Rank-nanoseconds by kind. Time that a finding costs is taken from where it was spent."""
    parts = _as_recorded(job, totals, diagnosis)
    recorded = sum(parts.values())
    # Where only some steps were timed, the others hold their share of each finding.
    untimed = parts["unmeasured"] / recorded if parts["productive"] else 0.0
    blamed: dict[str, float] = {}
    for finding in diagnosis.findings:
        cause, cost = cause_named(finding.cause), max(finding.lost_fraction or 0, 0) * recorded
        taken = _take(parts, ("unmeasured",), cost * untimed)
        if finding.ranks or not parts.get(finding.cause):
            culprits = max(len(finding.ranks), 1) / totals.height
            taken += _take(parts, cause.own_time, (cost - taken) * culprits)
        else:
            # Every rank may have paused at once, with no one left to wait.
            taken += _take(parts, cause.own_time[:1], cost - taken)
        taken += _take(
            parts, _TRANSFER_TIME if cause is network.CAUSE else _PEERS_TIME, cost - taken
        )
        blamed[finding.cause] = blamed.get(finding.cause, 0.0) + taken
    shared_evaluation = float(totals["stepping"].sum()) - recorded
    parts["productive"] += shared_evaluation if totals["evaluating"].sum() else 0.0
    pipelined = job.read("ranks", ["stage"])["stage"].drop_nulls().n_unique() > 1
    waiting = parts.pop("waiting")
    parts["bubbles" if pipelined else "communication"] += waiting
    return {name: parts.get(name, 0.0) + blamed.get(name, 0.0) for name in parts | blamed}


def _as_recorded(job: StoredJob, totals: pl.DataFrame, diagnosis: Diagnosis) -> dict[str, float]:
    parts = {name: float(totals[name].sum()) for name in _PARTS}
    if _is_a_profile(job) or not diagnosis.time_shares:
        return parts
    # A table's columns are only as good as the diagnosis's checks found them.
    recorded, parts = sum(parts.values()), dict.fromkeys(_PARTS, 0.0)
    # The diagnosis leaves out evaluation that all ranks run together.
    unshared = min(diagnosis.time_shares.get("evaluation", 0.0), 0.99)
    recorded = min(max(recorded - float(totals["evaluating"].sum()), 0) / (1 - unshared), recorded)
    for name, share in diagnosis.time_shares.items():
        kind = _KINDS.get(name, name)
        parts[kind] = parts.get(kind, 0.0) + share * recorded
    if divided_as_profiled(job):
        return _shared_out(parts, job, rank_totals(profiles(job)[-1]))
    return parts


def divided_as_profiled(job: StoredJob) -> bool:
    """Whether a profile must stand in for the waits that the job's table lacks."""
    return not _is_a_profile(job) and bool(profiles(job)) and not credible(job).waiting


def _is_a_profile(job: StoredJob) -> bool:
    return job.history_kind in ("trace", "op_log")


def _shared_out(
    parts: dict[str, float], job: StoredJob, profiled: pl.DataFrame
) -> dict[str, float]:
    """Divides the time that a table did not measure in the proportions of the job's profile."""
    timed = {"data_loading": "dataload_ns", "checkpoint": "checkpoint_ns", "gc_pause": "gc_ns"}
    kept = {name: parts[name] for name, column in timed.items() if column in job.info.measured}
    shares = {name: float(profiled[name].sum()) for name in parts if name not in kept}
    scale = (sum(parts.values()) - sum(kept.values())) / max(sum(shares.values()), 1)
    return {name: kept[name] if name in kept else shares[name] * scale for name in parts}


def _take(parts: dict[str, float], sources: Sequence[str], amount: float) -> float:
    taken = 0.0
    for source in sources:
        share = min(parts.get(source, 0.0), max(amount - taken, 0.0))
        parts[source] = parts.get(source, 0.0) - share
        taken += share
    return taken
