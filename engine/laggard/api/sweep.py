"""Tests the nodes that a launcher started this process on."""

import importlib.util
import socket
from os import PathLike

import msgspec

from laggard.api.qualify import check_tolerance, qualify
from laggard.errors import LaggardError, UsageError
from laggard.operations.qualify.results import DEFAULT_TOLERANCE, Qualification
from laggard.operations.sweep.launch import find_launch
from laggard.readers.health.sweep import SweepFile
from laggard.report.exports.files import atomic_output


def sweep(
    out: str | PathLike[str],
    *,
    compute_s: float = 600,
    collective_s: float = 120,
    device: str = "auto",
    matrix_size: int | None = None,
    message_bytes: int | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    host: str | None = None,
    rendezvous: str | None = None,
) -> Qualification | None:
    """Call this in one process for each GPU, under torchrun or srun.

    Rank 0 writes the results to `out` and returns their verdict; the others return None.
    """
    check_tolerance(tolerance)
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError("the device is auto, cpu or cuda")
    if not (compute_s > 0 and collective_s > 0):
        raise UsageError("each test must last longer than zero seconds")
    if importlib.util.find_spec("torch") is None:
        raise LaggardError("a sweep needs PyTorch: pip install 'laggard[sweep]'")
    from laggard.operations.sweep.runner import Plan, run_sweep

    def save(results: SweepFile) -> None:
        with atomic_output(out) as stream:
            stream.write(msgspec.json.encode(results) + b"\n")

    launch, name = find_launch(rendezvous), host or socket.gethostname()
    plan = Plan(name, str(device), compute_s, collective_s, matrix_size, message_bytes, tolerance)
    run_sweep(plan, launch, save)
    return qualify(out, tolerance=tolerance) if launch.rank == 0 else None
