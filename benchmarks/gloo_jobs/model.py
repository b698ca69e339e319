"""Layers that take a fixed time, so that four processes can share two cores and measure well.

Each operator does a small matrix product, then sleeps until its time is up, as a device would
finish in its own time whatever the host does.
"""

import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

WIDTH = 32


@dataclass
class Pace:
    """How long a forward operator takes in this process. Backward takes twice as long."""

    forward_s: float = 0.0


PACE = Pace()


def _hold(start: float, seconds: float) -> None:
    time.sleep(max(0.0, start + seconds - time.perf_counter()))


@torch.library.custom_op("bench::dense", mutates_args=())
def dense(x: Tensor, weight: Tensor) -> Tensor:
    start = time.perf_counter()
    result = x @ weight
    _hold(start, PACE.forward_s)
    return result


@torch.library.custom_op("bench::dense_backward", mutates_args=())
def dense_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    start = time.perf_counter()
    result = grad @ weight.T, x.T @ grad
    _hold(start, 2 * PACE.forward_s)
    return result


dense.register_autograd(
    lambda ctx, grad: dense_backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class _SumOverGroup(torch.autograd.Function):
    """An all-reduce each way, as around a tensor-parallel layer."""

    @staticmethod
    def forward(ctx: torch.autograd.Function, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        x = x.clone()
        dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx: torch.autograd.Function, grad: Tensor) -> tuple[Tensor, None]:
        grad = grad.clone()
        dist.all_reduce(grad, group=ctx.group)
        return grad, None


class Layer(nn.Module):
    def __init__(self, tensor_group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)
        self.tensor_group = tensor_group

    def forward(self, x: Tensor) -> Tensor:
        x = dense(x, self.weight)
        if self.tensor_group is not None:
            x = _SumOverGroup.apply(x, self.tensor_group)
        return torch.tanh(x)


def layers(count: int, tensor_group: dist.ProcessGroup | None = None) -> nn.Sequential:
    return nn.Sequential(*(Layer(tensor_group) for _ in range(count)))
