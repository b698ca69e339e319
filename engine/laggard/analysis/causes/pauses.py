"""Single steps in which a rank stops or has far more to do."""

from collections.abc import Iterator

import numpy as np

from laggard.analysis.causes import statistics
from laggard.analysis.causes.actions import action_for
from laggard.analysis.causes.case import Case, Suspicion
from laggard.analysis.causes.evidence import CAUSE_OF, DOING, by_step_sql, steps_named
from laggard.analysis.causes.kernel_speed import unusual_shapes
from laggard.analysis.causes.repeat_offenders import explain_offenders, offender_groups
from laggard.analysis.causes.spikes import Spikes, find_spikes
from laggard.analysis.replay.profile import Part, median
from laggard.timeline.columns import Floats, Integers, Mask, number_groups
from laggard.units import duration, ranks_named

# Input that is odd in more than this share of steps is not an outlier but the norm.
_RARE = 0.3
_MOST_INSPECTED = 5
# A spike under this share of the largest is taken to be another matter.
_SMALLER = 0.25
# With nothing to say what it is, a spike must be this share of a step to be more than noise.
_UNEXPLAINED_SPIKE = 0.4


def detect(case: Case) -> Iterator[Suspicion]:
    for part in list(case.parts):
        spikes = find_spikes(case, part)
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


def _classify(case: Case, part: Part, spikes: Spikes) -> Iterator[Suspicion]:
    odd, evidence = _odd_input(case, part, spikes)
    if odd.any():
        rare = len(np.unique(spikes.row[odd])) <= max(_RARE * len(case.profile.steps), 2)
        if not rare and part is not Part.DATALOAD:
            return
        cause = "outlier_input" if rare else "data_loading"
        yield _suspect(case, part, spikes.take(odd), cause, evidence)
        spikes = spikes.take(~odd)
    for offenders in list(offender_groups(case, part, spikes)):
        own = np.isin(spikes.column, offenders)
        why = explain_offenders(case, part, spikes, offenders)
        if why.cause is not None:
            ranks = case.ranks(offenders)
            yield _suspect(case, part, spikes.take(own), why.cause, why.evidence, ranks)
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
        scattered = lone and CAUSE_OF[part] == "unknown"
        yield _suspect(case, part, spikes, "jitter" if scattered else CAUSE_OF[part], "")


def _odd_input(case: Case, part: Part, spikes: Spikes) -> tuple[Mask, str]:
    """If the largest spikes come from their input, all that do, and the evidence."""
    none = np.zeros(len(spikes), np.bool_)
    if part not in (Part.COMPUTE, Part.UNEXPLAINED, Part.DATALOAD) or not spikes.large.any():
        return none, ""
    large = spikes.take(spikes.large)
    largest = large.take(np.argsort(-large.excess)[:_MOST_INSPECTED])
    largest = largest.take(largest.excess >= largest.excess[0] * _SMALLER)
    tokens = case.profile.tokens
    if tokens is not None:
        sample = tokens[statistics.sampled_rows(tokens)]
        usual, own = median(sample), median(tokens[largest.row, largest.column])
        if own > (bar := 1.1 * usual + 3 * statistics.robust_sigma(sample)):
            evidence = f"The largest have {own:,.0f} tokens, against a usual {usual:,.0f}."
            return spikes.large & (tokens[spikes.row, spikes.column] > bar), evidence
    if case.job.info.source == "trace" and part is Part.COMPUTE:
        odd = [
            unusual_shapes(case, row, column, _calm_peers(case, large, row, column))
            for row, column in zip(largest.row.tolist(), largest.column.tolist(), strict=True)
        ]
        if 2 * sum(odd) > len(odd):
            evidence = "Their kernels run on shapes that other steps and ranks do not have."
            return spikes.large & (spikes.excess >= median(largest.excess) * _SMALLER), evidence
    return none, ""


def _calm_peers(case: Case, spikes: Spikes, row: int, column: int) -> Integers:
    """Ranks that share the odd input spike with it, and are no comparison."""
    workers = case.profile.workers
    peers = workers.stages[int(workers.stage[column])]
    calm = np.setdiff1d(peers, spikes.column[spikes.row == row])
    return calm if len(calm) else np.array([column])


def _look_like_collections(case: Case, part: Part, spikes: Spikes) -> bool:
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
    case: Case, part: Part, spikes: Spikes, cause: str, note: str, ranks: tuple[int, ...] = ()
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
