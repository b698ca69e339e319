"""Joins what the recordings of one run show into one answer.

The longest history gives onset, duration and hosts. A profile gives the cause, the operator and
the line.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.accounts import Account
from laggard.analysis.diagnosis.causes import cause_named
from laggard.analysis.diagnosis.readings import Pace, Reading
from laggard.analysis.replay.profile import mean, median, row_medians
from laggard.timeline.columns import Mask


def joined(history: Reading, detail: Reading) -> Reading:
    accounts = list(history.accounts)
    for close in detail.accounts:
        long = next((account for account in accounts if _same_fault(account, close)), None)
        if long:
            accounts[accounts.index(long)] = _sharpened(long, close)
        else:
            accounts.append(_extended(close, detail, history))
    cleared = not detail.doubts and _speaks_for(detail, history)
    return replace(
        history,
        accounts=accounts,
        doubts=[] if cleared and not history.tells_waiting else history.doubts,
        warnings=history.warnings + detail.warnings,
        spent=history.spent if history.tells_waiting else _filled_in(history, detail),
    )


def _filled_in(history: Reading, detail: Reading) -> dict[str, float]:
    """The profile accounts for the steps that it saw."""
    seen = np.isin(history.pace.steps, detail.pace.steps)
    share = float(history.pace.ns[seen].sum()) / max(float(history.pace.ns.sum()), 1)
    whole, spent = sum(history.spent.values()), Counter[str]()
    for times, weight in ((history.spent, 1 - share), (detail.spent, share)):
        scale = weight * whole / max(sum(times.values()), 1)
        spent.update({name: ns * scale for name, ns in times.items()})
    return dict(spent)


def _same_fault(long: Account, close: Account) -> bool:
    dated = close.first_step is not None and long.first_step is not None
    apart = dated and (
        (close.last_step or 0) < (long.first_step or 0)
        or (long.last_step or 0) < (close.first_step or 0)
    )
    if apart and not long.episodic:
        return False
    if long.ranks:
        of_a_group = close.ranks or close.stage is not None
        return bool(of_a_group) and not set(long.ranks).isdisjoint(close.involved)
    unexplained = cause_named(long.cause).vague and long.pattern == close.pattern
    return not close.ranks and (long.cause == close.cause or unexplained)


def _sharpened(long: Account, close: Account) -> Account:
    """The history's extent and cost, with the cause that the closer look found."""
    evidence = tuple(dict.fromkeys(long.evidence[:1] + close.evidence))
    if cause_named(close.cause).vague and not cause_named(long.cause).vague:
        return replace(long, evidence=long.evidence + close.evidence[:1])
    # The profile speaks only for the ranks that it saw.
    seen = set(long.ranks) <= set(close.involved)
    if close.ranks and not seen:
        long = replace(long, operators=close.operators, frames=close.frames)
        return replace(long, evidence=long.evidence + close.evidence)
    return replace(
        long,
        cause=close.cause,
        confidence=close.confidence,
        doubt=long.doubt and close.doubt,
        ranks=long.ranks if close.ranks else (),
        hosts=(long.hosts or close.hosts) if close.ranks else (),
        involved=close.involved,
        stage=close.stage if close.stage is not None else long.stage,
        evidence=evidence,
        advice=close.advice,
        operators=close.operators,
        frames=close.frames,
    )


def _extended(close: Account, detail: Reading, history: Reading) -> Account:
    """A finding that only the profile shows holds for the adjoining steps of the same pace."""
    pace = history.pace
    if close.first_step is None or close.last_step is None:
        return _scaled(close, history.total_ns / max(detail.total_ns, 1))
    inside = _within(pace, close.first_step, close.last_step)
    profiled = float(detail.pace.ns[_within(detail.pace, close.first_step, close.last_step)].sum())
    if not inside.any() or not profiled:
        return close
    if close.episodic:
        # Too few of its episodes were profiled to say how it goes on.
        return close
    share = min(close.saved_ns / profiled, 1)
    # Profiling itself slows steps, so a step counts as the same unless most of the cost has gone.
    slow = _smoothed(pace) > median(pace.ns[inside]) * (1 - (1 - thresholds.EXPLAINS) * share)
    rows = np.flatnonzero(inside)
    breaks = np.flatnonzero(~(slow | inside))
    first = breaks[breaks < rows[0]].max(initial=-1) + 1
    last = breaks[breaks > rows[-1]].min(initial=len(slow)) - 1
    if close.first_step > detail.pace.steps[min(1, len(detail.pace.steps) - 1)]:
        first = rows[0]
    if close.pattern == "transient":
        last = rows[-1]
    ended = close.pattern == "persistent" and last < len(slow) - thresholds.FEWEST_STEPS
    said = (
        f"The profile covers steps {close.first_step}-{close.last_step}; steps "
        f"{pace.steps[first]}-{pace.steps[last]} keep the same pace."
    )
    return replace(
        _scaled(close, float(pace.ns[first : last + 1].sum()) / profiled),
        first_step=int(pace.steps[first]),
        last_step=int(pace.steps[last]),
        affected_steps=int(last + 1 - first),
        pattern="transient" if ended else close.pattern,
        evidence=(*close.evidence, said) if last - first >= len(rows) else close.evidence,
    )


def _speaks_for(detail: Reading, history: Reading) -> bool:
    """Whether no part of the history is slower than the steps that a sound profile saw."""
    if not len(detail.pace.steps):
        return False
    inside = np.isin(history.pace.steps, detail.pace.steps)
    usual = median(history.pace.ns[inside])
    later = history.pace.ns[1:]
    return bool(inside.any() and mean(np.maximum(later - usual, 0)) < detail.min_loss * usual)


def _within(pace: Pace, first: int, last: int) -> Mask:
    return (pace.steps >= first) & (pace.steps <= last)


def _smoothed(pace: Pace) -> np.ndarray:
    """A running median, so that a lucky step or two ends nothing."""
    padded = np.pad(pace.ns, 2, mode="edge")
    return row_medians(np.lib.stride_tricks.sliding_window_view(padded, 5))


def _scaled(account: Account, factor: float) -> Account:
    saved, low, high = (ns * factor for ns in account.cost)
    return replace(account, cost=(saved, low, high))
