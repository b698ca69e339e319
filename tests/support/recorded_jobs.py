"""Small DDP jobs under the recorder, in which one rank is late by DELAY_S each step."""

import copy
import io
import time

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from laggard.recorder import Recorder

DELAY_S, STEPS = 0.15, 7


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seconds):
        ctx.seconds = seconds
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        time.sleep(ctx.seconds)
        return grad, None


class Net(nn.Module):
    def __init__(self, backward_s=0.0, norm=False, reentrant=False):
        super().__init__()
        # Declared in another order than they are used, as the last gradient must be learnt.
        self.last, self.first = nn.Linear(8, 8), nn.Linear(8, 8)
        self.norm = nn.BatchNorm1d(8) if norm else nn.Identity()
        self.backward_s, self.reentrant = backward_s, reentrant

    def forward(self, x):
        if self.reentrant:
            x = checkpoint(self.first, x.requires_grad_(), use_reentrant=True)
        else:
            x = self.first(x)
        return self.last(self.norm(SlowBackward.apply(x, self.backward_s)))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def forward(self, x, branch):
        return self.branches[branch](x)


def batches(seconds):
    for _ in range(STEPS):
        time.sleep(seconds)
        yield torch.randn(4, 8)


def train(folder, model, loading_s=0.0):
    with Recorder(folder, model) as recorder:
        for step, x in enumerate(recorder.loader(batches(loading_s))):
            model(x).sum().backward()
            recorder.step(step, tokens=torch.tensor(x.numel()))


def all_jobs(rank, folder):
    def late(culprit):
        return DELAY_S if rank == culprit else 0.0

    ddp = DistributedDataParallel
    train(folder / "backward", ddp(Net(late(1)), bucket_cap_mb=1e-5))
    train(folder / "reentrant", ddp(Net(late(1), reentrant=True)))
    train(folder / "batch_norm", ddp(Net(norm=True)), loading_s=late(0))
    train(folder / "compiled", torch.compile(ddp(nn.Linear(8, 8)), backend="eager"), late(1))
    _accumulate(folder / "accumulation", ddp(Net(late(1) / 2)))
    _alternate(folder / "branches", ddp(Branches(), find_unused_parameters=True), late(1))
    _copy_and_save(folder / "saved", ddp(Net(norm=True)))


def _accumulate(folder, model):
    with Recorder(folder, model) as recorder:
        for step in range(STEPS):
            with model.no_sync():
                model(torch.randn(4, 8)).sum().backward()
            model(torch.randn(4, 8)).sum().backward()
            recorder.step(step)


def _alternate(folder, model, seconds):
    with Recorder(folder, model) as recorder:
        for step, x in enumerate(batches(seconds)):
            model(x, step % 2).sum().backward()
            recorder.step(step)


def _copy_and_save(folder, model):
    with Recorder(folder, model):
        saved = io.BytesIO()
        torch.save(model, saved)
        assert b"laggard" not in saved.getvalue()
        copy.deepcopy(model)(torch.randn(4, 8)).sum().backward()
    assert "_sync_buffers" not in vars(model)
    assert not any(p._post_accumulate_grad_hooks for p in model.parameters())
