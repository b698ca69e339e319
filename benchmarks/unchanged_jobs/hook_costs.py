"""Prints the CPU time that the hooks add to a launch and its wait, in µs, as JSON.

PyTorch's fake backend communicates nothing, so what differs is the hooks alone. Each figure is the
median of rounds of 200 collectives, before and after a recorder is started in this process.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from laggard.recorder import Recorder

_CALLS = 200


def _cost_us(call: Callable[[], object], rounds: int, end_step: Callable[[int], None]) -> float:
    costs = []
    for number in range(rounds):
        began = time.thread_time_ns()
        for _ in range(_CALLS):
            call()
        end_step(number)
        costs.append((time.thread_time_ns() - began) / _CALLS / 1e3)
    return statistics.median(costs)


def main() -> None:
    folder, rounds = Path(sys.argv[1]) / "hooks", int(sys.argv[2])
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    group, x, ops = dist.group.WORLD, torch.ones(1), torch.ops._c10d_functional
    calls = {
        "a collective's launch or wait": lambda: group.allreduce([x]).wait(),
        "a functional collective's launch or wait": lambda: ops.wait_tensor.default(
            ops.all_reduce_.default(x, "sum", group.group_name)
        ),
    }
    plain = {name: _cost_us(call, rounds, lambda number: None) for name, call in calls.items()}
    with Recorder(folder) as recorder:
        hooked = {name: _cost_us(call, rounds, recorder.step) for name, call in calls.items()}
    [table] = folder.glob("*.csv")
    rows = table.read_text().splitlines()[1:]
    assert len(rows) == 2 * rounds, "a step is missing"
    assert all(f",{group.group_name}:" in row for row in rows), "a step's waits were not seen"
    print(json.dumps({name: hooked[name] - plain[name] for name in calls}))
