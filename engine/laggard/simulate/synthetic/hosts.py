"""Where each rank runs, and what its host's clock reads."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from laggard.simulate.synthetic.spec import Job, Recording


@dataclass(frozen=True)
class Hosts:
    """Arrays by rank."""

    name: list[str]
    gpu: NDArray[np.int64]
    offset_ns: NDArray[np.int64]
    drift_ppm: NDArray[np.float64]
    # What is added to the clock halfway through.
    jump_ns: NDArray[np.int64]
    name_after_restart: list[str]
    gpu_model: list[str]

    def read_clock(self, true_ns: NDArray[np.float64], ranks: slice) -> NDArray[np.int64]:
        """Times since the start as these ranks, along the last axis, would record them."""
        drifted = np.rint(true_ns * (1 + self.drift_ppm[ranks] * 1e-6)).astype(np.int64)
        return np.asarray(drifted + self.offset_ns[ranks])


def place_ranks(job: Job, recording: Recording) -> Hosts:
    host, gpu = np.divmod(np.arange(job.ranks), recording.gpus_per_host)
    others = int(host[-1])
    random = np.random.default_rng([job.seed, 3])

    def spread(extent: float) -> NDArray[np.float64]:
        places = np.concatenate([[0], 1 + random.permutation(others)])
        return np.asarray(extent * places[host] / max(others, 1), np.float64)

    names = [f"gpu-{number:04d}" for number in host.tolist()]
    older = {rank for f in job.faults if f.cause == "mixed_hardware" for rank in f.ranks}
    return Hosts(
        names,
        gpu,
        np.rint(spread(recording.clock_offset_ms * 1e6)).astype(np.int64),
        spread(recording.clock_drift_ppm),
        round(recording.clock_jump_ms * 1e6) * (host == others),
        _after_restart(names, recording),
        ["Older Synthetic GPU" if rank in older else "Synthetic GPU" for rank in range(job.ranks)],
    )


def _after_restart(names: list[str], recording: Recording) -> list[str]:
    if recording.restart_step is None:
        return names
    if recording.replaced_ranks:
        gone = {names[rank] for rank in recording.replaced_ranks}
        return [name.replace("gpu", "spare") if name in gone else name for name in names]
    hosts = sorted(set(names))
    previous = {name: hosts[number - 1] for number, name in enumerate(hosts)}
    return [previous[name] for name in names]
