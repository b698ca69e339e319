"""What a job is, what is wrong with it, and the standard set. Needs no PyTorch."""

from dataclasses import dataclass
from typing import Any

WORLD_SIZE = 4
LAYOUTS = ("ddp", "fsdp", "tensor", "pipeline", "pipeline_replicas", "hierarchical")
# Each fault and the cause that a diagnosis should give. Extra operators are no slow machine.
CAUSES = {
    "slow_operators": "slow_worker",
    "extra_compute": "extra_work",
    "slow_loader": "data_loading",
    "gc": "gc_pause",
    "host_stall": "host_stall",
    "random_stall": "host_stall",
}
_ROTATING = ("gc", "random_stall")


@dataclass(frozen=True)
class Job:
    layout: str = "ddp"
    fault: str | None = None
    rank: int = 1
    # How many times longer a slow operator takes.
    factor: float = 1.5
    # What a loader, a stall or extra compute adds to a step.
    delay_s: float = 0.05
    # The chance that a random stall hits a given rank in a given step.
    probability: float = 0.1
    # Layers in each pipeline stage; even if empty.
    split: tuple[int, ...] = ()
    # (period, group size) of each level of hierarchical averaging.
    averaging: tuple[tuple[int, int], ...] = ((2, 2), (4, 4))
    steps: int = 16
    # PyTorch records garbage collection only together with every Python call.
    gc_spans: bool = False
    profile: bool = True

    @property
    def stages(self) -> int:
        return {"pipeline": 4, "pipeline_replicas": 2}.get(self.layout, 1)

    def repaired(self) -> "Job":
        """The same job without its fault, recorded the same way."""
        return Job(
            self.layout,
            averaging=self.averaging,
            steps=self.steps,
            gc_spans=self.gc_spans,
            profile=self.profile,
        )

    def truth(self) -> dict[str, Any]:
        """The cause, culprits and stage that a diagnosis should report."""
        if self.fault:
            ranks = [] if self.fault in _ROTATING else [self.rank]
            return {"cause": CAUSES[self.fault], "ranks": ranks, "stage": None}
        if len(set(self.split)) > 1:
            stage = self.split.index(max(self.split))
            return {"cause": "stage_imbalance", "ranks": [], "stage": stage}
        return {"cause": None, "ranks": [], "stage": None}


_FAULTY = {
    "ddp-slow-operators": Job("ddp", "slow_operators", rank=1),
    "ddp-extra-compute": Job("ddp", "extra_compute", rank=3),
    "ddp-slow-loader": Job("ddp", "slow_loader", rank=0),
    "ddp-host-stall": Job("ddp", "host_stall", rank=2),
    "ddp-gc": Job("ddp", "gc"),
    "ddp-gc-spans": Job("ddp", "gc", gc_spans=True),
    "fsdp-slow-operators": Job("fsdp", "slow_operators", rank=3),
    "fsdp-extra-compute": Job("fsdp", "extra_compute", rank=0),
    "fsdp-slow-loader": Job("fsdp", "slow_loader", rank=2),
    "tensor-slow-operators": Job("tensor", "slow_operators", rank=2),
    "pipeline-uneven": Job("pipeline", split=(1, 2, 2, 3)),
    "pipeline-slow-loader": Job("pipeline", "slow_loader", rank=0),
    "replicas-uneven": Job("pipeline_replicas", split=(3, 1)),
    "replicas-slow-operators": Job("pipeline_replicas", "slow_operators", rank=3),
}
STANDARD = {
    "ddp-healthy": Job("ddp"),
    "ddp-healthy-gc-spans": Job("ddp", gc_spans=True),
    "fsdp-healthy": Job("fsdp"),
    "tensor-healthy": Job("tensor"),
    "pipeline-healthy": Job("pipeline"),
    "replicas-healthy": Job("pipeline_replicas"),
    **_FAULTY,
}
