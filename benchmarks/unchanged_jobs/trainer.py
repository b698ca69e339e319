"""Hugging Face's Trainer, with gradient accumulation, evaluation and saving."""

import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainingArguments

from benchmarks.unchanged_jobs.jobs import Job
from benchmarks.unchanged_jobs.model import Batches, blocks, set_pace

ACCUMULATION, EVERY = 2, 5


class _Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = blocks(2)

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": nn.functional.mse_loss(self.blocks(input_ids), labels)}


class _Ends(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())


def train(job: Job, rank: int, notes: Path) -> tuple[list[float], list[float]]:
    set_pace(job, rank)
    data = Batches(job, rank, ACCUMULATION * job.world_size)
    data.delay_s *= job.world_size
    arguments = TrainingArguments(
        output_dir=str(notes.parent / f"trainer-{notes.name.partition('+')[0]}"),
        max_steps=job.steps,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        gradient_accumulation_steps=ACCUMULATION,
        eval_strategy="steps",
        eval_steps=EVERY,
        save_steps=EVERY,
        logging_steps=1,
        use_cpu=True,
        ddp_backend="gloo",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    ends = _Ends()
    trainer = Trainer(
        _Model(),
        arguments,
        data_collator=lambda x: {"input_ids": torch.cat(x), "labels": torch.cat(x).sin()},
        train_dataset=data,
        eval_dataset=list(data.inputs[: job.world_size]),
        callbacks=[ends],
    )
    if job.resumes:
        # A forked process restarts so fast that its file would pass for the old one's next.
        time.sleep(1)
    trainer.train(resume_from_checkpoint=job.resumes)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], ends.times
