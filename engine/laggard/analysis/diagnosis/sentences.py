"""Says what was measured, in words and as a query that shows it again."""

import numpy as np
import polars as pl

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.diagnosis.excess.shapes import SPIKES, Excess, Shape, SlowLinks
from laggard.analysis.replay.model import Link
from laggard.analysis.replay.profile import TABLE_PARTS, Part
from laggard.lake.sqltext import literal
from laggard.timeline.columns import Mask
from laggard.units import counted, duration, listed, ranks_named

_DOING = {
    Part.COMPUTE: "computing",
    Part.DATALOAD: "waiting for input",
    Part.GC: "collecting garbage",
    Part.CHECKPOINT: "saving checkpoints",
    Part.EVALUATION: "evaluating",
    Part.HOST: "with the device idle and no peer to wait for",
    Part.UNEXPLAINED: "on work of its own",
}
_SYNCHRONISING = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]
_OWN = "coalesce(step_ns - blocked_ns, work_ns)"


def measured(excess: Excess, evidence: Evidence) -> list[str]:
    if excess.links:
        return _slow_links(excess, excess.links, evidence)
    assert excess.part is not None
    doing, level, usual = _DOING[excess.part], duration(excess.level_ns), duration(excess.usual_ns)
    who, when = ranks_named(evidence.ranks(excess.slow.columns)), _steps(evidence, excess.slow.rows)
    extra = duration(excess.extra_ns)
    if excess.shape in SPIKES or excess.shape is Shape.TURNS:
        often = (
            f"In {excess.slow.rows.sum():,} of {when}"
            if excess.slow.rows.sum() > 1
            else f"In {when}"
        )
        beat = f", once every {excess.interval:,} steps" if excess.interval else ""
        return [f"{often}{beat}, {who} spent about {extra} more than usual {doing}."]
    if excess.shape in (Shape.UNEVEN, Shape.NOISE):
        return [f"A step's slowest rank trails its peers by {extra} on average."]
    if excess.shape is Shape.SHARED:
        share = excess.level_ns / evidence.step_ns
        return [f"A typical rank spends {level} a step {doing}, which is {share:.0%} of the step."]
    if excess.shape is Shape.STAGE:
        return [
            f"Stage {excess.stage} spends {level} a step {doing}, against {usual} on the others."
        ]
    if excess.shape is Shape.PERIOD:
        who = "most ranks" if excess.stage is None else f"stage {excess.stage}"
    against, own = f"on {counted(len(excess.sound.columns), 'peer')}", excess.slow.columns
    if np.array_equal(excess.sound.columns, own):
        against = "at other times"
    elif evidence.peer_group[excess.sound.columns[0]] != evidence.peer_group[own[0]]:
        against = "for the same work elsewhere"
    lines = [f"In {when}, {who} spent {level} a step {doing}, against {usual} {against}."]
    waits = [evidence.level(evidence.waits, side) for side in (excess.slow, excess.sound)]
    if excess.shape is Shape.LASTING and waits[1] > waits[0] and evidence.checked.tells_waiting:
        lines.append(
            f"Communication held the others up for {duration(waits[1])} a step, and {who} for "
            f"{duration(max(waits[0], 0))}."
        )
    return lines + _order_of_arrival(excess, evidence)


def _shown_by_arrivals(excess: Excess, evidence: Evidence) -> bool:
    """In a short profile, the many collectives say more than the few steps."""
    short = evidence.job.info.steps < thresholds.FEWEST_TO_RULE_OUT
    between_kernels = excess.shape is Shape.LASTING and excess.part in (Part.HOST, Part.UNEXPLAINED)
    return short and between_kernels and bool(evidence.job.files("collectives"))


def _order_of_arrival(excess: Excess, evidence: Evidence) -> list[str]:
    if not _shown_by_arrivals(excess, evidence):
        return []
    ranks = evidence.ranks(excess.slow.columns)
    rows = evidence.job.read("collectives", ["comm", "seq", "op", "wait_ns"], ranks=ranks)
    rows = rows.drop_nulls().filter(pl.col("op").is_in(_SYNCHRONISING))
    last, met = (each.n_unique(["comm", "seq"]) for each in (rows.filter(wait_ns=0), rows))
    who = ranks_named(ranks) if len(ranks) == 1 else f"one of {ranks_named(ranks)}"
    return [f"The last to reach {last:,} of {met:,} collectives was {who}."] if last else []


def query(excess: Excess, evidence: Evidence) -> str:
    job = f"job = {literal(evidence.job.id)}"
    first, last = evidence.span(excess.slow.rows)
    if _shown_by_arrivals(excess, evidence):
        return (
            "SELECT rank, count(*) FILTER (wait_ns = 0) AS arrived_last, count(*) AS collectives, "
            f"sum(wait_ns) / 1e6 AS wait_ms FROM collectives WHERE {job} "
            f"AND op IN {literal(_SYNCHRONISING)} GROUP BY rank ORDER BY arrived_last DESC"
        )
    if excess.links and excess.links.links != [Link()]:
        return (
            "SELECT comm, least(rank, peer) * sign(peer + 1) AS one, "
            "greatest(rank, peer) * sign(peer + 1) AS other, "
            f"step BETWEEN {first} AND {last} AS in_slow_steps, "
            "sum(transfer_ns) / count(DISTINCT (rank, step)) / 1e6 AS transfer_ms_a_step "
            f"FROM collectives WHERE {job} GROUP BY ALL ORDER BY transfer_ms_a_step DESC NULLS LAST"
        )
    if excess.shape in (Shape.PERIOD, Shape.TRANSFER):
        first, last = evidence.span(evidence.every_step)
    where = f"{job} AND step BETWEEN {first} AND {last}"
    if excess.part is None:
        return (
            f"SELECT step, min(step_ns - work_ns) / 1e6 AS beyond_work_ms FROM steps WHERE {where} "
            "GROUP BY step ORDER BY step"
        )
    time, rows = (
        _column(evidence, excess.part),
        f"FROM steps JOIN ranks USING (job, rank) WHERE {where}",
    )
    if excess.shape is Shape.STAGE:
        return f"SELECT stage, avg({time}) / 1e6 AS mean_ms {rows} GROUP BY 1 ORDER BY 2 DESC"
    if excess.shape in (Shape.LASTING, Shape.GPU_MODEL, Shape.SHARED):
        return (
            f"SELECT rank, stage, median({time}) / 1e6 AS median_ms, median(wait_ns) / 1e6 AS "
            f"median_wait_ms {rows} GROUP BY rank, stage ORDER BY median_ms - "
            "min(median_ms) OVER (PARTITION BY stage) DESC, median_ms DESC"
        )
    return (
        f"SELECT step, median({time}) / 1e6 AS median_ms, max({time}) / 1e6 AS max_ms, "
        f"arg_max(rank, {time}) AS slowest_rank {rows} GROUP BY step ORDER BY step"
    )


def _slow_links(excess: Excess, slow: SlowLinks, evidence: Evidence) -> list[str]:
    links, when = slow.links, _steps(evidence, excess.slow.rows)
    lines = [
        f"In {when}, transfers on {links[0].description} took "
        f"{duration(excess.level_ns)} a step after the last member had arrived, against a usual "
        f"{duration(excess.usual_ns)} for their size."
    ]
    if "comm_ns" not in evidence.job.info.measured:
        return [f"In {when}, steps took {duration(excess.extra_ns)} longer."]
    if 0 < len(excess.slow.columns) < len(evidence.every_rank):
        ranks, hosts = evidence.ranks(excess.slow.columns), evidence.hosts(excess.slow.columns)
        lines.append(f"That involves {ranks_named(ranks)}{' on ' * bool(hosts)}{listed(hosts)}.")
    if len(links) > 1:
        where = listed([link.description for link in links])
        lines.append(f"{len(links):,} of {len(slow.transfers.links):,} links are slow: {where}.")
    return lines


def _steps(evidence: Evidence, rows: Mask) -> str:
    first, last = evidence.span(rows)
    return f"step {first}" if first == last else f"steps {first}-{last}"


def _column(evidence: Evidence, part: Part) -> str:
    given = [known for known in TABLE_PARTS if known in evidence.job.info.measured]
    if part in given:
        return str(part)
    return " - ".join([_OWN, *(f"coalesce({known}, 0)" for known in given)])
