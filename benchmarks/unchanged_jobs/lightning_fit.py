"""Lightning's Trainer, with gradient accumulation, validation and saving."""

import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.unchanged_jobs.jobs import Job
from benchmarks.unchanged_jobs.model import Batches, blocks, set_pace

ACCUMULATION, EVERY = 2, 5


class _Model(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = blocks(2)
        self.losses: list[Tensor] = []
        self.ends: list[float] = []

    def training_step(self, x: Tensor) -> Tensor:
        loss = nn.functional.mse_loss(self.blocks(x), x.sin())
        self.losses.append(loss.detach())
        return loss

    def validation_step(self, x: Tensor) -> None:
        self.blocks(x)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.ends.append(time.perf_counter())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def train(job: Job, rank: int, notes: Path) -> tuple[list[Tensor], list[float]]:
    set_pace(job, rank)
    folder = notes.parent / f"lightning-{notes.name.partition('+')[0]}"
    model, data = _Model(), Batches(job, rank, ACCUMULATION)
    trainer = Trainer(
        accelerator="cpu",
        devices=job.world_size,
        strategy="ddp",
        plugins=[TorchElasticEnvironment()],
        max_steps=job.steps,
        accumulate_grad_batches=ACCUMULATION,
        val_check_interval=ACCUMULATION * EVERY,
        callbacks=[ModelCheckpoint(folder, every_n_train_steps=EVERY, save_last=True)],
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(
        model,
        DataLoader(data, batch_size=None),
        DataLoader(data.inputs[:1], batch_size=None),
        ckpt_path=folder / "last.ckpt" if job.resumes else None,
    )
    return model.losses, model.ends
