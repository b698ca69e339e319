"""What `doctor` measured of this machine's CPU and GPU, kept beside the compiled kernels."""

import functools
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from laggard.kernels import cache, processors
from laggard.kernels.threads import thread_count
from laggard.version import VERSION

# Kernels are timed on rows and windows of this length. The GPU gives a block of threads to each
# row, so on much shorter ones it mostly idles, and the figures say nothing.
MEASURED_LENGTH = 1024
_SHORTEST_ALIKE = MEASURED_LENGTH // 4


class Speeds(NamedTuple):
    gpu: str
    threads: int
    # From a new process to its first result, with the kernels compiled already.
    start_up_s: float
    # A call on a tiny array, with its copies.
    call_s: float
    upload_bytes_per_s: float
    download_bytes_per_s: float
    # By kernel. The GPU's leave out the copies.
    cpu_ns_per_value: dict[str, float]
    gpu_ns_per_value: dict[str, float]

    def saving_s(
        self, passes: Sequence[str], shape: Sequence[int], uploaded: int, downloaded: int
    ) -> float:
        """How much sooner the GPU would finish these kernels on one matrix, with these copies."""
        if not passes or shape[-1] < _SHORTEST_ALIKE:
            return 0.0
        cpu_ns = sum(self.cpu_ns_per_value[name] for name in passes) * self.threads / thread_count()
        gpu_ns = sum(self.gpu_ns_per_value[name] for name in passes)
        copies_s = uploaded / self.upload_bytes_per_s + downloaded / self.download_bytes_per_s
        return (cpu_ns - gpu_ns) * 1e-9 * shape[0] * shape[1] - copies_s - len(passes) * self.call_s


def rolling_passes(window: int, quantiles: int) -> list[str]:
    """None for a window unlike the one measured: either device then uses another method."""
    return ["rolling_quantiles"] * (quantiles if 64 <= window <= MEASURED_LENGTH else 0)


@functools.cache
def measured() -> Speeds | None:
    content = cache.read_note(Path(__file__).parent, _file_name())
    return None if content is None else Speeds(**json.loads(content))


def remember(speeds: Speeds) -> None:
    cache.write_note(Path(__file__).parent, _file_name(), json.dumps(speeds._asdict()).encode())
    measured.cache_clear()


def _file_name() -> str:
    """Machines may share a cache. The GPU's model is checked later, as asking for it is slow."""
    machine = (processors.compiled_for(), os.cpu_count(), VERSION, Speeds._fields)
    return f"speeds-{hashlib.sha256(repr(machine).encode()).hexdigest()[:20]}.note"
