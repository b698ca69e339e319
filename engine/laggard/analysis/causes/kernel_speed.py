"""Tells a slow device from one that has more to do, by comparing kernels of equal shape."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from laggard.analysis.causes.case import Case
from laggard.analysis.replay.profile import column_medians, median
from laggard.timeline.columns import Integers, Mask

_MOST_RANKS = 32
_MOST_STEPS = 32
# Without recorded shapes, a slow device is one that is slow on at least this share of its work.
_BROAD = 0.35
_NEARLY_ALL = 0.95


@dataclass(frozen=True)
class Explanation:
    # None if the extra compute comes from waiting, not the other way round.
    cause: str | None
    evidence: str


@dataclass(frozen=True)
class KernelComparison:
    # For kernels that both sides ran outside any communication.
    ratio: float
    compared_share: float
    slower_share: float
    # Whether input sizes were recorded for them, and not only names or launch grids.
    sized: bool
    # The suspects' kernels at their peers' speed, over the peers' kernels.
    workload_ratio: float


def explain_compute(
    case: Case, slow: Integers, healthy: Integers, rows: Mask, excess: float
) -> Explanation:
    """Why the ranks in columns `slow` compute longer, by the share `excess`, than their peers."""
    if case.job.info.source == "trace":
        found = compare_kernels(case, slow, healthy, rows)
        if (found is None or found.compared_share < 0.1) and _overlaps_no_more(case, slow, healthy):
            found = compare_kernels(case, slow, healthy, rows, clear_only=False)
        return _from_kernels(case, found, excess)
    if case.profile.tokens is not None:
        return explain_by_tokens(case, slow, healthy, rows, excess) or Explanation(
            "slow_worker", "It processes no more tokens than its peers do."
        )
    if case.job.info.source == "op_log":
        return Explanation(
            "slow_worker", "It runs the same layers on as many microbatches as they do."
        )
    return Explanation(
        "slow_worker", "The table has no tokens, so equal input on all ranks is assumed."
    )


def explain_by_tokens(
    case: Case, slow: Integers, healthy: Integers, rows: Mask, excess: float
) -> Explanation | None:
    if case.profile.tokens is None:
        return None
    usual = column_medians(case.profile.tokens[rows])
    more = median(usual[slow]) / max(median(usual[healthy]), 1) - 1
    if more <= excess / 3:
        return None
    return Explanation("sequence_imbalance", f"It also gets {more:.0%} more tokens.")


def _overlaps_no_more(case: Case, slow: Integers, healthy: Integers) -> bool:
    """Then overlap slows the suspects no more than their peers, and all kernels compare."""

    def hidden(columns: Integers) -> float:
        ranks = list(case.ranks(_spread(columns)))
        rows = case.job.read("collectives", ["duration_ns", "exposed_ns"], ranks=ranks)
        return float((rows["duration_ns"] - rows["exposed_ns"]).sum()) / len(ranks)

    return hidden(slow) <= 1.05 * hidden(healthy)


def _exchanges_tokens(case: Case) -> bool:
    """An all-to-all runs as a SendRecv kernel, and without metadata looks like any other."""
    if len(case.profile.workers.stages) > 1:
        return False
    ops = case.job.read("collectives", ["op"], ranks=case.ranks(np.array([0])))["op"]
    return bool((ops == "send_recv").any())


def _from_kernels(case: Case, found: KernelComparison | None, excess: float) -> Explanation:
    if found is None or found.compared_share < 0.1:
        return Explanation(
            "unknown",
            "Too few of its kernels match its peers' in shape, outside communication, to compare.",
        )
    measured = f"Kernels of equal shape take {found.ratio:.2f} times as long there"
    if found.ratio - 1 < excess / 2:
        if found.workload_ratio - 1 > excess / 3:
            return Explanation(
                "unknown", f"{measured}: it has more work, and its device is not slow."
            )
        # Only its kernels that overlap a collective are slow, which is what waiting does to them.
        return Explanation(None, measured)
    if not found.sized and case.job.info.layout.get("expert", 1) > 1:
        return Explanation(
            "unknown", f"{measured}, but without shapes a busy expert looks the same."
        )
    if not found.sized and found.slower_share < (
        _NEARLY_ALL if _exchanges_tokens(case) else _BROAD
    ):
        return Explanation(
            "unknown", f"{measured}, but only a few are slow, and shapes are not recorded."
        )
    return Explanation("slow_worker", f"{measured}.")


def compare_kernels(
    case: Case,
    slow: Integers,
    healthy: Integers,
    rows: Mask,
    healthy_rows: Mask | None = None,
    *,
    clear_only: bool = True,
) -> KernelComparison | None:
    """The kernels of `slow` in `rows`, against those of `healthy` then or in `healthy_rows`."""
    both_sides = (
        (slow, rows, True),
        (healthy, rows if healthy_rows is None else healthy_rows, False),
    )
    kernels = pl.concat(
        _kernels(case, columns, when).with_columns(suspect=suspect)
        for columns, when, suspect in both_sides
    )
    if not clear_only:
        kernels = kernels.with_columns(clear_calls="calls", clear_ns="total_ns")
    clear = pl.col("clear_calls") > 0
    sides = (
        kernels.with_columns(cells=pl.struct("rank", "step").n_unique().over("suspect"))
        .group_by("suspect", "name", "shape")
        .agg(
            speed=(pl.col("clear_ns") / pl.col("clear_calls")).filter(clear).median(),
            calls=pl.col("calls").sum() / pl.col("cells").first(),
            time=pl.col("total_ns").sum() / pl.col("cells").first(),
        )
    )
    own, other = sides.filter("suspect"), sides.filter(~pl.col("suspect"))
    both = own.join(other, on=["name", "shape"], how="left", nulls_equal=True, suffix="_peer")
    compared = both.filter(pl.col("speed").is_not_null() & (pl.col("speed_peer") > 0))
    weight = (compared["calls"] * compared["speed_peer"]).to_numpy()
    if not compared.height or not weight.sum() or not other["time"].sum():
        return None
    ratios = (compared["speed"] / compared["speed_peer"]).to_numpy()
    ratio = float(np.average(ratios, weights=weight))
    sized = (
        compared["shape"].is_not_null() & ~compared["shape"].str.starts_with("grid")
    ).fill_null(False)
    at_peer_speed = (pl.col("calls") * pl.col("time_peer") / pl.col("calls_peer")).fill_null(
        pl.col("time")
    )
    return KernelComparison(
        ratio=ratio,
        compared_share=float(compared["time"].sum()) / float(own["time"].sum()),
        slower_share=float(np.average(ratios - 1 > (ratio - 1) / 3, weights=weight)),
        sized=bool(np.average(sized.to_numpy(), weights=np.abs(ratios - 1) * weight + 1e-9) > 0.5),
        workload_ratio=float(both.select(at_peer_speed.sum()).item()) / float(other["time"].sum()),
    )


def shapes_vary(case: Case, columns: Integers) -> bool:
    """Whether much of the compute is in shapes that a rank does not run in every step."""
    kernels = _kernels(case, columns, case.warm)
    recurring = pl.len().over("rank", "name", "shape") >= 0.8 * pl.col("step").n_unique().over(
        "rank"
    )
    varying = kernels.filter(pl.col("shape").is_not_null() & ~recurring)["total_ns"].sum()
    return bool(varying > 0.25 * float(kernels["total_ns"].sum()))


def unusual_shapes(case: Case, row: int, column: int, peers: Integers) -> bool:
    """Whether much of a rank's compute in a step is in shapes seen nowhere else around it."""
    step, (rank,) = int(case.profile.steps[row]), case.ranks(np.array([column]))
    ranks = [rank, *case.ranks(_spread(peers))]
    kernels = case.job.read("kernels", steps=(step - 1, step + 1), ranks=ranks)
    here = (pl.col("rank") == rank) & (pl.col("step") == step)
    own = kernels.filter(here)
    new = own.join(kernels.filter(~here), on=["name", "shape"], how="anti", nulls_equal=True)
    return bool(
        new.filter(pl.col("shape").is_not_null())["total_ns"].sum()
        > 0.25 * float(own["total_ns"].sum())
    )


def _kernels(case: Case, columns: Integers, rows: Mask) -> pl.DataFrame:
    """A sample of the ranks, in the latest of the steps."""
    steps = case.profile.steps[rows][-_MOST_STEPS:].tolist() or [-1]
    ranks = list(case.ranks(_spread(columns)))
    return case.job.read("kernels", steps=(steps[0], steps[-1]), ranks=ranks).filter(
        pl.col("step").is_in(steps)
    )


def _spread(columns: Integers) -> Integers:
    return columns[:: -(-len(columns) // _MOST_RANKS)]
