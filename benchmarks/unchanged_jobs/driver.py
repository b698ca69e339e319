"""Stands in for a launcher: forks each job's ranks, and ends the rest when one fails."""

import importlib
import itertools
import json
import multiprocessing
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import this on first use; here, every rank inherits it.
import torch.distributed as dist

from benchmarks.unchanged_jobs.jobs import Job

_FRAMEWORKS = {"transformers": "trainer", "lightning": "lightning_fit", "deepspeed": "zero"}
_GRACE_S, _TIMEOUT_S = 1.5, 180.0


def _module_of(job: Job) -> str:
    return f"{__package__}.{_FRAMEWORKS.get(job.layout, 'plain_loop')}"


def _rank(rank: int, job: Job, folder: Path, notes: Path) -> None:
    size = str(job.world_size)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(
        LAGGARD_OUT=str(folder),
        LAGGARD_HOST=f"node-{rank}",
    )
    os.environ.update(job.environment)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    if rank in job.unrecorded:
        os.environ["LAGGARD_DISABLE"] = "1"
    torch.manual_seed(0)
    store = f"file://{notes}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=job.timeout_s), job.world_size, rank)
    losses, ends = importlib.import_module(_module_of(job)).train(job, rank, notes)
    times = [end - start for start, end in itertools.pairwise(ends)]
    record = {"losses": [float(loss).hex() for loss in losses], "times": times}
    (notes / f"{rank}.json").write_text(json.dumps(record))
    dist.barrier()
    dist.destroy_process_group()


def _run(job: Job, folder: Path, notes: Path) -> None:
    """A file named `stop` among the notes ends a job that hangs."""
    notes.mkdir(parents=True, exist_ok=True)
    fork = multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=_rank, args=(rank, job, folder, notes))
        for rank in range(job.world_size)
    ]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + _TIMEOUT_S
    while any(p.is_alive() for p in ranks) and time.monotonic() < deadline:
        time.sleep(0.05)
        if any(p.exitcode for p in ranks):
            deadline = min(deadline, time.monotonic() + _GRACE_S)
        if (notes / "stop").exists():
            break
    for process in ranks:
        process.terminate()
    for process in ranks:
        process.join(_GRACE_S)
        process.kill()
        process.join()
    (notes / "exit.json").write_text(json.dumps([process.exitcode for process in ranks]))


def main(root: Path, plan: str) -> None:
    torch.set_num_threads(1)
    for name, fields in json.loads(plan).items():
        job = Job(**fields)
        importlib.import_module(_module_of(job))
        _run(job, root / name.partition("+")[0], root / "notes" / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
