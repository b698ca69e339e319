"""Tests a step table before trusting it. What fails is repaired or left unmeasured, with a warning.

Profiler traces are tested as they are ingested, where their spans are at hand.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.excess import statistics
from laggard.analysis.replay.profile import (
    TABLE_PARTS,
    Part,
    Profile,
    Workers,
    column_medians,
    mean,
    median,
    robust_sigma,
    row_medians,
)
from laggard.analysis.step_matrix import StepMatrix, read_steps
from laggard.lake import StoredJob
from laggard.timeline.columns import Floats, Integers

_PAUSES = tuple(part for part in TABLE_PARTS if part is not Part.COMPUTE)
_LONGEST_STEPS_SAMPLED = 64
_COMPUTE_HOLDS_WAIT = (
    "The compute column holds the time spent waiting for other ranks, as timing backward() does, "
    "so it is treated as unmeasured."
)
_NEVER_WAITS = "No rank ever waits, so its step times must hold the waiting; check wait_time."
_MISSES_THE_WAIT = (
    "The wait column does not grow on ranks that finish their work early, so it misses their "
    "waiting; the compute column is used in its place."
)
_LONGER_THAN_ITS_STEP = (
    "Some compute times are far longer than their steps, and are treated as unmeasured; check "
    "their unit."
)
_NO_COLUMN = (
    "Much of a step is in no recorded part, even on the slowest rank, and a straggler could hide "
    "there; a wait_time column would rule that out."
)
_BETWEEN_STEPS = (
    "Some ranks spend time between one step's end and the next one's start; it is counted as part "
    "of the next step."
)


@dataclass(frozen=True)
class Checked:
    """A window's times, as far as they can be trusted."""

    profile: Profile
    # Whether a rank's own time can be told from its waiting.
    tells_waiting: bool = True
    # Whether loading includes time between steps that no column names.
    loading_is_guessed: bool = False
    # The lengths of the steps that were left out because no rank measured them.
    untimed_ns: Floats | None = None
    warnings: tuple[str, ...] = ()
    # The number of the first step that was left out.
    first_untimed: int | None = None


def columns_to_read(job: StoredJob) -> list[str]:
    measured = job.info.measured
    waiting = [name for name in ("blocked_ns", "comm_ns") if name in measured][:1]
    return ["step_ns", *waiting, *(str(n) for n in (*TABLE_PARTS, "tokens") if n in measured)]


def check_steps(job: StoredJob, matrix: StepMatrix, workers: Workers) -> Checked:
    def starts() -> Floats:
        span, size = (int(matrix.steps[0]), int(matrix.steps[-1])), len(matrix.steps)
        read = next(read_steps(job, ["start_ns"], steps_per_chunk=size, steps=span))
        return read.values["start_ns"]

    traced = bool(job.files("trace_windows"))
    return check_times(matrix, workers, None if job.files("collectives") else starts, traced=traced)


def check_times(
    matrix: StepMatrix,
    workers: Workers,
    starts: Callable[[], Floats] | None,
    *,
    traced: bool = False,
) -> Checked:
    """`starts` reads the steps' timestamps. It is None if no time can lie between steps."""
    step_ns, values = matrix.values["step_ns"], matrix.values
    waits = values.get("blocked_ns", values.get("comm_ns"))
    parts = {part: values[part] for part in TABLE_PARTS if part in values}
    if Part.EVALUATION in parts:
        step_ns, waits = _without_shared_evaluation(step_ns, parts, waits)
    warnings = []
    if Part.COMPUTE in parts and (impossible := parts[Part.COMPUTE] > 2 * step_ns).any():
        warnings.append(_LONGER_THAN_ITS_STEP)
        parts[Part.COMPUTE] = np.where(impossible, np.nan, parts[Part.COMPUTE])
    if Part.COMPUTE in parts and _holds_the_wait(step_ns, parts, waits):
        warnings.append(_COMPUTE_HOLDS_WAIT)
        del parts[Part.COMPUTE]
    if waits is not None and _never_waits(step_ns, step_ns - waits):
        warnings += [] if Part.COMPUTE in parts else [_NEVER_WAITS]
        waits = None
    if waits is not None and not traced and _misses_the_wait(step_ns, parts, waits):
        warnings.append(_MISSES_THE_WAIT)
        waits = None
    if waits is None and Part.COMPUTE in parts and not traced and len(workers.stages) == 1:
        missed = _share_in_no_column(step_ns, parts)
        if missed > thresholds.PIPELINE_BUBBLE:
            warnings.append(_NO_COLUMN)
        if missed > 1 - thresholds.EXPLAINS:
            # As when the host times kernels that it only launched.
            del parts[Part.COMPUTE]
    own = _own_time(step_ns, parts, waits)
    # Without collectives, a trace cannot tell a device that waits from one that has no work.
    tells_waiting = waits is not None or (Part.COMPUTE in parts and not traced)
    guessed = False
    if (
        tells_waiting
        and starts
        and (gaps := _between_steps(starts, matrix, own, parts)) is not None
    ):
        warnings.append(_BETWEEN_STEPS)
        guessed = Part.DATALOAD not in parts
        step_ns, own = step_ns + gaps, own + gaps
        parts = {**parts, Part.DATALOAD: parts.get(Part.DATALOAD, gaps)}
    profile = Profile(
        matrix.steps, workers, step_ns, own, _divided(own, parts), values.get("tokens")
    )
    return _without_untimed_steps(Checked(profile, tells_waiting, guessed, None, tuple(warnings)))


def _without_shared_evaluation(
    step_ns: Floats, parts: dict[Part, Floats], waits: Floats | None
) -> tuple[Floats, Floats | None]:
    """An evaluation that all ranks run is no part of a step, and nor is its communication."""
    spent = np.where(np.isnan(step_ns), np.nan, np.nan_to_num(parts[Part.EVALUATION]))
    shared = np.nan_to_num(np.fmin.reduce(spent, axis=1, keepdims=True))
    parts[Part.EVALUATION] = spent - shared
    if waits is None:
        return step_ns - shared, None
    least = np.fmin.reduce(waits, axis=1, keepdims=True)
    transfer = np.nan_to_num(least - median(least)).clip(0) * (shared > 0)
    return step_ns - shared - transfer, waits - transfer


def _paused(parts: dict[Part, Floats], rows: slice | Integers = slice(None)) -> Floats | float:
    """A blank pause is no pause."""
    return sum((np.nan_to_num(parts[part][rows]) for part in _PAUSES if part in parts), 0.0)


def _holds_the_wait(step_ns: Floats, parts: dict[Part, Floats], waits: Floats | None) -> bool:
    """If so, it makes up for whatever else differs between ranks, and all seem to end at once."""
    rows = statistics.sampled_rows(step_ns)
    step_ns, paused = step_ns[rows], _paused(parts, rows)
    work = parts[Part.COMPUTE][rows] + paused
    if waits is not None:
        # Where the wait is also given, it is counted twice.
        twice = median(work + waits[rows] - step_ns)
        if twice < max(median(waits[rows]) / 2, thresholds.LEAST_CREDIBLE_WAIT * median(step_ns)):
            return False
        return _unevenness(work) < thresholds.EXPLAINS * _unevenness(waits[rows])
    others = _unevenness(work - parts[Part.COMPUTE][rows])
    differ = others > thresholds.LEAST_CREDIBLE_WAIT * median(step_ns)
    return (differ and _unevenness(work) < thresholds.EXPLAINS * others) or _never_waits(
        step_ns, work
    )


def _misses_the_wait(step_ns: Floats, parts: dict[Part, Floats], waits: Floats) -> bool:
    """If so, the time in no column makes up for work, so that all ranks seem to end at once."""
    if Part.COMPUTE not in parts:
        return False
    # Lateness shows in the longest steps, however rare they are.
    rows = np.argsort(-step_ns[:, 0])[:_LONGEST_STEPS_SAMPLED]
    own = step_ns[rows] - waits[rows]
    # Work that does not fit lay outside the step.
    work = np.minimum(parts[Part.COMPUTE][rows] + _paused(parts, rows), own)
    work_gap, own_gap = (
        mean(np.fmax.reduce(times, axis=1) - np.fmin.reduce(times, axis=1)) for times in (work, own)
    )
    differs = work_gap > thresholds.CLEAR_GAP * mean(step_ns[rows])
    return differs and own_gap < thresholds.EXPLAINS * work_gap


def _share_in_no_column(step_ns: Floats, parts: dict[Part, Floats]) -> float:
    """How much of a step even its slowest rank does not account for."""
    rows = statistics.sampled_rows(step_ns)
    slowest = np.fmax.reduce(parts[Part.COMPUTE][rows] + _paused(parts, rows), axis=1)
    return 1 - median(slowest) / max(median(step_ns[rows]), 1)


def _unevenness(values: Floats) -> float:
    """How far a step's highest value lies above its lowest, in a usual step."""
    return median(np.fmax.reduce(values, axis=1) - np.fmin.reduce(values, axis=1))


def _never_waits(step_ns: Floats, own: Floats) -> bool:
    """Whether ranks that end their steps together all seem to work until that end."""
    rows = statistics.sampled_rows(step_ns)
    step_ns, own = step_ns[rows], own[rows]
    if step_ns.shape[1] < 2 or not statistics.known(own):
        return False
    step, wait = median(step_ns), float(np.nanmax(column_medians(step_ns - own)))
    if _unevenness(step_ns) > thresholds.DRIFT * step:
        return False
    if wait < thresholds.LEAST_CREDIBLE_WAIT * step:
        return True
    # Real work differs a little between ranks, and varies by itself on each. Work that holds the
    # wait is the same on all, and varies on all alike.
    same = robust_sigma(column_medians(own)) < thresholds.NEGLIGIBLE * step
    in_step = 2 * statistics.step_noise(own) < statistics.series_noise(row_medians(own))
    return wait < thresholds.LITTLE_WAIT * step and same and in_step


def _own_time(step_ns: Floats, parts: dict[Part, Floats], waits: Floats | None) -> Floats:
    """A rank that lacks what its peers give has none: its whole step would make it look late."""
    if waits is None:
        if Part.COMPUTE in parts:
            return parts[Part.COMPUTE] + _paused(parts)
        return np.where(np.isnan(step_ns), np.nan, _paused(parts)) if parts else step_ns
    own = step_ns - waits
    if Part.COMPUTE in parts and np.isnan(own.sum()):
        untimed = np.isnan(waits).all(axis=1)
        own[untimed] = (parts[Part.COMPUTE] + _paused(parts))[untimed]
    return own


def _between_steps(
    starts: Callable[[], Floats], matrix: StepMatrix, own: Floats, parts: dict[Part, Floats]
) -> Floats | None:
    """The time before each step that the step leaves out, if there is any to speak of.

    Gaps that all ranks share are no rank's doing, unless the loading column accounts for them.
    """
    step_ns = matrix.values["step_ns"]
    rows = statistics.sampled_rows(step_ns)
    least = thresholds.LEAST_CREDIBLE_WAIT * mean(step_ns[rows])
    loads = Part.DATALOAD in parts and Part.COMPUTE in parts

    def unplaced(rows: slice) -> Floats:
        """Loading for which the step has no room."""
        spare = own[rows] - parts[Part.COMPUTE][rows] if loads else np.full(1, np.inf)
        return np.nan_to_num(np.maximum(_paused(parts, rows) - spare, 0))

    if max(_unevenness(step_ns[rows]), mean(unplaced(rows))) < least:
        return None
    gaps = _gaps_on_the_clock(matrix.steps, starts(), step_ns, least)
    if gaps is None:
        # Ranks that wait for each other keep one pace, so a rank's shorter steps leave time out.
        pace = column_medians(step_ns[rows])
        gaps = np.broadcast_to(np.nan_to_num(np.fmax.reduce(pace) - pace), step_ns.shape)
        if "comm_ns" not in matrix.values or median(gaps[0]) >= least:
            return None
    shared = np.fmin.reduce(gaps, axis=1, keepdims=True)
    own_gaps = np.nan_to_num(gaps - shared + np.minimum(shared, unplaced(slice(None))))
    own_gaps[own_gaps < least] = 0
    return own_gaps if own_gaps.max(axis=1).mean() >= least else None


def _gaps_on_the_clock(
    steps: np.ndarray, stamps: Floats, step_ns: Floats, least: float
) -> Floats | None:
    """None if the timestamps are missing or too coarse. They may mark a step's start or its end."""
    apart = np.diff(stamps, axis=0)
    apart[np.diff(steps) != 1] = np.nan
    readings = [apart - step_ns[:-1], apart - step_ns[1:]]
    overlaps = [np.count_nonzero(gaps < -least) for gaps in readings]
    if min(overlaps) >= thresholds.LEAST_CREDIBLE_WAIT * statistics.known(apart):
        return None
    gaps = np.maximum(readings[int(np.argmin(overlaps))], 0)
    # Where the step before is not recorded, a rank is taken to pause as it usually does.
    gaps = np.vstack((np.full(gaps.shape[1], np.nan), gaps))
    return np.where(np.isnan(gaps), np.nan_to_num(column_medians(gaps)), gaps)


def _divided(own: Floats, given: dict[Part, Floats]) -> dict[Part, Floats]:
    """Parts that sum to `own`."""
    parts = {part: given[part] for part in TABLE_PARTS if part in given}
    rest, blanks = own.copy() if parts else own, bool(np.isnan(own.sum()))
    for part, spent in parts.items():
        if part is not Part.COMPUTE:
            # A pause that does not fit in the step ran beside other work.
            spent = np.fmin(np.fmax(spent, 0), np.maximum(rest, 0))
        parts[part] = np.where(np.isnan(own), np.nan, spent) if blanks else spent
        rest -= parts[part]
    return parts | {Part.HOST if Part.COMPUTE in parts else Part.UNEXPLAINED: rest}


def _without_untimed_steps(checked: Checked) -> Checked:
    """A recorder may time only every few steps. Those that it timed then speak for the rest."""
    profile = checked.profile
    if not np.isnan(profile.own[:, 0].sum()):
        return checked
    timed = ~np.isnan(profile.own).all(axis=1)
    if timed.all():
        return checked
    if not timed.any():
        whole = {Part.UNEXPLAINED: profile.step_ns}
        return Checked(replace(profile, own=profile.step_ns, parts=whole), tells_waiting=False)
    kept = replace(
        profile,
        steps=profile.steps[timed],
        step_ns=profile.step_ns[timed],
        own=profile.own[timed],
        parts={part: spent[timed] for part, spent in profile.parts.items()},
        tokens=None if profile.tokens is None else profile.tokens[timed],
    )
    untimed = np.where(timed, np.nan, row_medians(profile.step_ns))
    first = int(profile.steps[~timed][0])
    return replace(checked, profile=kept, untimed_ns=untimed, first_untimed=first)
