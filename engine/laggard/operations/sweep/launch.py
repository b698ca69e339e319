"""Reads this process's place in the job from torchrun's or Slurm's variables."""

import os
from dataclasses import dataclass

from laggard.errors import UsageError
from laggard.readers.telemetry.hostlist import expand_hosts

_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


@dataclass(frozen=True)
class Launch:
    rank: int
    world_size: int
    local_rank: int
    # An `init_method` of torch.distributed; None for a process on its own.
    rendezvous: str | None
    # torchrun's number for the node.
    node: str = ""


def find_launch(rendezvous: str | None) -> Launch:
    names = next((n for n in _VARIABLES if n[0] in os.environ and n[1] in os.environ), None)
    if names is None:
        return Launch(0, 1, 0, None)
    try:
        rank, world_size, local_rank = (int(os.environ.get(name, "0")) for name in names)
    except ValueError:
        raise UsageError(f"{', '.join(names)} must be whole numbers") from None
    if not 0 <= rank < world_size:
        raise UsageError(f"{names[0]} must be below {names[1]}")
    if world_size == 1:
        return Launch(0, 1, local_rank, None)
    node = os.environ.get("GROUP_RANK", "")
    return Launch(rank, world_size, local_rank, rendezvous or _meeting_point(), node)


def _meeting_point() -> str:
    if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
        return "env://"
    try:
        hosts = expand_hosts(os.environ.get("SLURM_STEP_NODELIST", ""))
    except ValueError as error:
        raise UsageError(f"SLURM_STEP_NODELIST: {error}") from None
    address = os.environ.get("MASTER_ADDR") or next(iter(hosts), None)
    if address is None:
        raise UsageError("set MASTER_ADDR and MASTER_PORT, or give --rendezvous")
    return f"tcp://{address}:{os.environ.get('MASTER_PORT', '29500')}"
