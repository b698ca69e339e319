"""One process's part in a sweep: compute, then links inside each node, then pairs of nodes."""

import itertools
import logging
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from laggard.errors import LaggardError, UsageError
from laggard.operations.qualify.speed import sustained
from laggard.operations.sweep import loads
from laggard.operations.sweep.launch import Launch
from laggard.operations.sweep.pairs import Pair, next_round
from laggard.readers.health.sweep import SweepFile, SweepRun
from laggard.recorder.identity import physical_gpu

T = TypeVar("T")

_GRACE_S = 300
_log = logging.getLogger("laggard")


@dataclass(frozen=True)
class Plan:
    host: str
    device: str
    compute_s: float
    collective_s: float
    # None for a size that suits the device.
    matrix_size: int | None
    message_bytes: int | None
    tolerance: float


def run_sweep(plan: Plan, launch: Launch, save: Callable[[SweepFile], None]) -> None:
    """Rank 0 calls `save` before and after each test, so that a crash leaves what was learnt."""
    device = _device(plan.device, launch.local_rank)
    timeout = timedelta(seconds=max(plan.compute_s, plan.collective_s) + _GRACE_S)
    meeting = (
        {"init_method": launch.rendezvous} if launch.rendezvous else {"store": dist.HashStore()}
    )
    try:
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, rank=launch.rank, world_size=launch.world_size, timeout=timeout, **meeting
        )
        _Sweep(_with_unique_host(plan, launch), device, timeout, save).run()
    except (RuntimeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise LaggardError(f"the sweep failed on {plan.host}: {cause}") from None
    dist.destroy_process_group()


def _with_unique_host(plan: Plan, launch: Launch) -> Plan:
    """Containers can share a host name and still be separate nodes to torchrun."""
    nodes = {node for host, node in _gather((plan.host, launch.node)) if host == plan.host}
    return replace(plan, host=f"{plan.host}-node{launch.node}") if len(nodes) > 1 else plan


def _gather(value: T) -> list[T]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _device(wanted: str, local_rank: int) -> Any:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if wanted == "cpu" or (wanted == "auto" and not count):
        return torch.device("cpu")
    if not count:
        raise UsageError("PyTorch sees no CUDA device")
    # Slurm can show each task its own GPU alone.
    index = 0 if count == 1 else local_rank
    if index >= count:
        raise UsageError(
            f"this node has {count} GPUs and more processes than that; start one process "
            "for each GPU"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


class _Sweep:
    def __init__(
        self, plan: Plan, device: Any, timeout: timedelta, save: Callable[[SweepFile], None]
    ) -> None:
        self._plan, self._device, self._timeout, self._save = plan, device, timeout, save
        self._on_gpu = device.type == "cuda"
        self._model = torch.cuda.get_device_name(device) if self._on_gpu else _processor()
        self._rank = dist.get_rank()
        self._everyone = _gather((plan.host, self._model))
        self._ranks: dict[str, list[int]] = {}
        for rank, (host, _) in enumerate(self._everyone):
            self._ranks.setdefault(host, []).append(rank)
        self._runs: list[SweepRun] = []

    def run(self) -> None:
        self._announce(f"compute on {self._model}", [(host,) for host in self._ranks])
        self._runs += _gather(self._compute())
        if inside := [(host,) for host, ranks in self._ranks.items() if len(ranks) > 1]:
            self._all_reduce("all-reduce inside each node", inside)
        self._pair_up()
        if self._rank == 0:
            self._save(SweepFile(unfinished=[], runs=self._runs))

    def _pair_up(self) -> None:
        # Only nodes of one kind are paired, so that their runs can be compared.
        kinds: dict[tuple[int, str], list[str]] = {}
        for host, ranks in self._ranks.items():
            kinds.setdefault((len(ranks), self._everyone[ranks[0]][1]), []).append(host)
        rates: dict[Pair, float] = {}
        for rounds in itertools.count():
            pairs = []
            for hosts in kinds.values():
                members = set(hosts)
                own = {pair: rate for pair, rate in rates.items() if pair[0] in members}
                pairs += next_round(hosts, own, rounds, self._plan.tolerance)
            if not pairs:
                return
            for run in self._all_reduce(f"all-reduce between pairs, round {rounds + 1}", pairs):
                rates[run.hosts[0], run.hosts[1]] = sustained(run.rates) * run.correct

    def _compute(self) -> SweepRun:
        size = self._plan.matrix_size or (8192 if self._on_gpu else 512)
        rates, correct = loads.compute_rates(self._device, size, self._plan.compute_s)
        gpu = physical_gpu(self._device.index)
        if gpu == 0 and torch.cuda.device_count() < len(self._ranks[self._plan.host]):
            # A task that is confined to one GPU sees it as 0, whichever it is.
            gpu = None
        return SweepRun(
            test="compute",
            hosts=(self._plan.host,),
            ranks=1,
            gpu=gpu,
            rank=self._rank,
            device=self._model,
            setup=str(loads.compute_type(self._device)),
            unit="TFLOP/s",
            size=size,
            seconds=self._plan.compute_s,
            rates=rates,
            correct=correct,
        )

    def _all_reduce(self, title: str, teams: Sequence[tuple[str, ...]]) -> list[SweepRun]:
        """Runs the test in all teams of hosts at once."""
        self._announce(title, teams)
        own = None
        for hosts in teams:
            ranks = sorted(rank for host in hosts for rank in self._ranks[host])
            # Every process must take part in creating every group.
            group = dist.new_group(ranks, timeout=self._timeout)
            own = (hosts, ranks, group) if self._rank in ranks else own
        run = self._team_run(*own) if own else None
        runs = [run for run in _gather(run) if run]
        if own:
            dist.destroy_process_group(own[2])
        self._runs += runs
        return runs

    def _team_run(self, hosts: tuple[str, ...], ranks: list[int], group: Any) -> SweepRun | None:
        """The result on the team's first rank; None on the others, who measured the same."""
        size = self._plan.message_bytes or (2**30 if self._on_gpu else 2**22)
        seconds = self._plan.collective_s
        rates, correct = loads.all_reduce_rates(self._device, group, size, seconds)
        if self._rank != ranks[0]:
            return None
        return SweepRun(
            test="all_reduce",
            hosts=hosts,
            ranks=len(ranks),
            device=self._model,
            setup=str(dist.get_backend()),
            unit="GB/s",
            size=size,
            seconds=seconds,
            rates=rates,
            correct=correct,
        )

    def _announce(self, title: str, teams: Sequence[tuple[str, ...]]) -> None:
        if self._rank == 0:
            _log.info("testing %s", title)
            self._save(SweepFile(unfinished=list(teams), runs=self._runs))


def _processor() -> str:
    return f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"
