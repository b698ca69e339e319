"""A generated fleet for `laggard serve --demo`. Three of its jobs go on running."""

import logging
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from laggard.api.synth import Layout, Recording, synth
from laggard.server.folders import HOSTS_FILE

_HOUR_S = 3600
# Running jobs start with this many steps behind them, and later repeat the steps that follow.
_STEPS_SO_FAR, _STEPS_IN_ALL = 240, 480
_HOT_HOST, _HOT_GPU = "node-0011", 5


@dataclass(frozen=True)
class _Job:
    name: str
    ranks: int
    first_host: int
    # None for a job that is running.
    hours_ago: float | None = None
    faults: tuple[str, ...] = ()
    steps: int = _STEPS_IN_ALL
    pipeline: int = 1
    recording: dict[str, Any] = field(default_factory=dict)


_JOBS = (
    _Job("llm-70b-pretrain", 128, 0, faults=("slow_worker:ranks=93,size=0.35,first_step=150",)),
    _Job("speech-encoder", 32, 16, faults=("data_loading:ranks=6,size=0.2,first_step=60",)),
    _Job("vision-finetune", 64, 20),
    _Job(
        "llm-405b-scale-test", 4096, 32, 5, ("slow_worker:ranks=2741,size=0.15,first_step=12",), 40
    ),
    _Job("moe-ablation", 64, 8, 9, ("gc_pause:every=40,size=0.6",), 200),
    _Job("long-context", 32, 20, 14, ("stage_imbalance:stage=3,size=0.25",), 120, pipeline=4),
    _Job(
        "reward-model",
        *(32, 24, 20, ("slow_worker:ranks=9,size=0.3,last_step=99",), 200),
        recording={"restart_step": 100, "replaced_ranks": (9,)},
    ),
    _Job("embeddings", 16, 0, 26, steps=200),
    _Job("legacy-trainer", 16, 2, 30, steps=100, recording={"columns": ()}),
    _Job(
        "llm-70b-profile",
        *(16, 10, 3, ("slow_worker:ranks=13,size=0.35",), 6),
        recording={"kind": "kineto", "host_names": False},
    ),
)


@contextmanager
def demo_fleet() -> Iterator[tuple[Path, str]]:
    """Its root and its lake, both in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="laggard-demo-", ignore_cleanup_errors=True) as name:
        scratch, stopping = Path(name), threading.Event()
        root = scratch / "jobs"
        logging.getLogger("laggard").info("generating a fleet in %s", root)
        running = [table for job in _JOBS if (table := _generate(job, scratch, root))]
        _backdate(root)
        _write_telemetry(root / "telemetry", running[0])
        (root / "bad-export").mkdir()
        (root / "bad-export" / "steps.csv").write_text("rank,step_time\n0,1.02\n1,1.03\n")
        trainer = threading.Thread(target=_train, args=(running, stopping), daemon=True)
        trainer.start()
        try:
            yield root, str(scratch / "lake")
        finally:
            stopping.set()
            trainer.join()


class _RunningTable:
    """Writes each step of a generated table once the clock has reached its end."""

    def __init__(self, rows: pl.DataFrame, path: Path) -> None:
        self._steps, self._path, self._next = rows.partition_by("step"), path, 0
        self.began_s = self._clock_s = time.time() - sum(
            map(_length_s, self._steps[:_STEPS_SO_FAR])
        )
        self.catch_up()

    def catch_up(self) -> None:
        with self._path.open("ab") as file:
            while (end_s := self._clock_s + _length_s(rows := self._upcoming())) <= time.time():
                rows = rows.with_columns(step=self._next, timestamp=self._clock_s)
                file.write(rows.write_csv(include_header=not self._next).encode())
                self._next, self._clock_s = self._next + 1, end_s

    def time_of(self, step: int) -> float:
        return self.began_s + sum(map(_length_s, self._steps[:step]))

    def _upcoming(self) -> pl.DataFrame:
        beyond = self._next - _STEPS_SO_FAR
        repeated = _STEPS_SO_FAR + beyond % (_STEPS_IN_ALL - _STEPS_SO_FAR)
        return self._steps[self._next if beyond < 0 else repeated]


def _length_s(step: pl.DataFrame) -> float:
    return float(step["step_time_us"].to_numpy().max()) / 1e6


def _train(tables: list[_RunningTable], stopping: threading.Event) -> None:
    while not stopping.wait(1.0):
        for table in tables:
            table.catch_up()


def _generate(job: _Job, scratch: Path, root: Path) -> _RunningTable | None:
    start_ns = int((time.time() - (job.hours_ago or 0) * _HOUR_S) * 1e9)
    recording = replace(Recording(kind="parquet", start_ns=start_ns), **job.recording)
    made, folder = scratch / "generated" / job.name, root / job.name
    synth(
        made,
        ranks=job.ranks,
        steps=job.steps,
        layout=Layout(pipeline=job.pipeline),
        faults=job.faults,
        recording=recording,
        compute_ms=2000,
        seed=len(job.name),
    )
    root.mkdir(exist_ok=True)
    made.rename(folder)
    host = pl.format("node-{}", (pl.col("rank") // 8 + job.first_host).cast(pl.String).str.zfill(4))
    if recording.kind == "kineto":
        ranks = pl.DataFrame({"rank": range(job.ranks)})
        ranks.with_columns(host=host, gpu=pl.col("rank") % 8).write_csv(folder / HOSTS_FILE)
        return None
    table = folder / "steps.parquet"
    rows = pl.read_parquet(table, memory_map=False)
    if "host" in rows:
        named = pl.col("host").cast(pl.String)
        rows = rows.with_columns(
            host=pl.when(named.str.starts_with("spare")).then(named).otherwise(host)
        )
    table.unlink()
    if job.hours_ago is None:
        return _RunningTable(rows, folder / "steps.csv")
    rows.write_parquet(table)
    return None


def _backdate(root: Path) -> None:
    for job in _JOBS:
        if job.hours_ago is not None:
            then_s = time.time() - job.hours_ago * _HOUR_S
            for path in (root / job.name).iterdir():
                os.utime(path, (then_s, then_s))


def _write_telemetry(folder: Path, job: _RunningTable) -> None:
    """The slow GPU of the first job overheats and throttles; its neighbours do not."""
    times = np.arange(job.began_s - 300, time.time(), 15.0)
    hosts = [f"node-{number:04d}" for number in range(16)]
    rows = (
        pl.DataFrame({"timestamp": times})
        .join(pl.DataFrame({"host": hosts}), how="cross")
        .join(pl.DataFrame({"gpu": range(8)}), how="cross")
    )
    hot = (pl.col("host") == _HOT_HOST) & (pl.col("gpu") == _HOT_GPU)
    hot &= pl.col("timestamp") >= job.time_of(150)
    noise = pl.Series(np.random.default_rng(0).normal(0, 1, rows.height))
    folder.mkdir()
    rows.with_columns(
        gpu_temperature_c=(66 + pl.col("gpu") / 2 + 23 * hot + noise).round(),
        sm_clock_mhz=(1980 - 510 * hot + 5 * noise).round(),
        power_w=(640 - 150 * hot + 9 * noise).round(),
    ).write_csv(folder / "gpus.csv")
