"""The ordinary set. A seed gives a job: its size, layout, noise, recording and faults.

A fault is planted only where the input could show it. A step table says nothing of communicators
or experts, so there the network slows for a period, and no expert is busy.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from benchmarks.accuracy.draws import Case, Random, draw_noise, pick, weighted
from laggard.simulate.synthetic.spec import GPUS_PER_HOST, Fault, Job, Layout, Recording

LAYOUTS = ("ddp", "fsdp", "tensor", "context", "expert", "pipeline", "interleaved", "combined")
_SCENARIOS = {
    "healthy": 22,
    "busy_expert": 3,
    "slow_worker": 17,
    "data_loading": 7,
    "gc_pause": 7,
    "host_stall": 6,
    "checkpoint": 5,
    "outlier_input": 5,
    "sequence_imbalance": 6,
    "stage_imbalance": 6,
    "network": 8,
    "several": 8,
}
SCENARIOS = tuple(_SCENARIOS)
_COMBINABLE = ("slow_worker", "data_loading", "gc_pause", "host_stall", "checkpoint", "network")
# Weights of job sizes. Traces are some thousand times larger than tables.
_TRACE_RANKS = {8: 420, 16: 310, 32: 160, 64: 70, 128: 25, 256: 10, 1024: 5}
_TABLE_RANKS = {8: 20, 16: 16, 32: 16, 64: 14, 128: 12, 256: 9, 512: 6, 1024: 4, 2048: 1, 4096: 2}
# One seed in this many is a trace of 4,096 ranks.
_LARGEST_EVERY = 500
_LEAST_COST, _MOST_COST = 0.015, 0.4
_FIRST_SIZES = {"checkpoint": 1.0, "outlier_input": 1.0, "network": 2.0}


def ordinary_case(seed: int) -> Case:
    random = np.random.default_rng([seed, 99])
    scenario = weighted(random, _SCENARIOS)
    largest = seed % _LARGEST_EVERY == _LARGEST_EVERY - 1
    traced = largest or scenario == "busy_expert" or random.random() < 0.6
    ranks = 4096 if largest else weighted(random, _TRACE_RANKS if traced else _TABLE_RANKS)
    lean = traced and ranks >= 128
    family = pick(random, _families(scenario, lean))
    steps = int(random.integers(*((10, 13) if lean else (14, 25)) if traced else (30, 80)))
    job = Job(
        ranks=ranks,
        steps=steps * (4 if not traced and ranks <= 128 else 1),
        layout=draw_layout(random, family, ranks, lean),
        noise=draw_noise(random),
        compute_ms=pick(random, (80.0, 200.0, 200.0, 600.0, 2000.0)),
        first_step=pick(random, (0, 1, 5, 1000)),
        run_ahead=bool(traced and random.random() < 0.1),
        seed=seed,
    )
    if scenario == "several":
        causes = random.choice(_COMBINABLE, 2, replace=False).tolist()
    else:
        causes = [] if scenario == "healthy" else [scenario]
    suspects = random.permutation(ranks)[:4].reshape(2, 2).tolist()
    faults = [_fault(random, c, job, traced, own) for c, own in zip(causes, suspects, strict=False)]
    costs = np.exp(random.uniform(np.log(_LEAST_COST), np.log(_MOST_COST), len(faults)))
    if scenario == "several":
        # The dearer fault hides part of the other, so they start out alike.
        costs = random.uniform(0.1, 0.2, 2)
    recording = draw_trace_recording(random, job) if traced else draw_table_recording(random)
    job, decoy = replace(job, faults=faults), scenario == "busy_expert"
    return Case(f"ordinary-{seed}", scenario, family, job, recording, tuple(costs.tolist()), decoy)


def _families(scenario: str, lean: bool) -> Sequence[str]:
    if scenario == "busy_expert":
        return ("expert",)
    if scenario == "stage_imbalance":
        return ("pipeline",) if lean else ("pipeline", "interleaved", "combined")
    return ("ddp", "fsdp", "tensor", "pipeline") if lean else LAYOUTS


def draw_layout(random: Random, family: str, ranks: int, lean: bool) -> Layout:
    def degree(*choices: int) -> int:
        # At least two replicas remain, so that every rank has a peer.
        return pick(random, [choice for choice in choices if 2 * choice <= ranks])

    layers = 2 if lean else pick(random, (2, 3, 4))
    stages = 2 if lean else degree(2, 4)
    if family == "combined":
        extra = pick(random, ({}, {"context": 2}, {"expert": 2})) if ranks >= 16 else {}
        return Layout(tensor=2, pipeline=2, fsdp=bool(random.random() < 0.3), **extra)
    return {
        "ddp": Layout(layers=layers, microbatches=1 if lean else pick(random, (1, 1, 2))),
        "fsdp": Layout(layers=layers, fsdp=True),
        "tensor": Layout(layers=2, tensor=degree(2, 4, 8), fsdp=bool(random.random() < 0.3)),
        "context": Layout(layers=2, context=degree(2, 4)),
        "expert": Layout(layers=2, expert=degree(2, 4, 8)),
        "pipeline": Layout(pipeline=stages, microbatches=stages * pick(random, (1, 2))),
        "interleaved": Layout(pipeline=stages, chunks=2, microbatches=4),
    }[family]


def draw_trace_recording(random: Random, job: Job) -> Recording:
    def chance(share: float) -> bool:
        return bool(random.random() < share)

    def someone(share: float) -> tuple[int, ...]:
        return (int(random.integers(job.ranks)),) if chance(share) else ()

    return Recording(
        clock_offset_ms=pick(random, (0.0, 1.0, 50.0, 7_200_000.0)),
        clock_drift_ppm=pick(random, (0.0, 20.0, 100.0)),
        lost_events=0.001 if chance(0.2) else 0.0,
        late_start_ranks=someone(0.05),
        lost_collective_ranks=someone(0.05),
        step_markers=chance(0.95),
        # Only with a single communicator can members be known without it.
        group_metadata=job.replicas < job.ranks or job.layout.expert > 1 or chance(0.8),
        group_descriptions=chance(0.6),
        sequence_numbers=chance(0.5),
        shapes=chance(0.6),
        old_kernel_names=chance(0.3),
        shuffled_names=chance(0.2),
    )


def draw_table_recording(random: Random) -> Recording:
    return Recording(
        kind=pick(random, ("csv", "parquet", "parquet", "jsonl")),
        clock_offset_ms=pick(random, (0.0, 1.0, 50.0)),
        lost_events=0.001 if random.random() < 0.2 else 0.0,
    )


def _fault(random: Random, cause: str, job: Job, traced: bool, suspects: list[int]) -> Fault:
    fault = Fault(
        cause, suspects[:1] if cause in ("slow_worker", "host_stall", "busy_expert") else ()
    )
    fault = replace(fault, size=_FIRST_SIZES.get(cause, 0.3))
    if cause in ("slow_worker", "host_stall", "data_loading"):
        everyone = cause == "data_loading" and random.random() < 0.15
        ranks = [] if everyone else suspects[: 2 if random.random() < 0.15 else 1]
        if job.ranks >= 64 and random.random() < 0.15:
            # A whole machine.
            first = suspects[0] - suspects[0] % GPUS_PER_HOST
            ranks = list(range(first, first + GPUS_PER_HOST))
        fault = replace(fault, ranks=ranks)
        return _for_a_while(random, fault, job) if random.random() < 0.3 else fault
    if cause == "gc_pause":
        every = int(random.integers(3, max(4, job.steps // 4) + 1))
        return replace(fault, every=every, marked=bool(random.random() < 0.6))
    if cause in ("checkpoint", "outlier_input"):
        return replace(
            fault, every=int(random.integers(max(5, job.steps // 8), job.steps // 2 + 2))
        )
    if cause == "sequence_imbalance":
        return replace(fault, size=0.1, marked=bool(random.random() < 0.6))
    if cause == "stage_imbalance":
        return replace(fault, stage=int(random.integers(job.layout.pipeline)))
    return _network(random, fault, job, traced, suspects[0]) if cause == "network" else fault


def _for_a_while(random: Random, fault: Fault, job: Job) -> Fault:
    first = job.first_step + int(job.steps * random.uniform(0.3, 0.6))
    last = first + job.steps // 3 if fault.cause == "network" or random.random() < 0.4 else None
    return replace(fault, first_step=first, last_step=last)


def _network(random: Random, fault: Fault, job: Job, traced: bool, rank: int) -> Fault:
    """One communicator or link among several like it, or all of them for a period."""
    layout = job.layout
    dimensions = [d for d in ("tensor", "context", "expert", "pipeline") if getattr(layout, d) > 1]
    if layout.tensor * layout.pipeline > 1:
        dimensions.append("data")
    if not traced or not dimensions or random.random() < 0.25:
        return _for_a_while(random, fault, job)
    dimension = pick(random, dimensions)
    if dimension != "pipeline":
        return replace(fault, dimension=dimension, ranks=[rank])
    sender = rank % (job.ranks - job.stage_width)
    return replace(fault, dimension=dimension, ranks=[sender, sender + job.stage_width])
