"""Adds to findings what telemetry and logs say about them. It never makes or removes one."""

import dataclasses
from functools import cache

import polars as pl

from laggard.analysis.correlate import readings
from laggard.analysis.correlate.clues import (
    NEARBY_NS,
    Clue,
    Suspects,
    event_clues,
    signal_clue,
    socket_clue,
)
from laggard.analysis.correlate.hosts import rank_places
from laggard.analysis.correlate.periods import Periods, job_steps, periods
from laggard.analysis.correlate.signals import (
    CLOCK,
    HEAT,
    OVERHEATING,
    SIGNALS,
    SLOWDOWN,
    WARMTH,
    Signal,
    pattern,
    rows_of,
)
from laggard.analysis.diagnosis.causes import cause_named, slow_worker
from laggard.analysis.diagnosis.causes.cause import ANY_FAULT
from laggard.analysis.diagnosis.results import Finding
from laggard.analysis.host_fault import HARDWARE_FAULTS, host_at_fault, may_be_broken_hardware
from laggard.analysis.views import attempts_of
from laggard.lake import StoredJob

# What to check for each detail, in order of precedence.
_CHECKS = {
    "thermal_throttle": "Check the cooling of {}: fans, airflow, heat sink, coolant.",
    "power_cap": "Compare the power limit of {} with its peers' (nvidia-smi -q -d POWER), and "
    "check the node's power supplies.",
    "ecc": "Check the row remapping of {} (nvidia-smi -q -d ECC,ROW_REMAPPER).",
    "xid": "Look up the Xid error of {} in NVIDIA's catalogue.",
    "pcie": "Check the PCIe link of {} (lspci -vv).",
    "socket_fallback": "Restore RDMA on {}: check ibstat, the container's devices, NCCL_IB_HCA "
    "and NCCL_IB_DISABLE. Then restart the job.",
    "link_errors": "Check the cable, transceiver and switch port of {}. Keep the job off that "
    "link until its counters stay flat.",
    "congestion": "Find the traffic that shares the fabric with {}, and check routing and "
    "ECN/PFC settings. Replacing a node is unlikely to help.",
    "storage": "Check the storage behind {}: its latency and who else is loading it. Local "
    "caching, deeper prefetch and asynchronous saves can hide the delay.",
    "cpu_contention": "Find what competes for the CPUs of {} (top, pidstat). Stop it, or pin the "
    "ranks and their loader workers to cores of their own.",
}
# When to take the machine out. This is added only to confirmed findings.
_REMOVALS = {
    "thermal_throttle": "Drain {} at the next checkpoint if it stays throttled.",
    "power_cap": "Drain {} if the limit cannot be restored.",
    "ecc": "Drain {} and reset the GPU; replace it if the errors come back.",
    "xid": "Unless it is an application's fault, drain {} and run dcgmi diag -r 3.",
    "pcie": "Drain {} and reseat the card if its link stays narrower or slower than its peers'.",
}
_TO_CONFIRM = "The fault is confirmed if the slowness ends once that is put right."
# A lowered clock is direct evidence of a slow GPU, even without kernel timings.
_THROTTLES = ("thermal_throttle", "power_cap")
# These show a broken GPU. An Xid does not, since applications cause them too.
_CONFIRMING = (*_THROTTLES, "ecc", "pcie")
_OF_A_HOST = (*HARDWARE_FAULTS, "socket_fallback")
_SAMPLES_HELD = 2_000_000
_EVIDENCE_LINES = 5


def add_details(job: StoredJob, findings: list[Finding]) -> list[Finding]:
    """The findings in the same order, with detail, evidence and action where signals coincide."""
    if not any(_possible_details(job, finding) for finding in findings):
        return findings
    cluster = job.lake.cluster()
    if not any(cluster.files(table) for table in ("telemetry", "cluster_events", "placements")):
        return findings
    # Telemetry is looked up for the hosts and times of the attempt that a finding is about.
    views = [attempts_of(job, finding)[0] for finding in findings]
    detailed = list(findings)
    for attempt, view in {view.attempt: view for view in views}.items():
        own = [index for index, each in enumerate(views) if each.attempt == attempt]
        for index, found in zip(own, _detailed(view, [findings[i] for i in own]), strict=True):
            detailed[index] = found
    return detailed


def _detailed(job: StoredJob, findings: list[Finding]) -> list[Finding]:
    places = rank_places(job).drop_nulls("host")
    if places.is_empty():
        return findings
    steps_of = cache(lambda rank: job_steps(job, rank))
    detailed = []
    for finding in findings:
        suspects = _suspects(job, places, finding, findings)
        if _possible_details(job, finding) and suspects.places.height:
            same = [f for f in findings if f is not finding and _overlaps(f, finding)]
            when = periods(job, steps_of(suspects.places["rank"][0]), finding, same)
            finding = _with_clues(finding, suspects, _clues(job, places, finding, suspects, when))
        detailed.append(finding)
    return detailed


def _overlaps(one: Finding, other: Finding) -> bool:
    """Whether they may be two episodes of one fault."""
    return one.cause == other.cause and (not one.ranks or bool({*one.ranks} & {*other.ranks}))


def _suspects(
    job: StoredJob, places: pl.DataFrame, finding: Finding, findings: list[Finding]
) -> Suspects:
    rank = pl.col("rank")
    if finding.ranks and len(finding.ranks) < job.info.ranks_seen:
        culprits = [one for each in findings if each.cause == finding.cause for one in each.ranks]
        return Suspects(
            places.filter(rank.is_in(finding.ranks)), places.filter(~rank.is_in(culprits)), True
        )
    if finding.involved_ranks:
        return Suspects(places.filter(rank.is_in(finding.involved_ranks)), places, False)
    return Suspects(places, places, False)


def _possible_details(job: StoredJob, finding: Finding) -> frozenset[str | None]:
    """The details that could cause this finding. A hot GPU does not explain slow data loading."""
    cause = cause_named(finding.cause)
    if finding.drill:
        return frozenset()
    # Without kernel timings, a slow machine shows only as a late rank, of unknown cause.
    only_late = cause.host_at_fault == "yes" and "trace" not in job.recordings
    return ANY_FAULT if only_late else cause.details


def _clues(
    job: StoredJob, places: pl.DataFrame, finding: Finding, suspects: Suspects, when: Periods | None
) -> list[Clue]:
    possible = _possible_details(job, finding)
    first, last = when.span if when else (0, 0)
    margin = max(last - first, 2 * NEARBY_NS)
    span = (first - margin, last + margin)
    clues = event_clues(readings.events(job, places, span), when, suspects)
    if when:
        signals = [signal for signal in SIGNALS if signal.detail in possible]
        buckets = min(max(_SAMPLES_HELD // (3 * 10 * places.height), 20), 1000)
        samples = readings.samples(job, places, span, (last - first) // buckets, pattern(signals))
        found = (signal_clue(signal, samples, when, suspects) for signal in signals)
        harmful = _without_harmless_caps([clue for clue in found if clue], samples)
        clues += _with_inferred_heat(harmful, samples)
    order = [*_CHECKS, None]
    clues = [clue for clue in clues if clue.detail in possible]
    if "socket_fallback" in possible and (clue := socket_clue(suspects)):
        if not _from_a_launch(job, finding, when):
            evidence = f"{clue.evidence}; it did so before the job slowed, too"
            clue = dataclasses.replace(clue, detail=None, evidence=evidence)
        clues.append(clue)
    return sorted(clues, key=lambda clue: order.index(clue.detail))


def _from_a_launch(job: StoredJob, finding: Finding, when: Periods | None) -> bool:
    """NCCL picks its transport once, so that choice cannot explain a slowness that begins later."""
    first, last = job.info.first_step or 0, job.info.last_step or 0
    early = (finding.first_step or first) - first <= max(2, (last - first) // 10)
    return early or (when is not None and when.follows_a_break)


def _without_harmless_caps(clues: list[Clue], samples: pl.DataFrame) -> list[Clue]:
    """Busy GPUs touch their power cap all the time. It matters only if the clock falls with it."""
    if any(clue.signal is CLOCK for clue in clues):
        return clues
    clocked = _sampled(samples, CLOCK)
    return [c for c in clues if c.detail != "power_cap" or (c.host, c.gpu) not in clocked]


def _with_inferred_heat(clues: list[Clue], samples: pl.DataFrame) -> list[Clue]:
    """Exporters omit throttle reasons by default. A GPU both hot and clocked down is throttling.

    Great heat alone counts only where nothing was collected that would show the throttling itself.
    """
    found = {clue.signal: clue for clue in clues}
    clues = [clue for clue in clues if clue.signal is not OVERHEATING]
    if any(clue.detail in _THROTTLES for clue in clues):
        return clues
    slowed = found.get(CLOCK) or found.get(SLOWDOWN)
    hot = next((found[signal] for signal in WARMTH if signal in found), None)
    if slowed and hot and slowed.host == hot.host and hot.gpu in (None, slowed.gpu):
        throttled = dataclasses.replace(slowed, detail="thermal_throttle")
        return [throttled if clue is slowed else clue for clue in clues]
    overheated = found.get(OVERHEATING)
    direct = [s for s in SIGNALS if s.detail == "thermal_throttle" and s is not OVERHEATING]
    if overheated and (overheated.host, overheated.gpu) not in _sampled(samples, CLOCK, *direct):
        return [overheated, *(clue for clue in clues if clue.signal is not HEAT)]
    return clues


def _sampled(samples: pl.DataFrame, *signals: Signal) -> set[tuple[str, int | None]]:
    return set(rows_of(signals, samples).select("host", "gpu").unique().rows())


def _with_clues(finding: Finding, suspects: Suspects, clues: list[Clue]) -> Finding:
    # An NCCL log may place ranks that the job's own input did not.
    hosts = finding.hosts or (sorted(set(suspects.places["host"])) if finding.ranks else [])
    evidence = [*finding.evidence, *(clue.evidence for clue in clues[:_EVIDENCE_LINES])]
    if not clues or clues[0].detail is None:
        return dataclasses.replace(finding, hosts=hosts, evidence=evidence)
    best = clues[0]
    if best.gpu is not None and suspects.blamed and suspects.places["gpu"].has_nulls():
        evidence.append(f"The input does not say which GPU of {best.host} the late rank uses")
    of_one_host = may_be_broken_hardware(finding) and not best.shared
    if not hosts and of_one_host and best.detail in _OF_A_HOST:
        hosts = [best.host]
    found = dataclasses.replace(finding, detail=best.detail, hosts=hosts, evidence=evidence)
    if of_one_host and suspects.blamed and len(hosts) == 1:
        found = _confirmed_by_its_detail(found)
    action = [_CHECKS[str(best.detail)].format(best.where)]
    if found.confidence != "confirmed":
        action.append(_TO_CONFIRM)
    elif of_one_host and best.detail in _REMOVALS:
        action.append(_REMOVALS[best.detail].format(best.host))
    if suspects.blamed and len(hosts) > 1:
        action.append(f"As for the rest: {finding.action}")
    return dataclasses.replace(found, action=" ".join(action))


def _confirmed_by_its_detail(finding: Finding) -> Finding:
    """A late rank may just have more work; telemetry of broken hardware confirms the fault."""
    if cause_named(finding.cause).vague and finding.detail in _THROTTLES:
        finding = dataclasses.replace(finding, cause=slow_worker.CAUSE.name)
    if host_at_fault(finding) == "yes" and finding.detail in _CONFIRMING:
        return dataclasses.replace(finding, confidence="confirmed")
    return finding
