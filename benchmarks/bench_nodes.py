"""How often `laggard nodes` is wrong about a host, on simulated fleets.

Guard reports 12.4% false positives and 7.8% false negatives on a real cluster; the targets are a
fifth of each. In every fleet a fifth of the hosts have a slow GPU, or eight, from some job on.
Jobs land on random hosts, and half have a fault that is no machine's.
"""

import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import Figure, Setting, benchmark
from laggard.api.ingest import ingest
from laggard.api.nodes import nodes
from laggard.api.synth import Fault, Layout, Noise, Recording, synth

_STEPS, _GPUS = 200, 8
# Tuning used seeds below this.
_HELD_OUT = 1_000_000


@dataclass(frozen=True)
class _Defect:
    gpus: list[int]
    size: float
    first_job: int
    first_step: int


def _decoy(random: np.random.Generator, ranks: int, stages: int) -> Fault:
    rank, step = [int(random.integers(ranks))], int(random.integers(_STEPS - 5))
    choices = [
        Fault("gc_pause", size=1, every=20, marked=bool(random.integers(2))),
        Fault("checkpoint", ranks=[0], size=3, every=25),
        Fault("data_loading", ranks=[0], size=0.3),
        Fault("outlier_input", size=1.5, marked=False),
        Fault("sequence_imbalance", size=0.2, marked=False),
        Fault("network", size=2, first_step=step),
        Fault("slow_worker", ranks=rank, size=5, first_step=step, last_step=step + 2),
        *[Fault("stage_imbalance", size=0.3)] * 3 * (stages > 1),
    ]
    return choices[random.integers(len(choices))]


def _run_job(
    folder: Path, random: np.random.Generator, index: int, hosts: int, defects: dict[int, _Defect]
) -> list[int]:
    """Ingests one job, and returns the hosts that ran it."""
    placed = random.choice(hosts, random.choice([2, 4, 8, 16]), replace=False).tolist()
    ranks, stages = _GPUS * len(placed), 2 if random.random() < 0.25 else 1
    faults = [_decoy(random, ranks, stages)] if random.random() < 0.5 else []
    layout, compute_ms = Layout(layers=1, pipeline=stages), float(random.uniform(200, 2000))
    if index % 10 == 9:
        # One program gives its first rank more to do, wherever that runs.
        faults, layout, compute_ms = [Fault("slow_worker", ranks=[0], size=0.25)], Layout(), 500.0
        placed, ranks = random.choice(hosts, 4, replace=False).tolist(), 4 * _GPUS
    for place, host in enumerate(placed):
        if (defect := defects.get(host)) and defect.first_job <= index:
            own = [_GPUS * place + gpu for gpu in defect.gpus]
            first_step = defect.first_step if defect.first_job == index else 0
            faults.append(Fault("slow_worker", own, defect.size, first_step))
    synth(
        folder / "job",
        ranks=ranks,
        steps=_STEPS,
        layout=layout,
        faults=faults,
        noise=Noise(jitter=float(random.choice([0.01, 0.02, 0.04]))),
        recording=Recording(kind="parquet", start_ns=(1_768_435_200 + 3600 * index) * 10**9),
        compute_ms=compute_ms,
        seed=int(random.integers(2**31)),
    )
    names = {f"gpu-{place:04d}": f"host-{host}" for place, host in enumerate(placed)}
    rows = pl.read_parquet(folder / "job" / "*.parquet")
    rows.with_columns(pl.col("host").cast(pl.String).replace(names)).write_parquet(folder / "in.pq")
    ingest(folder / "in.pq", job=f"job-{index}", lake=folder / "lake")
    shutil.rmtree(folder / "job")
    return placed


def simulate_fleet(folder: Path, seed: int, hosts: int, jobs: int) -> Counter[tuple[bool, str]]:
    """Counts hosts by whether they ran a job while faulty, and by the state they got."""
    random = np.random.default_rng(seed)
    defects = {
        int(host): _Defect(
            gpus=list(range(_GPUS)) if random.random() < 0.3 else [int(random.integers(_GPUS))],
            size=float(np.exp(random.uniform(np.log(0.15), np.log(0.8)))),
            first_job=int(random.integers(jobs)),
            first_step=int(random.integers(_STEPS * 3 // 4)),
        )
        for host in random.choice(hosts, hosts // 5, replace=False)
    }
    faulty = {
        f"host-{host}"
        for index in range(jobs)
        for host in _run_job(folder, random, index, hosts, defects)
        if host in defects and defects[host].first_job <= index
    }
    states = nodes(lake=folder / "lake").select("host", "state").rows()
    return Counter((host in faulty, state) for host, state in states)


@benchmark
def simulated_fleets(setting: Setting) -> Iterator[Figure]:
    fleets, hosts, jobs = setting.size((6, 150, 60), quick=(1, 20, 4))
    counts: Counter[tuple[bool, str]] = Counter()
    for seed in range(_HELD_OUT, _HELD_OUT + fleets):
        counts += simulate_fleet(setting.scratch / str(seed), seed, hosts, jobs)
    good, bad = (sum(n for (is_bad, _), n in counts.items() if is_bad == f) for f in (False, True))
    kept_good, kept_bad = (counts[f, "healthy"] + counts[f, "watch"] for f in (False, True))
    wrongly, rightly = good - kept_good, bad - kept_bad
    for name, count, among, guard in (
        (f"false positives: of {good} sound hosts, told to replace", wrongly, good, 12.4),
        (f"false negatives: of {bad} faulty hosts, not told to replace", kept_bad, bad, 7.8),
        ("of the hosts told to replace, sound", wrongly, wrongly + rightly, 12.4),
        ("sound hosts left on watch", counts[False, "watch"], good, None),
    ):
        limit = None if guard is None or setting.quick else guard / 5
        yield Figure(f"simulated {name}", 100 * count / max(among, 1), "%", at_most=limit)
