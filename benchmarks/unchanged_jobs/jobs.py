"""What a job is and what is wrong with it, and how to run some. Needs no PyTorch."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

# Each layout and its number of ranks.
LAYOUTS = {
    "ddp": 3,
    "accumulation": 3,
    "fsdp1": 3,
    "fsdp2": 3,
    "dtensor": 4,
    "all_to_all": 4,
    "pipeline": 4,
    "fsdp2_dtensor": 4,
    "pipeline_fsdp2": 4,
    "pipeline_ddp": 4,
    "compiled_ddp": 3,
    "compiled_dtensor": 2,
    "transformers": 3,
    "lightning": 3,
    "deepspeed": 2,
}


@dataclass(frozen=True)
class Job:
    layout: str = "ddp"
    # "slow" or "loader" in every step; "evaluates" or "saves" in every fifth; or, at `at_step`,
    # one of the ways to stop in `faults.py`.
    fault: str | None = None
    rank: int = 1
    at_step: int = 5
    steps: int = 12
    # One layer's forward pass; its backward pass takes twice as long.
    layer_s: float = 0.01
    # How many times longer a slow rank's layers take, and what other faults add to a step.
    factor: float = 2.0
    delay_s: float = 0.12
    # How long a collective waits before it fails.
    timeout_s: float = 600.0
    # Whether the job starts from the checkpoint of the job before it.
    resumes: bool = False
    # Variables for every rank, and ranks that run without the recorder.
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    unrecorded: tuple[int, ...] = ()

    @property
    def world_size(self) -> int:
        return LAYOUTS[self.layout]


@dataclass(frozen=True)
class Outcome:
    folder: Path
    # By rank: each step's loss as a hexadecimal float, and its time, as the job measured them.
    losses: dict[int, list[str]]
    times: dict[int, list[float]]
    exit_codes: list[int]

    def step_s(self, first: int = 2) -> float:
        return statistics.fmean(statistics.fmean(each[first:]) for each in self.times.values())


def start(jobs: dict[str, Job], root: Path, python: str = sys.executable) -> subprocess.Popen[str]:
    """Runs the jobs in turn under one `laggard run`, so that PyTorch is imported once."""
    plan = json.dumps({name: dataclasses.asdict(job) for name, job in jobs.items()})
    laggard = [sys.executable, "-m", "laggard", "run", "--out", str(root / "launch"), "--"]
    command = [*laggard, python, "-m", "benchmarks.unchanged_jobs.driver", str(root), plan]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "KINETO_LOG_LEVEL": "6",
        "HF_HUB_OFFLINE": "1",
    }
    root.mkdir(parents=True, exist_ok=True)
    # The checkout itself must stay off the path: its `kernels` would shadow Hugging Face's.
    (root / "benchmarks").symlink_to(Path(__file__).parents[1])
    with (root / "log").open("w") as log:
        return subprocess.Popen(
            command, env=environment, cwd=root, stdout=log, stderr=log, text=True
        )


def outcomes(jobs: Iterable[str], root: Path) -> dict[str, Outcome]:
    found = {}
    for name in jobs:
        notes = root / "notes" / name
        ranks = {int(p.stem): json.loads(p.read_text()) for p in notes.glob("[0-9]*.json")}
        found[name] = Outcome(
            root / name.partition("+")[0],
            {rank: each["losses"] for rank, each in ranks.items()},
            {rank: each["times"] for rank, each in ranks.items()},
            json.loads((notes / "exit.json").read_text()),
        )
    return found


def stop(name: str, root: Path) -> None:
    """Has the driver end a job with SIGTERM, as a scheduler would."""
    (root / "notes" / name / "stop").touch()


def run(jobs: dict[str, Job], root: Path, python: str = sys.executable) -> dict[str, Outcome]:
    """Each job is recorded in the folder of its name. "a+again" shares the folder of "a"."""
    with start(jobs, root, python) as process:
        assert process.wait() == 0, (root / "log").read_text()[-4000:]
    return outcomes(jobs, root)
