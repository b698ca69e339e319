"""One rank of a job: the training loop, its fault and the profiler."""

import contextlib
import gc
import itertools
import json
import random
import time
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import this on first use; here, every worker inherits it.
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from benchmarks.gloo_jobs import layouts
from benchmarks.gloo_jobs.jobs import WORLD_SIZE, Job
from benchmarks.gloo_jobs.model import PACE, WIDTH, dense

WARMUP_STEPS = 3
FORWARD_S, PIPELINE_FORWARD_S = 0.010, 0.005


class _Batches(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, count: int, delay_s: float) -> None:
        self.inputs = torch.randn(count, layouts.BATCH, WIDTH)
        self.delay_s = delay_s

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if self.delay_s:
            time.sleep(self.delay_s)
        return self.inputs[index], self.inputs[index].sin()


def train(rank: int, job: Job, scratch: Path, folder: Path) -> None:
    """Runs the job, leaving a trace in `folder` and the time of each step in `scratch`."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = (scratch / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=WORLD_SIZE)
    fault = job.fault if rank == job.rank else None
    PACE.forward_s = FORWARD_S if job.stages == 1 else PIPELINE_FORWARD_S
    PACE.forward_s *= job.factor if fault == "slow_operators" else 1.0
    train_step = layouts.build(job)
    batches = _Batches(WARMUP_STEPS + job.steps, job.delay_s if fault == "slow_loader" else 0.0)
    # The only collections are the planted ones.
    gc.disable()
    if job.fault == "gc":
        gc.collect()
    ends = []
    with _profiler(job, folder / f"rank-{rank}.json.gz") as profiler:
        for step, (x, target) in enumerate(DataLoader(batches, batch_size=None)):
            _misbehave(job, rank, step, x)
            train_step(x, target)
            ends.append(time.perf_counter())
            if profiler:
                profiler.step()
    times = [end - start for start, end in itertools.pairwise(ends)]
    (scratch / f"times-{rank}.json").write_text(json.dumps(times[WARMUP_STEPS - 1 :]))
    dist.barrier()
    dist.destroy_process_group()


def _misbehave(job: Job, rank: int, step: int, x: Tensor) -> None:
    if job.fault == "gc" and step % (2 * WORLD_SIZE) == 2 * rank:
        # A real, full collection of everything that importing PyTorch leaves on the heap.
        gc.collect()
    elif job.fault == "random_stall":
        if random.Random(step * WORLD_SIZE + rank).random() < job.probability:
            time.sleep(job.delay_s)
    elif job.fault == "host_stall" and rank == job.rank:
        time.sleep(job.delay_s)
    elif job.fault == "extra_compute" and rank == job.rank:
        for _ in range(round(job.delay_s / PACE.forward_s)):
            dense(x, torch.eye(WIDTH))


def _profiler(
    job: Job, target: Path
) -> contextlib.AbstractContextManager[torch.profiler.profile | None]:
    if not job.profile:
        return contextlib.nullcontext()
    return torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=WARMUP_STEPS, active=job.steps, repeat=1),
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(target)),
        record_shapes=True,
        with_stack=job.gc_spans,
        experimental_config=torch.profiler._ExperimentalConfig(record_python_gc_info=job.gc_spans),
    )
