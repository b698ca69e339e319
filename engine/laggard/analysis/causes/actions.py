"""What to do about each cause."""

from laggard.analysis.causes.case import Case
from laggard.units import listed, ranks_named

_ON_RANKS = {
    "slow_worker": "Drain {place} at the next checkpoint and test it: clocks, temperature, power "
    "and ECC.",
    "data_loading": "Check the input pipeline of {place}: its loader workers, CPU and storage.",
    "gc_pause": "Find what keeps Python's collector busy on {place}, or disable it and collect on "
    "all ranks in the same step.",
    "host_stall": "Look at the host side of {place}: CPU contention, pinning, logging and other "
    "work that only this rank does. Its GPU is not at fault.",
    "sequence_imbalance": "Give {place} the same amount of data as its peers. The machine is not "
    "at fault.",
    "outlier_input": "Inspect the batches of those steps, and cap or split oversized samples.",
    "unknown": "Profile {place} beside a peer, with record_shapes=True, before blaming the "
    "machine.",
}
_ON_THE_JOB = {
    "data_loading": "Check storage and the loaders; add workers or prefetch further ahead.",
    "gc_pause": "Disable automatic garbage collection, and call gc.collect() on all ranks in the "
    "same step.",
    "host_stall": "Look for work on the hosts that interrupts training: logging, monitoring "
    "agents, "
    "CPU contention.",
    "checkpoint": "Save asynchronously, shard the save over ranks, or save less often.",
    "outlier_input": _ON_RANKS["outlier_input"],
    "sequence_imbalance": "Pack sequences so that every rank and microbatch has the same sum of "
    "squared lengths. No machine is at fault.",
    "jitter": "No one rank is to blame. Look for what varies everywhere: input sizes, CPU "
    "contention, power limits.",
    "unknown": "No one rank is to blame. Look at what was different in those steps: input sizes, "
    "code or power limits.",
}


def action_for(case: Case, cause: str, ranks: tuple[int, ...] = ()) -> str:
    if not ranks or cause not in _ON_RANKS:
        return _ON_THE_JOB[cause]
    hosts, place = hosts_of(case, ranks), ranks_named(ranks)
    gpus = case.job.info.gpus_per_rank
    if hosts:
        place = f"{listed(hosts)} ({place})"
    elif cause == "slow_worker":
        place = f"the worker at {place} ({gpus} GPUs)" if gpus > 1 else f"the machine of {place}"
    return _ON_RANKS[cause].format(place=place)


def hosts_of(case: Case, ranks: tuple[int, ...]) -> list[str]:
    workers = case.profile.workers
    named = (workers.host[column] for column in workers.rank.searchsorted(ranks))
    return list(dict.fromkeys(host for host in named if host is not None))
