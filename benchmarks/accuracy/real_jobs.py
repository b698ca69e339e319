"""Real jobs, and as much of the right answer as their publishers or their own files establish."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from laggard.analysis.diagnosis.results import Diagnosis
from laggard.api.ingest import ingest
from laggard.lake import Lake, StoredJob

_EXAMPLE = Path(__file__).parents[2] / "data" / "gloo-slow-rank"
_NOT_HEALTHY = ("straggling", "inconclusive")
_ANY_VERDICT = ("healthy", *_NOT_HEALTHY)


@dataclass(frozen=True)
class RealJob:
    # In the folder of samples, unless it is absolute.
    path: str | Path
    verdicts: Collection[str] = ("straggling",)
    # Each must be found.
    causes: Collection[str] = ()
    # Each must be found or suspected.
    suspected_causes: Collection[str] = ()
    culprits: Collection[int] = ()
    stage: int | None = None
    # These may be named too.
    doubtful: Collection[int] = ()
    cost: tuple[float, float] | None = None
    # Writes the sample, in a form that Laggard reads, to the second path.
    convert: Callable[[Path, Path], None] | None = None

    @property
    def needs_samples(self) -> bool:
        return not Path(self.path).is_absolute()

    def stored(self, folder: Path) -> StoredJob:
        path = Path(os.environ.get("LAGGARD_SAMPLES", "."), self.path)
        folder.mkdir(parents=True, exist_ok=True)
        if self.convert:
            self.convert(path, path := folder / "converted.csv")
        lake = Lake(folder / "lake")
        ingest(path, job="real", lake=lake)
        return lake.job("real")

    def misses(self, diagnosis: Diagnosis) -> set[str]:
        findings = diagnosis.findings
        named = {rank for finding in findings for rank in finding.ranks}
        suspected = {rank for suspect in diagnosis.suspects for rank in suspect.ranks}
        causes = {finding.cause for finding in findings}
        doubted = {suspect.cause for suspect in diagnosis.suspects}
        cost = findings[0].lost_fraction or 0 if findings else 0
        checks = {
            "verdict": diagnosis.verdict not in self.verdicts,
            "culprit": not named.issuperset(self.culprits),
            "not even suspected": not (named | suspected).issuperset(self.culprits),
            "stage": self.stage is not None and self.stage not in {f.stage for f in findings},
            "cause": not causes.issuperset(self.causes),
            "cause not suspected": set(self.suspected_causes) - causes - doubted,
            "cost": self.cost and not self.cost[0] <= cost <= self.cost[1],
            "wrong blame": named - {*self.culprits, *self.doubtful},
            "machine called slow": "slow_worker" in causes - set(self.causes),
        }
        return {name for name, wrong in checks.items() if wrong}


def _alibaba_table(sample: Path, table: Path) -> None:
    """The sample has only each worker's own time. A step lasts as long as its slowest worker."""
    own = pl.col("batch_time_norm") + 1
    pl.read_csv(sample).select(
        step="time", rank="worker", step_time_ms=own.max().over("time"), compute_time_ms=own
    ).write_csv(table)


_AMD = "traces/kineto-amd-ddp-4rank-merged"
_RESNET = "traces/kineto-2021-resnet50/worker0.{}.pt.trace.json.gz"
REAL_JOBS = {
    "gloo-slow-rank": RealJob(_EXAMPLE, causes=["slow_worker"], culprits=[2], cost=(0.27, 0.33)),
    "amd-ddp": RealJob(_AMD, causes=["host_stall"], culprits=[3]),
    "amd-collectives-only": RealJob(f"{_AMD}/merged_nccl_only.json.gz", culprits=[3]),
    "megatron-tp8": RealJob("traces/kineto-megatron-tp8", _NOT_HEALTHY, culprits=[0, 6]),
    "dlrm-one-step": RealJob("traces/kineto-param-dlrm-8rank", _NOT_HEALTHY, doubtful=range(8)),
    "two-of-128-ranks": RealJob("traces/kineto-hta-sampled-2rank", _NOT_HEALTHY),
    "resnet-no-loader-workers": RealJob(
        _RESNET.format(1623143089861), _NOT_HEALTHY, suspected_causes=["data_loading"]
    ),
    "resnet-four-loader-workers": RealJob(_RESNET.format(1623212756351), _ANY_VERDICT),
    "osdi-slow-worker": RealJob(
        "osdi25-whatif/AR", causes=["slow_worker"], culprits=[0], cost=(0.45, 0.55)
    ),
    "osdi-heavy-stage": RealJob("osdi25-whatif/ST", causes=["stage_imbalance"], stage=3),
    "osdi-uneven-sequences": RealJob("osdi25-whatif/SE", causes=["sequence_imbalance"]),
    "nvrx-held-gil": RealJob("traces/fr-nvrx-16rank/lock_gil_1st", ["hung"], culprits=[9, 14]),
    "nvrx-gpu-error": RealJob(
        "traces/fr-nvrx-16rank/gpu_error_1st", ["hung"], culprits=[12], doubtful=[14]
    ),
    "alibaba-straggler": RealJob(
        "traces/steps-alibaba-pai/job_1_norm.csv",
        causes=["slow_worker"],
        culprits=[6],
        # Workers 0 to 2 are about 10% slower throughout, and so is worker 3 for 120 steps.
        doubtful=[0, 1, 2, 3],
        convert=_alibaba_table,
    ),
}
