"""Fleets of small step-table jobs, in which a healthy step takes one second."""

import time
from pathlib import Path

import numpy as np
import polars as pl

from laggard.api.ingest import ingest
from laggard.api.nodes import nodes
from laggard.lake import Lake
from support.cli import laggard

HOUR, DAY = 3600, 86_400


class SmallFleet:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.lake = Lake(self.folder / "lake")
        self.added = 0
        self.now = time.time()

    def run(self, hosts="abcd", *, slow=None, rows=slice(None), steps=100, part="compute", **more):
        """A job with two ranks on each host. `slow` gives the extra seconds of some ranks."""
        extra = np.zeros((steps, 2 * len(hosts)))
        for rank, seconds in (slow or {}).items():
            extra[rows, rank] = seconds
        return self.run_matrix(hosts, extra, part=part, **more)

    def run_matrix(self, hosts, extra, *, part="compute", job=None, ago=None, change=None):
        """Unless told how long `ago` it began, each job follows the last by an hour."""
        self.added += 1
        job = job or f"job-{self.added}"
        steps, ranks = extra.shape
        noise = np.random.default_rng(self.added).normal(0, 0.002, extra.shape)
        times = {"compute": 0.85 + noise, "dataload": np.full(extra.shape, 0.05)}
        times[part] = times[part] + extra
        work = times["compute"] + times["dataload"]
        step = work.max(axis=1) + 0.1
        began = self.now - (2 * DAY - self.added * HOUR if ago is None else ago)
        frame = pl.DataFrame(
            {
                "step": np.arange(steps).repeat(ranks),
                "rank": np.tile(np.arange(ranks), steps),
                "host": [host for host in hosts for _ in range(2)] * steps,
                "timestamp": (began + step.cumsum() - step).repeat(ranks),
                "step_time": step.repeat(ranks),
                "wait_time": (step[:, None] - work).ravel(),
                **{f"{name}_time": values.ravel() for name, values in times.items()},
            }
        )
        path = self.folder / f"input-{self.added}.parquet"
        (change(frame) if change else frame).write_parquet(path)
        ingest(path, job=job, lake=self.lake)
        return job

    def add_log(self, text, name="log.txt", **options):
        (self.folder / name).write_text(text)
        ingest(self.folder / name, lake=self.lake, **options)

    def damage(self, job):
        path = Path(self.lake.location) / self.lake.job(job).files("steps")[0].key
        path.write_bytes(path.read_bytes()[:100])

    def unhealthy(self):
        rows = nodes(lake=self.lake).select("host", "state").rows()
        return {host: state for host, state in rows if state != "healthy"}

    def cli(self, *arguments, **options):
        return laggard(*arguments, "--lake", self.lake.location, **options)
