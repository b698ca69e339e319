"""What failed GPUs cost a tensor-parallel job, with and without nonuniform tensor parallelism."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from laggard.limits import MAX_RANK
from laggard.result import Result
from laggard.simulate.checks import require, whole, within
from laggard.simulate.models.sampling import Floats, Interval, binomial_chances, mean_of, seeded

_MAX_CELLS = 10**7


@dataclass(frozen=True, kw_only=True)
class FailureStrategy(Result):
    """One way to run on after failures: means over the draws, with a 95% interval."""

    # drop_replica, spares, ntp or ntp_boost.
    strategy: str
    # As a share of the job with no failure.
    throughput: float
    throughput_interval: Interval
    # The share of all GPUs paid for, spares included, whose work is lost.
    lost_fraction: float
    lost_gpu_hours_per_day: float
    # GPUs that draw extra power.
    boosted_gpus: float


@dataclass(frozen=True, kw_only=True)
class NtpResult(Result):
    gpus: int
    draws: int
    failed_gpus: float
    # The share of tensor-parallel groups with a failed GPU.
    broken_groups_fraction: float
    strategies: list[FailureStrategy]


def ntp(
    *,
    gpus: int = 32_768,
    tensor: int = 64,
    pipeline: int = 1,
    failed_fraction: float = 0.001,
    spare_groups: int | None = None,
    min_tensor: int | None = None,
    local_batch: int | None = None,
    boost: float = 0.1,
    draws: int = 10_000,
    seed: int = 0,
) -> NtpResult:
    """Throughput when each GPU is down with chance `failed_fraction`, under four strategies.

    A replica is `pipeline` groups of `tensor` GPUs, and broken groups are gathered into as few
    replicas as possible. A group runs on with at least `min_tensor` GPUs (by default 7/8 of them),
    with whole samples out of `local_batch` if that is given, and `boost` faster on extra power.
    By default there are as many spare groups as break on average.
    """
    whole(1, MAX_RANK + 1, gpus=gpus, pipeline=pipeline)
    whole(1, 1024, tensor=tensor)
    require(
        gpus % (tensor * pipeline) == 0,
        f"gpus ({gpus}) must be a multiple of tensor x pipeline ({tensor * pipeline})",
    )
    within(0, 1, failed_fraction=failed_fraction, boost=boost)
    whole(2, _MAX_CELLS // (tensor + 1), draws=draws)
    groups, chances = gpus // tensor, binomial_chances(tensor, failed_fraction)
    spare_groups = round(groups * (1 - chances[0])) if spare_groups is None else spare_groups
    min_tensor = max(1, tensor * 7 // 8) if min_tensor is None else min_tensor
    whole(0, MAX_RANK, spare_groups=spare_groups)
    whole(1, tensor, min_tensor=min_tensor)
    if local_batch is not None:
        whole(1, 10**9, local_batch=local_batch)

    random, replicas = seeded(seed), groups // pipeline
    # [draw, n]: groups that lost n GPUs, and replicas whose worst group did.
    by_loss = random.multinomial(groups, chances, draws)
    worst = _worst_in_replicas(by_loss, pipeline)
    broken = groups - by_loss[:, 0]
    unreplaced = np.maximum(0, broken - random.binomial(spare_groups, chances[0], draws))
    left = tensor - np.arange(tensor + 1)
    running = left * (left >= min_tensor)
    reduced, boosted = (_speed(running / tensor * (1 + gain), local_batch) for gain in (0, boost))
    boosted_gpus = float((by_loss[:, 1:] @ running[1:]).mean()) if boost else 0.0
    return NtpResult(
        gpus=gpus,
        draws=draws,
        failed_gpus=float((by_loss @ (tensor - left)).mean()),
        broken_groups_fraction=float(broken.mean() / groups),
        strategies=[
            _strategy("drop_replica", worst[:, 0] / replicas, gpus),
            _strategy(
                "spares", 1 - np.ceil(unreplaced / pipeline) / replicas, gpus, spare_groups * tensor
            ),
            _strategy("ntp", worst @ reduced / replicas, gpus),
            _strategy("ntp_boost", worst @ boosted / replicas, gpus, boosted_gpus=boosted_gpus),
        ],
    )


def _worst_in_replicas(by_loss: NDArray[np.int64], pipeline: int) -> NDArray[np.int64]:
    groups_at_least = np.cumsum(by_loss[:, ::-1], axis=1)
    return np.diff(-(-groups_at_least // pipeline), axis=1, prepend=0)[:, ::-1]


def _speed(capacity: Floats, local_batch: int | None) -> Floats:
    """The share of its batch that a group finishes in a healthy group's step."""
    capped = np.minimum(1, capacity)
    return np.floor(capped * local_batch + 1e-9) / local_batch if local_batch else capped


def _strategy(
    name: str, throughputs: Floats, gpus: int, spare_gpus: int = 0, boosted_gpus: float = 0.0
) -> FailureStrategy:
    throughput = mean_of(throughputs)
    lost_gpus = gpus * (1 - throughput.value) + spare_gpus
    return FailureStrategy(
        strategy=name,
        throughput=throughput.value,
        throughput_interval=throughput.interval,
        lost_fraction=lost_gpus / (gpus + spare_gpus),
        lost_gpu_hours_per_day=lost_gpus * 24,
        boosted_gpus=boosted_gpus,
    )
