"""Joins all the evidence on why a job's steps stopped."""

from dataclasses import dataclass, field, replace

from laggard.analysis.diagnosis.hang.crashes import first_failure
from laggard.analysis.diagnosis.hang.processes import launches, place
from laggard.analysis.diagnosis.hang.reports import with_reports
from laggard.analysis.diagnosis.hang.standstill import Standstill, has_stalled, standstill
from laggard.analysis.diagnosis.results import Failure, Finding, Frame
from laggard.lake import StoredJob
from laggard.lake.rank_states import stored_states
from laggard.lake.sqltext import literal
from laggard.readers.rank_status import RankState
from laggard.units import duration, ranks_named

_MOST_FRAMES = 5
_RESTART = "then restart from the last checkpoint"


@dataclass(frozen=True)
class Stoppage:
    """A job is hung if there is a `finding`. All is empty for a job without such evidence."""

    finding: Finding | None = None
    failure: Failure | None = None
    warnings: list[str] = field(default_factory=list)
    # Whether `failure` ended the latest launch, and not an earlier one.
    crashed: bool = False


def examine(job: StoredJob) -> Stoppage:
    """Only the latest launch can be hung. A failure is the latest of any launch."""
    *earlier, latest = launches(_states(job)) or [[]]
    stalled = has_stalled(latest)
    dumps = _from_dumps(job) if stalled or _dumps_are_current(job, latest) else Stoppage()
    if stalled:
        both = _with_dumps(_from_stacks(job, latest), dumps.finding)
        dumps = Stoppage(both, warnings=_unrecorded(latest))
    finding, doubts = with_reports(job, dumps.finding)
    dumps = Stoppage(finding, warnings=dumps.warnings + doubts)
    failure = first_failure(latest)
    told = [*map(_how_it_ended, earlier), "" if failure or dumps.finding else _deaths(latest)]
    crashed = failure is not None and dumps.finding is None
    failure = failure or next(filter(None, map(first_failure, reversed(earlier))), None)
    warnings = dumps.warnings + list(filter(None, told))[-5:]
    return Stoppage(dumps.finding, failure, warnings, crashed)


def _states(job: StoredJob) -> list[RankState]:
    """A status from the recorder's first release names no host, and --hosts overrides any."""
    states = stored_states(job)
    if not states:
        return []
    hosts = dict(job.read("ranks", ["rank", "host"]).iter_rows())
    *earlier, latest = launches(states)
    placed = [replace(state, host=hosts.get(state.rank) or state.host) for state in latest]
    # Until the latest launch has finished a step, the table's hosts are an earlier one's.
    stepped = all(state.step is not None or state.host is None for state in latest)
    return [state for launch in (*earlier, placed if stepped else latest) for state in launch]


def _from_dumps(job: StoredJob) -> Stoppage:
    if (recording := job.recording("flight_recorder")) is None:
        return Stoppage()
    from laggard.analysis.diagnosis.hang.dumps import diagnose_hang

    dumps = diagnose_hang(recording)
    warnings = [text for text in dumps.coverage.warnings if text not in job.info.warnings]
    return Stoppage(finding=next(iter(dumps.findings), None), warnings=warnings)


def _dumps_are_current(job: StoredJob, states: list[RankState]) -> bool:
    """Ranks that live on, or have stepped since, show that dumps are of a stall that ended."""
    dated = [state for state in states if state.stepped_ns]
    if not dated or not job.files("flight_records"):
        return True
    if all(state.state in ("running", "finished") for state in dated):
        return False
    dumped_ns = job.sql("SELECT max(created_ns) FROM flight_records").item() or 0
    return bool(dumped_ns >= min((s.stepped_ns or 0) - (s.usual_step_ns or 0) for s in dated))


def _from_stacks(job: StoredJob, states: list[RankState]) -> Finding:
    found = standstill([state for state in states if state.state != "stopped"])
    done = [state.step for state in states if state.step is not None]
    step = min(done) + 1 if len(done) == len(states) else None
    idle_ns = max((state.heard_ns or 0) - (state.stepped_ns or 0) for state in states)
    culprits = set(found.culprits)
    return Finding(
        cause="hang",
        ranks=found.culprits,
        hosts=sorted({s.host for s in states if s.host and s.rank in culprits}),
        pattern="persistent",
        first_step=step,
        last_step=step,
        lost_fraction=None,
        lost_gpu_hours=None,
        evidence=[f"no step has ended for {duration(idle_ns)}; {found.why}", *found.places],
        sql=(
            "SELECT rank, depth, function, file, line FROM stacks WHERE job = "
            f"{literal(job.id)} AND is_training ORDER BY started_ns, rank, depth"
        ),
        action=_action(found),
        confidence="confirmed" if found.certain else "likely",
        frames=[
            Frame(function=frame.function, file=frame.file, line=frame.line, extra_ns=None)
            for frame in found.frames[:_MOST_FRAMES]
        ],
    )


def _with_dumps(stacks: Finding, dumps: Finding | None) -> Finding:
    """Dumps see the device, where stacks see only the host. They decide what stacks leave open."""
    if dumps is None or not dumps.ranks:
        return stacks
    evidence = [*stacks.evidence, *dumps.evidence]
    if set(dumps.ranks) == set(stacks.ranks):
        return replace(stacks, evidence=evidence, confidence="confirmed")
    if stacks.confidence == "confirmed":
        return stacks
    step = stacks.first_step
    return replace(dumps, evidence=evidence, first_step=step, last_step=step)


def _action(found: Standstill) -> str:
    who = ranks_named(found.culprits) if found.culprits else ""
    if found.silent:
        return f"Find out what became of {who}: look in dmesg and the job's log there, {_RESTART}."
    if who and not found.frames:
        return f"Find out from the job's log why the others still wait for {who}, {_RESTART}."
    if who:
        check = "" if found.certain else " The other ranks' stacks show whether it waits for one."
        return f"Find what keeps {who} in {place(found.frames[0])}, {_RESTART}.{check}"
    where = f" Most stand in {place(found.frames[0])}." if found.frames else ""
    return (
        f"No rank stands out.{where} Check what they all depend on there: the network, the "
        "storage, and that every rank issues its collectives in the same order."
    )


def _unrecorded(states: list[RankState]) -> list[str]:
    size = max(state.world_size or 0 for state in states)
    if size <= len(states):
        return []
    return [f"{size - len(states):,} of {size:,} ranks left no status, so the hang may lie there."]


def _how_it_ended(states: list[RankState]) -> str:
    steps = [state.step for state in states if state.step is not None]
    attempt = f"An earlier attempt, after step {max(steps)}," if steps else "An earlier attempt"
    if has_stalled(states):
        found = standstill(states)
        where = f", at {place(found.frames[0])}" if found.frames else ""
        return f"{attempt} hung: {found.why}{where}."
    if failure := first_failure(states):
        host = f" on {failure.host}" if failure.host else ""
        return f"{attempt} ended when rank {failure.rank}{host} failed: {failure.error}."
    return ""


def _deaths(states: list[RankState]) -> str:
    dead = [state.rank for state in states if state.state in ("failed", "crashed")]
    if not dead:
        return ""
    error = next((f" ({state.error})" for state in states if state.error), "")
    return f"An error ended {ranks_named(dead)}{error}, but nothing shows which rank failed first."
