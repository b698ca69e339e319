"""A diagnosis in words, shared by the terminal, the HTML page and the Markdown summary."""

import re

from laggard.analysis.diagnosis.causes import cause_named
from laggard.analysis.diagnosis.results import Coverage, Diagnosis, Finding
from laggard.units import counted, duration, listed, number, percent, ranges, ranks_named

_DETAILS = {
    "thermal_throttle": "thermal throttling",
    "ecc": "ECC errors",
    "xid": "an Xid error",
    "pcie": "a degraded PCIe link",
    "socket_fallback": "fallback to sockets",
    "cpu_contention": "CPU contention",
}
_SPENT = {
    "data_loading": "data loading",
    "gc_pause": "garbage collection",
    "checkpoint": "saving",
    "host": "host gaps",
    "work": "own work",
    "waiting": "waiting for peers",
}
_HOSTS_SHOWN = 4
_CODE_SHOWN = 3
_LONGEST_NAME = 60
FEWEST_GPU_HOURS = 0.1
# A command that our own sentences suggest. Nothing in it is markup in any format.
COMMAND = re.compile(r"`(laggard(?: [A-Za-z0-9=-]+)*)`")
# The folders of an absolute path. One that opens a note ends at a colon, and so may hold spaces.
_FOLDERS = re.compile(r"^/(?:(?! /)[^:])*/(?=[^/:]+:)|(?<![^\s('\"])/\S*/(?=[^\s/])")


def headline(diagnosis: Diagnosis) -> str:
    """What follows the verdict's name."""
    if diagnosis.verdict == "healthy":
        return "no straggler costs enough to matter"
    if diagnosis.verdict == "inconclusive" and diagnosis.suspects:
        suspects = counted(len(diagnosis.suspects), "suspect")
        return f"this input proves no straggler, but shows {suspects}"
    if diagnosis.verdict == "inconclusive":
        return "this input cannot tell whether the job has a straggler"
    if diagnosis.verdict == "hung":
        return "the job has stopped making progress"
    lost = sum(finding.lost_fraction or 0 for finding in diagnosis.findings)
    if not lost:
        return "stragglers slow this job"
    if all(_starves(finding) for finding in diagnosis.findings):
        return f"it loses {percent(lost)} of its time waiting for input, on all ranks alike"
    return f"it loses {percent(lost)} of its time"


def _starves(finding: Finding) -> bool:
    return finding.cause == "data_loading" and not finding.ranks and finding.pattern != "rotating"


def cause(finding: Finding, *remarks: str) -> str:
    detail = finding.detail and _DETAILS.get(finding.detail, finding.detail.replace("_", " "))
    title = cause_named(finding.cause).title
    said = "; ".join(filter(None, ["a drill" * finding.drill, detail, *remarks]))
    return f"{title} ({said})" if said else title


def culprit(finding: Finding) -> str:
    """Who is to blame: ranks and their machines, a stage, or nobody."""
    if not finding.ranks and finding.stage is not None:
        return f"stage {finding.stage}"
    hosts = listed(finding.hosts, _HOSTS_SHOWN)
    if not finding.ranks:
        return hosts or "no single rank"
    who = ranks_named(finding.ranks)
    return f"{who} on {hosts}" if hosts else who


def summary(finding: Finding) -> str:
    """Who and why, as a heading."""
    why = cause(finding, "likely" * (finding.confidence == "likely"))
    if finding.ranks or finding.hosts or finding.stage is not None:
        return f"{culprit(finding)}: {why}"
    if len(finding.involved_ranks) == 1:
        return f"{why}, seen on {ranks_named(finding.involved_ranks)}"
    return f"{why}; no single rank is to blame"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def period(finding: Finding) -> str | None:
    first, last = finding.first_step, finding.last_step
    if first is None:
        return None
    through = "" if last in (None, first) else f" to step {last}"
    return f"step {first}{through}, {finding.pattern}"


def cost(finding: Finding, diagnosis: Diagnosis) -> str | None:
    if finding.lost_fraction is None:
        return None
    share = f"{percent(finding.lost_fraction)} of the recorded time"
    if finding.lost_fraction_range:
        share += " ({} to {})".format(*map(percent, finding.lost_fraction_range))
    return f"{share}, {lost}" if (lost := time_lost(finding, diagnosis)) else share


def operators(finding: Finding) -> str | None:
    """The operators that hold the extra time, each with its extra time a step."""
    named = [
        f"{_shortened(each.name)} +{duration(each.extra_ns)}"
        + ("" if each.ratio is None else f" ({each.ratio:.2f}x)")
        for each in finding.operators
    ]
    return listed(named, _CODE_SHOWN) or None


def frames(finding: Finding) -> str | None:
    named = []
    for frame in finding.frames:
        place = f" at {frame.file}" if frame.file else ""
        place += f":{frame.line}" if frame.file and frame.line else ""
        extra = "" if frame.extra_ns is None else f" +{duration(frame.extra_ns)}"
        named.append(f"{frame.function}{place}{extra}")
    return listed(named, _CODE_SHOWN) or None


def _shortened(name: str) -> str:
    """A kernel's template arguments can fill a screen. The JSON has the whole name."""
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."


def failure(diagnosis: Diagnosis) -> str | None:
    failed = diagnosis.failure
    if failed is None:
        return None
    where = f" on {failed.host}" if failed.host else ""
    return f"rank {failed.rank}{where} failed first: {failed.error}"


def spent_on(part: str) -> str:
    return _SPENT.get(part, part)


def time_spent(diagnosis: Diagnosis) -> str | None:
    """Where the time of all ranks went."""
    shown = [
        f"{spent_on(name)} {share:.0%}"
        for name, share in diagnosis.time_shares.items()
        if round(share, 2)
    ]
    return ", ".join(shown) or None


def time_lost(finding: Finding, diagnosis: Diagnosis) -> str | None:
    """GPU-hours, or for a short recording, which may have had no GPU, the delay to the job."""
    hours = finding.lost_gpu_hours
    if hours is None:
        return None
    if hours >= FEWEST_GPU_HOURS:
        return gpu_time(hours)
    return f"{duration(hours * 3.6e12 / diagnosis.coverage.world_size)} in all"


def gpu_time(hours: float) -> str:
    """A profile lasts seconds, which in GPU-hours would read as nothing."""
    if hours < FEWEST_GPU_HOURS:
        return f"{number(hours * 3600)} GPU-seconds"
    return f"{number(hours)} GPU-hours"


def extent(diagnosis: Diagnosis) -> str:
    """How much of the job was seen."""
    seen = _ranks_seen(diagnosis.coverage)
    if not diagnosis.steps:
        return seen
    steps = counted(diagnosis.steps, "step")
    if diagnosis.step_s is not None:
        steps += f" of {duration(diagnosis.step_s * 1e9)}"
    return f"{seen}, {steps}"


def _ranks_seen(coverage: Coverage) -> str:
    if not coverage.missing_ranks:
        return counted(coverage.ranks_seen, "rank")
    total = coverage.ranks_seen + len(coverage.missing_ranks)
    return f"{coverage.ranks_seen:,} of {total:,} ranks (missing: {ranges(coverage.missing_ranks)})"


def certainty(diagnosis: Diagnosis) -> list[tuple[str, str]]:
    """Labelled lines on how far the numbers can be trusted."""
    scatter = diagnosis.coverage.clock_uncertainty_ns
    clocks = (
        "not aligned between ranks"
        if scatter is None
        else f"aligned to within {duration(max(scatter, 1))}"
    )
    lines = [("Time", spent)] if (spent := time_spent(diagnosis)) else []
    lines += [("Coverage", extent(diagnosis)), ("Clocks", clocks)]
    if diagnosis.replay_error is not None:
        lines.append(("Replay", f"{percent(abs(diagnosis.replay_error))} off the recorded time"))
    return lines


def notes(diagnosis: Diagnosis) -> list[str]:
    """The warnings, latest first: those about the verdict matter more than those about files."""
    return diagnosis.coverage.warnings[::-1]


def forwarded_notes(diagnosis: Diagnosis) -> list[str]:
    """Files go by their names alone: where they were kept is no business of whoever reads on."""
    return [_FOLDERS.sub("", note) for note in notes(diagnosis)]


def essentials(finding: Finding, diagnosis: Diagnosis) -> list[tuple[str, str]]:
    """Labelled lines: who, since when, at what cost, and what now."""
    lines = [
        ("Culprit", summary(finding)),
        ("Since", period(finding)),
        ("Cost", cost(finding, diagnosis)),
        ("Operators", operators(finding)),
        ("Code", frames(finding)),
        ("Next", finding.action),
    ]
    return [(label, text) for label, text in lines if text]
