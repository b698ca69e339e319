"""Reasons why a job without a finding has not earned "healthy". Each says what to collect."""

import numpy as np

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.diagnosis.excess import statistics
from laggard.analysis.replay.profile import mean, median
from laggard.lake import StoredJob
from laggard.units import duration, ranks_named


def of_two_jobs(job: StoredJob) -> bool:
    return job.notes.get("matching") == "foreign"


def nothing_to_compare(job: StoredJob) -> list[str]:
    """Why no rank can be set against another."""
    if of_two_jobs(job):
        return [
            "Some ranks neither meet the others in collectives nor keep their pace, so the files "
            "seem to come from two jobs."
        ]
    if not job.info.steps:
        return ["No whole step was recorded; record 5 steps or more."]
    if job.info.ranks_seen < 2:
        return [
            "Only one rank was recorded, and a straggler shows only beside its peers; collect "
            "every rank."
        ]
    return []


def too_short(steps: int) -> list[str]:
    if not 0 < steps < thresholds.FEWEST_STEPS:
        return []
    count = "One step is" if steps == 1 else "Two steps are"
    return [f"{count} too few to call a job healthy; record 5 or more."]


def doubts_about(evidence: Evidence) -> list[str]:
    """The first that holds in this window, if any does."""
    for doubt in (
        _waiting_is_unmeasured,
        _waits_inside_graphs,
        _stuck,
        _waits_for_the_unrecorded,
        _untimed_steps,
        _unexplained_slowdown,
    ):
        if said := doubt(evidence):
            return [said]
    return []


def _waiting_is_unmeasured(evidence: Evidence) -> str:
    if evidence.checked.tells_waiting:
        return ""
    if evidence.shows_idle_device:
        return "The traces hold no communication, so waiting is invisible; record collectives too."
    return (
        "Step times alone cannot show a late rank, since every rank waits for it; record the job "
        "with `laggard run`, add a wait_time or compute_time column, or collect profiler traces."
    )


def _waits_inside_graphs(evidence: Evidence) -> str:
    """Ranks that all leave a whole CUDA graph at one moment have met inside it."""
    job = evidence.job
    if not job.files("kernels"):
        return ""
    longest = median(np.fmax.reduce(evidence.waits, axis=1))
    if not longest < thresholds.LEAST_WAITING * median(evidence.profile.step_ns):
        return ""
    if not job.sql("SELECT 1 FROM kernels WHERE name LIKE 'CUDA graph %' LIMIT 1").height:
        return ""
    return (
        "Ranks seem to wait for each other inside CUDA graphs, which Nsight recorded whole; "
        "profile with --cuda-graph-trace=node."
    )


def _stuck(evidence: Evidence) -> str:
    """A recording that ends in a wait of many steps' length has caught a hang, or its timeout."""
    profile, waits = evidence.profile, evidence.waits[-1]
    longest, step = float(np.fmax.reduce(waits)), int(profile.steps[-1])
    if step != evidence.job.info.last_step or len(profile.steps) < 2:
        return ""
    if not longest > thresholds.STUCK * median(profile.step_ns[:-1][-100:]):
        return ""
    absent = evidence.ranks(np.flatnonzero(~(waits > longest / 2)))
    without = f", and {ranks_named(absent)} did not" if absent else ""
    return (
        f"The job may have hung: in its last step, {step}, ranks waited {duration(longest)} in "
        f"communication{without}. Flight recorder dumps would tell."
    )


def _waits_for_the_unrecorded(evidence: Evidence) -> str:
    """If all who were seen wait longer than usual, the late rank may be one that was not."""
    absent, least_wait = np.isnan(evidence.profile.own), evidence.least_wait
    budget = evidence.min_loss * float(evidence.model.recorded_times().sum())
    if evidence.job.info.missing_ranks and np.nansum(least_wait) >= budget:
        return (
            "The ranks that were seen wait on communication, so the late one may be among the "
            "missing; collect their files."
        )
    if not absent.any():
        return ""
    whole, times = ~absent.any(axis=1), evidence.model.recorded_times()
    # Where no rank's wait is known, the step's own length shows what could have been lost.
    beyond = least_wait - median(least_wait[whole])
    beyond = np.where(np.isnan(beyond), times - median(times[whole]), beyond)
    hidden = np.where(evidence.warm, np.nan_to_num(beyond), 0) @ absent
    unseen = (~absent).sum(axis=0) < min(thresholds.FEWEST_STEPS, len(absent))
    suspected = unseen | ((hidden >= budget) & (absent.sum(axis=0) > 1))
    if not suspected.any():
        return ""
    ranks = ranks_named(evidence.ranks(np.flatnonzero(suspected)))
    return (
        f"The record of {ranks} lacks steps in which the others wait, so the late one may be there."
    )


def _untimed_steps(evidence: Evidence) -> str:
    """Timed steps speak for the untimed ones that lie among them and take no longer."""
    untimed = evidence.checked.untimed_ns
    if untimed is None:
        return ""
    if evidence.checked.first_untimed == evidence.job.info.first_step:
        # An attempt's first step compiles and allocates, which is no straggler.
        untimed = untimed[1:]
    if np.isnan(untimed).all():
        return ""
    timed = np.flatnonzero(np.isnan(untimed))
    longest_gap = np.diff(timed, prepend=-1, append=len(untimed)).max()
    usual = mean(evidence.model.recorded_times())
    hidden = (mean(untimed) - usual) * statistics.known(untimed)
    if 2 * longest_gap < len(untimed) and hidden < evidence.min_loss * usual * len(untimed):
        return ""
    return (
        f"Waiting is not recorded in {statistics.known(untimed):,} of {len(untimed):,} steps, and "
        "the other steps cannot speak for them; profile a few of those steps."
    )


def _unexplained_slowdown(evidence: Evidence) -> str:
    recorded, ideal = evidence.model.replayed[evidence.warm], evidence.ideal_times[evidence.warm]
    if len(recorded) < 2 or not ideal.all():
        return ""
    # One slow step is noise.
    slowdown = mean(np.sort(recorded)[:-1]) / mean(ideal)
    ordinary = statistics.ordinary_excess(len(evidence.every_rank))
    if slowdown - 1 < ordinary + thresholds.UNEXPLAINED_SLOWDOWN + evidence.min_loss:
        return ""
    return (
        f"Steps are {slowdown - 1:.0%} slower than they would be with the work spread evenly, and "
        "no known cause explains it; try `laggard whatif`."
    )
