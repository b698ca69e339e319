"""Layers that sleep, so that several ranks can share two cores, and data to feed them."""

import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from benchmarks.unchanged_jobs.jobs import Job

WIDTH, BATCH = 24, 16
_PACE = {"forward_s": 0.0}


def set_pace(job: Job, rank: int) -> None:
    slow = job.fault == "slow" and rank == job.rank
    _PACE["forward_s"] = job.layer_s * (job.factor if slow else 1.0)


@torch.library.custom_op("unchanged::attend", mutates_args=())
def attend(x: Tensor, passes: int) -> Tensor:
    time.sleep(passes * _PACE["forward_s"])
    return x.clone()


attend.register_fake(lambda x, passes: torch.empty_like(x))
attend.register_autograd(lambda ctx, grad: (attend(grad, 2), None))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(attend(self.up(x), 1).tanh())


def blocks(count: int) -> nn.Sequential:
    return nn.Sequential(*(Block() for _ in range(count)))


class Batches(Dataset[Any]):
    """Each item is a whole batch. Fetching one takes `delay_s` on a rank with a slow loader."""

    def __init__(self, job: Job, rank: int, per_step: int = 1) -> None:
        self.inputs = torch.randn(job.steps * per_step, BATCH, WIDTH)
        slow = job.fault == "loader" and job.rank in (rank, -1)
        self.delay_s = job.delay_s / per_step if slow else 0.0

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> Any:
        if self.delay_s:
            time.sleep(self.delay_s)
        return self.inputs[index]
