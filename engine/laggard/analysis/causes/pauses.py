"""Single steps in which a rank stops or has far more to do."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from laggard.analysis.causes import statistics
from laggard.analysis.causes.actions import action_for
from laggard.analysis.causes.case import Case, Suspicion
from laggard.analysis.causes.evidence import CAUSE_OF, DOING, by_step_sql, steps_named
from laggard.analysis.causes.kernel_speed import Explanation, explain_compute, unusual_shapes
from laggard.analysis.replay.profile import Part, median
from laggard.kernels.runs import cells_above
from laggard.timeline.columns import Columns, Floats, Integers, Mask, number_groups
from laggard.units import duration, ranks_named

_FAR_OUT = 6
# Input that is odd in more than this share of steps is not an outlier but the norm.
_RARE = 0.3
# A healthy machine that is a little slow has a few times more spikes than its peers.
_FAR_MORE = 5
_MOST_INSPECTED = 5
# With nothing to say what it is, a spike must be this share of a step to be more than noise.
_UNEXPLAINED_SPIKE = 0.4


@dataclass
class _Spikes(Columns):
    """In step order."""

    row: Integers
    column: Integers
    excess: Floats
    # Beyond what the slowest of this many healthy ranks does now and then.
    large: Mask


def detect(case: Case) -> Iterator[Suspicion]:
    for part in list(case.parts):
        spikes = _find(case, part)
        if not len(spikes):
            continue
        if (
            part is not Part.GC
            and part is not Part.COMPUTE
            and _look_like_collections(case, part, spikes)
        ):
            note = "The gaps are alike and visit each rank in turn, as garbage collections do."
            yield _suspect(case, part, spikes, "gc_pause", note)
            continue
        yield from _classify(case, part, spikes)


def _find(case: Case, part: Part) -> _Spikes:
    found = []
    for peers in case.peers(part):
        # Against the usual level, not the step's, so that a pause of all ranks at once shows.
        usual = median(peers.typical)
        level, noise = np.full(len(peers.values), usual), statistics.noise_below(peers.values)
        if part is Part.COMPUTE and len(peers.columns) > 1:
            level, noise = peers.typical, statistics.noise_of_most(peers.values, peers.typical)
        # Uneven input has a long tail of its own, which an outlier must clear.
        far_out = _FAR_OUT * noise * (2 if noise > case.least_ns else 1)
        limit = np.where(case.warm | (part is Part.GC), level + max(far_out, case.least_ns), np.inf)
        row, column = cells_above(peers.values, limit)
        excess = peers.values[row, column] - level[row]
        ordinary = statistics.ordinary_excess(len(case.profile.workers.rank)) * case.step_ns
        found.append(
            _Spikes(row, peers.columns[column], excess, excess > max(ordinary, 0.1 * case.step_ns))
        )
    spikes = _Spikes.join(found)
    return spikes.take(np.argsort(spikes.row, kind="stable"))


def _classify(case: Case, part: Part, spikes: _Spikes) -> Iterator[Suspicion]:
    large = spikes.take(spikes.large)
    has_input = part in (Part.COMPUTE, Part.UNEXPLAINED, Part.DATALOAD) and len(large)
    if odd_input := has_input and _odd_input(case, part, large):
        rare = len(np.unique(large.row)) <= max(_RARE * len(case.profile.steps), 2)
        if rare or part is Part.DATALOAD:
            yield _suspect(
                case, part, large, "outlier_input" if rare else "data_loading", odd_input
            )
        return
    if len(repeats := _repeat_offenders(case, part, spikes)):
        own = np.isin(spikes.column, repeats)
        why = _explain(case, part, spikes.take(own), repeats)
        if why.cause is not None:
            yield _suspect(
                case, part, spikes.take(own), why.cause, why.evidence, case.ranks(repeats)
            )
        spikes = spikes.take(~own)
    spikes = spikes if part is Part.GC else spikes.take(spikes.large)
    if CAUSE_OF[part] == "unknown":
        spikes = spikes.take(spikes.excess > _UNEXPLAINED_SPIKE * case.step_ns)
        if len(np.unique(spikes.row)) > _RARE * len(case.profile.steps):
            return
    if not len(spikes):
        return
    steps, widest = len(np.unique(spikes.row)), int(np.bincount(spikes.row).max())
    lone = 2 * widest <= len(case.profile.workers.rank)
    if (
        part is Part.DATALOAD
        and lone
        and steps <= max(_RARE / 2 * len(case.profile.steps), 1)
        and case.loader_is_marked
    ):
        yield _suspect(
            case, part, spikes, "outlier_input", "It is rare, and no rank has it more than others."
        )
    elif steps > 1 or part is Part.GC:
        yield _suspect(case, part, spikes, CAUSE_OF[part], "")


def _explain(case: Case, part: Part, spikes: _Spikes, offenders: Integers) -> Explanation:
    stage = case.profile.workers.stage
    healthy = np.setdiff1d(np.flatnonzero(stage == stage[offenders[0]]), offenders)
    if part is not Part.COMPUTE or len(offenders) > 1 or not len(healthy):
        return Explanation(CAUSE_OF[part], "")
    rows = np.bincount(spikes.row, minlength=len(case.profile.steps)) > 0
    usual = median(case.parts[part][rows][:, healthy])
    return explain_compute(case, offenders, healthy, rows, median(spikes.excess) / max(usual, 1))


def _repeat_offenders(case: Case, part: Part, spikes: _Spikes) -> Integers:
    """Ranks with more of the spikes than chance would deal them."""
    stage = case.profile.workers.stage
    counts = np.bincount(spikes.column, minlength=len(stage))
    # Naming a rank for what its own spans show costs less than blaming its machine.
    bar = 0.02 if part in (Part.GC, Part.DATALOAD) else statistics.FALSE_ALARM
    offenders = []
    for column in np.argsort(-counts)[:64]:
        peers = stage == stage[column]
        peers = peers if peers.sum() > 1 else np.ones_like(peers)
        rest = peers & (counts < counts[column] / _FAR_MORE)
        if counts[column] >= 3 and 2 * rest.sum() >= peers.sum():
            trials = int(counts[column] + counts[rest].sum())
            chance = statistics.chance_of_at_least(
                int(counts[column]), trials, 1 / (rest.sum() + 1)
            )
            if chance * len(stage) < bar:
                offenders.append(column)
    return np.sort(np.array(offenders, np.int64))


def _odd_input(case: Case, part: Part, spikes: _Spikes) -> str:
    """The evidence that the largest spikes come from their input, if there is any."""
    largest = spikes.take(np.argsort(-spikes.excess)[:_MOST_INSPECTED])
    tokens = case.profile.tokens
    if tokens is not None:
        sample = tokens[statistics.sampled_rows(tokens)]
        usual, own = median(sample), median(tokens[largest.row, largest.column])
        if own > 1.1 * usual + 3 * statistics.robust_sigma(sample):
            return f"The largest have {own:,.0f} tokens, against a usual {usual:,.0f}."
    if case.job.info.source == "trace" and part is Part.COMPUTE:
        odd = [
            unusual_shapes(case, row, column, _calm_peers(case, spikes, row, column))
            for row, column in zip(largest.row.tolist(), largest.column.tolist(), strict=True)
        ]
        if 2 * sum(odd) > len(odd):
            return "Their kernels run on shapes that other steps and ranks do not have."
    return ""


def _calm_peers(case: Case, spikes: _Spikes, row: int, column: int) -> Integers:
    """Ranks that share the odd input spike with it, and are no comparison."""
    workers = case.profile.workers
    peers = workers.stages[int(workers.stage[column])]
    calm = np.setdiff1d(peers, spikes.column[spikes.row == row])
    return calm if len(calm) else np.array([column])


def _look_like_collections(case: Case, part: Part, spikes: _Spikes) -> bool:
    """Collections come at regular intervals on every rank; other stalls fall at random."""
    if Part.GC in case.parts or (part is Part.DATALOAD and case.loader_is_marked):
        return False
    spikes = spikes.take(spikes.excess > 0.25 * np.quantile(spikes.excess, 0.9))
    ranks = len(case.profile.workers.rank)
    counts = np.bincount(spikes.column, minlength=ranks)
    if len(spikes) < 3 or np.count_nonzero(counts) < max(2, 0.6 * ranks):
        return False
    if 2 * np.median(np.bincount(number_groups(spikes.row)[0])) > ranks:
        return False
    order = np.argsort(spikes.column, kind="stable")
    gaps = np.diff(spikes.row[order])[np.diff(spikes.column[order]) == 0].astype(np.float64)
    if len(gaps) >= 3:
        return _regular(gaps)
    return bool(
        counts.max() - counts.min() <= 1
        and statistics.robust_sigma(spikes.excess) < 0.35 * median(spikes.excess)
    )


def _regular(gaps: Floats) -> bool:
    """Random stalls would put about a fifth of their gaps this near the median."""
    if median(gaps) <= 1:
        return False
    if np.mean(np.abs(gaps / median(gaps) - 1) <= 0.25) >= (0.55 if len(gaps) >= 12 else 0.7):
        return True
    # A pause that the device's queue hides leaves a gap of two periods, or three.
    period = float(np.quantile(gaps, 0.2, method="lower"))
    on_the_beat = np.abs(gaps / period - np.maximum(np.round(gaps / period), 1)) <= 0.15
    return bool(len(gaps) >= 8 and period >= 3 and on_the_beat.mean() >= 0.8)


def _suspect(
    case: Case, part: Part, spikes: _Spikes, cause: str, note: str, ranks: tuple[int, ...] = ()
) -> Suspicion:
    amounts = case.nothing()
    amounts[spikes.row, spikes.column] = spikes.excess
    affected = np.bincount(spikes.row, minlength=len(amounts)) > 0
    hit = case.ranks(np.unique(spikes.column))
    everyone = (
        2 * np.median(np.bincount(spikes.row, minlength=len(affected))[affected]) > amounts.shape[1]
    )
    if cause == "outlier_input" and not everyone:
        ranks = hit if len(hit) <= max(len(case.profile.workers.rank) // 2, 1) else ()
    measured = (
        f"In {affected.sum():,} of the {steps_named(case, affected)}, {ranks_named(hit)} spent "
        f"{duration(median(spikes.excess))} more than usual {DOING[part]}."
    )
    return Suspicion(
        cause=cause,
        saving=case.claim(part, amounts),
        affected=affected,
        ranks=ranks,
        episodic=True,
        rotating=len(hit) > 1 and not ranks and not everyone and cause != "outlier_input",
        evidence=[measured, note] if note else [measured],
        sql=by_step_sql(case, part, affected),
        action=action_for(case, cause, ranks),
    )
