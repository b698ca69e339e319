"""What a job's input cannot tell, and what to collect instead."""

from dataclasses import dataclass, field

from laggard.lake import StoredJob
from laggard.units import ranks_named

_FEWEST_TO_CLEAR = 3


@dataclass
class Sufficiency:
    """Each reason is a warning for the user."""

    # Why nothing can be concluded.
    to_say_nothing: list[str] = field(default_factory=list)
    # Why a job without a finding cannot be called healthy.
    not_to_clear: list[str] = field(default_factory=list)
    # Step times that hold the waiting show a slow job, but only a rank's lead shows a slow rank.
    sees_work: bool = True


def assess(job: StoredJob) -> Sufficiency:
    info, found = job.info, Sufficiency()
    if info.ranks_seen < 2:
        found.to_say_nothing.append(
            "Only one rank was recorded, and a straggler shows only beside its peers; collect "
            "every rank."
        )
    if info.steps < 2:
        found.to_say_nothing.append(
            f"{'Only one' if info.steps else 'No'} whole step was recorded, which cannot tell a "
            "slow rank from one that started late; record 5 steps or more."
        )
    elif info.steps < _FEWEST_TO_CLEAR:
        found.not_to_clear.append("Two steps are too few to call a job healthy; record 5 or more.")
    waits_known = "comm_ns" in info.measured
    if not waits_known and (info.source == "trace" or "compute_ns" not in info.measured):
        found.sees_work = "compute_ns" in info.measured
        found.not_to_clear.append(_what_to_collect(info.source))
    if job.notes.get("matching") == "foreign":
        found.to_say_nothing.append(
            "Some ranks neither meet the others in collectives nor keep their pace, so the files "
            "seem to come from two jobs."
        )
    return found


def missing_rank_warning(job: StoredJob, could_hide_a_straggler: bool) -> str:
    missing = job.info.missing_ranks
    text = (
        f"Missing {len(missing):,} of {len(missing) + job.info.ranks_seen:,} ranks: "
        f"{ranks_named(missing)}."
    )
    if could_hide_a_straggler:
        text += (
            " The ranks that were seen wait on communication, so the late one may be among "
            "the missing; collect their files."
        )
    return text


def _what_to_collect(source: str) -> str:
    if source == "trace":
        return "The traces hold no communication, so waiting is invisible; record collectives too."
    return (
        "Step times alone cannot show a late rank, since every rank waits for it; add a wait_time "
        "or compute_time column, use laggard.recorder, or collect profiler traces."
    )
