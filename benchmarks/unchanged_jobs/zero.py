"""DeepSpeed's ZeRO, at the stage in $ZERO_STAGE. DeepSpeed is no dependency; install it to try."""

import os
import time
from pathlib import Path

import deepspeed
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.unchanged_jobs.jobs import Job
from benchmarks.unchanged_jobs.model import Batches, blocks, set_pace

ACCUMULATION = 2
# It would compile this for minutes, and only inference uses it.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def train(job: Job, rank: int, notes: Path) -> tuple[list[Tensor], list[float]]:
    set_pace(job, rank)
    model = blocks(2)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": ACCUMULATION,
        "zero_optimization": {"stage": int(os.environ.get("ZERO_STAGE", "2"))},
    }
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    losses, ends = [], []
    for number, x in enumerate(DataLoader(Batches(job, rank, ACCUMULATION), batch_size=None), 1):
        loss = torch.nn.functional.mse_loss(engine(x), x.sin())
        engine.backward(loss)
        engine.step()
        if number % ACCUMULATION == 0:
            losses.append(loss.detach())
            ends.append(time.perf_counter())
    return losses, ends
