"""A hand-written training loop."""

import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.unchanged_jobs import faults, layouts
from benchmarks.unchanged_jobs.jobs import Job
from benchmarks.unchanged_jobs.model import Batches, set_pace


class _SlowToSave:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def __reduce__(self) -> tuple[type, tuple[()]]:
        time.sleep(self.seconds)
        return dict, ()


def train(job: Job, rank: int, notes: Path) -> tuple[list[Tensor], list[float]]:
    """Returns each step's loss and the time at which it ended."""
    set_pace(job, rank)
    model, passes = getattr(layouts, job.layout)()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    checkpoint = notes.parent / f"checkpoint-{rank}.pt"
    if job.resumes:
        optimizer.load_state_dict(torch.load(checkpoint))
    losses, ends = [], []
    for step, x in enumerate(DataLoader(Batches(job, rank), batch_size=None)):
        if step == job.at_step and hasattr(faults, job.fault or ""):
            torch.save(optimizer.state_dict(), checkpoint)
        if rank == job.rank:
            _misbehave(job, step, model, x, notes)
        optimizer.zero_grad()
        losses.append(passes(x))
        optimizer.step()
        ends.append(time.perf_counter())
    return losses, ends


def _misbehave(job: Job, step: int, model: nn.Module, x: Tensor, notes: Path) -> None:
    if job.fault == "evaluates" and step % 5 == 4:
        model.eval()
        time.sleep(job.delay_s)
        model.train()
    elif job.fault == "saves" and step % 5 == 4:
        torch.save(_SlowToSave(job.delay_s), notes / "slow.pt")
    elif job.fault == "debugs":
        dump_activations(job.delay_s)
    elif step == job.at_step and hasattr(faults, job.fault or ""):
        getattr(faults, job.fault or "")()


def dump_activations(seconds: float) -> None:
    time.sleep(seconds)
