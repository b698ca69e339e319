"""A synchronous job that writes step tables a little at a time, and a watcher on a false clock."""

import os

import msgspec
import numpy as np

from laggard.operations.watch.watcher import Memory, Settings, Watcher
from laggard.readers.base import ReadOptions

HEADER = "step,rank,host,step_time,wait_time,dataload_time,checkpoint_time,tokens\n"
START_S = 1_700_000_000.0


class LiveJob:
    """Steps of about 1 s: 0.1 loading, 0.8 compute and 0.1 transfer."""

    def __init__(self, folder, ranks=8, noise=0.02, seed=0):
        self.folder, self.ranks, self.noise = folder, ranks, noise
        self.random = np.random.default_rng(seed)
        self.step, self.now = 0, START_S
        self.memory = Memory()
        folder.mkdir(exist_ok=True)

    def lines(self, steps, slow=(), factor=1.15, loading=0.0, transfer=0.1, save=0.0, tokens=100):
        """For each rank, the lines of the next steps. `slow` ranks get `factor` and `loading`."""
        compute = 0.8 * (1 + self.noise * self.random.standard_t(4, (steps, self.ranks)) / 2**0.5)
        load = np.full(self.ranks, 0.1)
        compute[:, list(slow)] *= factor
        load[list(slow)] += loading
        work = compute + load + save
        total = work.max(axis=1) + transfer
        first, self.step, self.now = self.step, self.step + steps, self.now + float(total.sum())
        return [
            [
                f"{first + s},{r},node-{r // 4},{total[s]:.6f},{total[s] - work[s, r]:.6f},"
                f"{load[r]:.3f},{save},{tokens}\n"
                for s in range(steps)
            ]
            for r in range(self.ranks)
        ]

    def write(self, name, text, header=HEADER):
        path = self.folder / name
        with path.open("a") as file:
            file.write(text if file.tell() else header + text)
        os.utime(path, (self.now, self.now))

    def run(self, steps, *, piece="", silent=(), **fault):
        for rank, lines in enumerate(self.lines(steps, **fault)):
            if rank not in silent:
                self.write(f"rank-{rank}{piece}.csv", "".join(lines))
        return self

    def poll(self, after_s=1.0, diagnose=None):
        """The alerts of one poll, by a new watcher that has only the saved state to go on."""
        self.now += after_s
        memory = msgspec.msgpack.decode(msgspec.msgpack.encode(self.memory), type=Memory)
        settings = Settings(self.folder, "job", 0.1, None, ReadOptions(), {})
        self.memory = memory
        return Watcher(settings, memory, diagnose, None).poll(self.now).alerts

    def changes(self, after_s=1.0):
        return [(alert.state, alert.ranks) for alert in self.poll(after_s)]
