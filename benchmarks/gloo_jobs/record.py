"""Runs a job as four processes on this machine and writes down the truth about it."""

import dataclasses
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch.multiprocessing

from benchmarks.gloo_jobs import worker
from benchmarks.gloo_jobs.jobs import WORLD_SIZE, Job


def record(job: Job, folder: Path) -> dict[str, Any]:
    """Writes a trace per rank to `folder`. Returns the truth, with the measured mean step."""
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    # Workers fork from a server that has imported PyTorch, which saves seconds a job.
    multiprocessing.set_forkserver_preload([worker.__name__])
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(
            worker.train, (job, Path(scratch), folder), WORLD_SIZE, start_method="forkserver"
        )
        times = [json.loads(path.read_text()) for path in Path(scratch).glob("times-*.json")]
    step_s = statistics.fmean(statistics.fmean(rank_times) for rank_times in times)
    return {**job.truth(), "step_s": step_s, "job": dataclasses.asdict(job)}
