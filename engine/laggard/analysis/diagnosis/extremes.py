"""Finds a slow group in the lines of Megatron's straggler detector, which give only extremes."""

from dataclasses import dataclass, field, replace

import polars as pl

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.results import Finding
from laggard.lake import StoredJob
from laggard.lake.sqltext import literal
from laggard.units import duration, ranks_named

# The detector times the forward pass, and the backward pass takes about twice as long.
_PASSES = 3
_NO_GPU = (
    "Megatron's straggler detector gives only the slowest and the quickest rank, and peers in a "
    "tensor-parallel group share one time. It can find a slow group, but not the slow GPU in it."
)


@dataclass(frozen=True)
class Extremes:
    findings: list[Finding] = field(default_factory=list)
    suspects: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def read_extremes(job: StoredJob, step_ns: float | None, min_loss: float) -> Extremes:
    """Nothing, if the job has a recording of every rank, which tells more."""
    if not job.files("rank_extremes") or set(job.recordings) - {"training_log", "report"}:
        return Extremes()
    rows = job.read("rank_extremes").sort("saved_ns", "source", "place")
    result = Extremes(warnings=[_NO_GPU])
    for figure in ("forward_ms", "batch_fetch_ms"):
        # The first report holds the warm-up.
        own = rows.filter(figure=figure).slice(1)
        if (slow := _slow_stretch(own)) is None:
            continue
        ranks, stretch = slow
        finding = _finding(job, ranks, stretch, rows, step_ns, len(stretch) / len(own))
        if (finding.lost_fraction or 0) < min_loss:
            continue
        clock = _low_clock(rows, stretch, ranks) if figure == "forward_ms" else None
        finding = replace(finding, evidence=finding.evidence + ([clock] if clock else []))
        if (stretch["pipeline_size"][0] or 1) > 1 and not clock:
            action = "The quickest rank may only be on a lighter pipeline stage. " + finding.action
            result.suspects.append(replace(finding, action=action))
        else:
            result.findings.append(finding)
    return result


def _slow_stretch(rows: pl.DataFrame) -> tuple[list[int], pl.DataFrame] | None:
    """The group that was clearly the slowest for longest, and the reports of that time."""
    if rows.height < thresholds.FEWEST_OCCASIONS:
        return None
    known = rows["tensor_size"][0]
    clear = pl.col("most") > pl.col("least") * (1 + thresholds.EXTREMES_SPREAD)
    rows = rows.with_row_index().with_columns(clear=clear)
    for size in [min(known, 2**10)] if known else [1, 2, 4, thresholds.LARGEST_TENSOR_GROUP]:
        group = pl.col("most_rank") // size
        held = rows.filter("clear", group != pl.col("least_rank") // size)
        held = held.filter(group == group.mode().min())
        if held.height < thresholds.FEWEST_OCCASIONS:
            continue
        stretch = rows[held["index"][0] : held["index"][-1] + 1]
        # In a long log, some group is the slowest a few times in a row by chance.
        others = int(rows["clear"].sum()) - held.height
        if held.height >= thresholds.NEARLY_ALWAYS * max(stretch.height, held.height + others):
            first = held["most_rank"][0] // size * size
            ranks = range(first, first + size) if known else set(held["most_rank"])
            return sorted(ranks), held
    return None


def _finding(
    job: StoredJob,
    ranks: list[int],
    stretch: pl.DataFrame,
    rows: pl.DataFrame,
    step_ns: float | None,
    share_of_time: float,
) -> Finding:
    most, least = (float(stretch.select(pl.median(end)).item()) * 1e6 for end in ("most", "least"))
    gap, is_forward = most - least, stretch["figure"][0] == "forward_ms"
    forward = rows.filter(figure="forward_ms").select(pl.median("most")).item() or 0
    step_ns = max(step_ns or _PASSES * forward * 1e6, most)
    # The quickest rank is a little quicker than the usual one, and the backward pass is unseen.
    low, high = gap / step_ns, gap / most if is_forward else gap / step_ns
    lost = min(_PASSES * low, high)
    who, doing = ranks_named(ranks), "on its forward passes" if is_forward else "fetching a batch"
    return Finding(
        cause="slow_worker" if is_forward else "data_loading",
        ranks=ranks,
        pattern="persistent" if share_of_time >= thresholds.NEARLY_ALWAYS else "transient",
        first_step=None,
        last_step=None,
        lost_fraction=lost * share_of_time,
        lost_fraction_range=[low * share_of_time * thresholds.NEARLY_ALWAYS, high * share_of_time],
        lost_gpu_hours=None,
        evidence=[
            f"In {stretch.height:,} reports of Megatron's straggler detector the slowest rank was "
            f"among {who}, with {duration(most)} {doing} against {duration(least)} on the quickest."
        ],
        sql=f"SELECT * FROM rank_extremes WHERE job = {literal(job.id)} ORDER BY source, place",
        action=(
            f"Profile {who} beside a peer, to tell a slow GPU from more work and to find the GPU."
            if is_forward
            else f"Check the input pipeline of {who}: its loader workers, CPU and storage."
        ),
    )


def _low_clock(rows: pl.DataFrame, stretch: pl.DataFrame, ranks: list[int]) -> str | None:
    clocks = rows.filter(figure="sm_clock_mhz").join(stretch, on=["source", "place"], how="semi")
    low = clocks.filter(
        pl.col("least_rank").is_in(ranks),
        pl.col("least") < pl.col("most") * (1 - thresholds.LOW_CLOCK),
    )
    if low.is_empty() or low.height < thresholds.NEARLY_ALWAYS * clocks.height:
        return None
    rank, least, most = low.select(
        pl.col("least_rank").mode().min(), pl.median("least", "most")
    ).row(0)
    return f"Rank {rank} had the lowest clock, {least:.0f} MHz against {most:.0f}, so start there."
