"""Builds one rank's training step for each way of spreading a model over four processes."""

from collections import OrderedDict
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.model_averaging.hierarchical_model_averager import (
    HierarchicalModelAverager,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from benchmarks.gloo_jobs.jobs import WORLD_SIZE, Job
from benchmarks.gloo_jobs.model import WIDTH, layers

BATCH, MICROBATCHES, LAYERS, LAYERS_PER_STAGE = 16, 4, 4, 2
TrainStep = Callable[[Tensor, Tensor], None]


def build(job: Job) -> TrainStep:
    return _BUILDERS[job.layout](job)


def _plain_step(model: nn.Module) -> TrainStep:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(x: Tensor, target: Tensor) -> None:
        optimizer.zero_grad()
        mse_loss(model(x), target).backward()
        optimizer.step()

    return step


def _ddp(job: Job) -> TrainStep:
    # Buckets of two layers, so that the first all-reduce overlaps the rest of backward.
    bucket_mb = 2 * WIDTH * WIDTH * 4 / 2**20
    return _plain_step(DistributedDataParallel(layers(LAYERS), bucket_cap_mb=bucket_mb))


def _fsdp(job: Job) -> TrainStep:
    mesh = init_device_mesh("cpu", (WORLD_SIZE,))
    model = layers(LAYERS)
    for layer in model:
        fully_shard(layer, mesh=mesh)
    return _plain_step(fully_shard(model, mesh=mesh))


def _tensor(job: Job) -> TrainStep:
    """Tensor groups (0, 1) and (2, 3); data groups (0, 2) and (1, 3)."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = layers(LAYERS, mesh.get_group("tp"))
    return _plain_step(DistributedDataParallel(model, process_group=mesh.get_group("dp")))


def _hierarchical(job: Job) -> TrainStep:
    model = layers(LAYERS)
    local_step = _plain_step(model)
    averager = HierarchicalModelAverager(OrderedDict(job.averaging))

    def step(x: Tensor, target: Tensor) -> None:
        local_step(x, target)
        averager.average_parameters(model.parameters())

    return step


def _pipeline(job: Job) -> TrainStep:
    """1F1B. A rank's stage is its number modulo the number of stages."""
    index = dist.get_rank() % job.stages
    model: nn.Module = layers(job.split[index] if job.split else LAYERS_PER_STAGE)
    group = None
    if job.stages < WORLD_SIZE:
        shape = (WORLD_SIZE // job.stages, job.stages)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "pp"))
        model = DistributedDataParallel(model, process_group=mesh.get_group("dp"))
        group = mesh.get_group("pp")
    size = (BATCH // MICROBATCHES, WIDTH)
    stage = PipelineStage(
        model,
        index,
        job.stages,
        torch.device("cpu"),
        input_args=torch.empty(size, requires_grad=index > 0),
        output_args=torch.empty(size, requires_grad=True),
        group=group,
    )
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(x: Tensor, target: Tensor) -> None:
        optimizer.zero_grad()
        schedule.step(*([x] if stage.is_first else []), target=target if stage.is_last else None)
        optimizer.step()

    return step


_BUILDERS = {
    "ddp": _ddp,
    "fsdp": _fsdp,
    "tensor": _tensor,
    "pipeline": _pipeline,
    "pipeline_replicas": _pipeline,
    "hierarchical": _hierarchical,
}
