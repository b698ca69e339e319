"""Step tables and profiles of one run, made from the same work times and on the same clock."""

import numpy as np
import polars as pl

from support.lockstep import EPOCH_US, write_lockstep

TRANSFER_MS = 2


class Attempt:
    """Ranks in lockstep on `hosts`, from `first_step` on, starting `at_s` after the epoch."""

    def __init__(self, work_ms, hosts, *, first_step=0, at_s=0.0):
        self.work_ms, self.hosts, self.first_step = work_ms, list(hosts), first_step
        self.step_ms = work_ms.max(axis=1) + TRANSFER_MS
        self.start_us = at_s * 1e6 + 1000 * (self.step_ms.cumsum() - self.step_ms)

    def table(self):
        steps, ranks = self.work_ms.shape
        return pl.DataFrame(
            {
                "step": (self.first_step + np.arange(steps)).repeat(ranks),
                "rank": np.tile(np.arange(ranks), steps),
                "host": self.hosts * steps,
                "timestamp_us": (self.start_us.astype(np.int64) + EPOCH_US).repeat(ranks),
                "step_time_ms": self.step_ms.repeat(ranks).round(3),
                "wait_time_ms": (self.step_ms[:, None] - self.work_ms).ravel().round(3),
            }
        )

    def write_table(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        self.table().write_csv(path)
        return path

    def write_profile(self, folder, first, count, *, numbered_from=0, host=None):
        """Steps `first` and on, as a profiler that counts from its own zero records them."""
        rows = slice(first - self.first_step, first - self.first_step + count)
        folder.parent.mkdir(parents=True, exist_ok=True)
        return write_lockstep(
            folder,
            self.work_ms[rows],
            transfer_ms=TRANSFER_MS,
            first_step=numbered_from,
            start_us=self.start_us[rows][0],
            host=lambda rank: host or self.hosts[rank],
        )
