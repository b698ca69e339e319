"""The fleet report over many jobs, from nothing and after one new job; and rates to plan with."""

import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Figure, Process, Setting, benchmark
from laggard.api.fleet import fleet
from laggard.api.ingest import ingest
from laggard.api.synth import Layout, Recording, synth
from laggard.lake import Lake, StoredJob

_FAULTS = (
    [],
    ["slow_worker:ranks=5,size=0.3,first_step=80"],
    [],
    ["gc_pause:every=20,size=1"],
    ["data_loading:ranks=9,size=0.2"],
)


def _step_table(folder: Path, ranks: int, steps: int, faults: list[str]) -> Path:
    layout, recording = Layout(layers=1), Recording(kind="parquet")
    synth(folder, ranks=ranks, steps=steps, faults=faults, layout=layout, recording=recording)
    return folder


def _copy(job: StoredJob, lake: Lake, name: str, place: int) -> None:
    """The same job on other hosts, without the cost of ingesting it again."""
    ranks = job.read("ranks")
    hosts = [f"gpu-{(place + rank // 8) % 500:04d}" for rank in ranks["rank"]]
    with lake.write(name) as writer:
        writer.info = job.info
        writer.append("ranks", ranks.with_columns(ranks["host"].scatter(ranks["rank"], hosts)))
        for file in job.files("steps"):
            copy = shutil.copy(Path(job.lake.location, file.key), writer.scratch)
            writer.adopt("steps", Path(copy))


@benchmark
def rerun(setting: Setting) -> Iterator[Figure]:
    count = setting.size(1000, quick=5)
    originals, lake = Lake(setting.scratch / "originals"), Lake(setting.scratch / "lake")
    for index, faults in enumerate(_FAULTS):
        table = _step_table(setting.scratch / f"job-{index}", 64, 200, faults)
        ingest(table, job=str(index), lake=originals)
    # This also compiles the kernels.
    fleet(lake=originals)
    kinds = originals.stored_jobs()
    for index in range(count):
        _copy(kinds[index % len(kinds)], lake, f"job-{index}", 7 * index)
    command = Process.laggard("fleet", "--since=all", "--format=json", f"--lake={lake.location}")
    first = command.run()
    _copy(kinds[1], lake, "new", 0)
    second = command.run()
    before, after = json.loads(first.result), json.loads(second.result)
    assert (before["jobs_analysed"], after["jobs_analysed"]) == (count, 1)
    assert after["period"]["verdicts"]["straggling"] == count * 3 // 5 + 1
    yield Figure(f"first report on {count:,} jobs of 64 ranks and 200 steps", first.seconds, "s")
    yield Figure("after one more job", second.seconds, "s")
    share = second.seconds / first.seconds
    yield Figure("rerun over first run", share, at_most=None if setting.quick else 0.1)


@benchmark
def rates(setting: Setting) -> Iterator[Figure]:
    """CPU time of all threads, for a step table with every column and one slow rank."""
    ranks, steps = setting.size((1024, 2000), quick=(16, 200))
    for name, size in (("warm-up", (64, 200)), ("measured", (ranks, steps))):
        table, lake = _step_table(setting.scratch / name, *size, _FAULTS[1]), setting.scratch / "l"
        began = time.process_time()
        ingest(table, job=name, lake=lake)
        ingested = time.process_time()
        assert fleet(since="all", lake=lake).node_states["replace_now"] == 1
        analysed = time.process_time()
    rows, stored = ranks * steps, Lake(lake).job("measured").files("steps")
    yield Figure(f"ingest of {rows:,} step rows", 1e6 * (ingested - began) / rows, "CPU-us a row")
    yield Figure("their analysis", 1e6 * (analysed - ingested) / rows, "CPU-us a row")
    yield Figure("their size in the lake", sum(file.size for file in stored) / rows, "bytes a row")
