"""`laggard serve` on a busy cluster: its memory, how soon a fault shows, and how fast pages come.

One server follows running jobs that write a file for each rank, as the recorder does, in a lake
that holds many finished jobs. The writers and the reader share its cores.
"""

import copy
import gzip
import json
import os
import random
import re
import shutil
import subprocess
import sys
import threading
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness import Figure, Setting, benchmark
from laggard.lake import Lake, layout
from laggard.server.catalog import Catalog
from laggard.server.follower import Follower
from laggard.server.following import Following
from laggard.server.single_pass import ingest_each

_HEADER = "step,rank,host,timestamp,step_time,compute_time,wait_time,dataload_time\n"
_FAULT = 1.4
# The watcher judges ten steps at a time, so these are the steps that show a fault.
_STEPS_THAT_SHOW = 10
_KINDS_OF_FINISHED_JOB = 4


@dataclass(frozen=True)
class _Size:
    jobs: int
    ranks: int
    finished: int
    finished_steps: int
    step_s: float
    faults: int
    # In steps: when the first and the last fault begin, and when the run ends.
    first_fault: int
    last_fault: int
    steps: int


class _Job:
    """Its steps take 5 s in its files, however fast they are written."""

    def __init__(self, folder: Path, ranks: int, number: int, steps_before: int) -> None:
        folder.mkdir(parents=True)
        self.name, self.step, self.slow_from = folder.name, 0, None
        self.slow_rank = (7 * number) % ranks
        # Unix times at which the first slow step, and the last of those that show it, were written.
        self.began_s = self.shown_s = None
        self._paths = [folder / f"rank-{rank}.csv" for rank in range(ranks)]
        self._hosts = [f"node-{(number * ranks + rank) // 8:05}" for rank in range(ranks)]
        self._random = np.random.default_rng(number)
        self._clock_s = time.time() - 5 * steps_before

    def twin(self, name: str, seed: int) -> "_Job":
        """It has the same steps so far, and others from here on."""
        twin = copy.copy(self)
        folder = shutil.copytree(self._paths[0].parent, self._paths[0].parent.with_name(name))
        twin.name, twin._paths = name, [folder / path.name for path in self._paths]
        twin._random = np.random.default_rng(seed)
        return twin

    def write(self, steps: int) -> None:
        numbers = np.arange(self.step, self.step + steps)
        compute = self._random.normal(4.4, 0.03, (steps, len(self._paths)))
        if self.slow_from is not None:
            compute[numbers >= self.slow_from, self.slow_rank] *= _FAULT
        length = compute.max(axis=1) + 0.5
        starts = self._clock_s + length.cumsum() - length
        for rank, (path, host) in enumerate(zip(self._paths, self._hosts, strict=True)):
            rows = zip(numbers.tolist(), starts, length, compute[:, rank], strict=True)
            text = "".join(
                f"{step},{rank},{host},{at:.3f},{whole:.5f},{own:.5f},{whole - own - 0.1:.5f},0.1\n"
                for step, at, whole, own in rows
            )
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
            os.write(descriptor, (text if self.step else _HEADER + text).encode())
            os.close(descriptor)
        self.step, self._clock_s = self.step + steps, self._clock_s + float(length.sum())
        if self.slow_from is not None and self.step > self.slow_from:
            self.began_s = self.began_s or time.time()
            if self.step >= self.slow_from + _STEPS_THAT_SHOW:
                self.shown_s = self.shown_s or time.time()


def _copy_in_lake(lake: Lake, model: str, name: str) -> None:
    """Ingesting thousands of jobs would take far longer than the run."""
    home, scopes = Path(lake.location), [layout.job_scope(job) for job in (model, name)]
    for path in home.glob(f"[a-z]*/{scopes[0]}/*.parquet"):
        (folder := path.parent.with_name(scopes[1])).mkdir(exist_ok=True)
        (folder / path.name).hardlink_to(path)
    original, copied = (home / layout.manifest_key(scope) for scope in scopes)
    copied.write_text(original.read_text().replace(model, name))


def _finished_jobs(lake: Lake, folder: Path, size: _Size) -> list[str]:
    """Half of them were slow."""
    names = [f"done-{number:04}" for number in range(size.finished)]
    for number, name in enumerate(names[:_KINDS_OF_FINISHED_JOB]):
        job = _Job(folder / name, size.ranks, number, 20 * size.finished_steps)
        job.slow_from = size.finished_steps // 2 if number % 2 else None
        job.write(size.finished_steps)
    assert not ingest_each(folder, lake=lake)["error"].count()
    for number, name in list(enumerate(names))[_KINDS_OF_FINISHED_JOB:]:
        _copy_in_lake(lake, names[number % _KINDS_OF_FINISHED_JOB], name)
    return names


def _running_jobs(lake: Lake, root: Path, size: _Size) -> list[_Job]:
    """Their steps so far are in the lake."""
    models = [_Job(root / f"run-{n:03}", size.ranks, n, 50) for n in range(size.faults)]
    for number, job in enumerate(models):
        # So that faults begin anywhere within the watcher's blocks of ten steps.
        job.write(41 + 3 * number % 10)
    assert not ingest_each(root, lake=lake)["error"].count()
    jobs = list(models)
    for number in range(len(models), size.jobs):
        model = models[number % len(models)]
        jobs.append(model.twin(f"run-{number:03}", number))
        _copy_in_lake(lake, model.name, jobs[-1].name)
    return jobs


@contextmanager
def _server(root: Path, lake: Lake, interval_s: float) -> Iterator[tuple[int, str]]:
    """Its process id and URL."""
    log = root.with_name("server.log")
    options = ["--port=0", f"--lake={lake.location}", f"--interval={interval_s}s"]
    unset = ("LAGGARD_TOKEN", "LAGGARD_WEBHOOK", "LAGGARD_URL")
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "laggard", "serve", str(root), *options],
            stdout=output,
            stderr=output,
            env={name: value for name, value in os.environ.items() if name not in unset},
        )
    try:
        while not (found := re.search(r"serving at (\S+)/", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        yield process.pid, found[1]
        process.terminate()
        assert process.wait(30) == 0, log.read_text()[-2000:]
    finally:
        process.kill()
        process.wait()


def _get(url: str) -> bytes:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, headers={"Accept-Encoding": "gzip"})) as answer:
        body = answer.read()
        return gzip.decompress(body) if answer.headers["Content-Encoding"] else body


def _resident_mib(pid: int, field: str = "VmRSS") -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def _cpu_s(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _train(jobs: list[_Job], size: _Size) -> None:
    """Each job finishes a step once in `step_s`, and they take turns evenly."""
    began = time.monotonic()
    for turn in range(size.steps * len(jobs)):
        time.sleep(max(began + turn * size.step_s / len(jobs) - time.monotonic(), 0))
        jobs[turn % len(jobs)].write(1)


def _pages(job: str, size: _Size, choose: random.Random) -> dict[str, tuple[list[str], str]]:
    """By kind of page: the requests that show it, and text that must be in them."""
    step, rank = choose.randrange(size.finished_steps), choose.randrange(size.ranks)
    host, address = f"node-{choose.randrange(size.ranks // 8):05}", f"/jobs/{job}"
    return {
        "the fleet": (["/"], "Stragglers cost"),
        "the fleet, searched and sorted": ([f"/?q={job[:8]}&sort=loss"], job),
        "a job with its heat map": ([address, f"{address}?part=charts"], "heat_ms"),
        "a step with its timeline": ([f"{address}/steps/{step}"], f"Step {step}"),
        "a rank with its history": (
            [f"{address}/ranks/{rank}", f"{address}/ranks/{rank}?part=history"],
            "Mean lateness",
        ),
        "a host": ([f"/hosts/{host}"], "scontrol"),
    }


@benchmark
def cluster(setting: Setting) -> Iterator[Figure]:
    if not Path("/proc/self/status").exists():
        return
    size = setting.size(
        _Size(200, 100, 2000, 500, 5.0, faults=10, first_fault=10, last_fault=19, steps=36),
        quick=_Size(3, 8, 8, 40, 0.2, faults=1, first_fault=4, last_fault=4, steps=30),
    )
    root, lake = setting.scratch / "jobs", Lake(setting.scratch / "lake")
    finished = _finished_jobs(lake, setting.scratch / "finished", size)
    jobs = _running_jobs(lake, root, size)
    faulty = jobs[: size.faults]
    onsets = np.linspace(size.first_fault, size.last_fault, size.faults).round()
    for job, onset in zip(faulty, onsets, strict=True):
        job.slow_from = job.step + int(onset)

    choose, trainer = random.Random(0), threading.Thread(target=_train, args=(jobs, size))
    times, seen_s, memory, rows, ready_s = defaultdict(list), {}, [], {}, None
    with _server(root, lake, size.step_s) as (pid, url):
        began_s = time.time()
        trainer.start()
        while trainer.is_alive() or len(seen_s) < len(faulty) or not times:
            assert time.time() - began_s < size.steps * size.step_s + 120, "a fault never showed"
            rows = {row["job"]: row for row in json.loads(_get(f"{url}/api/jobs"))}
            for job in faulty:
                if rows.get(job.name, {}).get("culprit_ranks") == [job.slow_rank]:
                    seen_s.setdefault(job.name, time.time())
            diagnosed = sum(bool(row["verdict"]) for row in rows.values())
            if ready_s is None and diagnosed == size.jobs + size.finished:
                ready_s, ready_cpu_s = time.time(), _cpu_s(pid)
            if ready_s is not None and b"laggard_nodes{" in _get(f"{url}/metrics"):
                memory.append(_resident_mib(pid))
                # A job is seldom asked for twice, so its pages are made afresh.
                for kind, (paths, text) in _pages(choose.choice(finished), size, choose).items():
                    asked = time.perf_counter()
                    answers = b"".join(_get(url + path) for path in paths)
                    times[kind].append(time.perf_counter() - asked)
                    assert text.encode() in answers, f"{paths} lack {text!r}"
            time.sleep(size.step_s / 5)
        busy = (_cpu_s(pid) - ready_cpu_s) / (time.time() - ready_s)
        behind = max(job.step - rows[job.name]["steps"] for job in jobs)
        peak, health = _resident_mib(pid, "VmHWM"), _get(f"{url}/healthz")
    assert health == b"ok\n"
    assert not [job.name for job in jobs[size.faults :] if rows[job.name]["culprit_ranks"]]

    third = max(len(memory) // 3, 1)
    growth = np.median(memory[-third:]) / np.median(memory[-2 * third :][:third]) - 1
    scale = f"{size.jobs} jobs of {size.ranks} ranks and {size.finished:,} finished"
    yield Figure(f"{scale}: from the start to a verdict on all", ready_s - began_s, "s")
    yield Figure("peak memory", peak, "MiB", at_most=2048)
    yield Figure("memory, last third of the run against the middle one", 100 * growth, "%", 3)
    yield Figure("cores in use, pages included", busy)
    yield Figure("the most steps that the lake lacks of a job at the end", behind)
    yield Figure(
        f"slowest of {len(faulty)} faults: from its tenth slow step to its rank in the verdict",
        max(0, *(seen_s[job.name] - (job.shown_s or seen_s[job.name]) for job in faulty)),
        "s",
        at_most=30,
    )
    delays = [seen_s[job.name] - job.began_s for job in faulty]
    yield Figure("median fault: from its first slow step", float(np.median(delays)), "s")
    for kind, taken in times.items():
        name = f"{kind}: 95th percentile of {len(taken)}"
        yield Figure(name, 1000 * float(np.percentile(taken, 95)), "ms", at_most=300)


@benchmark
def rates(setting: Setting) -> Iterator[Figure]:
    """The CPU time of each kind of work for one job, from which larger clusters are planned."""

    def cpu_ms(work: Callable[[], object]) -> float:
        began = time.process_time()
        work()
        return 1000 * (time.process_time() - began)

    # The first size only loads the code.
    for number, ranks in enumerate(setting.size((8, 100, 1000), quick=(4, 8))):
        folder = setting.scratch / str(number)
        job = _Job(folder / "jobs" / "run", ranks, 0, 200)
        job.write(50)
        how = Following(catalog=Catalog(Lake(folder / "lake")), state=folder / "state")
        follower = Follower(folder / "jobs", how)
        follower.find_folders()
        followed = follower.folders["run"]
        followed.look()
        first, looks, updates = cpu_ms(followed.update), [], []
        for _ in range(3):
            for _ in range(12):
                job.write(1)
                looks.append(cpu_ms(followed.look))
            updates.append(cpu_ms(followed.update))
        row = follower.row("run")
        assert (row.state, row.verdict, row.info.steps) == ("running", "healthy", job.step)
        if number:
            yield Figure(f"{ranks:,} ranks: a look at one new step", np.mean(looks), "CPU-ms")
            yield Figure("an ingest and diagnosis of 12 new steps", np.mean(updates), "CPU-ms")
            yield Figure("the first ingest and diagnosis", first, "CPU-ms")
