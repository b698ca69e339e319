"""Runs a function as the ranks of a real gloo job on the loopback interface."""

import multiprocessing
import os
import sys

import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def run_ranks(function, world_size, scratch, *arguments):
    """`function(rank, *arguments)` must be importable, so it lives in this package."""
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo"])
    torch.multiprocessing.start_processes(
        _rank, (function, world_size, scratch, arguments), world_size, start_method="forkserver"
    )


def _rank(rank, function, world_size, scratch, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    store = (scratch / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world_size)
    function(rank, *arguments)
    dist.barrier()
    dist.destroy_process_group()
