"""Tiny GPU traces of a job whose every time follows from the numbers given, to check by eye."""

import json

import numpy as np

from support.chrome_events import label, span

EPOCH_US = 1_700_000_000_000_000


def write_lockstep(
    folder,
    work_ms,
    *,
    transfer_ms=2,
    first_step=0,
    clock=lambda rank, us: us,
    keep=lambda rank, step, event: True,
    number=lambda rank, step: step,
    name="rank-{rank}.json",
    world_size=None,
    start_us=0,
    host=lambda rank: None,
):
    """Each step is a forward kernel, a backward kernel twice as long, and one all-reduce."""
    work = np.asarray(work_ms, float) * 1000
    steps, ranks = work.shape
    starts = start_us + np.append(0, np.cumsum(work.max(axis=1) + transfer_ms * 1000))
    folder.mkdir(exist_ok=True)
    for rank in range(ranks):
        events = []
        for index in range(steps):
            step, began, ended = first_step + index, starts[index], starts[index + 1]
            cuts = [began, began + work[index, rank] / 3, began + work[index, rank], ended]
            at = [round(clock(rank, float(cut))) + EPOCH_US for cut in cuts]
            own = [label(f"ProfilerStep#{number(rank, step)}", at[0], at[3] - at[0])]
            names = ("forward_gemm", "backward_gemm", "ncclDevKernel_AllReduce_Sum_f32_RING_LL")
            for position, kernel in enumerate(names):
                link = {"correlation": 10 * index + position}
                stream = 20 if "nccl" in kernel else 7
                args = link | {"device": 0, "stream": stream}
                length = at[position + 1] - at[position]
                own.append(span("cudaLaunchKernel", at[0] + position, 1, "cuda_runtime", args=link))
                own.append(span(kernel, at[position], length, "kernel", stream, 0, args))
            events += [event for event in own if keep(rank, step, event)]
        header = {"backend": "nccl", "rank": rank, "world_size": world_size or ranks}
        content = {"schemaVersion": 1, "distributedInfo": header, "traceEvents": events}
        content |= {"host_name": host(rank)} if host(rank) else {}
        (folder / name.format(rank=rank)).write_text(json.dumps(content))
    return folder


def noisy_work(steps, ranks, *, seed=0, noise=0.01, spread=0.0, base=100.0):
    random = np.random.default_rng(seed)
    return (
        base
        * (1 + spread * random.normal(size=ranks))
        * (1 + noise * random.normal(size=(steps, ranks)))
    )
