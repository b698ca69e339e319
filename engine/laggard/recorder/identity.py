"""Finds out which rank, host and GPU this process is, without importing PyTorch."""

import os
import socket
import sys
from dataclasses import dataclass
from typing import Any

from . import settings

# torchrun, Open MPI, MPICH and Slurm. A launcher inside a Slurm job overrides Slurm's numbers.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


@dataclass
class Identity:
    """The GPU and the pipeline's shape are filled in once the job shows them."""

    rank: int
    world_size: int | None
    host: str
    gpu: int | None = None
    stage: int | None = None
    microbatches: int | None = None


def host_name() -> str:
    return os.environ.get(settings.HOST) or socket.gethostname()


def rank_and_world_size() -> tuple[int, int | None]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    for rank_name, size_name in _VARIABLES:
        if (rank := _number(os.environ.get(rank_name, ""))) is not None:
            return rank, _number(os.environ.get(size_name, ""))
    return 0, None


def cuda_device(model: Any) -> int | None:
    """The CUDA ordinal of the model, or else of a process that already uses CUDA."""
    parameter = next(model.parameters(), None) if hasattr(model, "parameters") else None
    if parameter is not None:
        return parameter.device.index if parameter.device.type == "cuda" else None
    cuda = sys.modules.get("torch.cuda")
    return cuda.current_device() if cuda and cuda.is_initialized() else None


def physical_gpu(device: int | None) -> int | None:
    """The host's index of a CUDA ordinal; None if devices were chosen by UUID."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if device is None or not visible:
        return device
    names = visible.split(",")
    return _number(names[device]) if device < len(names) else None


def _number(text: str) -> int | None:
    return int(text) if text.strip().isdecimal() else None
