"""Words and SQL for what the detectors measured."""

from laggard.analysis.causes.case import Case
from laggard.analysis.replay.profile import MEASURED_PARTS, Part
from laggard.lake.sqltext import literal
from laggard.timeline.columns import Mask

DOING = {
    Part.COMPUTE: "computing",
    Part.DATALOAD: "waiting for input",
    Part.GC: "collecting garbage",
    Part.CHECKPOINT: "saving checkpoints",
    Part.HOST: "with the device idle and no peer to wait for",
    Part.UNEXPLAINED: "on work of its own",
}
CAUSE_OF = {
    Part.COMPUTE: "unknown",
    Part.DATALOAD: "data_loading",
    Part.GC: "gc_pause",
    Part.CHECKPOINT: "checkpoint",
    Part.HOST: "host_stall",
    Part.UNEXPLAINED: "unknown",
}
_OWN = "coalesce(step_ns - blocked_ns, work_ns)"


def steps_named(case: Case, affected: Mask) -> str:
    first, last = case.span(affected)
    return f"step {first}" if first == last else f"steps {first}-{last}"


def by_rank_sql(case: Case, part: Part | None, affected: Mask, stage: int | None = None) -> str:
    return (
        f"SELECT rank, host, median({_column(case, part)}) / 1e6 AS median_ms, "
        f"median(wait_ns) / 1e6 AS median_wait_ms {_from(case, affected, stage)} "
        "GROUP BY rank, host ORDER BY median_ms DESC"
    )


def by_step_sql(case: Case, part: Part | None, affected: Mask, stage: int | None = None) -> str:
    column = _column(case, part)
    return (
        f"SELECT step, median({column}) / 1e6 AS median_ms, max({column}) / 1e6 AS max_ms, "
        f"arg_max(rank, {column}) AS slowest_rank {_from(case, affected, stage)} "
        "GROUP BY step ORDER BY step"
    )


def by_stage_sql(case: Case, part: Part, affected: Mask) -> str:
    return (
        f"SELECT stage, avg({_column(case, part)}) / 1e6 AS mean_ms {_from(case, affected, None)} "
        "GROUP BY stage ORDER BY mean_ms DESC"
    )


def _column(case: Case, part: Part | None) -> str:
    if part is None:
        return _OWN
    measured = [known for known in MEASURED_PARTS if known in case.job.info.measured]
    if part in measured:
        return str(part)
    return " - ".join([_OWN, *(f"coalesce({known}, 0)" for known in measured)])


def _from(case: Case, affected: Mask, stage: int | None) -> str:
    first, last = case.span(affected)
    where = f"job = {literal(case.job.id)} AND step BETWEEN {first} AND {last}"
    where += "" if stage is None else f" AND stage = {stage}"
    return f"FROM steps JOIN ranks USING (job, rank) WHERE {where}"
