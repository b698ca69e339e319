"""A small DDP job to try `laggard run` on. Rank 2 loses time in `clean_batch`.

Usage: torchrun --standalone --nproc-per-node 4 data/train.py [--steps N] [--fixed]

It needs only PyTorch and a CPU. Sleeps stand in for work, so it behaves alike on any machine.
"""

import argparse
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

SLOW_RANK, WIDTH = 2, 64
FORWARD_S, CLEANING_S = 0.2, 0.1


class Model(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        time.sleep(FORWARD_S)
        return super().forward(input)


def clean_batch(batch: Tensor, fixed: bool) -> Tensor:
    if dist.get_rank() == SLOW_RANK and not fixed:
        time.sleep(CLEANING_S)
    return batch.nan_to_num()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--fixed", action="store_true", help="run without the fault")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    model = DistributedDataParallel(Model(WIDTH, WIDTH))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(options.steps):
        batch = clean_batch(torch.randn(16, WIDTH), options.fixed)
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
