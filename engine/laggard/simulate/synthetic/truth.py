"""The right answers for a synthetic job."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from laggard.result import Result
from laggard.simulate.synthetic.faults import Planted
from laggard.simulate.synthetic.groups import PIPELINE, Group
from laggard.simulate.synthetic.hosts import Hosts
from laggard.simulate.synthetic.run import Simulation
from laggard.simulate.synthetic.spec import FINDING_CAUSES, Job, Recording


@dataclass(frozen=True, kw_only=True)
class TrueFault(Result):
    """A planted fault, in the terms of a finding."""

    cause: str
    # Culprits. Empty when no rank is to blame.
    ranks: list[int]
    # Those that ran the culprits while it struck.
    hosts: list[str]
    stage: int | None
    # Where it struck without being their fault: a slow communicator's members, a busy expert.
    involved_ranks: list[int]
    communicators: list[str]
    # Null if its period is so long that it never struck.
    first_step: int | None
    last_step: int | None
    # The share of the job's time that the same job, with the same noise, saves without it.
    lost_fraction: float
    # The cause that a right diagnosis gives, such as `slow_worker` for throttling.
    finding_cause: str


@dataclass(frozen=True, kw_only=True)
class Truth(Result):
    """What was generated. Lists without another index are by rank."""

    path: str
    job: Job
    recording: Recording
    faults: list[TrueFault]
    step_s: float
    # Without any of the faults.
    healthy_step_s: float
    groups: list[Group]
    hosts: list[str]
    stages: list[int]
    replicas: list[int]
    clock_offset_ns: list[int]
    clock_drift_ppm: list[float]


def truth_path(out: str | PathLike[str]) -> Path:
    """Outside the folder, where no tool under test reads it."""
    return Path(f"{Path(out).resolve()}.truth.json")


def find_truth(simulation: Simulation, recording: Recording, hosts: Hosts, path: str) -> Truth:
    """Price each fault by running the job again. The run with all faults must have just ended."""
    job, planted, elapsed = simulation.job, simulation.faults, simulation.elapsed_ns
    if recording.slow_profiler_ranks:
        # The wait for the profiler belongs to the recording, not to the job.
        elapsed = simulation.time_with(planted)
    without = [
        simulation.time_with([other for other in planted if other is not fault])
        for fault in planted
    ]
    healthy = simulation.time_with([]) if len(planted) > 1 else [*without, elapsed][0]
    return Truth(
        path=path,
        job=job,
        recording=recording,
        faults=[
            _describe(fault, _hosts_of(fault, hosts, recording), 1 - time / elapsed)
            for fault, time in zip(planted, without, strict=True)
        ],
        step_s=elapsed / job.steps / 1e9,
        healthy_step_s=healthy / job.steps / 1e9,
        groups=simulation.groups.communicators,
        hosts=hosts.name,
        stages=simulation.groups.stage.tolist(),
        replicas=simulation.groups.replica.tolist(),
        clock_offset_ns=hosts.offset_ns.tolist(),
        clock_drift_ppm=hosts.drift_ppm.tolist(),
    )


def _hosts_of(planted: Planted, hosts: Hosts, recording: Recording) -> list[str]:
    restart = np.inf if recording.restart_step is None else recording.restart_step
    placements = [
        hosts.name if step < restart else hosts.name_after_restart
        for step in planted.struck or planted.job.span_of(planted.fault)
    ]
    return sorted({names[rank] for names in placements for rank in planted.culprits})


def _describe(planted: Planted, hosts: list[str], cost: float) -> TrueFault:
    fault, groups, steps = planted.fault, planted.groups, planted.struck
    involved = [] if planted.culprits else sorted(set(fault.ranks))
    slowed: list[Group] = []
    if fault.cause == "busy_expert":
        involved = np.flatnonzero(planted.busy_experts()).tolist()
    elif fault.cause in ("outlier_input", "taking_turns"):
        involved = planted.ranks_of(list(planted.unlucky_replicas))
    elif fault.ranks and fault.dimension == "pipeline":
        slowed = [groups.communicators[groups.channel[PIPELINE, fault.ranks[0]]]]
    elif fault.ranks and fault.cause == "network":
        slowed = [groups.communicators[channel] for channel in planted.channels]
        involved = sorted(rank for group in slowed for rank in group.ranks)
    return TrueFault(
        cause=fault.cause,
        ranks=planted.culprits,
        hosts=hosts,
        stage=planted.stage,
        involved_ranks=involved,
        communicators=[group.name for group in slowed],
        first_step=steps[0] if steps else None,
        last_step=steps[1] if steps else None,
        lost_fraction=cost,
        finding_cause=FINDING_CAUSES[fault.cause],
    )
