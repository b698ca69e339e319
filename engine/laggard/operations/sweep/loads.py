"""The sustained loads of a sweep: matrix products and all-reduces, timed in windows."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

WINDOWS = 20
# Enough queued work between two readings of the clock to keep a GPU busy.
_PRODUCTS_A_BATCH, _ALL_REDUCES_A_BATCH = 8, 4
_CHECKED_ROWS = 4


def compute_rates(device: Any, size: int, seconds: float) -> tuple[list[float], bool]:
    """TFLOP/s in each window, and whether every checked product was right."""
    dtype = compute_type(device)
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(size, size, generator=generator).to(dtype) for _ in range(2))
    expected = left[:_CHECKED_ROWS].float() @ right.float()
    left, right = left.to(device), right.to(device)
    first = left @ right
    error = (first[:_CHECKED_ROWS].float().cpu() - expected).norm() / expected.norm()
    product, repeats = torch.empty_like(first), []

    def batch() -> float:
        began = time.perf_counter()
        for _ in range(_PRODUCTS_A_BATCH):
            torch.mm(left, right, out=product)
        # The same product gives the same bits; comparing also waits for the device.
        repeats.append(torch.equal(product, first))
        return time.perf_counter() - began

    rates = _windows(batch, 2 * size**3 * _PRODUCTS_A_BATCH / 1e12, seconds)
    return rates, bool(error < 0.01) and all(repeats)


def compute_type(device: Any) -> Any:
    return torch.float16 if device.type == "cuda" else torch.float32


def all_reduce_rates(
    device: Any, group: Any, size: int, seconds: float
) -> tuple[list[float], bool]:
    """Bus bandwidth (as in nccl-tests) in GB/s in each window, and whether all sums were right."""
    members = dist.get_world_size(group)
    data = torch.empty(size // 4, dtype=torch.float32, device=device)
    sums_right = []

    def batch() -> float:
        # Only the all-reduces are timed, from a common start, as in nccl-tests. Starting from a
        # single 1 keeps their sums exact.
        data.fill_(dist.get_rank(group) == 0)
        dist.all_reduce(torch.zeros(1, device=device), group=group)
        _wait_for(device)
        began = time.perf_counter()
        for _ in range(_ALL_REDUCES_A_BATCH):
            dist.all_reduce(data, group=group)
        _wait_for(device)
        own = time.perf_counter() - began
        wrong = bool(data.ne(float(members ** (_ALL_REDUCES_A_BATCH - 1))).any())
        # Members must agree on the time, or some would start a batch that others do not.
        shared = torch.tensor([own, wrong], device=device)
        dist.all_reduce(shared, op=dist.ReduceOp.MAX, group=group)
        elapsed, any_wrong = shared.tolist()
        sums_right.append(not any_wrong)
        return float(elapsed)

    moved = size * _ALL_REDUCES_A_BATCH * 2 * (members - 1) / members / 1e9
    return _windows(batch, moved, seconds), all(sums_right)


def _wait_for(device: Any) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _windows(batch: Callable[[], float], amount: float, seconds: float) -> list[float]:
    """Repeats `batch`, which does `amount` of work and returns its time, for about `seconds`."""
    # The first one pays for connections and memory.
    batch()
    rates, total = [], 0.0
    while total < seconds:
        batches, spent = 0, 0.0
        while spent < seconds / WINDOWS:
            spent += batch()
            batches += 1
        rates.append(amount * batches / spent)
        total += spent
    return rates
