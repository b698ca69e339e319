"""Ten times the work may take at most twelve times the CPU time."""

import gc
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import Figure, Setting, benchmark
from laggard.api.fleet import fleet
from laggard.api.ingest import ingest
from laggard.api.nodes import nodes
from laggard.lake import Lake

_MOST = 12
_START_S = 1_760_000_000
_STEPS = 40


def _cpu_seconds(work: Callable[[], object]) -> float:
    gc.collect()
    began = time.process_time()
    work()
    return time.process_time() - began


def _first_and_next(name: str, report: Callable[[], object]) -> dict[str, float]:
    """The first run analyses the jobs. Later ones are short, so the best of three is taken."""
    first = _cpu_seconds(report)
    return {f"first {name}": first, f"next {name}": min(_cpu_seconds(report) for _ in range(3))}


def _growth(
    setting: Setting, work: str, size: int, run: Callable[[Path, int], dict[str, float]]
) -> Iterator[Figure]:
    """`run` does a given amount of work in a new folder. Its first call only warms up."""
    _, small, large = (
        run(setting.scratch / str(index), count)
        for index, count in enumerate((min(size, 4), size, 10 * size))
    )
    for name, seconds in large.items():
        yield Figure(f"{name}, {10 * size:,} {work}", seconds, "CPU-s")
        yield Figure(
            f"that over {size:,} {work}",
            seconds / small[name],
            at_most=None if setting.quick else _MOST,
        )


def _ingest_job(folder: Path, lake: Lake, ranks: int, slow: slice) -> None:
    """A job with a rank on each host, in which the slow ranks compute 30% longer."""
    compute = np.random.default_rng(0).normal(0.9, 0.002, (_STEPS, ranks))
    compute[:, slow] *= 1.3
    step = compute.max(axis=1) + 0.1
    folder.mkdir(parents=True, exist_ok=True)
    pl.DataFrame(
        {
            "step": np.arange(_STEPS).repeat(ranks),
            "rank": np.tile(np.arange(ranks), _STEPS),
            "timestamp": (_START_S + step.cumsum() - step).repeat(ranks),
            "step_time": step.repeat(ranks),
            "compute_time": compute.ravel(),
            "wait_time": (step[:, None] - compute).ravel(),
        }
    ).with_columns(host=pl.format("gpu-{}", "rank")).write_parquet(folder / "steps.parquet")
    ingest(folder / "steps.parquet", job="job-0", lake=lake)


def _copy_job(lake: Lake, name: str, slow_host: str) -> None:
    """Another run of the first job, without the cost of ingesting it."""
    job = lake.job("job-0")
    with lake.write(name) as writer:
        writer.info = job.info
        ranks = job.read("ranks")
        writer.append("ranks", ranks.with_columns(pl.col("host").replace("gpu-1", slow_host)))
        for file in job.files("steps"):
            writer.adopt("steps", Path(shutil.copy(Path(lake.location, file.key), writer.scratch)))


@benchmark
def slow_ranks(setting: Setting) -> Iterator[Figure]:
    """Two jobs on the same hosts, a fifth of which are slow."""

    def run(folder: Path, count: int) -> dict[str, float]:
        lake = Lake(folder / "lake")
        _ingest_job(folder, lake, 5 * count, slice(0, count))
        _copy_job(lake, "job-1", "gpu-1")

        def report() -> None:
            assert fleet(since="all", lake=lake).repeat_offenders.height == count

        return _first_and_next("fleet report", report)

    return _growth(setting, "slow ranks", setting.size(400, quick=2), run)


@benchmark
def jobs(setting: Setting) -> Iterator[Figure]:
    """The same rank is slow in every job, so that each job bears on every other."""

    def run(folder: Path, count: int) -> dict[str, float]:
        lake = Lake(folder / "lake")
        _ingest_job(folder, lake, 8, slice(1, 2))
        for index in range(1, count):
            _copy_job(lake, f"job-{index}", "spare" if index % 2 else "gpu-1")

        def report() -> None:
            assert nodes(lake=lake)["slow_jobs"].sum() == count

        return _first_and_next("node report", report)

    return _growth(setting, "jobs", setting.size(100, quick=1), run)


@benchmark
def telemetry_appends(setting: Setting) -> Iterator[Figure]:
    """A scrape of 64 GPUs and a kernel log, ingested every five minutes."""

    def append(folder: Path, lake: Lake, index: int) -> None:
        second = _START_S + 300 * index
        (folder / "scrape.prom").write_text(
            "".join(
                f'DCGM_FI_DEV_GPU_TEMP{{gpu="{gpu % 8}",Hostname="gpu-{gpu // 8}"}} '
                f"{60 + gpu % 7} {second}000\n"
                for gpu in range(64)
            )
        )
        (folder / "kern.log").write_text(
            f"{time.strftime('%Y-%m-%dT%H:%M:%S+00:00', time.gmtime(second))} gpu-0 kernel: "
            "NVRM: Xid (PCI:0000:3b:00): 13, pid=1, Graphics Exception\n"
        )
        ingest([folder / "scrape.prom", folder / "kern.log"], lake=lake)

    def run(folder: Path, count: int) -> dict[str, float]:
        folder.mkdir()
        lake = Lake(folder / "lake")
        seconds = _cpu_seconds(lambda: [append(folder, lake, index) for index in range(count)])
        assert lake.cluster().read("telemetry").height == 64 * count
        assert lake.cluster().read("cluster_events").height == count
        return {"ingest": seconds}

    return _growth(setting, "appends", setting.size(100, quick=1), run)
