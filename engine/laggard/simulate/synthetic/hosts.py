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

    return Hosts(
        [f"gpu-{number:04d}" for number in host.tolist()],
        gpu,
        np.rint(spread(recording.clock_offset_ms * 1e6)).astype(np.int64),
        spread(recording.clock_drift_ppm),
    )
