"""For each way of spreading a model over ranks: the model, and its forward and backward pass."""

import contextlib
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from benchmarks.unchanged_jobs.model import BATCH, WIDTH, blocks

try:
    from torch.distributed.fsdp import fully_shard
except ImportError:
    from torch.distributed._composable.fsdp import fully_shard

LAYERS, MICROBATCHES = 3, 4
Built = tuple[nn.Module, Callable[[Tensor], Tensor]]


def _plain(model: nn.Module) -> Built:
    def passes(x: Tensor) -> Tensor:
        loss = mse_loss(model(x), x.sin())
        loss.backward()
        return loss.detach()

    return model, passes


def _sharded(model: nn.Sequential, mesh: DeviceMesh) -> nn.Module:
    for block in model:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _split(model: nn.Sequential, mesh: DeviceMesh) -> nn.Sequential:
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def _world() -> DeviceMesh:
    return init_device_mesh("cpu", (dist.get_world_size(),))


def ddp() -> Built:
    return _plain(DistributedDataParallel(blocks(LAYERS)))


def accumulation() -> Built:
    model, one_pass = _plain(DistributedDataParallel(blocks(1)))

    def passes(x: Tensor) -> Tensor:
        for number in range(LAYERS):
            with model.no_sync() if number < LAYERS - 1 else contextlib.nullcontext():
                loss = one_pass(x)
        return loss

    return model, passes


def fsdp1() -> Built:
    cpu = torch.device("cpu")
    layers = (FullyShardedDataParallel(block, device_id=cpu) for block in blocks(LAYERS))
    return _plain(FullyShardedDataParallel(nn.Sequential(*layers), device_id=cpu))


def fsdp2() -> Built:
    return _plain(_sharded(blocks(LAYERS), _world()))


def dtensor() -> Built:
    return _plain(_split(blocks(LAYERS), _world()))


def fsdp2_dtensor() -> Built:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return _plain(_sharded(_split(blocks(LAYERS), mesh["tp"]), mesh["dp"]))


def compiled_ddp() -> Built:
    model = DistributedDataParallel(blocks(LAYERS))
    return _plain(torch.compile(model, backend="aot_eager"))


def compiled_dtensor() -> Built:
    model = _split(blocks(LAYERS), _world())
    return _plain(torch.compile(model, backend="aot_eager", fullgraph=True))


class _Exchange(torch.autograd.Function):
    """Sends tokens to their experts, and their gradients back."""

    @staticmethod
    def forward(ctx: torch.autograd.Function, x: Tensor) -> Tensor:
        received = torch.empty_like(x)
        dist.all_to_all_single(received, x.contiguous())
        return received

    @staticmethod
    def backward(ctx: torch.autograd.Function, grad: Tensor) -> Tensor:
        return _Exchange.apply(grad.contiguous())


def all_to_all() -> Built:
    model = blocks(LAYERS)
    for block in model:
        block.register_forward_hook(lambda block, inputs, output: _Exchange.apply(output))
    return _plain(model)


def _staged(model: nn.Module, mesh: DeviceMesh) -> Built:
    index, stages = mesh.get_local_rank(), mesh.size()
    size = (BATCH // MICROBATCHES, WIDTH)
    stage = PipelineStage(
        model,
        index,
        stages,
        torch.device("cpu"),
        input_args=torch.empty(size, requires_grad=index > 0),
        output_args=torch.empty(size, requires_grad=True),
        group=mesh.get_group(),
    )
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=mse_loss)

    def passes(x: Tensor) -> Tensor:
        losses: list[Tensor] = []
        target = x.sin() if stage.is_last else None
        schedule.step(*([x] if stage.is_first else []), target=target, losses=losses)
        return torch.stack(losses).sum().detach() if losses else torch.zeros(())

    return model, passes


def pipeline() -> Built:
    return _staged(blocks(1), _world())


def pipeline_fsdp2() -> Built:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
    return _staged(_sharded(blocks(1), mesh["dp"]), mesh["pp"])


def pipeline_ddp() -> Built:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
    model = DistributedDataParallel(blocks(1), process_group=mesh.get_group("dp"))
    return _staged(model, mesh["pp"])
